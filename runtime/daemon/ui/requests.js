// The latest finished requests, and their filter.

import { colourOf } from "./chart.js";
import { badge, byId, clipped, figures, html, keyed, show, table, words } from "./dom.js";
import { bytes, duration, list, timeOfDay } from "./format.js";

const MOST_ROWS = 30;
const TONES = { succeeded: "good", failed: "bad", cancelled: "quiet", refused: "warning" };
const frame = byId("request-table");
/** The query whose answer the table holds. */
let shownQuery;
let isPointedAt = false;

export function requestQuery() {
  const fields = { id: byId("id-filter").value.trim(), state: byId("state-filter").value, max: MOST_ROWS };
  return String(new URLSearchParams(Object.entries(fields).filter(([, value]) => value)));
}

export function showRequests({ status, history, requests, query }) {
  // Under load every row would be gone before it could be read or clicked.
  const isHeld = byId("pause").checked || isPointedAt || frame.querySelector("button:focus-visible");
  if (isHeld && query === shownQuery) return;
  shownQuery = query;
  const columns = [
    words("ID", ({ id }) => html("button", { class: "copy", title: `Copy ${id}` }, id)),
    words("Ended", ({ ago_s }) => timeOfDay(history.at - ago_s * 1000)),
    words("Model", ({ model }) => clipped(keyed(colourOf(status, model), model))),
    words("State", ({ state }) => badge(TONES[state], state)),
    words("Device", ({ devices }) => list(devices)),
    figures("Duration", ({ duration_s }) => duration(duration_s)),
    figures("Peak RSS", (request) => bytes(request.peak_rss_bytes)),
    figures("Peak GPU", (request) => bytes(request.peak_gpu_memory_bytes)),
    words("Labels", ({ labels }) => clipped(list(labels))),
    words("Error", ({ error }) => error && html("small", { class: "message" }, `${error.code}: ${error.message}`)),
  ];
  show(frame, table(columns, requests, "No finished request to show."));
}

// A daemon is often reached over plain HTTP, where `navigator.clipboard` does not exist.
function copy(button) {
  const put = (event) => {
    event.clipboardData.setData("text/plain", button.textContent);
    event.preventDefault();
  };
  getSelection().selectAllChildren(button);
  document.addEventListener("copy", put);
  show(byId("request-note"), document.execCommand("copy") ? "Copied." : "The browser refused to copy.");
  document.removeEventListener("copy", put);
}

function notePointer(isOver) {
  isPointedAt = isOver;
  show(byId("request-note"), isOver && "Held while the pointer is on the table.");
}

frame.onclick = ({ target }) => void (target.matches(".copy") && copy(target));
frame.onpointerenter = () => notePointer(true);
frame.onpointerleave = () => notePointer(false);
