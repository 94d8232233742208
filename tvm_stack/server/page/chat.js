// The chat: connects to the server, and takes each turn from the composer to its answer.

import { Answer } from "./answer.js";
import { ApiError, getJson, postForEvents } from "./api.js";
import { askForKey, closeKeyDialog } from "./key.js";
import { pointAt, showDefaults, systemPrompt, withSettings } from "./settings.js";
import { StatusBar } from "./status.js";
import { Turn } from "./transcript.js";

const element = (id) => document.getElementById(id);
const [message, sendButton] = [element("message"), element("send")];

const WORDING = {
  chat: [element("welcome-title").textContent, element("welcome-text").textContent, message.placeholder],
  completion: [
    "Continue a text",
    "This model has no chat template, so it continues what you write. Each text stands on its own.",
    "Write a text to continue",
  ],
};

let model = null; // its entry in v1/models
let turns = []; // the finished ones
let running = null; // the AbortController of the answer in progress

const statusBar = new StatusBar((status) => {
  showDefaults(status.defaults);
  if (status.model.id !== model?.id || status.model.created !== model?.created) setModel(status.model);
});

const chats = () => model.has_chat_template !== false;

function setModel(card) {
  model = card;
  element("name").textContent = element("name").title = card.id;
  document.title = `${card.id} · tvmstack`;
  element("system-field").hidden = !chats();
  [element("welcome-title").textContent, element("welcome-text").textContent, message.placeholder] =
    WORDING[chats() ? "chat" : "completion"];
}

async function findModel() {
  const card = (await getJson("v1/models"))?.data?.[0];
  if (!card) throw new ApiError("The server lists no model.");
  setModel(card);
  statusBar.start();
}

async function connect() {
  element("error").textContent = "";
  try {
    await findModel();
  } catch (error) {
    report(error);
    if (error.status === 401) return;
  }
  closeKeyDialog();
}

function report(error) {
  if (error.status === 401 || error.status === 404) model = null; // another server may have the address now
  if (error.status === 401) return askForKey(connect);
  const advice = error.field === "messages" && turns.length ? " New chat clears the earlier messages." : "";
  element("error").textContent = error.message + advice;
  pointAt(error.field);
}

/** The path and the body that ask for the next answer. */
function requestFor(question) {
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const shared = { model: model.id, stream: true, stream_options };
  if (!chats()) {
    const max_tokens = model.max_model_len ?? null; // that route's own default is only 16
    return ["v1/completions", withSettings({ ...shared, prompt: question, max_tokens })];
  }
  const messages = [
    ...(systemPrompt() ? [{ role: "system", content: systemPrompt() }] : []),
    ...turns.flatMap((turn) => [
      { role: "user", content: turn.question },
      { role: "assistant", content: turn.answer.text },
    ]),
    { role: "user", content: question },
  ];
  return ["v1/chat/completions", withSettings({ ...shared, messages })];
}

/** Adds a turn. If it fails or is stopped before any text has come, it leaves none and calls `undo`. */
async function ask(question, undo) {
  const conversation = turns;
  const answer = new Answer();
  const turn = new Turn(question, answer, retry);
  const controller = new AbortController();
  let failure = null;
  setRunning(controller);
  element("error").textContent = "";
  element("spoken").textContent = "Answering.";
  turn.attach();
  try {
    if (!model) await findModel();
    for await (const events of postForEvents(...requestFor(question), controller.signal)) {
      answer.add(events);
      turn.update();
    }
  } catch (error) {
    failure = error;
  }
  const stopped = controller.signal.aborted && !answer.finishReason;
  if (answer.finishReason || stopped) failure = null;
  controller.abort(); // after an error of ours, the server would otherwise go on
  setRunning(null);
  element("spoken").textContent = "";
  if (conversation !== turns) return turn.detach(); // New chat ended it
  if ((failure || stopped) && !answer.begun) {
    turn.detach();
    undo();
    if (failure) report(failure);
    return;
  }
  const note = stopped ? "Stopped." : (failure?.message ?? answer.remark(model?.max_model_len));
  turn.finish(note, Boolean(failure));
  turns.push(turn);
  element("spoken").textContent = `${answer.text} ${note}`;
}

function send() {
  const question = message.value;
  if (running || !question.trim()) return;
  setDraft("");
  // The next message may have been begun meanwhile.
  ask(question, () => setDraft(message.value ? `${question}\n\n${message.value}` : question));
}

function retry() {
  const last = turns.pop();
  last.detach();
  sendButton.focus(); // the button that had the focus is gone
  ask(last.question, () => {
    turns.push(last);
    last.attach();
  });
}

function setRunning(controller) {
  running = controller;
  statusBar.busy = Boolean(controller);
  sendButton.textContent = controller ? "Stop" : "Send";
  sendButton.classList.toggle("stops", Boolean(controller));
  statusBar.refresh();
}

function setDraft(text) {
  message.value = text;
  fitDraft();
}

function fitDraft() {
  // The form keeps its height meanwhile, or the conversation above it would scroll.
  message.form.style.minHeight = `${message.form.offsetHeight}px`;
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
  message.form.style.minHeight = "";
}

message.addEventListener("input", fitDraft);
window.addEventListener("resize", fitDraft);
message.addEventListener("keydown", (event) => {
  // Safari ends a composition before its Enter, which only the code 229 gives away.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  send();
});
sendButton.addEventListener("click", (event) => {
  event.preventDefault();
  if (event.detail > 1) return; // a double click must not undo itself
  if (running) running.abort();
  else send();
  if (event.pointerType !== "touch") message.focus(); // on a phone that would raise the keyboard
});
element("new").addEventListener("click", () => {
  running?.abort();
  for (const turn of turns) turn.detach();
  turns = [];
  element("error").textContent = element("spoken").textContent = "";
  message.focus();
});

connect();
