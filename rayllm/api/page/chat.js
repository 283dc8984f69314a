// The screen shows exactly the history that the model is sent. A message that got no reply goes back into the box.
import { $, call, clone, notify } from "./common.js";
import { attached, setAttached, thumbnail } from "./images.js";

const STORAGE_KEY = `rayllm ${location.pathname}`; // several applications may share an origin
const FIELDS = [...document.querySelectorAll("#composer [name]")];

let turns = []; // each is { prompt, images, thought, text, note, isCut }
let running = null; // { turn, element, controller, parent }
let chosenModel = "";
let parents = new Map(); // the model of each adapter
let takeImages = new Set();

export function showModels(listed) {
  const cards = listed.filter(({ task = "generate" }) => task === "generate");
  parents = new Map(cards.map(({ id, parent }) => [id, parent ?? id]));
  chosenModel ||= cards[0]?.id ?? "";
  // A choice that has gone stays in the list, so that no message goes to another model unasked.
  const options = cards.map(({ id }) => new Option(id, id));
  if (chosenModel && !parents.has(chosenModel)) options.push(new Option(`${chosenModel} (not served)`, chosenModel));
  const labels = (list) => JSON.stringify([...list].map((option) => option.text));
  if (labels(options) !== labels($("#model").options)) $("#model").replaceChildren(...options);
  $("#model").value = chosenModel;
  takeImages = new Set(cards.filter((card) => card.max_images).map(({ id }) => id));
  chooseModel();
}

function chooseModel() {
  chosenModel = $("#model").value;
  $("#attach").hidden = !takeImages.has(chosenModel);
}

export function showReplicas(models) {
  const model = models.find(({ name }) => name === running?.parent);
  if (!model || hasReply(running.turn)) return;
  const waiting = model.replicas.RUNNING ? "Waiting for the first token…" : `${model.name} is starting…`;
  $("small", running.element).textContent = model.problem ?? waiting;
}

const hasReply = (turn) => Boolean(turn.text || turn.thought);

function addTurn(turn) {
  const element = $("#messages").appendChild(clone("#turn"));
  $(".user", element).append(...(turn.images ?? []).map(thumbnail), turn.prompt);
  $(".thought", element).textContent = turn.thought;
  $(".text", element).textContent = turn.text;
  $(".retry", element).onclick = retry;
  showNote(element, turn);
  $("#messages").scrollTop = $("#messages").scrollHeight;
  return element;
}

function showNote(element, turn) {
  $("small", element).textContent = turn.note;
  $("small", element).classList.toggle("cut", turn.isCut);
  $(".retry", element).hidden = !turn.isCut;
}

function userMessage({ prompt, images = [] }) {
  const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: prompt }];
  return { role: "user", content: images.length ? parts : prompt };
}

function requestBody(next) {
  const messages = $("#system").value ? [{ role: "system", content: $("#system").value }] : [];
  for (const turn of turns) messages.push(userMessage(turn), { role: "assistant", content: turn.text });
  messages.push(userMessage(next));
  const body = { model: chosenModel || undefined, messages, stream: true, stream_options: { include_usage: true } };
  for (const input of document.querySelectorAll("#settings [type=number]"))
    if (input.value) body[input.name] = Number(input.value);
  return JSON.stringify(body);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", chunk; !(chunk = await reader.read().catch(() => ({ done: true }))).done; ) {
    const lines = (rest + chunk.value).split("\n\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

// Fills in the turn as its reply arrives. It throws unless the model itself ended the reply.
async function stream({ turn, element, controller }, body) {
  const began = performance.now(), messages = $("#messages");
  const response = await call("v1/chat/completions", { method: "POST", body, signal: controller.signal });
  let finishReason, counts = "";
  for await (const { error, choices, usage } of events(response)) {
    if (error) throw new Error(error.message);
    const follows = messages.scrollHeight - messages.scrollTop - messages.clientHeight < 40;
    const delta = choices[0]?.delta ?? {};
    for (const [part, text] of [["thought", delta.reasoning_content], ["text", delta.content]]) {
      turn[part] += text ?? "";
      if (text) $(`.${part}`, element).append(text);
    }
    if (hasReply(turn)) $("small", element).textContent = "…";
    finishReason ??= choices[0]?.finish_reason;
    if (usage) counts = `${usage.completion_tokens} tokens in ${((performance.now() - began) / 1000).toFixed(1)} s`;
    if (follows) messages.scrollTop = messages.scrollHeight;
  }
  if (!finishReason) throw new Error("The connection to the server was lost.");
  if (finishReason === "abort") throw new Error("The model was paused.");
  turn.isCut = finishReason === "length";
  turn.note = turn.isCut ? `Cut off at the token limit. ${counts}` : counts;
}

async function send({ prompt, images = [] }) {
  const turn = { prompt, images, thought: "", text: "", note: "Waiting for the first token…", isCut: false };
  const mine = { turn, element: addTurn(turn), controller: new AbortController(), parent: parents.get(chosenModel) };
  setRunning(mine);
  notify("#failure");
  let failure = null;
  await stream(mine, requestBody(turn)).catch((error) => (failure = error.message));
  if (running !== mine) return; // the chat has been cleared
  setRunning(null);
  const stopped = mine.controller.signal.aborted;
  if (failure && !hasReply(turn)) {
    mine.element.remove();
    $("#prompt").value = withDraft(prompt);
    setAttached([...images, ...attached]);
    notify("#failure", `${stopped ? "Stopped before any reply." : `Not sent. ${failure}`} Your message is back in the box.`);
  } else {
    if (failure) Object.assign(turn, { isCut: true, note: stopped ? "Stopped" : `Cut off. ${failure}` });
    turns.push(turn);
    showNote(mine.element, turn);
  }
  save();
}

const withDraft = (prompt) => [prompt, $("#prompt").value].filter(Boolean).join("\n\n");

function setRunning(value) {
  running = value;
  const [shown, gone] = value ? [$("#stop"), $("#send")] : [$("#send"), $("#stop")];
  if (document.activeElement === gone) $("#prompt").focus();
  shown.hidden = false;
  gone.hidden = true;
}

function retry(event) {
  if (running || event.detail > 1) return;
  $("#messages").lastElementChild.remove();
  $("#prompt").focus();
  send(turns.pop());
}

// The chat outlives a reload, and ends with the tab. The key is never stored.
function save() {
  const state = { turns: [...turns], model: chosenModel, attached, fields: Object.fromEntries(FIELDS.map(({ name, value }) => [name, value])) };
  if (running && hasReply(running.turn)) state.turns.push({ ...running.turn, isCut: true, note: "Cut off by a reload." });
  else if (running) {
    state.fields.prompt = withDraft(running.turn.prompt);
    state.attached = [...running.turn.images, ...attached];
  }
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(state));
  } catch {
    notify("#failure", "The browser will not store this chat, so a reload would lose it.");
  }
}

function restore() {
  let state;
  try {
    state = JSON.parse(sessionStorage.getItem(STORAGE_KEY));
  } catch {} // the browser forbids storage, which `save` reports
  if (!state) return;
  ({ turns, model: chosenModel } = state);
  turns.forEach(addTurn);
  setAttached(state.attached ?? []);
  for (const field of FIELDS) field.value = state.fields[field.name] ?? field.value;
}

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  if (running) return;
  const message = { prompt: $("#prompt").value, images: attached };
  $("#prompt").value = "";
  setAttached([]);
  send(message);
};
// The browser cannot point at a bad value while the settings are closed.
$("#settings").addEventListener("invalid", ({ target }) => {
  $("#composer details").open = true;
  notify("#failure", `${target.labels[0].textContent.trim()}: ${target.validationMessage}`);
}, true);
$("#prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#composer").requestSubmit();
};
// Stop and Send take each other's place, so the second half of a double click must hit neither.
$("#stop").onclick = (event) => event.detail > 1 || running?.controller.abort();
$("#send").onclick = (event) => event.detail <= 1;
$("#model").onchange = chooseModel;
$("#clear").onclick = () => {
  running?.controller.abort();
  setRunning(null);
  turns = [];
  $("#messages").replaceChildren();
  notify("#failure");
  save();
};
document.onvisibilitychange = onpagehide = save;
restore();
