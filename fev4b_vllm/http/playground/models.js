// The choice among the server's models. It shows only where there is one to make.

import { byId, element } from "./dom.js";

export function offerModels(names) {
  const chosen = chosenModel();
  // A choice outlives its model, after a restart. The server then refuses it, where another model would answer unseen.
  const options = [...new Set(chosen === null ? names : [...names, chosen])];
  byId("model").replaceChildren(...options.map((name) => element("option", { value: name }, name)));
  byId("model").value = chosen ?? names[0];
  byId("model").hidden = options.length < 2;
}

export const chosenModel = () => (byId("model").hidden ? null : byId("model").value);
