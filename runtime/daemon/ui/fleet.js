// Fleet: its queues and its nodes.

import { badge, byId, clipped, figures, html, show, table, words } from "./dom.js";
import { age, bytes, count, counted, duration, list, percent } from "./format.js";
import { isGateway, membersOf } from "./members.js";

const QUEUE_COLUMNS = [
  words("Queue", ({ model }) => clipped(model)),
  figures("Nodes", ({ nodes, items_unfinished }) => html("span", { class: !nodes && items_unfinished ? "bad" : "" }, count(nodes))),
  figures("Unfinished items", (queue) => count(queue.items_unfinished)),
  figures("Backlog", (queue) => duration(queue.backlog_s)),
  figures("On one node", (queue) => duration(queue.work_s)),
];

function health({ isHealthy, unhealthy, fault }) {
  if (unhealthy) return [badge("bad", "not healthy"), html("small", { class: "message" }, unhealthy)];
  if (!isHealthy) return badge("quiet", "unknown");
  return fault ? badge("warning", "no broker") : badge("good", "healthy");
}

const itemRate = ({ models }) => (models.length ? models.reduce((sum, model) => sum + model.items_per_s, 0) : undefined);

const NODE_COLUMNS = [
  words("Node", ({ name, isThisNode }) => clipped(name, isThisNode && html("small", {}, " (this)"))),
  words("Health", health),
  words("Models", (node) => (node.isGateway ? html("small", {}, "gateway") : clipped(list(node.models.flatMap(({ name }) => name ?? []))))),
  words("Version", ({ version }) => clipped(list(version ? [version] : []))),
  figures("Up", (node) => age(node.uptime_s)),
  figures("Items/s", (node) => count(itemRate(node))),
  figures("Daemon CPU", ({ daemon }) => percent(daemon.cpu_percent)),
  figures("Daemon RSS", ({ daemon }) => bytes(daemon.rss_bytes)),
  figures("Free memory", ({ machine }) => bytes(machine.memory_free_bytes)),
];

function summary({ fleet, store, results }, members) {
  if (store.fault) return html("span", { class: "warning" }, "The broker cannot be used, so nodes may be missing and queues out of date.");
  // Their rows may be scrolled out of sight.
  const unhealthy = members.filter((node) => node.unhealthy).length;
  const parts = [
    counted(members.length, "node", "nodes"),
    counted(store.unfinished, "unfinished request", "unfinished requests"),
    `${counted(results.stored, "result", "results")} (${bytes(results.bytes)})`,
    `${counted(fleet.replicas, "copy", "copies")} of each`,
  ];
  return [parts.join(" · "), unhealthy > 0 && html("span", { class: "bad" }, ` · ${unhealthy} not healthy`)];
}

/** It comes before the page is measured, since what is hidden has no width. */
export function layOutFor(status) {
  document.body.classList.toggle("in-fleet", "fleet" in status);
  document.body.classList.toggle("gateway", isGateway(status));
}

export function showFleet({ status }) {
  if (!status.fleet) return;
  const [{ name, queues }, members] = [status.fleet, membersOf(status)];
  show(byId("fleet-summary"), `${name}: `, summary(status, members));
  show(byId("queue-table"), table(QUEUE_COLUMNS, queues, "No node with a model has joined."));
  show(byId("node-table"), table(NODE_COLUMNS, members));
}
