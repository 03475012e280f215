// A run's answers as bars, beside those of the run before.
// A run is {request, ids, response, identity, milliseconds, modelMilliseconds}. `ids` has each question's id by key.

import { distribution, sharedRows } from "./distribution.js";
import { byId, element, thousands } from "./dom.js";
import { asText } from "./json.js";
import { spelled } from "./names.js";

// `runs` has the latest first.
export function showRuns(runs, hasFailedSince) {
  const titles = hasFailedSince ? ["Last answered run", "Run before it"] : ["This run", "Previous run"];
  const titled = runs.map((run, column) => ({ ...run, title: titles[column] }));
  const modelsDiffer = runs.some((run) => run.identity !== runs[0].identity);
  const keys = new Set(runs.flatMap((run) => [...run.ids.keys()]));
  byId("answers").replaceChildren(
    element("div", { class: "pair" }, ...titled.map((run) => summary(run, modelsDiffer))),
    ...[...keys].map((key) => comparison(titled.map((run) => askedIn(run, key)))),
  );
}

function summary({ title, request, response, identity, milliseconds, modelMilliseconds }, modelsDiffer) {
  const inModel = modelMilliseconds === null ? "" : ` (model: ${thousands(modelMilliseconds)} ms)`;
  return element(
    "div",
    { class: "summary" },
    element("h3", {}, modelsDiffer || !byId("model").hidden ? `${title}: ${response.model}` : title),
    hint(modelsDiffer ? `identity ${identity}` : ""),
    hint(`${thousands(response.usage.input_tokens)} tokens, ${thousands(milliseconds)} ms${inModel}`),
    wording(asText(request.get("state"))),
  );
}

// Without an `id` if the run didn't ask that question.
function askedIn({ title, request, ids, response }, key) {
  if (!ids.has(key)) return { title };
  const id = ids.get(key);
  const question = request.get("questions").get(id);
  const instructions = asText(question.get("instructions") ?? "");
  return { title, id, instructions, ...distribution(question, response.answers[id]) };
}

function comparison(columns) {
  const peersOf = (column) => columns.filter((other) => other.type === column.type);
  const rows = columns.map((column) => column.id && sharedRows(peersOf(column)));
  const long = rows.find((each) => each && each.few.length < each.all.length);
  const pair = element("div", { class: "pair" });
  const toggle = element("button", { class: "quiet" });

  function show(which) {
    const cards = columns.map((column, index) =>
      column.id
        ? card(column, rows[index][which], peersOf(column))
        : element("p", { class: "card hint absent" }, `Not asked in ${column.title.toLowerCase()}.`),
    );
    pair.style.setProperty("--rows", Math.max(...cards.map((each) => each.childElementCount)));
    pair.replaceChildren(...cards);
    toggle.textContent = which === "all" ? "Show the likeliest only" : `Show all ${long?.all.length}`;
    toggle.onclick = () => show(which === "all" ? "few" : "all");
  }

  show("few");
  return element("div", { class: "comparison" }, pair, long ? toggle : "");
}

function card(column, rows, peers) {
  const { title, id, instructions, verdict, confidence, options } = column;
  const unshown = [...options].filter(([name]) => !rows.includes(name));
  const rest = unshown.reduce((sum, [, option]) => sum + option.probability, 0);
  const notes = [
    unshown.length > 0 && `${unshown.length} more: ${rest.toFixed(3)} together`,
    confidence !== undefined && `confidence ${confidence.toFixed(3)}`,
  ];
  return element(
    "div",
    { class: "card answer", role: "group", "aria-label": `${title}: ${id}` },
    element("div", { class: "row heading" }, element("h4", {}, spelled(id)), element("strong", {}, verdict)),
    element("div", {}, wording(instructions)),
    ...rows.map((name) => bar(name, column, peers)),
    element("div", {}, ...notes.filter(Boolean).map(hint)),
  );
}

// An option's description shows only where the two runs differ in it.
function bar(name, { options, likeliest }, peers) {
  const versions = peers.map((peer) => peer.options.get(name)).filter(Boolean);
  const option = options.get(name);
  const number = option?.probability.toFixed(3) ?? "not asked";
  const isReworded = option && versions.some((version) => version.wording !== option.wording);
  const fill = element("div");
  fill.style.width = `${100 * (option?.probability ?? 0)}%`;
  return element(
    "div",
    { class: !option ? "bar hint" : name === likeliest ? "bar chosen" : "bar" },
    element("span", { class: "label" }, (option ?? versions[0]).label),
    element("span", { class: "number", title: option?.probability ?? "" }, number),
    element("div", { class: "track" }, fill),
    wording(isReworded ? option.wording || "(no description)" : ""),
  );
}

const hint = (text) => element("p", { class: "hint" }, text);
const wording = (text) => element("p", { class: "hint wording" }, text);
