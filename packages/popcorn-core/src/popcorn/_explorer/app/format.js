// Quantities, sizes and commands as text.

export const MISSING = "–";

const digits = (value) => Number(value.toPrecision(3)).toLocaleString("en");

function scaled(units, step) {
  return (value) => {
    if (value == null) return MISSING;
    const power = Math.max(
      0,
      units.findLastIndex((_, i) => value >= step ** i),
    );
    return `${digits(value / step ** power)} ${units[power]}`;
  };
}

const microseconds = scaled(["µs", "ms", "s"], 1000);

export const duration = (ms) => microseconds(ms == null ? null : ms * 1000);
export const bytes = scaled(["B", "KiB", "MiB", "GiB", "TiB"], 1024);
export const bandwidth = scaled(["B/s", "kB/s", "MB/s", "GB/s", "TB/s"], 1000);
export const flops = scaled(["FLOP/s", "kFLOP/s", "MFLOP/s", "GFLOP/s", "TFLOP/s"], 1000);
export const ratio = (value) =>
  Number.isFinite(value) ? `${value < 9.995 ? value.toFixed(2) : digits(value)}×` : MISSING;
export const percent = (share) => (share == null ? MISSING : `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`);
const signed = new Intl.NumberFormat("en", {style: "percent", signDisplay: "exceptZero"});
/** A ratio of two devices' figures, as a percentage, so that it is not taken for a speed-up. */
export const change = (value) => (Number.isFinite(value) ? signed.format(value - 1).replace("-", "−") : MISSING);
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

// Dimensions are pairs of a name and a size.
export const dimsText = (dims) => dims.map(([name, size]) => `${name}=${size}`).join(", ");
export const dimNames = (dims) => dims.map(([name]) => name).join(", ");
export const dimSizes = (dims) => dims.map(([, size]) => size).join(", ");

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);

/** A `popcorn bench` command that is safe to paste into a shell. Flags without a value are left out. */
export function benchCommand(verb, op, flags = {}) {
  const given = [...Object.entries(flags), ...op.modules.map((module) => ["import", module])];
  const words = given.filter(([, value]) => value != null).flatMap(([flag, value]) => [`--${flag}`, value]);
  return ["popcorn", "bench", verb, op.name, ...words].map(quoted).join(" ");
}
