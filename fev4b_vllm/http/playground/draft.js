// What is being edited, and its way to a request. Each input has a field: {text, isJson}, where no text is null.
// A problem is {at, message}. It is at a field, at a list, or at null for the request as a whole.

import { parse, write } from "./json.js";

export const TYPES = ["noul", "choice", "score"];
export const MAX_OPTIONS = 255;

export function fieldOf(value = null) {
  const isJson = value !== null && typeof value !== "string";
  return { text: isJson ? write(value) : value, isJson };
}

export const newOption = (name, description) => ({ name: fieldOf(name), description: fieldOf(description) });

// It holds the criteria of all three types, so that trying another type loses nothing.
export function newQuestion(id, type) {
  return {
    key: Math.random(), // pairs its answers across runs, where an id can be renamed or used again
    id: fieldOf(id),
    type,
    instructions: fieldOf(),
    meanings: { true: fieldOf(), false: fieldOf() },
    options: [newOption(), newOption()],
    levels: [fieldOf(), fieldOf()],
  };
}

export function unusedId(questions) {
  let number = questions.length + 1;
  while (questions.some((question) => question.id.text === `question_${number}`)) number++;
  return `question_${number}`;
}

// A file has only ids to tell which of its questions are new versions of ours. An id from `unusedId` tells nothing.
export function inheritKeys(questions, earlier) {
  for (const question of questions.filter(({ id }) => !/^question_\d+$/.test(id.text))) {
    question.key = earlier.find(({ id }) => id.text === question.id.text)?.key ?? question.key;
  }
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

  function checkCount(list, type, word, least) {
    const excess = list.length - MAX_OPTIONS;
    const tooFew = `A ${type} needs at least ${least} ${word}${least > 1 ? "s" : ""}.`;
    const tooMany = `A ${type} takes at most ${MAX_OPTIONS} ${word}s. Remove ${excess}.`;
    if (list.length < least || excess > 0) problems.push({ at: list, message: excess > 0 ? tooMany : tooFew });
  }

  function criteria(question) {
    if (question.type === "score") {
      checkCount(question.levels, "score", "level", 2);
      return question.levels.map(level);
    }
    if (question.type === "choice") {
      checkCount(question.options, "choice", "option", 1);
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
  if (!pairs.length) problems.push({ at: draft.questions, message: "Add a question." });
  return { request: new Map(Object.entries({ model, state, questions })), problems };
}

const withoutNulls = (members) => new Map(Object.entries(members).filter(([, value]) => value !== null));

// Where a `loc` of the server's 422 lies in the draft.
export function locate(draft, [, part, id, member, key, within]) {
  if (part === "state") return draft.state;
  if (part !== "questions") return null;
  const question = draft.questions.find((each) => each.id.text === id);
  if (!question) return draft.questions;
  if (member === "instructions") return question.instructions;
  if (member !== "criteria") return question.id;
  if (question.type === "noul") return question.meanings[key] ?? question.id;
  if (question.type === "score") return question.levels[key] ?? question.levels;
  const option = question.options.find((each) => each.name.text === key);
  return option?.[within === "[key]" ? "name" : "description"] ?? question.options;
}
