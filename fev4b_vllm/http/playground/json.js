// JSON that keeps what the model would see. JavaScript's own puts keys such as "2" first, turns 1.0 into 1, rounds long
// integers and drops a repeated key. Each of those changes the prompt. Here an object is a Map, and a number its text.

class NumberText {
  constructor(text) {
    this.text = text;
  }
}

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[[\]{}]|[^\s,:[\]{}"]+/gs;

export function parse(text) {
  JSON.parse(text); // for its errors. What follows can then pass over commas and colons
  const tokens = text.match(TOKEN).values();
  const next = () => tokens.next().value;

  function value(token) {
    if (token === "[") return array();
    if (token === "{") return object();
    return /^[-\d]/.test(token) ? new NumberText(token) : JSON.parse(token);
  }

  function array() {
    const items = [];
    for (let token = next(); token !== "]"; token = next()) items.push(value(token));
    return items;
  }

  function object() {
    const members = new Map();
    for (let token = next(); token !== "}"; token = next()) {
      const key = JSON.parse(token);
      if (members.has(key)) throw new SyntaxError(`The key ${token} is repeated`);
      members.set(key, value(next()));
    }
    return members;
  }

  return value(next());
}

export const JSON_STYLE = { step: "  ", words: { true: "true", false: "false", null: "null" } };
export const PYTHON_STYLE = { step: "    ", words: { true: "True", false: "False", null: "None" } };
export const COMPACT_STYLE = { ...JSON_STYLE, step: "" };

export function write(value, style = JSON_STYLE, margin = "") {
  if (typeof value === "string") return JSON.stringify(value);
  if (value instanceof NumberText) return value.text;
  if (value === null || typeof value === "boolean") return style.words[value];

  const inner = margin + style.step;
  const enclose = (open, items, close) =>
    items.length && style.step
      ? `${open}\n${inner}${items.join(`,\n${inner}`)}\n${margin}${close}`
      : open + items.join(",") + close;
  if (Array.isArray(value)) {
    const items = value.map((item) => write(item, style, inner));
    return enclose("[", items, "]");
  }
  const colon = style.step ? ": " : ":";
  const members = [...value].map(([key, member]) => JSON.stringify(key) + colon + write(member, style, inner));
  return enclose("{", members, "}");
}

export const asText = (value) => (typeof value === "string" ? value : write(value, COMPACT_STYLE));
