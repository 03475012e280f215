// A run's answers as bars, beside those of the run before. A run is {request, response, milliseconds, modelMilliseconds}.

import { byId, element, thousands } from "./dom.js";
import { COMPACT_STYLE, write } from "./json.js";

export function showRuns(latest, previous) {
  const runs = previous ? [latest, previous] : [latest];
  const ids = new Set(runs.flatMap((run) => [...run.request.get("questions").keys()]));
  const pair = (cells) => element("div", { class: "pair" }, ...cells);
  const titles = ["This run", "Previous run"];
  byId("answers").replaceChildren(
    pair(runs.map((run, column) => summary(run, titles[column]))),
    ...[...ids].map((id) => pair(runs.map((run, column) => answerCard(run, id, titles[column])))),
  );
}

function summary({ request, response, milliseconds, modelMilliseconds }, title) {
  const inModel = modelMilliseconds === null ? "" : ` (model: ${thousands(modelMilliseconds)} ms)`;
  return element(
    "div",
    { class: "summary" },
    element("h3", {}, request.has("model") ? `${title}: ${response.model}` : title),
    element(
      "p",
      { class: "hint" },
      `${thousands(response.usage.input_tokens)} tokens, ${thousands(milliseconds)} ms${inModel}`,
    ),
    element("p", { class: "hint excerpt" }, asText(request.get("state"))),
  );
}

function answerCard(run, id, title) {
  const question = run.request.get("questions").get(id);
  if (!question) return element("p", { class: "card hint absent" }, `Not asked in ${title.toLowerCase()}.`);
  const answer = run.response.answers[id];
  const { verdict, options } = read(question, answer);
  const likeliest = Math.max(...options.map((option) => option.probability));
  const chosen = options.find((option) => option.probability === likeliest);
  return element(
    "div",
    { class: "card answer", role: "group", "aria-label": `${title}: ${id}` },
    element("div", { class: "row heading" }, element("h4", {}, id), element("strong", {}, verdict ?? chosen.label)),
    element("p", { class: "hint excerpt" }, asText(question.get("instructions") ?? "")),
    ...options.map((option) => bar(option, option === chosen)),
    element("p", { class: "hint" }, "confidence" in answer ? `confidence ${answer.confidence.toFixed(3)}` : ""),
  );
}

// Options go by the request's order: the parsed response has lost it, for names such as "2".
function read(question, answer) {
  if (answer.type === "noul") {
    const options = [
      { label: "false", probability: 1 - answer.noul },
      { label: "true", probability: answer.noul },
    ];
    return { options };
  }
  const criteria = question.get("criteria");
  if (answer.type === "choice") {
    const options = [...criteria.keys()].map((name) => ({ label: name, probability: answer.probabilities[name] }));
    return { options };
  }
  const options = criteria.map((text, level) => ({
    label: `${level}: ${asText(text)}`,
    probability: answer.probabilities[level],
  }));
  return { verdict: `score ${answer.score.toFixed(2)}`, options };
}

function bar({ label, probability }, isChosen) {
  const fill = element("div");
  fill.style.width = `${100 * probability}%`;
  return element(
    "div",
    { class: isChosen ? "bar chosen" : "bar" },
    element("span", { class: "label" }, label),
    element("span", { class: "number", title: probability }, probability.toFixed(3)),
    element("div", { class: "track" }, fill),
  );
}

const asText = (value) => (typeof value === "string" ? value : write(value, COMPACT_STYLE));
