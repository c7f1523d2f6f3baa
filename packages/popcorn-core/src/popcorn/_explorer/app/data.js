// Reads the data blocks that page.py wrote. An op's records are decoded when a view first needs them.

import {isRight} from "ranking";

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
export const {backends: BACKENDS, only_core: ONLY_CORE} = index;

/** Each device's type and number of records, by its name. */
export const DEVICES = d3.rollup(
  OPS.flatMap((op) => op.devices).sort((a, b) => d3.ascending(a.name, b.name)),
  (own) => ({kind: own[0].kind, records: d3.sum(own, (device) => device.records)}),
  (device) => device.name,
);

/** Gives the op its `stacks`: those that it was measured on, each with its grid and its results. */
export async function load(op) {
  op.stacks = await (op.loading ??= decode(`op-${op.position}`).then(link));
}

export const timings = (stack) => d3.count(stack.results, (result) => result.device);

/** Of the op's stacks on a device, the one with the software of `like`, or else the one with most timings. */
export function stackOn(op, device, like) {
  const stacks = op.stacks.filter((stack) => stack.device === device);
  return stacks.find((stack) => stack.software === like?.software) ?? d3.greatest(stacks, timings);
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
  for (const {results} of stacks) {
    const timed = results.filter((result) => result.backend === REFERENCE && result.device && isRight(result));
    const references = d3.index(timed, (result) => result.case);
    for (const result of results) result.reference = references.get(result.case);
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

/** Whether a case decodes one token. Its times don't lie on a prompt's curve, so it comes first, on its own line. */
export const decodes = (c) => c.size.length > 1 && c.size.some(([name, size]) => name === "seq" && size === 1);
