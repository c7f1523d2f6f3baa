// Reads the data blocks that page.py wrote. An op's records are decoded when it is first opened.

export const REFERENCE = "torch";

async function decode(name) {
  const packed = Uint8Array.from(atob(document.getElementById(`data-${name}`).text), (c) => c.charCodeAt(0));
  return new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function rowsOf(columns) {
  const entries = Object.entries(columns);
  return (entries[0]?.[1] ?? []).map((_, i) => Object.fromEntries(entries.map(([name, cells]) => [name, cells[i]])));
}

const index = await decode("index");
export const OPS = index.ops.map((op, position) => ({...op, position, modules: index.modules}));

/** The stacks that the op was measured on, each with its grid and its results. */
export function stacksOf(op) {
  return (op.stacks ??= decode(`op-${op.position}`).then(link));
}

function link(tables) {
  const cases = rowsOf(tables.cases).map((row) => ({...row, mode: row.grad ? "training" : "inference"}));
  const key = (row) => `${row.stack} ${row.case} ${row.backend}`;
  const failures = d3.group(rowsOf(tables.failures), key);
  const stacks = tables.stacks.map((stack) => ({
    ...stack,
    software: `torch ${stack.torch}${stack.triton && `, Triton ${stack.triton}`}`,
    grid: new Map(rowsOf(stack.grid).map((row) => [cases[row.case], row.tier])),
    results: [],
  }));
  for (const row of rowsOf(tables.results)) {
    const result = {...row, case: cases[row.case], failures: failures.get(key(row)) ?? []};
    const stack = stacks[row.stack];
    stack.results.push(row.forward ? {...result, ...derived(result, stack.limits)} : result);
  }
  return stacks;
}

/** What follows from a timing. Times are in milliseconds, and rates are per second. */
function derived({forward, backward, host, case: {bytes, flops, grad}}, limits) {
  const device = forward + backward;
  const floor = limits && bytes ? Math.max(bytes / limits.bytes, flops / limits.flops) : null;
  return {
    backward: grad ? backward : null,
    host: host || null, // a CPU has no separate host
    device,
    cost: Math.hypot(device, host),
    bandwidth: bytes ? (1000 * bytes) / device : null,
    flops: flops ? (1000 * flops) / device : null,
    floor,
    share: floor && floor / device,
  };
}

/** One new token is another regime than a prompt, so such cases come first and get lines of their own. */
export const decodes = (c) => c.size.length > 1 && c.size.some(([name, size]) => name === "seq" && size === 1);

/** Only today's code, where it gave the right answer, can win. */
export const isRight = (result) => ["passed", "limited", "checked"].includes(result.state);

/** The results that can win by this measure, best first. */
export const ranked = (results, measure) =>
  d3.sort(
    results.filter((result) => isRight(result) && result[measure] != null),
    (r) => r[measure],
    (r) => r.cost,
  );
