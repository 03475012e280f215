// What is being edited, and its way to a request. Each input has a field: {text, isJson}, where no text is null.
// A problem is {at, message}. It is at a field, at a question, or at null for the request as a whole.

import { parse, write } from "./json.js";

export const TYPES = ["noul", "choice", "score"];

export function fieldOf(value = null) {
  const isJson = value !== null && typeof value !== "string";
  return { text: isJson ? write(value) : value, isJson };
}

export const newOption = (name, description) => ({ name: fieldOf(name), description: fieldOf(description) });

// It holds the criteria of all three types, so that trying another type loses nothing.
export function newQuestion(id, type) {
  return {
    id: fieldOf(id),
    type,
    instructions: fieldOf(),
    meanings: { true: fieldOf(), false: fieldOf() },
    options: [newOption(), newOption()],
    levels: [fieldOf(), fieldOf()],
  };
}

export function toRequest(draft, model) {
  const problems = [];

  function valueOf(field) {
    if (!field.isJson) return field.text;
    try {
      return parse(field.text ?? "");
    } catch (error) {
      problems.push({ at: field, message: `Not valid JSON. ${error.message}` });
      return null;
    }
  }

  function byName(pairs, word) {
    const named = new Map();
    for (const [field, value] of pairs) {
      if (!field.text) problems.push({ at: field, message: `Give it ${word}.` });
      else if (named.has(field.text)) problems.push({ at: field, message: "An earlier one is called the same." });
      else named.set(field.text, value);
    }
    return named;
  }

  function level(field) {
    if (field.text === null) problems.push({ at: field, message: "Describe this level." });
    return valueOf(field);
  }

  function criteria(question) {
    if (question.type === "score") return question.levels.map(level);
    if (question.type === "choice") {
      const options = question.options.map((option) => [option.name, valueOf(option.description)]);
      return byName(options, "a name");
    }
    const meanings = withoutNulls({ true: valueOf(question.meanings.true), false: valueOf(question.meanings.false) });
    return meanings.size ? meanings : null;
  }

  const state = draft.state.isJson ? valueOf(draft.state) : (draft.state.text ?? "");
  const pairs = draft.questions.map((question) => [
    question.id,
    withoutNulls({ type: question.type, instructions: valueOf(question.instructions), criteria: criteria(question) }),
  ]);
  const questions = byName(pairs, "an id");
  if (!pairs.length) problems.push({ at: null, message: "Add a question." });
  const chosen = model === null ? {} : { model };
  return { request: new Map(Object.entries({ ...chosen, state, questions })), problems };
}

const withoutNulls = (members) => new Map(Object.entries(members).filter(([, value]) => value !== null));

// Where a `loc` of the server's 422 lies in the draft.
export function locate(draft, [, part, id, member, key, within]) {
  if (part === "state") return draft.state;
  const question = part === "questions" && draft.questions.find((each) => each.id.text === id);
  if (!question) return null;
  if (member === "instructions") return question.instructions;
  if (member !== "criteria" || key === undefined) return question;
  if (question.type === "noul") return question.meanings[key] ?? question;
  if (question.type === "score") return question.levels[key] ?? question;
  const option = question.options.find((each) => each.name.text === key);
  return option?.[within === "[key]" ? "name" : "description"] ?? question;
}
