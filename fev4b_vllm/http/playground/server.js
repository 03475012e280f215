// Calls to the server, and the page's word on its state. The key lives in this module's variable, and nowhere else.

import { byId } from "./dom.js";

const POLL_MS = 1000;
const STATES = {
  starting: "The model is loading. That can take minutes; you can edit meanwhile.",
  draining: "The server is shutting down.",
};

export class Server {
  isReady = false;
  #key = null;
  #isWaiting = false;
  #onReady;

  constructor(onReady) {
    this.#onReady = onReady;
    byId("key-form").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#takeKey();
    });
  }

  // The reply is {status, document, headers, message}. Its status is 0 if the server is out of reach.
  async post(path, body) {
    const reply = await this.#send(path, body);
    if (reply.status === 401) this.#askForKey();
    else if (reply.status === 0 || reply.status === 503) this.waitUntilReady();
    return reply;
  }

  async waitUntilReady() {
    if (this.#isWaiting) return;
    this.#isWaiting = true;
    this.isReady = false;
    while (!(await this.#check())) await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    this.#isWaiting = false;
  }

  // Whether the waiting is over: the model is ready, or it is up to the user to give a key.
  async #check() {
    const health = await this.#send("health"); // unlike /ready, it doesn't fill the log while the model loads
    if (health.document?.status !== "ready") {
      showStatus(STATES[health.document?.status] ?? health.message, "waiting");
      return false;
    }
    const listing = await this.#send("v1/models");
    if (listing.status === 401) {
      this.#askForKey();
      return true;
    }
    if (listing.status !== 200) {
      showStatus(listing.message, "waiting");
      return false;
    }
    if (byId("key-form").contains(document.activeElement)) byId("run").focus();
    byId("key-form").hidden = true;
    const names = listing.document.models.map((model) => model.name);
    showStatus(names.length > 1 ? `${names.length} models are ready` : `${names[0]} is ready`, "ready");
    this.isReady = true;
    this.#onReady(names);
    return true;
  }

  #askForKey() {
    const wasRefused = this.#key !== null;
    const isFirstAsking = !this.isReady && !wasRefused;
    this.isReady = false;
    this.#key = null;
    showStatus("The server needs a key.", "waiting");
    byId("key-form").hidden = false;
    if (wasRefused) byId("key-error").textContent = "The server refused that key.";
    // Not in the middle of typing, or the rest of a sentence would land in the key's input.
    if (isFirstAsking && document.activeElement === document.body) byId("key").focus();
  }

  #takeKey() {
    const key = byId("key").value.trim();
    const fitsHeader = /^[!-~]+$/.test(key);
    byId("key-error").textContent = fitsHeader ? "" : "A key is printable ASCII without spaces.";
    if (!fitsHeader) return;
    byId("key").value = "";
    this.#key = key;
    this.waitUntilReady();
  }

  async #send(path, body) {
    const headers = this.#key === null ? {} : { authorization: `Bearer ${this.#key}` };
    const post = { method: "POST", body, headers: { ...headers, "content-type": "application/json" } };
    let response;
    try {
      response = await fetch(path, body === undefined ? { headers } : post);
    } catch {
      return { status: 0, message: "The server is out of reach." };
    }
    const parsed = await response.json().catch(() => null); // a proxy's error page isn't JSON
    const message = parsed?.detail?.message ?? `The server's reply (${response.status}) can't be used.`;
    return { status: response.status, document: parsed, headers: response.headers, message };
  }
}

function showStatus(text, kind) {
  if (byId("status").textContent !== text) byId("status").textContent = text; // or a screen reader repeats it
  byId("status").className = kind;
}
