// What a reload keeps: the draft. The browser holds it for this tab only.

import { byId } from "./dom.js";

// Raise the number when a draft's shape changes. The path tells apart servers behind one proxy.
const NAME = `fev4b-draft-1 ${location.pathname}`;

export function storedDraft() {
  try {
    return JSON.parse(sessionStorage.getItem(NAME));
  } catch {
    return null; // the browser's settings forbid storage
  }
}

export function storeDraft(draft) {
  try {
    sessionStorage.removeItem(NAME); // if this draft doesn't fit, an older one mustn't come back in its place
    sessionStorage.setItem(NAME, JSON.stringify(draft));
    byId("not-stored").hidden = true;
  } catch {
    byId("not-stored").hidden = false;
  }
}
