// The inputs for a draft, and the problems shown at them.

import { byId, element } from "./dom.js";
import { fieldOf, inheritKeys, newOption, newQuestion, TYPES, unusedId } from "./draft.js";
import { nameInput, showUntilEdit, textInput } from "./inputs.js";
import { pastedLines } from "./pasted-lines.js";
import { History, swapItems, swapMembers } from "./undo.js";

const UNWORDED = "The model never sees a question's id. Write the question here.";

export class Editor {
  #places = new Map(); // by field or list: its input, and the line for its problem
  #controls = new Map(); // by item of a list: its buttons and inputs, to give one of them the focus
  #history = new History(() => this.#changed());
  #onChange;

  constructor(draft, onChange) {
    this.draft = draft;
    this.#onChange = onChange;
    for (const button of byId("add").children) button.addEventListener("click", () => this.#add(button.value));
    for (const id of ["state-is-text", "state-is-json"]) byId(id).addEventListener("change", () => this.#switchState());
    this.#render();
  }

  replace(parts, notice) {
    inheritKeys(parts.questions, this.draft.questions);
    this.#history.take(swapMembers(this.draft, parts), notice);
  }

  showProblems(problems) {
    for (const [at, { input, line }] of this.#places) {
      const messages = problems.filter((problem) => problem.at === at).map((problem) => problem.message);
      line.textContent = messages.join(" ");
      input.setAttribute("aria-invalid", messages.length > 0);
    }
  }

  focusOn(at) {
    const place = this.#places.get(at);
    place?.input.focus();
    place?.line.scrollIntoView({ block: "nearest" });
  }

  #changed() {
    this.#render();
    this.#onChange();
  }

  #switchState() {
    this.draft.state.isJson = byId("state-is-json").checked;
    this.#changed();
  }

  #add(type) {
    const question = newQuestion(unusedId(this.draft.questions), type);
    this.#append(this.draft.questions, question, question.id);
  }

  #append(list, item, firstField) {
    list.push(item);
    this.#changed();
    this.focusOn(firstField);
  }

  #render() {
    this.#places.clear();
    this.#controls.clear();
    const { state, questions } = this.draft;
    byId(state.isJson ? "state-is-json" : "state-is-text").checked = true;
    byId("state").replaceChildren(this.#input(state, "State", "What the questions are about", { keepsFormat: true }));
    byId("questions").replaceChildren(
      ...questions.map((question, index) => this.#question(question, index)),
      this.#problemLine(questions, byId("add").firstElementChild),
    );
  }

  #question(question, index) {
    const name = `question ${index + 1}`;
    const type = element("select", { "aria-label": "Type" }, ...TYPES.map((each) => element("option", {}, each)));
    type.value = question.type;
    type.addEventListener("change", () => {
      question.type = type.value;
      this.#changed();
      this.#controls.get(question).type.focus();
    });

    const id = this.#input(question.id, "Id", "id", { kind: nameInput });
    const buttons = this.#listButtons(this.draft.questions, index, name, () => byId("add").firstElementChild);
    this.#controls.get(question).type = type;
    const instructions = this.#input(question.instructions, "Instructions", "The question, in words");
    const hint = element("p", { class: "warning", role: "status" });
    const updateHint = () => {
      const wording = [question.instructions, ...Object.values(question.meanings)];
      const isUnworded = question.type === "noul" && !wording.some((field) => field.text?.trim());
      hint.textContent = isUnworded ? UNWORDED : "";
    };
    updateHint();
    return element(
      "div",
      { class: "card question", role: "group", "aria-label": name, input: updateHint },
      element("div", { class: "line" }, id, type, buttons),
      instructions,
      hint,
      ...this.#criteria(question),
    );
  }

  #criteria(question) {
    if (question.type === "noul") {
      return Object.entries(question.meanings).map(([answer, field]) => {
        const input = this.#input(field, `Meaning of ${answer}`, "What it means (optional)");
        return element("div", { class: "line" }, element("span", { class: "tag" }, answer), input);
      });
    }
    const isChoice = question.type === "choice";
    const [list, word] = isChoice ? [question.options, "option"] : [question.levels, "level"];
    const addItem = () => {
      const item = isChoice ? newOption() : fieldOf();
      this.#append(list, item, isChoice ? item.name : item);
    };
    const add = element("button", { class: "quiet", click: addItem }, `Add ${word}`);
    this.#controls.set(list, { add });
    const lines = list.map((item, index) => {
      // Levels count from 0, as in the answer.
      const name = `${word} ${isChoice ? index + 1 : index}`;
      const inputs = isChoice ? this.#option(item, name) : this.#level(item, name, index);
      inputs[isChoice ? 0 : 1].addEventListener("paste", (event) => this.#paste(event, list, item, word));
      const buttons = this.#listButtons(list, index, name, () => this.#controls.get(list).add);
      return element("div", { class: `line ${word}` }, ...inputs, buttons);
    });
    return [...lines, add, this.#problemLine(list, add)];
  }

  #paste(event, list, item, word) {
    const pasted = pastedLines(event, list, item);
    if (!pasted) return;
    event.preventDefault();
    if (pasted.refusal) return showUntilEdit(event.target, pasted.refusal);
    const { swap, coming } = pasted;
    this.#history.take(swap, `Pasted ${coming.length} ${word}${coming.length > 1 ? "s" : ""}.`);
    this.focusOn(coming[0].name ?? coming[0]);
  }

  #option(option, name) {
    return [
      this.#input(option.name, `Name of ${name}`, "name", { kind: nameInput }),
      this.#input(option.description, `Description of ${name}`, "Description (optional)"),
    ];
  }

  #level(level, name, index) {
    const input = this.#input(level, `Description of ${name}`, index ? "A higher level" : "The lowest level");
    return [element("span", { class: "tag" }, index), input];
  }

  #listButtons(list, index, name, addButton) {
    const item = list[index];
    const mover = (direction, sign, to) => {
      const canMove = to in list;
      const move = () => {
        if (!canMove) return;
        [list[index], list[to]] = [list[to], item];
        this.#changed();
        this.#controls.get(item)[direction].focus();
      };
      // Not `disabled`, which would drop the keyboard's focus at the end of the list.
      return iconButton(sign, `Move ${name} ${direction}`, { "aria-disabled": !canMove, click: move });
    };
    const remove = () => {
      this.#history.take(swapItems(list, index, [item], []), `Removed ${name}.`);
      (index in list ? this.#controls.get(list[index]).remove : addButton()).focus();
    };
    const buttons = {
      up: mover("up", "↑", index - 1),
      down: mover("down", "↓", index + 1),
      remove: iconButton("×", `Remove ${name}`, { click: remove }),
    };
    this.#controls.set(item, buttons);
    return element("div", { class: "buttons" }, ...Object.values(buttons));
  }

  #input(field, label, placeholder, { kind = textInput, keepsFormat = false } = {}) {
    const input = element("textarea", { "aria-label": label, placeholder, rows: 1, autocomplete: "off" });
    const wrapper = element("div", { class: "field" }, input, this.#problemLine(field, input));
    // The field changes only when the user types, so that a loaded text keeps even its carriage returns.
    input.value = field.text ?? "";
    kind(input, field, keepsFormat);
    input.addEventListener("input", this.#onChange);
    return wrapper;
  }

  #problemLine(at, input) {
    const line = element("p", { class: "error", id: `problem-${this.#places.size}` });
    input.setAttribute("aria-describedby", line.id);
    this.#places.set(at, { input, line });
    return line;
  }
}

const iconButton = (sign, label, attributes) =>
  element("button", { class: "icon", "aria-label": label, title: label, ...attributes }, sign);
