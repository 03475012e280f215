// A list that is pasted into a choice or a score gives one option or level for each line.

import { fieldOf, MAX_OPTIONS, newOption } from "./draft.js";
import { tidy } from "./names.js";
import { swapItems } from "./undo.js";

const isOption = (item) => "name" in item;
const isBlank = (item) => !(isOption(item) ? item.name.text || item.description.text : item.text);

// Spreadsheets put a tab between two columns.
function optionOf(line) {
  const [name, ...rest] = line.split("\t");
  return newOption(tidy(name) || null, rest.join(" ").trim() || null);
}

// For a paste into the first input of `item`: {swap, coming} or {refusal}, or null if it is ordinary text.
export function pastedLines({ clipboardData, target }, list, item) {
  const lines = clipboardData
    .getData("text/plain")
    .split(/[\r\n]/)
    .filter((line) => line.trim());
  const replacesAll = target.selectionEnd - target.selectionStart === target.value.length;
  // A level's description may have several lines of its own, and a name never has.
  const isList = isOption(item) ? lines.length > 1 || /\S\t+\S/.test(lines[0]) : lines.length > 1 && replacesAll;
  if (!isList) return null;
  if (lines.length > MAX_OPTIONS) return { refusal: `That is ${lines.length} lines, and the limit is ${MAX_OPTIONS}.` };

  const coming = lines.map((line) => (isOption(item) ? optionOf(line) : fieldOf(line.trim())));
  const leaving = list.filter((each) => isBlank(each) || (each === item && replacesAll));
  const index = list.slice(0, list.indexOf(item) + 1).filter((each) => !leaving.includes(each)).length;
  return { swap: swapItems(list, index, leaving, coming), coming };
}
