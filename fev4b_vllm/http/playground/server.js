// Calls to the server, and the header's word on its state and its models, both of which can change at any time.

import { byId } from "./dom.js";
import { askForKey, currentKey, hideKeyForm, onKeyGiven } from "./key.js";

const HEALTH_POLL_MS = 2000;
const MODELS_POLL_MS = 10_000; // less often, because the server logs each listing
const CHECK_TIMEOUT_MS = 10_000;
const COUNT_TIMEOUT_MS = 30_000;
const STATES = {
  starting: "The model is loading. That can take minutes; you can edit meanwhile.",
  draining: "The server is shutting down.",
};

export class Server {
  models = null; // those of /v1/models, or null while the server can't be used
  #nextListing = 0;
  #checks = Promise.resolve();
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    onKeyGiven(() => this.#refresh());
    addEventListener("focus", () => this.#refresh());
  }

  async watch() {
    if (!document.hidden) await this.#queueCheck();
    setTimeout(() => this.watch(), HEALTH_POLL_MS);
  }

  // A run has no time limit: on a CPU it can take minutes.
  async decide(body) {
    const reply = await this.#send("v1/systemone", { body, signal: null });
    const identity = reply.headers?.get("x-fev-identity");
    if (!reply.isOk) this.#refresh();
    else if (!this.models?.some((model) => model.identity === identity)) await this.#refresh();
    return { ...reply, identity };
  }

  tokenize(body) {
    return this.#send("v1/tokenize", { body, signal: AbortSignal.timeout(COUNT_TIMEOUT_MS) });
  }

  #refresh() {
    this.#nextListing = 0;
    return this.#queueCheck();
  }

  // One at a time, so that an older reply can't overrule a newer one.
  #queueCheck() {
    this.#checks = this.#checks.then(() => this.#check()).catch(reportError);
    return this.#checks;
  }

  async #check() {
    const health = await this.#send("health"); // unlike /ready, it doesn't fill the log while the model loads
    const state = health.document?.status;
    if (state in STATES) return this.#show(STATES[state], "waiting");
    if (state !== "ready") return this.#show(health.message, "down");
    if (performance.now() < this.#nextListing) return;
    this.#nextListing = performance.now() + MODELS_POLL_MS;
    const listing = await this.#send("v1/models");
    if (listing.status === 401) return;
    const models = listing.document?.models;
    if (!models) return this.#show(listing.message, "down");
    if (models.length) hideKeyForm();
    else byId("key-form").hidden = false; // the user may have another key
    if (!models.length) return this.#show("The server has no model for this key.", "waiting", models);
    this.#show(models.length > 1 ? `${models.length} models are ready` : `${models[0].name} is ready`, "ready", models);
  }

  #show(status, kind, models = null) {
    if (byId("status").textContent !== status) byId("status").textContent = status; // or a screen reader repeats it
    byId("status").className = kind;
    if (models === null) this.#nextListing = 0;
    if (JSON.stringify(models) === JSON.stringify(this.models)) return;
    this.models = models;
    this.#onChange();
  }

  // The reply is {isOk, status, document, headers, message, milliseconds}. Its status is 0 if none came.
  async #send(path, { body, signal = AbortSignal.timeout(CHECK_TIMEOUT_MS) } = {}) {
    const key = currentKey();
    const headers = key === null ? {} : { authorization: `Bearer ${key}` };
    const post = body && { method: "POST", body, headers: { ...headers, "content-type": "application/json" } };
    const started = performance.now();
    let response;
    try {
      response = await fetch(path, { headers, signal, cache: "no-store", ...post });
    } catch {
      const message = signal?.aborted ? "The server doesn't answer." : "The server is out of reach.";
      return { isOk: false, status: 0, message };
    }
    const { status } = response;
    const parsed = await response.json().catch(() => null); // a proxy's error page isn't JSON
    const milliseconds = performance.now() - started;
    const foreign = `The reply (HTTP ${status}) isn't the server's. A proxy may have sent it.`;
    const message = status === 401 ? "The server needs a key." : (parsed?.detail?.message ?? foreign);
    if (status === 401 && key === currentKey()) {
      askForKey();
      this.#show(message, "waiting");
      this.#nextListing = Infinity; // polling without a key would fill the log with refusals
    }
    const isOk = status === 200 && parsed !== null;
    return { isOk, status, document: parsed, headers: response.headers, message, milliseconds };
  }
}
