// The two kinds of input. Each function writes what the user types into the input's field.

import { element } from "./dom.js";
import { spelled, tidy } from "./names.js";

// A field of JSON goes back to text when it is emptied, unless it `keepsFormat`.
export function textInput(input, field, keepsFormat) {
  const showFormat = () => input.parentElement.classList.toggle("json", field.isJson);
  showFormat();
  input.addEventListener("input", () => {
    field.text = input.value || null;
    if (field.text === null && !keepsFormat) field.isJson = false;
    showFormat();
  });
}

// An id or an option's name. It has one line, and is in a textarea only so that a long one wraps.
export function nameInput(input, field) {
  if (field.text && field.text !== tidy(field.text)) {
    showUntilEdit(input, `This has hidden characters: ${spelled(field.text)}. An edit removes them.`);
  }
  input.addEventListener("beforeinput", (event) => {
    if (event.inputType === "insertLineBreak" || event.inputType === "insertParagraph") event.preventDefault();
  });
  input.addEventListener("input", () => (field.text = tidy(input.value) || null));
  // Not sooner, or a space between two words couldn't be typed.
  input.addEventListener("change", () => (input.value = field.text ?? ""));
}

// Unlike a problem's line, it outlasts the next token count.
export function showUntilEdit(input, message) {
  const warning = element("p", { class: "warning", role: "status" }, message);
  input.parentElement.querySelector(".warning")?.remove();
  input.after(warning);
  input.addEventListener("input", () => warning.remove(), { once: true });
}
