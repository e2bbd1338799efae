// Stream: each processor's batches, and memory over the same window.

import { byteScale, colourAt, colourOf, explain, lineChart, timeScale } from "./chart.js";
import { byId, html, keyed, show, svg } from "./dom.js";
import { bytes, counted, duration, timeOfDay } from "./format.js";
import { queuesOf } from "./live.js";

const [NAME_HEIGHT, ROW_HEIGHT, AXIS_HEIGHT] = [22, 13, 20];
/** How far from a bar the pointer may be, in pixels. */
const REACH = 4;
const SHADES = 3;

/** A lane has a row for each model that ran in it, since their bars may overlap. A running batch is drawn so far. */
function layOut({ lanes }, { processors }) {
  let bottom = 0;
  return lanes.map(({ id, name, spans }) => {
    const running = processors.find((processor) => processor.id === id)?.running;
    const { model, for_s } = running ?? {};
    const all = running ? [...spans, { model, ago_s: for_s, duration_s: for_s, busy_s: for_s }] : spans;
    const rows = [...Map.groupBy(all, (span) => span.model)].sort(([a], [b]) => (a < b ? -1 : 1));
    const top = bottom + NAME_HEIGHT;
    bottom = top + Math.max(rows.length, 1) * ROW_HEIGHT;
    return { name, rows, top, bottom };
  });
}

const edges = (span, time) => [time.x(span.ago_s), time.x(span.ago_s - span.duration_s)];

function drawRow(spans, colour, top, time) {
  const bar = (least) => (span) => {
    const [from, to] = edges(span, time);
    return `M${from} ${top + 1}h${Math.max(to - from - 0.5, least).toFixed(1)}v${ROW_HEIGHT - 2}H${from}z`;
  };
  const pointer = (span) => `M${edges(span, time)[0] + 1} ${top + 1}l-3.5 -5h7z`;
  const shade = (span) => Math.min(Math.ceil((SHADES * span.busy_s) / span.duration_s) || 1, SHADES);
  const shades = Map.groupBy(spans.filter((span) => span.error == null), shade);
  const failures = spans.filter((span) => span.error != null);
  return [
    [...shades].map(([level, alike]) =>
      svg("path", { class: `batches ${colour}`, "fill-opacity": 0.25 + (0.75 * level) / SHADES, d: alike.map(bar(1)).join("") }),
    ),
    failures.length > 0 && svg("path", { class: "failures bad", d: [...failures.map(bar(2)), ...failures.map(pointer)].join("") }),
  ];
}

function describe(span, { status, history }) {
  const [batches, items] = [counted(span.batches, "batch", "batches"), counted(span.items, "item", "items")];
  return [
    keyed(colourOf(status, span.model), `${span.model}, at ${timeOfDay(history.at - span.ago_s * 1000)}`),
    span.batches ? `${batches}, ${items}, ${duration(span.busy_s)}` : `running for ${duration(span.busy_s)}`,
    html("span", { class: "bad" }, span.error),
  ];
}

function timeline(view) {
  const { status, history } = view;
  const [frame, lanes] = [byId("timeline"), layOut(history, status)];
  const [time, height] = [timeScale(view.width(frame), history.window_s), (lanes.at(-1)?.bottom ?? 0) + AXIS_HEIGHT];
  const drawLane = ({ name, rows, top, bottom }) =>
    svg(
      "g",
      { class: "lane" },
      svg("text", { class: "lane-name", x: time.left, y: top - 6 }, name),
      svg("rect", { class: "track", x: time.left, y: top, width: time.right - time.left, height: bottom - top, rx: 3 }),
      rows.map(([model, spans], row) => drawRow(spans, colourOf(status, model), top + row * ROW_HEIGHT, time)),
    );
  show(frame, svg("svg", { height }, lanes.map(drawLane), time.labels(height)));
  show(byId("timeline-legend"), queuesOf(status).map((name) => keyed(colourOf(status, name), name)), keyed("bad", "failure"));

  explain(frame, (x, y) => {
    const lane = lanes.find(({ top, bottom }) => y >= top && y < bottom);
    const [, spans = []] = lane?.rows[Math.floor((y - lane.top) / ROW_HEIGHT)] ?? [];
    const distance = (span) => Math.max(edges(span, time)[0] - x, x - edges(span, time)[1], 0);
    const near = spans.filter((span) => distance(span) <= REACH).sort((a, b) => distance(a) - distance(b));
    const span = near.find((span) => span.error != null) ?? near[0];
    return span ? describe(span, view) : [];
  });
}

function memory(view) {
  const { lanes, points } = view.history;
  const daemon = { name: "daemon", colour: "quiet", read: (point) => point.daemon_rss_bytes };
  const reading = (id, key) => (point) => point.processors.find((processor) => processor.id === id)?.[key];
  const rss = lanes.map(({ id, name }, place) => ({ id, name, colour: colourAt(place), read: reading(id, "rss_bytes") }));
  const gpu = rss.map(({ id, name, colour }) => ({ name: `${name} GPU memory`, colour, dashed: true, read: reading(id, "gpu_memory_bytes") }));
  const series = [daemon, ...rss, ...gpu.filter(({ read }) => points.some(read))];
  lineChart(byId("memory"), view, { series, format: bytes, scaleFor: byteScale });
  show(byId("memory-legend"), [daemon, ...rss].map(({ name, colour }) => keyed(colour, name)));
}

export function showStream(view) {
  timeline(view);
  memory(view);
}
