// Finds ops by name, however it is spelt, and by description or backend.

import {OPS} from "data";

// Words in common use, and how the ops' names put them.
const SYNONYMS = [
  [/attention|\b(gqa|mha|mqa)\b/g, "attn"],
  [/normali[sz]ation/g, "norm"],
  [/\bgemm\b/g, "matmul"],
  [/\bgdn\b|gated.?delta.?net/g, "gated delta rule"],
  [/\bflce\b/g, "linear cross entropy"],
];

function wordsOf(text) {
  const plain = SYNONYMS.reduce((left, [from, to]) => left.replace(from, to), text.toLowerCase());
  return plain.match(/[\p{L}\p{N}]+/gu) ?? [];
}

const initials = (text) => wordsOf(text).reduce((letters, word) => letters + word[0], "");

/** The ops that match, best first. */
export function search(query) {
  const words = wordsOf(query);
  if (!words.length) return [];
  const joined = words.join("");
  const hasAll = (...texts) => {
    const own = wordsOf(texts.join(" "));
    return words.every((word) => own.some((other) => other.startsWith(word)));
  };
  const matches = OPS.map((op) => {
    const name = wordsOf(op.name).join("");
    const isInQuery = name.length > 3 && joined.includes(name); // as in LlamaRMSNorm
    const rank = [
      name === joined,
      name.startsWith(joined),
      initials(op.name) === joined,
      name.includes(joined),
      joined.length > 2 && initials(op.summary).startsWith(joined), // as in sdpa
      isInQuery,
      hasAll(op.name, op.summary),
      hasAll(op.name, op.summary, op.text, ...op.backends),
    ].indexOf(true);
    return {op, rank, distance: Math.abs(name.length - joined.length)};
  });
  const found = matches.filter(({rank}) => rank >= 0);
  return found.sort((a, b) => a.rank - b.rank || a.distance - b.distance).map(({op}) => op);
}
