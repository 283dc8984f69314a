import { showModels, showReplicas } from "./chat.js";
import { $, call, notify } from "./common.js";
import { markStale, showStatus } from "./status.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 10_000;

let timer;
let round = 0;

async function read(path) {
  const response = await call(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  return response.json().catch(() => Promise.reject(new Error("The server cannot be reached.")));
}

async function poll() {
  clearTimeout(timer);
  const mine = ++round;
  const [status, models] = await Promise.allSettled([read("status"), read("v1/models")]);
  if (mine !== round) return; // the key has changed meanwhile
  const error = status.reason ?? models.reason;
  if (!error && !$("#notice").hidden) notify("#failure"); // it spoke of the outage, which is over
  notify("#notice", error?.message);
  timer = setTimeout(poll, POLL_MS);
  if (models.value) showModels(models.value.data);
  if (!status.value) return markStale();
  showReplicas(status.value.models);
  showStatus(status.value.models);
}

function showView() {
  const view = location.hash === "#status" ? "#status" : "#chat";
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === view;
    $(link.hash).hidden = link.hash !== view;
  }
}

$("#key").onchange = poll;
onhashchange = showView;
showView();
poll();
