// Who wins a case, and how a result compares with the reference and with another device.

/** Only today's code, where it gave the right answer, can win. */
export const isRight = (result) => ["passed", "limited", "checked"].includes(result.state);

/** The results that can win by this measure, best first. */
export const ranked = (results, measure) =>
  d3.sort(
    results.filter((result) => isRight(result) && result[measure] != null),
    (result) => result[measure],
    (result) => result.device,
  );

/** The ranking of each case that has a winner. */
export function rankings(results, measure) {
  return d3.group(ranked(results, measure), (result) => result.case);
}

/** The reference's time over this result's, which is all that "×" ever means on the page. */
export function speedup(result, measure = "device") {
  const isKnown = measure !== "memory" && isRight(result) && result[measure] && result.reference?.[measure];
  return isKnown ? result.reference[measure] / result[measure] : null;
}

/**
 * For each case, one backend's results on two devices: the best of those that were measured on both.
 * Each device's own winner would compare the backends that happen to be measured there, not the devices.
 */
export function pairs(results, others, measure) {
  const [first, second] = [results, others].map((own) => rankings(own, measure));
  const best = [...first].map(([c, ranking]) => {
    const shared = d3.cross(ranking, second.get(c) ?? []).filter(([a, b]) => a.backend === b.backend);
    return [c, d3.least(shared, ([a, b]) => a[measure] * b[measure])];
  });
  return new Map(best.filter(([, pair]) => pair));
}

export function geometricMean(values) {
  const known = values.filter((value) => value > 0);
  return known.length ? Math.exp(d3.mean(known, Math.log)) : null;
}
