// The states that a backend can be in on a case, and why it is in one.

export const STATES = ["passed", "checked", "limited", "failed", "unsupported", "stale", "unmeasured"];

const TIERS = [
  "real models' shapes",
  "edge sizes",
  "limits",
  "other dtypes",
  "other options",
  "other dtypes and options",
];
const REASONS = {
  checked: "right on a caller's tensors, but not yet tried on the hazards",
  stale: "the op, the implementation, its library or the harness has changed since",
};

export function reasonOf({state, reason, failures, tier}) {
  if (failures.length) return failures.map((failure) => failure.reason || failure.status).join("; ");
  return REASONS[state] ?? reason ?? `not run yet: tier ${tier + 1} of the grid, ${TIERS[tier]}`;
}
