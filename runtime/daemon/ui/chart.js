// Line charts over the time window, and what the timeline shares with them.

import { byId, html, keyed, show, svg } from "./dom.js";
import { duration, timeOfDay } from "./format.js";

const MARGIN = { left: 54, right: 6, top: 10, bottom: 20 };
const SERIES_COLOURS = 8;
const TIP_OFFSET = 14;

export const colourAt = (place) => (place < 0 ? "quiet" : `series-${place % SERIES_COLOURS}`);

/** A model's colour. A queue has that of its first name. */
export const colourOf = (status, name) =>
  colourAt(status.models.findIndex((model) => model.name === name || model.queue === name));

/** Places an age in seconds across `width`, and back. */
export function timeScale(width, windowS) {
  const [left, right] = [MARGIN.left, width - MARGIN.right];
  const x = (agoS) => +(right - Math.min(agoS / windowS, 1) * (right - left)).toFixed(1);
  const parts = windowS % 300 === 0 && width > 500 ? 5 : width > 500 ? 4 : 2;
  const labels = (height) =>
    Array.from({ length: parts + 1 }, (_, part) => {
      const [agoS, anchor] = [(windowS * part) / parts, part === 0 ? "end" : part === parts ? "start" : "middle"];
      return svg("text", { x: x(agoS), y: height - 4, "text-anchor": anchor }, part ? `−${duration(agoS)}` : "now");
    });
  return { left, right, x, labels, agoAt: (place) => ((right - place) / (right - left)) * windowS };
}

export function linearScale(values, base = 10) {
  const half = Math.max(...values, 2) / 2;
  const unit = base ** Math.floor(Math.log(half) / Math.log(base));
  const step = unit * [1, 2, 3, 4, 5, 10, 20, 50, 100, 150, 200, 300, 400, base].find((times) => times * unit >= half);
  return { ticks: [0, step, 2 * step], share: (value) => value / (2 * step) };
}

export const byteScale = (values) => linearScale(values, 1024);

/** For times, since one model may be a thousand times slower than another. */
export function logScale(values) {
  const powers = (values.length ? values : [0.01]).map((value) => Math.log10(Math.max(value, 1e-6)));
  const [low, high] = [Math.floor(Math.min(...powers)), Math.floor(Math.max(...powers)) + 1];
  const ticks = Array.from({ length: high - low + 1 }, (_, step) => 10 ** (low + step));
  return { ticks, share: (value) => Math.max(Math.log10(value) - low, 0) / (high - low) };
}

/** A gap is left where there is no reading, and a lone reading is a dot. */
function trace(points, read, x, y) {
  const step = (point, place) => {
    if (!Number.isFinite(read(point))) return "";
    const at = `${x(point.ago_s)} ${y(read(point)).toFixed(1)}`;
    return place > 0 && Number.isFinite(read(points[place - 1])) ? `L${at}` : `M${at}h0`;
  };
  return points.map(step).join("");
}

/** Each series has a `name`, a `colour`, a way to `read` a point, and may be `dashed`. */
export function lineChart(frame, { history, width }, { series, format, scaleFor = linearScale, height = 150 }) {
  const { points } = history;
  const time = timeScale(width(frame), history.window_s);
  const scale = scaleFor(series.flatMap(({ read }) => points.map(read)).filter(Number.isFinite));
  const y = (value) => height - MARGIN.bottom - scale.share(value) * (height - MARGIN.bottom - MARGIN.top);
  const rule = (tick) => [
    svg("path", { class: "grid", d: `M${time.left} ${Math.round(y(tick)) + 0.5}H${time.right}` }),
    svg("text", { x: time.left - 7, y: y(tick) + 4, "text-anchor": "end" }, format(tick)),
  ];
  const line = ({ colour, dashed, read }) =>
    svg("path", { class: `line ${colour} ${dashed ? "dashed" : ""}`, d: trace(points, read, time.x, y) });
  show(frame, svg("svg", { height }, scale.ticks.map(rule), time.labels(height), series.map(line)));

  explain(frame, (x) => {
    const distance = (point) => Math.abs(point.ago_s - time.agoAt(x));
    const point = points.reduce((best, next) => (distance(next) < distance(best) ? next : best), points[0]);
    const known = series.filter(({ read }) => point && Number.isFinite(read(point)));
    const lines = known.map(({ name, colour, read }) => keyed(colour, `${name}: ${format(read(point))}`));
    return lines.length ? [timeOfDay(history.at - point.ago_s * 1000), ...lines] : [];
  });
}

export function sparkline({ points, window_s }, colour, read) {
  const most = Math.max(...points.map(read).filter(Number.isFinite)) || 1;
  const d = trace(points, read, (agoS) => (100 - (100 * agoS) / window_s).toFixed(1), (value) => 24 - (22 * value) / most);
  return svg("svg", { viewBox: "0 0 100 26", preserveAspectRatio: "none" }, svg("path", { class: `line ${colour}`, d }));
}

/** Shows beside the pointer the lines that `linesAt` gives for its place in the frame. */
export function explain(frame, linesAt) {
  const tip = byId("tip");
  frame.onpointerleave = () => (tip.hidden = true);
  frame.onpointerdown = frame.onpointermove = ({ clientX, clientY }) => {
    const { left, top } = frame.getBoundingClientRect();
    const lines = linesAt(clientX - left, clientY - top);
    show(tip, lines.map((line) => html("div", {}, line)));
    tip.hidden = lines.length === 0;
    const within = (place, size, room) => `${Math.max(Math.min(place + TIP_OFFSET, room - size - TIP_OFFSET), 0)}px`;
    tip.style.left = within(clientX, tip.offsetWidth, innerWidth);
    tip.style.top = within(clientY, tip.offsetHeight, innerHeight);
  };
}
