// The form that asks for the API key. The key lives in this module's variable, and nowhere else.

import { byId } from "./dom.js";

let key = null;

export const currentKey = () => key;

export function onKeyGiven(listener) {
  byId("key-form").addEventListener("submit", (event) => {
    event.preventDefault();
    const typed = byId("key").value.trim();
    const fitsHeader = /^[!-~]+$/.test(typed);
    byId("key-error").textContent = fitsHeader ? "" : "A key is printable ASCII without spaces.";
    if (!fitsHeader) return;
    byId("key").value = "";
    key = typed;
    listener();
  });
}

export function askForKey() {
  if (key !== null) byId("key-error").textContent = "The server refused that key.";
  key = null;
  byId("key-form").hidden = false;
  // Not in the middle of typing, or the rest of a sentence would land in the key's input.
  if (document.activeElement === document.body) byId("key").focus();
}

export function hideKeyForm() {
  if (byId("key-form").contains(document.activeElement)) byId("run").focus();
  byId("key-form").hidden = true;
}
