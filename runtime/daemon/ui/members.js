// A fleet's nodes. Another node's status may be of any version, so what is not as expected is left out.

const text = (value) => (typeof value === "string" ? value : undefined);
const number = (value) => (Number.isFinite(value) ? value : undefined);
const records = (value) => (Array.isArray(value) ? value.filter((item) => item instanceof Object) : []);

export const isGateway = (status) => Array.isArray(status?.models) && status.models.length === 0;

const processor = (found) => ({
  ...found,
  name: text(found.name),
  state: text(found.state) ?? "unknown",
  device: text(found.device),
  pid: number(found.pid),
  running: { for_s: number(found.running?.for_s) },
  models: found.models instanceof Object ? found.models : {},
});

const member = (name, isThisNode, status) => ({
  name,
  isThisNode,
  isGateway: isGateway(status),
  isHealthy: status?.unhealthy === null,
  unhealthy: text(status?.unhealthy),
  fault: text(status?.store?.fault),
  version: text(status?.version),
  uptime_s: number(status?.uptime_s),
  daemon: status?.daemon ?? {},
  machine: status?.machine ?? {},
  models: records(status?.models).map(({ name, recent }) => ({ name: text(name), items_per_s: number(recent?.items_per_s) })),
  processors: records(status?.processors).map(processor),
});

/** This node comes first, and from its own status, since it does not hear itself while the broker is away. */
export function membersOf(status) {
  const others = status.fleet.nodes.filter((node) => !node.is_this_node);
  return [member(status.fleet.node, true, status), ...others.map((node) => member(node.name, false, node.status))];
}
