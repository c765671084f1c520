// The twin of roofline/units.py. Like Python, it rounds a number that lies exactly half way to the even digit.
const formats = new Map();
function formatted(value, options) {
  const key = JSON.stringify(options);
  if (!formats.has(key)) formats.set(key, new Intl.NumberFormat("en-US", { roundingMode: "halfEven", ...options }));
  return formats.get(key).format(value.toPrecision(40));
}
const fixed = (value, decimals) => formatted(value, { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
const whole = (value) => fixed(value, 0);

function figure(value) {
  const size = Math.abs(value);
  return fixed(value, size >= 99.95 || !size ? 0 : size >= 9.995 ? 1 : 2);
}

const rough = (value) => (value ? formatted(value, { minimumSignificantDigits: 2, maximumSignificantDigits: 2 }) : "0");

function inItsUnit(ms, digits, roundsUpFrom) {
  if (Math.abs(ms) >= 1000 * roundsUpFrom) return `${digits(ms / 1000)} s`;
  return Math.abs(ms) >= roundsUpFrom ? `${digits(ms)} ms` : `${digits(ms * 1000)} µs`;
}
const duration = (ms) => inItsUnit(ms, figure, 0.9995);
const roughDuration = (ms) => inItsUnit(ms, rough, 0.995);
const durationAs = (ms, basis) => (basis === "measured" ? duration(ms) : roughDuration(ms));

function scaled(value, unit) {
  const [prefix, size] = [["P", 1e15], ["T", 1e12], ["G", 1e9], ["M", 1e6], ["k", 1e3]].find(([, size]) => value >= size * 0.9995) ?? [];
  return prefix ? `${figure(value / size)} ${prefix}${unit}` : `${whole(value)} ${unit}`;
}

const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${whole(100 * share)}%`);
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
