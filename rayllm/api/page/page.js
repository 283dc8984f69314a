// Whatever a model or the server writes goes in by textContent, so it stays text.
const $ = (selector, within = document) => within.querySelector(selector);
const clone = (template) => $(template).content.firstElementChild.cloneNode(true);

function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function notify(text = "") {
  Object.assign($("#notice"), { textContent: text, hidden: !text });
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if ($("#key").value) headers.Authorization = `Bearer ${$("#key").value}`;
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) throw new Error("This server needs an API key. Enter it above.");
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

// Chat

let conversation = [];
let running = null;

async function listModels() {
  try {
    const { data } = await (await call("v1/models")).json();
    $("#model").replaceChildren(...data.map(({ id }) => new Option(id, id)));
    notify();
  } catch (error) {
    notify(error.message);
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

function requestBody() {
  const system = $("#system").value ? [{ role: "system", content: $("#system").value }] : [];
  const body = { model: $("#model").value, messages: [...system, ...conversation], stream: true };
  for (const input of document.querySelectorAll("#settings [name]"))
    if (input.value) body[input.name] = Number(input.value);
  return JSON.stringify({ ...body, stream_options: { include_usage: true } });
}

async function send(content) {
  const messages = $("#messages"), turns = conversation, began = performance.now();
  turns.push({ role: "user", content });
  add(messages, "div", "message user", content);
  const bubble = add(messages, "div", "message assistant");
  const [thought, text, note] = [add(bubble, "span", "thought"), add(bubble, "span"), add(bubble, "small", "", "…")];
  running = new AbortController();
  $("#send").hidden = true, $("#stop").hidden = false;
  messages.scrollTop = messages.scrollHeight;
  notify();
  try {
    const response = await call("v1/chat/completions", { method: "POST", body: requestBody(), signal: running.signal });
    for await (const { error, choices, usage } of events(response)) {
      if (error) throw new Error(error.message);
      const follows = messages.scrollHeight - messages.scrollTop - messages.clientHeight < 40;
      thought.append(choices[0]?.delta.reasoning_content ?? "");
      text.append(choices[0]?.delta.content ?? "");
      if (usage) note.textContent = `${usage.completion_tokens} tokens in ${((performance.now() - began) / 1000).toFixed(1)} s`;
      if (follows) messages.scrollTop = messages.scrollHeight;
    }
  } catch (error) {
    note.textContent = error.name === "AbortError" ? "Stopped" : "Failed";
    if (error.name !== "AbortError") notify(error.message);
  }
  // Many templates insist that the roles alternate, so a message that got no reply is dropped.
  if (text.textContent) turns.push({ role: "assistant", content: text.textContent });
  else turns.pop();
  running = null;
  $("#send").hidden = false, $("#stop").hidden = true;
}

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  if (running) return;
  send($("#prompt").value);
  $("#prompt").value = "";
};
$("#prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#composer").requestSubmit();
};
$("#stop").onclick = () => running?.abort();
$("#clear").onclick = () => {
  running?.abort();
  conversation = [];
  $("#messages").replaceChildren();
};
$("#key").onchange = listModels;

// Status

const POINTS = 60;
const CHARTS = [
  { label: "Tokens a second", top: 10, read: (now, before) => (now.generated_tokens - before.generated_tokens) / (now.at - before.at || 1) },
  { label: "Running", top: 4, read: (now) => now.running },
  { label: "Queued", top: 4, read: (now) => now.waiting },
  { label: "Cache in use", top: 100, unit: "%", read: (now) => 100 * now.cache_usage },
];
const cards = new Map();

function makeCard(model) {
  const element = $("#status").appendChild(clone("#card"));
  $("h2", element).textContent = model.name;
  const charts = CHARTS.map((chart) => ({ ...chart, values: [], figure: $(".charts", element).appendChild(clone("#chart")) }));
  return { element, charts, before: model };
}

function draw({ label, top, unit = "", values, figure }) {
  const most = Math.max(top, ...values), first = POINTS - values.length;
  const points = values.map((value, index) => `${first + index},${40 - (40 * value) / most}`).join(" ");
  $("span", figure).textContent = label;
  $("strong", figure).textContent = Math.round(values.at(-1)).toLocaleString() + unit;
  $("polyline", figure).setAttribute("points", points);
  $("polygon", figure).setAttribute("points", `${first},40 ${points} ${POINTS - 1},40`);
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

async function poll() {
  try {
    const { models } = await (await call("status")).json();
    for (const model of models) update({ ...model, at: performance.now() / 1000 });
    if (!$("#status").hidden) notify();
  } catch (error) {
    if (!$("#status").hidden) notify(error.message);
  }
  setTimeout(poll, 1000);
}

function showView() {
  const view = location.hash === "#status" ? "#status" : "#chat";
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === view;
    $(link.hash).hidden = link.hash !== view;
  }
}

onhashchange = showView;
showView();
listModels();
poll();
