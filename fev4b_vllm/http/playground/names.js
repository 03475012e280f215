// Ids and options' names. Two that look the same must be the same, or one of them takes the other's probability.

export const tidy = (name) =>
  name
    .replace(/[\u00ad\u200b\u2060\ufeff]/g, "")
    .replace(/[\s\p{Cc}]+/gu, " ")
    .trim()
    .normalize();

const escaped = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;

// A name from a file stays as it is, so the page spells out what it hides.
export const spelled = (name) => (name === tidy(name) ? name : JSON.stringify(name).replace(/[^ -~]/g, escaped));
