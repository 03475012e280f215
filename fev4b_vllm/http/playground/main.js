// What happens on an edit, a run and each button.

import { showRuns } from "./answers.js";
import { byId, element, thousands } from "./dom.js";
import { locate, toRequest } from "./draft.js";
import { Editor } from "./editor.js";
import { exampleDraft, EXAMPLES } from "./examples.js";
import { COMPACT_STYLE, write } from "./json.js";
import { chosenModel, offerModels } from "./models.js";
import { loadQuestions, saveQuestions } from "./questions-file.js";
import { Server } from "./server.js";
import { copySnippet, hideSnippet } from "./snippets.js";

const TYPING_PAUSE_MS = 250;

const editor = new Editor(exampleDraft(Object.keys(EXAMPLES)[0]), edited);
const server = new Server(serverIsReady);

let edits = 0; // a reply to an earlier draft says nothing about this one
let pause;
let isRunning = false;
let latest = null;
let previous = null;

function serverIsReady(modelNames) {
  offerModels(modelNames);
  countTokens();
}

function edited() {
  edits++;
  hideSnippet();
  byId("file-error").textContent = "";
  byId("tokens").classList.add("outdated");
  if (!isRunning) showRunStatus();
  clearTimeout(pause);
  pause = setTimeout(countTokens, TYPING_PAUSE_MS);
}

function showProblems(problems) {
  editor.showProblems(problems);
  const general = problems.filter((problem) => problem.at === null);
  byId("error").textContent = general.map((problem) => problem.message).join(" ");
}

function problemsOf({ status, document, message }) {
  if (status !== 422 || !Array.isArray(document?.detail)) return [{ at: null, message }];
  return document.detail.map(({ loc, msg }) => ({ at: locate(editor.draft, loc), message: `${msg}.` }));
}

// For a button. With a problem that `matters`, it leads the user there, and gives null.
function soundRequest(matters = () => true) {
  const { request, problems } = toRequest(editor.draft, chosenModel());
  const first = problems.find(matters);
  if (!first) return request;
  showProblems(problems);
  editor.focusOn(first.at);
  return null;
}

async function countTokens() {
  const asOf = edits;
  const { request, problems } = toRequest(editor.draft, chosenModel());
  if (problems.length || !server.isReady) {
    showProblems(problems);
    showPrompts(null);
    return;
  }
  const reply = await server.post("v1/tokenize", write(request, COMPACT_STYLE));
  if (asOf !== edits) return;
  showProblems(reply.status === 200 ? [] : problemsOf(reply));
  showPrompts(reply.status === 200 ? reply.document : null);
}

function showPrompts(counted) {
  const excess = counted ? counted.input_tokens - counted.limit : 0;
  const count = counted && `${thousands(counted.input_tokens)} of ${thousands(counted.limit)} tokens`;
  byId("tokens").textContent = excess > 0 ? `${count}, ${thousands(excess)} too many` : (count ?? "not counted yet");
  byId("tokens").className = excess > 0 ? "error" : "";
  const prompts = counted?.prompts ?? [];
  byId("prompts").replaceChildren(...prompts.map((text) => element("pre", { tabindex: 0 }, text)));
}

async function run() {
  const request = !isRunning && soundRequest();
  if (!request) return;
  const asOf = edits;
  const body = write(request, COMPACT_STYLE);
  hideSnippet();
  setRunning(true);
  const started = performance.now();
  const reply = await server.post("v1/systemone", body);
  const milliseconds = performance.now() - started;

  if (reply.status === 200 && reply.document) {
    // Running the same request again keeps the comparison.
    if (latest && latest.body !== body) previous = latest;
    const inference = /inference;dur=([\d.]+)/.exec(reply.headers.get("server-timing"));
    const modelMilliseconds = inference && Number(inference[1]);
    latest = { body, request, response: reply.document, milliseconds, modelMilliseconds };
    showRuns(latest, previous);
    if (asOf === edits) showProblems([]);
  } else if (asOf === edits || reply.status !== 422) {
    const problems = problemsOf(reply);
    showProblems(problems);
    editor.focusOn(reply.status === 422 ? problems[0].at : null);
  }
  setRunning(false);
}

function setRunning(running) {
  isRunning = running;
  byId("run").setAttribute("aria-disabled", running);
  showRunStatus();
}

function showRunStatus() {
  const { request, problems } = toRequest(editor.draft, chosenModel());
  const isCurrent = !problems.length && latest?.body === write(request, COMPACT_STYLE);
  const outdated = latest ? "Edited since this run." : "Run the request to see them.";
  byId("run-status").textContent = isRunning ? "Running…" : isCurrent ? "Up to date." : outdated;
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

function save() {
  const request = soundRequest((problem) => problem.at !== editor.draft.state);
  if (request) saveQuestions(request.get("questions"));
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
byId("model").addEventListener("change", edited);
byId("save").addEventListener("click", save);
byId("load").addEventListener("click", () => byId("file").click());
byId("file").addEventListener("change", load);
document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    run();
  }
});
server.waitUntilReady();
