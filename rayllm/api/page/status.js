import { $, clone, notify } from "./common.js";

const POINTS = 60;
const CHARTS = [
  { label: "Tokens a second", top: 10, read: (now, before) => (now.generated_tokens - before.generated_tokens) / (now.at - before.at || 1) },
  { label: "Running", top: 4, read: (now) => now.running },
  { label: "Queued", top: 4, read: (now) => now.waiting },
  { label: "KV cache in use", top: 100, unit: "%", read: (now) => 100 * now.cache_usage },
];

const cards = new Map();
let heardAt = null;

export function showStatus(models) {
  // After an outage the charts begin again: joining the two ends would draw what nobody measured.
  const wasStale = $("#status").classList.contains("stale");
  for (const [name, card] of cards)
    if (wasStale || !models.some((model) => model.name === name)) {
      card.element.remove();
      cards.delete(name);
    }
  $("#status").classList.remove("stale");
  notify("#stale");
  heardAt = new Date();
  for (const model of models) update({ ...model, at: performance.now() / 1000 });
}

export function markStale() {
  if (!heardAt) return;
  $("#status").classList.add("stale");
  notify("#stale", `Not live. The charts end at ${heardAt.toLocaleTimeString()}.`);
  for (const figure of document.querySelectorAll(".card strong")) figure.textContent = "?";
  for (const replicas of document.querySelectorAll(".replicas")) replicas.textContent = "Replicas: unknown";
}

function makeCard(model) {
  const element = $("#status").appendChild(clone("#card"));
  $("h2", element).textContent = model.name;
  const charts = CHARTS.map((chart) => ({ ...chart, values: [], figure: $(".charts", element).appendChild(clone("#chart")) }));
  return { element, charts, before: model };
}

function update(model) {
  const card = cards.get(model.name) ?? cards.set(model.name, makeCard(model)).get(model.name);
  const states = Object.entries(model.replicas).map(([state, count]) => `${count} ${state.toLowerCase()}`);
  $(".replicas", card.element).textContent = `Replicas: ${states.join(", ") || "none"}`;
  $(".problem", card.element).textContent = model.problem ?? "";
  for (const chart of card.charts) {
    chart.values = [...chart.values, Math.max(0, chart.read(model, card.before))].slice(-POINTS);
    draw(chart);
  }
  card.before = model;
}

function draw({ label, top, unit = "", values, figure }) {
  const max = Math.max(top, ...values), first = POINTS - values.length;
  const points = values.map((value, index) => `${first + index},${40 - (40 * value) / max}`).join(" ");
  $("span", figure).textContent = label;
  $("strong", figure).textContent = Math.round(values.at(-1)).toLocaleString() + unit;
  $("polyline", figure).setAttribute("points", points);
  $("polygon", figure).setAttribute("points", `${first},40 ${points} ${POINTS - 1},40`);
}
