// The choice among the server's models. It shows only where there is one to make.

import { byId, element } from "./dom.js";

// Until the user has chosen, the page goes with the first model. A choice outlives its model: the server then refuses
// the run, where another model would answer unseen.
export function offerModels(models, choice) {
  const options = models.map(({ name }) => element("option", { value: name }, name));
  if (choice !== null && !models.some(({ name }) => name === choice)) {
    options.push(element("option", { value: choice }, `${choice} (not served)`));
  }
  byId("model").replaceChildren(...options);
  if (choice !== null) byId("model").value = choice;
  byId("model").hidden = options.length < 2;
}
