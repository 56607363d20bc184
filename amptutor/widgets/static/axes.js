// Axes: from values to positions between 0 and 1, and round numbers to label them with.

const SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹";

function power(base, exponent) {
  const digits = [...String(Math.abs(exponent))].map((digit) => SUPERSCRIPTS[digit]).join("");
  return `${base}${exponent < 0 ? "⁻" : ""}${digits}`;
}

function formatCount(count) {
  return count.toLocaleString("en-US");
}

function formatNumber(value) {
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "inf");
  const size = Math.abs(value);
  const plain = size === 0 || (size >= 1e-3 && size < 1e5);
  if (plain) return String(Number(value.toPrecision(4)));
  return Number(value.toPrecision(3)).toExponential();
}

/** Multiples of a round stride between low and high: about `count` of them, or fewer. */
function roundValues(low, high, count, { smallest = 0, factors = [1, 2, 5, 10] } = {}) {
  const rough = Math.max((high - low) / count, smallest);
  const decade = 10 ** Math.floor(Math.log10(rough));
  const stride = decade * factors.find((factor) => factor * decade >= rough * 0.999);
  const first = Math.ceil(low / stride);
  const length = Math.floor(high / stride) - first + 1;
  return Array.from({ length }, (_, index) => (first + index) * stride + 0); // + 0 turns -0 into 0.
}

function linearAxis(low, high, { count = 4, whole = false } = {}) {
  const label = whole ? formatCount : formatNumber;
  return {
    place: (value) => (value - low) / (high - low),
    ticks: roundValues(low, high, count, { smallest: whole ? 1 : 0 }).map((v) => [v, label(v)]),
  };
}

/** An axis from base ** low to base ** high. Zero lies on its lower edge. */
function logAxis(base, low, high) {
  const factors = base === 2 ? [1, 2, 4, 5, 10] : undefined;
  const exponents = roundValues(low, high, 6, { smallest: 1, factors });
  const label = (e) => (base === 10 && Math.abs(e) <= 3 ? formatNumber(10 ** e) : power(base, e));
  return {
    place: (value) => Math.max(0, (Math.log(value) / Math.log(base) - low) / (high - low)),
    ticks: exponents.map((exponent) => [base ** exponent, label(exponent)]),
  };
}

/** The axis of the wanted kind ("linear", "log" or "log2") that holds all these columns. */
function fitAxis(kind, columns) {
  let [low, lowPositive, high] = [Infinity, Infinity, -Infinity];
  for (const column of columns) {
    for (const value of column) {
      if (!Number.isFinite(value)) continue;
      low = Math.min(low, value);
      high = Math.max(high, value);
      if (value > 0) lowPositive = Math.min(lowPositive, value);
    }
  }
  if (low > high) return { place: () => 0, ticks: [] };
  if (kind === "linear" || low < 0 || high === 0) {
    const [from, to] = [Math.min(low, 0), Math.max(high, 0)];
    return linearAxis(from, to + 0.1 * (to - from || 10));
  }
  if (kind === "log2") {
    return logAxis(2, Math.floor(Math.log2(lowPositive)) - 1, Math.ceil(Math.log2(high)) + 1);
  }
  // At least two labeled decades, and room at the top for the marks of inf and NaN.
  const bottom = Math.floor(Math.log10(lowPositive));
  const top = Math.max(Math.log10(high), bottom + 1);
  return logAxis(10, bottom, top + 0.08 * (top - bottom));
}
