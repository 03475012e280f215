// One question's answer as options with probabilities, and the rows on which two runs show theirs.

import { asText } from "./json.js";
import { spelled } from "./names.js";

const TOP_FEW = 4;

// `options` maps a row's name to {label, wording, probability}. It goes by the request's order: the parsed response has
// lost that, for names such as "2".
export function distribution(question, answer) {
  const options = new Map(optionsOf(question.get("criteria"), answer));
  const [likeliest] = byProbability(options);
  const verdict = answer.type === "score" ? `score ${answer.score.toFixed(2)}` : options.get(likeliest).label;
  return { type: answer.type, options, likeliest, verdict, confidence: answer.confidence };
}

function optionsOf(criteria, answer) {
  const named = (name, probability) => {
    const wording = asText(criteria?.get(name) ?? "");
    return [name, { label: spelled(name), wording, probability }];
  };
  if (answer.type === "noul") return [named("false", 1 - answer.noul), named("true", answer.noul)];
  if (answer.type === "choice") return [...criteria.keys()].map((name) => named(name, answer.probabilities[name]));
  return criteria.map((text, level) => [
    level,
    { label: `${level}: ${asText(text)}`, probability: answer.probabilities[level] },
  ]);
}

const byProbability = (options) =>
  [...options.keys()].sort((one, other) => options.get(other).probability - options.get(one).probability);

// The names of `all` rows, and of the `few` to show at first. The first distribution decides their order.
export function sharedRows(distributions) {
  const union = (namesOf) => [...new Set(distributions.flatMap(({ options }) => [...namesOf(options)]))];
  const asAsked = union((options) => options.keys());
  if (asAsked.length <= 2 * TOP_FEW) return { all: asAsked, few: asAsked };
  const few = union((options) => byProbability(options).slice(0, TOP_FEW));
  return { all: distributions[0].type === "score" ? asAsked : union(byProbability), few };
}
