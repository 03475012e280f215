// The prompts that the model would read, and their token count.

import { byId, element, thousands } from "./dom.js";

export function showPrompts({ input_tokens: tokens, limit, prompts }) {
  const count = `${thousands(tokens)} of ${thousands(limit)} tokens`;
  const isTooLong = tokens > limit;
  show(isTooLong ? `${count}, ${thousands(tokens - limit)} too many` : count, isTooLong, prompts);
}

export function showNoPrompts(cause) {
  show(cause ? `not counted. ${cause}` : "not counted yet", Boolean(cause), []);
}

function show(summary, isError, prompts) {
  byId("tokens").textContent = summary;
  byId("tokens").className = isError ? "error" : "";
  byId("prompts").replaceChildren(...prompts.map((text) => element("pre", { tabindex: 0 }, text)));
}
