// Undo and Redo, for the steps that take something away.
// A step is a `swap`: a function that makes a change, and takes it back when called again. It touches only what the
// step took away or brought, so whatever the user has typed since then stays.

import { byId } from "./dom.js";

export class History {
  #done = [];
  #undone = [];
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    byId("undo").addEventListener("click", () => this.#turn(this.#done, this.#undone, "redo"));
    byId("redo").addEventListener("click", () => this.#turn(this.#undone, this.#done, "undo"));
    byId("dismiss").addEventListener("click", () => {
      this.#done = [];
      this.#undone = [];
      this.#show();
    });
  }

  take(swap, notice) {
    this.#undone = [{ swap, notice }];
    this.#turn(this.#undone, this.#done);
  }

  #turn(from, to, opposite) {
    const step = from.pop();
    step.swap();
    to.push(step);
    this.#show();
    this.#onChange();
    if (opposite && !from.length) byId(opposite).focus(); // the pressed button is hidden now
  }

  #show() {
    byId("notice-text").textContent = this.#done.at(-1)?.notice ?? (this.#undone.length ? "Undone." : "");
    byId("undo").hidden = !this.#done.length;
    byId("redo").hidden = !this.#undone.length;
    byId("dismiss").hidden = !this.#done.length && !this.#undone.length;
  }
}

export const swapMembers = (target, members) => () => {
  for (const name of Object.keys(members)) [target[name], members[name]] = [members[name], target[name]];
};

export const swapItems = (list, index, leaving, coming) => () => {
  const staying = list.filter((item) => !leaving.includes(item));
  list.splice(0, list.length, ...staying.slice(0, index), ...coming, ...staying.slice(index));
  [leaving, coming] = [coming, leaving];
};
