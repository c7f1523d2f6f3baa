// The states that a backend can be in on a case, and why it is in one.

export const STATES = ["passed", "checked", "limited", "failed", "unsupported", "stale", "unmeasured"];

const TIERS = [
  "the calls of models",
  "real models' shapes",
  "edge sizes",
  "limits",
  "other dtypes",
  "other options",
  "other dtypes and options",
];

export function reasonOf(op, {backend, state, reason, failures, tier}) {
  if (failures.length) return failures.map((failure) => failure.reason || failure.status).join("; ");
  if (reason != null) return reason;
  if (state === "stale") return "the op, the implementation, its library or the harness has changed since";
  if (op.stock.includes(backend)) return "PyTorch's own function, which runs without a pass";
  return `not run yet: tier ${tier} of the grid, ${TIERS[tier]}`;
}
