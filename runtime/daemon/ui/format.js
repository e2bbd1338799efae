// Figures as text. One that is not available is a dash.

const ABSENT = "–";
const short = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });

const orAbsent = (write) => (value) => (Number.isFinite(value) ? write(value) : ABSENT);

/** `units` has each unit's size and name, from the smallest. */
const inUnits = (units) =>
  orAbsent((value) => {
    const [size, name] = units.findLast(([size]) => value >= size) ?? units[0];
    return `${short.format(value / size)} ${name}`;
  });

export const count = orAbsent((value) => (value < 100 ? short : whole).format(value));
export const brief = orAbsent(compact.format);
export const percent = orAbsent((value) => `${whole.format(value)}%`);
export const measure = (value, unit) => orAbsent(() => `${whole.format(value)} ${unit}`)(value);
export const bytes = inUnits(["B", "KiB", "MiB", "GiB", "TiB"].map((name, power) => [1024 ** power, name]));

const TIME_UNITS = [[1e-6, "µs"], [1e-3, "ms"], [1, "s"], [60, "min"], [3600, "h"], [86400, "d"]];
const time = inUnits(TIME_UNITS);
export const duration = (seconds) => (seconds === 0 ? "0 s" : time(seconds));
/** In whole units. */
export const age = orAbsent((seconds) => {
  const [size] = TIME_UNITS.findLast(([size]) => Math.max(seconds, 1) >= size);
  return duration(seconds - (seconds % size));
});
export const counted = (number, one, many) => `${count(number)} ${number === 1 ? one : many}`;
export const timeOfDay = (milliseconds) => clock.format(milliseconds);
export const list = (names) => names.join(", ") || ABSENT;
