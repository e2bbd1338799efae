// Asks the daemon every two seconds, and shows its answer, or why there is none.

import { byId, show } from "./dom.js";
import { layOutFor, showFleet } from "./fleet.js";
import { age, timeOfDay } from "./format.js";
import { showLive } from "./live.js";
import { showProcessors } from "./processors.js";
import { requestQuery, showRequests } from "./requests.js";
import { showStream } from "./stream.js";

const [INTERVAL_MS, PATIENCE_MS] = [2000, 4000];
const main = document.querySelector("main");
let view;
let timer;
/** An answer to any earlier round is dropped. */
let round = 0;

async function ask(path) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const answer = await fetch(`v1/${path}`, { headers, cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
  if (answer.ok) return answer.text();
  const message = await answer.json().then((body) => body.error.message).catch(() => `the answer was ${answer.status}`);
  throw Object.assign(new Error(message), { status: answer.status });
}

async function fetchView() {
  const query = requestQuery();
  const paths = ["config", "status", `history?window=${byId("window").value}`, `history/requests?${query}`];
  const [config, ...bodies] = await Promise.all(paths.map(ask));
  const [status, history, requests] = bodies.map((body) => JSON.parse(body));
  return { config, status, history: { ...history, at: Date.now() }, requests, query };
}

function showHealth(tone, text) {
  byId("health").className = `badge ${tone}`;
  show(byId("health"), text);
  document.title = `${text} · batchd at ${location.host}`;
}

function draw() {
  layOutFor(view.status);
  // Measuring between changes would lay the page out again each time.
  const widths = new Map([...main.querySelectorAll("figure > div")].map((frame) => [frame, frame.clientWidth]));
  const sized = { ...view, width: (frame) => widths.get(frame) };
  [showLive, showFleet, showProcessors, showStream, showRequests].forEach((showSection) => showSection(sized));
  show(byId("config"), view.config);
}

function showView() {
  const { unhealthy, version, uptime_s } = view.status;
  main.hidden = false;
  main.classList.remove("stale");
  byId("lost").hidden = byId("sign-in").hidden = true;
  draw();
  showHealth(...(unhealthy ? ["bad", "Not healthy"] : ["good", "Healthy"]));
  show(byId("about"), `${version} · up ${age(uptime_s)}`);
}

function showLoss(error) {
  const why = error.status ? `No status: ${error.message}.` : "The daemon does not answer.";
  showHealth("bad", error.status ? "Unavailable" : "Disconnected");
  show(byId("lost"), `${why} Trying again.`, view && ` What you see is from ${timeOfDay(view.history.at)}.`);
  byId("lost").hidden = false;
  main.classList.add("stale");
}

function askForKey() {
  showHealth("warning", "Locked");
  byId("wrong-key").hidden = !sessionStorage.getItem("key");
  sessionStorage.removeItem("key");
  main.hidden = byId("lost").hidden = true;
  byId("sign-in").hidden = false;
  byId("key").focus();
}

async function refresh() {
  const ownRound = ++round;
  clearTimeout(timer);
  if (document.hidden) return;
  const [{ value, reason }] = await Promise.allSettled([fetchView()]);
  if (ownRound !== round) return;
  if (reason?.status === 401) return askForKey();
  timer = setTimeout(refresh, INTERVAL_MS);
  if (reason) return showLoss(reason);
  view = value;
  showView();
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  event.target.reset();
  refresh();
};
byId("window").value = localStorage.getItem("window") ?? byId("window").value;
byId("window").onchange = ({ target }) => {
  localStorage.setItem("window", target.value);
  refresh();
};
byId("id-filter").oninput = byId("state-filter").onchange = document.onvisibilitychange = refresh;
addEventListener("resize", () => main.hidden || draw());
refresh();
