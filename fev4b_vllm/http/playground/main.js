// What happens on an edit, a run and each button.

import { showRuns } from "./answers.js";
import { byId, element } from "./dom.js";
import { locate, toRequest } from "./draft.js";
import { Editor } from "./editor.js";
import { exampleDraft, EXAMPLES } from "./examples.js";
import { COMPACT_STYLE, write } from "./json.js";
import { offerModels } from "./models.js";
import { showNoPrompts, showPrompts } from "./prompt.js";
import { loadQuestions, saveQuestions } from "./questions-file.js";
import { Server } from "./server.js";
import { copySnippet, hideSnippet } from "./snippets.js";
import { storedDraft, storeDraft } from "./storage.js";

const TYPING_PAUSE_MS = 250;

const draft = storedDraft() ?? { model: null, ...exampleDraft(Object.keys(EXAMPLES)[0]) };
const editor = new Editor(draft, edited);
const server = new Server(serverChanged);

let version = 0; // of the draft and the server: a reply to an earlier one says nothing about this one
let pause;
let runs = []; // the last two that were answered, the latest first
let isRunning = false;
let hasFailed = false;

// A request always names its model, since a key may be barred from the server's default.
const modelName = () => draft.model ?? server.models?.[0]?.name ?? "auto";
const listedIdentity = (name) => server.models?.find((model) => model.name === name)?.identity;
const compact = (value) => write(value, COMPACT_STYLE);
const contentOf = (request) => compact([request.get("state"), request.get("questions")]);

function serverChanged() {
  version++;
  if (server.models) offerModels(server.models, draft.model);
  showRunStatus();
  countTokens();
}

function edited() {
  version++;
  storeDraft(draft);
  hideSnippet();
  byId("file-error").textContent = "";
  byId("tokens").classList.add("outdated");
  showRunStatus();
  clearTimeout(pause);
  pause = setTimeout(countTokens, TYPING_PAUSE_MS);
}

function problemsOf({ isOk, status, document, message }) {
  if (isOk) return [];
  if (status !== 422 || !Array.isArray(document?.detail)) return [{ at: null, message }];
  return document.detail.map(({ loc, msg }) => ({ at: locate(draft, loc), message: `${msg}.` }));
}

// For a button. If there is a problem, it leads the user to the first.
function isSound(problems) {
  if (!problems.length) return true;
  editor.showProblems(problems);
  editor.focusOn(problems[0].at);
  return false;
}

function soundRequest() {
  const { request, problems } = toRequest(draft, modelName());
  return isSound(problems) ? request : null;
}

// It leaves the line for a run's error alone.
async function countTokens() {
  const asOf = version;
  const { request, problems } = toRequest(draft, modelName());
  const reply = !problems.length && server.models?.length ? await server.tokenize(compact(request)) : null;
  if (asOf !== version) return;
  const found = reply ? problemsOf(reply) : problems;
  editor.showProblems(found);
  if (reply?.isOk) showPrompts(reply.document);
  else showNoPrompts(found.find((problem) => problem.at === null)?.message);
}

async function run() {
  const request = !isRunning && soundRequest();
  if (!request) return;
  const asOf = version;
  const ids = new Map(draft.questions.map((question) => [question.key, question.id.text]));
  hideSnippet();
  byId("error").textContent = "";
  setRunning(true);
  const reply = await server.decide(compact(request));
  hasFailed = !reply.isOk;
  if (reply.isOk) remember(request, ids, reply);
  showRuns(runs, hasFailed);
  setRunning(false);
  if (hasFailed) showFailure(reply, asOf === version);
}

function remember(request, ids, { document: response, headers, identity, milliseconds }) {
  const inference = /inference;dur=([\d.]+)/.exec(headers.get("server-timing"));
  const modelMilliseconds = inference && Number(inference[1]);
  identity ??= listedIdentity(response.model); // a proxy may drop the header
  const content = contentOf(request);
  // Asking the same model the same again keeps the comparison.
  const isRepeat = runs[0]?.content === content && runs[0].identity === identity;
  const latest = { request, content, ids, response, identity, milliseconds, modelMilliseconds };
  runs = [latest, runs[isRepeat ? 1 : 0]].filter(Boolean);
}

function showFailure(reply, isAboutThisDraft) {
  const problems = problemsOf(reply);
  byId("error").textContent = `The run failed. ${[...new Set(problems.map(({ message }) => message))].join(" ")}`;
  const inEditor = isAboutThisDraft ? problems.filter((problem) => problem.at !== null) : [];
  if (reply.status === 401) byId("key").focus();
  else if (isSound(inEditor)) byId("error").scrollIntoView({ block: "nearest" });
}

function setRunning(running) {
  isRunning = running;
  byId("run").setAttribute("aria-disabled", running);
  showRunStatus();
}

function showRunStatus() {
  const [text, isWarning] = runStatus();
  byId("run-status").textContent = text;
  byId("run-status").className = isWarning ? "warning" : "hint";
}

function runStatus() {
  const [latest] = runs;
  if (isRunning) return ["Running…"];
  if (!latest) return ["Run the request to see them."];
  if (hasFailed) return ["The run failed. These answers are older.", true];
  if (!server.models) return ["These answers may be out of date.", true];
  if (latest.identity !== listedIdentity(modelName())) return ["The model has changed since this run.", true];
  const { request, problems } = toRequest(draft, modelName());
  return problems.length || latest.content !== contentOf(request) ? ["Edited since this run.", true] : ["Up to date."];
}

async function load() {
  const [file] = byId("file").files;
  try {
    editor.replace({ questions: await loadQuestions(file) }, `Loaded ${file.name}.`);
  } catch (error) {
    byId("file-error").textContent = `Can't load ${file.name}. ${error.message}`;
  }
  byId("file").value = ""; // or the same file couldn't be chosen again
}

// The server checks questions with the same code as `batch`. If it is away, saving the user's work comes first.
async function save() {
  const { request, problems } = toRequest({ ...draft, state: { text: "" } }, server.models?.[0]?.name ?? "auto");
  if (!isSound(problems)) return;
  const reply = await server.tokenize(compact(request));
  if (!isSound(problemsOf(reply).filter((problem) => problem.at !== null))) return;
  saveQuestions(request.get("questions"));
  const unchecked = `Saved, but the server couldn't check the questions. ${problemsOf(reply)[0]?.message}`;
  byId("file-error").textContent = reply.isOk ? "" : unchecked;
}

for (const name of Object.keys(EXAMPLES)) {
  const start = () => editor.replace(exampleDraft(name), `Started from “${name}”.`);
  byId("examples").append(element("button", { click: start }, name));
}
for (const button of byId("copy").children) {
  button.addEventListener("click", () => {
    const request = soundRequest();
    if (request) copySnippet(button.value, request);
  });
}
byId("run").addEventListener("click", run);
byId("model").addEventListener("change", () => {
  draft.model = byId("model").value;
  edited();
});
byId("save").addEventListener("click", save);
byId("load").addEventListener("click", () => byId("file").click());
byId("file").addEventListener("change", load);
document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    run();
  }
});
server.watch();
