// Live: what is wrong, the headline figures, the models and the devices.

import { colourOf, lineChart, logScale, sparkline } from "./chart.js";
import { byId, clipped, figures, html, keyed, show, svg, table, words } from "./dom.js";
import { brief, bytes, count, counted, duration, list, measure, percent } from "./format.js";
import { isGateway } from "./members.js";

const sum = (items, read) => Object.values(items).reduce((total, item) => total + (read(item) ?? 0), 0);

function alerts({ unhealthy, store, cpu_fallback, processors }) {
  const alert = (tone, text) => html("p", { class: `alert ${tone}` }, text);
  const troubled = processors.filter(({ state }) => state !== "idle" && state !== "busy");
  return [
    unhealthy && alert("bad", `Not healthy: ${unhealthy}`),
    store.fault && alert("bad", `Submissions are refused: ${store.fault}`),
    cpu_fallback?.cure && alert("warning", `Serving on the CPU: ${cpu_fallback.reason}; ${cpu_fallback.cure}`),
    troubled.length > 0 && alert("warning", `Not serving: ${list(troubled.map(({ name, state }) => `${name} (${state})`))}`),
  ];
}

function tiles({ models, queue, backlog_s, daemon, machine }, history) {
  const tile = (title, figure, note, read, colour = "accent") =>
    html(
      "div",
      { class: "card tile" },
      html("span", { class: "quiet" }, title),
      html("strong", { class: colour === "bad" ? colour : "" }, figure),
      html("small", {}, note),
      sparkline(history, colour, read),
    );
  const now = (key) => sum(models, (model) => model.recent[key]);
  const then = (key) => (point) => sum(point.models, (summary) => summary[key]);
  const errorColour = now("errors_per_s") > 0 ? "bad" : "quiet";
  const ofModels = [
    tile("Requests a second", count(now("succeeded_per_s")), `${count(now("items_per_s"))} items a second`, then("succeeded_per_s")),
    tile("Errors a second", count(now("errors_per_s")), "failed or refused", then("errors_per_s"), errorColour),
    tile("Backlog", duration(backlog_s), `${counted(queue.items, "item", "items")} waiting`, (point) => sum(point.items_waiting, Number)),
  ];
  return [
    !isGateway({ models }) && ofModels,
    tile("Daemon CPU", percent(daemon.cpu_percent), "100% is one core", (point) => point.daemon_cpu_percent),
    tile("Daemon RSS", bytes(daemon.rss_bytes), `${bytes(daemon.peak_rss_bytes)} at peak`, (point) => point.daemon_rss_bytes),
    tile("Free memory", bytes(machine.memory_free_bytes), `of ${bytes(machine.memory_total_bytes)}`, (point) => point.memory_free_bytes),
  ];
}

export const queuesOf = (status) => [...new Set(status.models.flatMap((model) => model.queue ?? []))];

function charts(view) {
  const { status } = view;
  const each = (names, read, suffix = "", dashed = false) =>
    names.map((name) => ({ name: name + suffix, colour: colourOf(status, name), dashed, read: (point) => read(point, name) }));
  const [models, queues] = [status.models.map((model) => model.name), queuesOf(status)];
  const latency = (key, dashed) => each(models, (point, name) => point.models[name]?.[`${key}_s`], ` ${key}`, dashed);
  const counts = (id, series) => lineChart(byId(id), view, { series, format: brief });
  counts("throughput", each(models, (point, name) => point.models[name]?.items_per_s ?? 0));
  counts("queue", each(queues, (point, name) => point.items_waiting[name]));
  counts("batch-size", each(queues, (point, name) => point.mean_batch_size[name]));
  lineChart(byId("latency"), view, { series: [...latency("p99"), ...latency("p50", true)], format: duration, scaleFor: logScale });
}

function modelTable(status) {
  const trouble = (title, state) =>
    figures(title, ({ requests }) => html("span", { class: requests[state] ? "bad" : "quiet" }, count(requests[state])));
  const columns = [
    words("Model", ({ name }) => clipped(keyed(colourOf(status, name), name))),
    words("Kind", ({ kind }) => html("span", { class: "quiet" }, kind)),
    figures("Requests/s", ({ recent }) => count(recent.succeeded_per_s)),
    figures("Items/s", ({ recent }) => count(recent.items_per_s)),
    ...["p50", "p95", "p99"].map((key) => figures(key, ({ recent }) => duration(recent[`${key}_s`]))),
    figures("Batch size", ({ recent }) => count(recent.mean_batch_size)),
    figures("Waiting", (model) => count(model.items_waiting)),
    figures("Backlog", (model) => duration(model.backlog_s)),
    figures("Succeeded", ({ requests }) => count(requests.succeeded)),
    trouble("Failed", "failed"),
    trouble("Refused", "refused"),
  ];
  return table(columns, status.models);
}

/** The CPU's readings, in the form of a GPU's. Its utilisation is batchd's own. */
function cpuReadings({ machine, daemon, processors, cpu_fallback }) {
  return {
    product: counted(machine.cores, "core", "cores"),
    memory_total_bytes: machine.memory_total_bytes,
    memory_used_bytes: machine.memory_total_bytes - machine.memory_free_bytes,
    utilization_percent: Math.min(sum([daemon, ...processors], (process) => process.cpu_percent) / machine.cores, 100),
    note: cpu_fallback?.reason,
  };
}

function deviceCard(device) {
  const { memory_used_bytes: used, memory_total_bytes: total, utilization_percent: busy } = device;
  const reading = (title, text) => [html("dt", {}, title), html("dd", {}, text)];
  const gauge = (share) =>
    html("dd", { class: "gauge accent" }, svg("svg", {}, svg("rect", { width: `${(100 * share || 0).toFixed(1)}%`, height: "100%" })));
  const readings = [
    [reading("Memory", `${bytes(used)} of ${bytes(total)}`), gauge(used / total)],
    [reading("Utilisation", percent(busy)), gauge(busy / 100)],
    device.uuid && reading("Temperature", measure(device.temperature_celsius, "°C")),
    device.uuid && reading("Power", measure(device.power_watts, "W")),
    device.labels.length > 0 && reading("Labels", list(device.labels)),
  ];
  return html(
    "div",
    { class: "card device" },
    html("h3", {}, device.name, " ", html("small", {}, device.product)),
    html("dl", {}, readings),
    device.unused && html("small", { class: "warning" }, `Unused: ${device.unused}`),
    device.note && html("small", {}, `In place of a GPU: ${device.note}`),
  );
}

export function showLive(view) {
  const { status, history } = view;
  show(byId("alerts"), alerts(status));
  show(byId("tiles"), tiles(status, history));
  charts(view);
  show(byId("models"), modelTable(status));
  show(byId("devices"), status.devices.map((device) => deviceCard(device.uuid ? device : { ...device, ...cpuReadings(status) })));
}
