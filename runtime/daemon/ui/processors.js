// The table of processors, which in a fleet has every node's.

import { badge, byId, clipped, figures, html, show, table, words } from "./dom.js";
import { age, bytes, count, list, percent } from "./format.js";
import { membersOf } from "./members.js";

const TONES = { idle: "good", busy: "accent", suspended: "quiet", restarting: "warning" };
const LONG_BATCH_S = 1;

function state({ state, running }) {
  const isLong = running?.for_s >= LONG_BATCH_S;
  return [badge(TONES[state] ?? "bad", state), isLong && html("small", {}, ` for ${age(running.for_s)}`)];
}

const COLUMNS = [
  words("Processor", ({ name }) => clipped(name)),
  words("State", state),
  // It has a PID once its models are loaded and warm.
  words("Initialised", ({ pid }) => (pid ? "yes" : "no")),
  words("Device", ({ device }) => device),
  words("Models", ({ models }) => clipped(list(Object.keys(models)))),
  figures("PID", ({ pid }) => list(pid ? [pid] : [])),
  figures("CPU", (processor) => percent(processor.cpu_percent)),
  figures("RSS", (processor) => bytes(processor.rss_bytes)),
  figures("Peak RSS", (processor) => bytes(processor.peak_rss_bytes)),
  figures("GPU memory", (processor) => bytes(processor.gpu_memory_bytes)),
  figures("Restarts", ({ restarts }) => html("span", { class: restarts ? "warning" : "quiet" }, count(restarts))),
];

function fleetTable(status) {
  const rows = membersOf(status).flatMap(({ name, processors }) => processors.map((processor) => ({ ...processor, node: name })));
  return table([words("Node", ({ node }) => clipped(node)), ...COLUMNS], rows, "No node with a processor can be heard.");
}

export const showProcessors = ({ status }) =>
  show(byId("processor-table"), status.fleet ? fleetTable(status) : table(COLUMNS, status.processors));
