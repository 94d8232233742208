// The chat: connects to the server, and takes each turn from the composer to its answer.

import { Answer } from "./answer.js";
import { ApiError, getJson, postForEvents, postJson } from "./api.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { askForKey, closeKeyDialog } from "./key.js";
import { ModelMenu } from "./models.js";
import { Pictures } from "./pictures.js";
import { blameSetting, showDefaults, systemPrompt, withSettings } from "./settings.js";
import { StatusBar } from "./status.js";
import { Turn } from "./transcript.js";

const element = (id) => document.getElementById(id);
const message = element("message");

const WORDING = {
  chat: [element("welcome-title").textContent, element("welcome-text").textContent, message.placeholder],
  completion: [
    "Continue a text",
    "This model has no chat template, so it continues what you write. Each text stands on its own.",
    "Write a text to continue",
  ],
};
const SHORTEST_ERROR = 2000; // ms for which an outage's message stays, so that it can be read

let model = null; // its entry in v1/models
let stop = null; // ends the answer in progress
let outageAt = null; // when the error that is shown came, if it is of a server that was down

const conversation = new Conversation();
const pictures = new Pictures(showError);
const composer = new Composer(pictures, send, () => stop?.());
const menu = new ModelMenu((card) => {
  setModel(card);
  showError("");
  statusBar.start();
});
const statusBar = new StatusBar((status) => {
  if (outageAt !== null && performance.now() - outageAt > SHORTEST_ERROR) {
    showError("");
    if (!model) connect();
  }
  if (status?.model?.paths && status.model.id !== statusBar.model) {
    findModel().catch(report); // a server of several has taken this address, and this is of its first
    return true;
  }
  if (status?.defaults) showDefaults(status.defaults);
  if (status?.model && (status.model.id !== model?.id || status.model.created !== model?.created)) {
    setModel(status.model);
  }
  return outageAt !== null;
});

const chats = () => model?.has_chat_template !== false;

function setModel(card) {
  model = pictures.model = card;
  statusBar.model = card.paths ? card.id : null; // only a server of several lists their paths
  element("name").textContent = element("name").title = card.id;
  document.title = `${card.id} · tvmstack`;
  element("system-field").hidden = !chats();
  [element("welcome-title").textContent, element("welcome-text").textContent, message.placeholder] =
    WORDING[chats() ? "chat" : "completion"];
  for (const turn of conversation.turns) turn.update(); // its Markdown may have waited for the server
}

async function findModel() {
  const card = menu.offer((await getJson("v1/models"))?.data ?? []);
  if (!card) throw new ApiError("The server lists no model.");
  setModel(card);
  statusBar.start();
}

async function connect() {
  showError("");
  try {
    await findModel();
  } catch (error) {
    report(error);
    if (error.status === 401) return;
  }
  closeKeyDialog();
}

function showError(text, outage = false) {
  element("error").textContent = text;
  outageAt = outage ? performance.now() : null;
  if (outage) statusBar.start();
}

function report(error) {
  if (error.status === 401 || error.status === 404) model = null; // another server may have the address now
  if (error.status === 401) askForKey(connect);
  else if (!blameSetting(error)) showError(error.message, error.isOutage);
}

/** The server's own words are for programmers, and cannot know what would help here. */
async function reportTooLong(question, hasEarlier) {
  const start = `The model's context of ${model.max_model_len.toLocaleString("en")} tokens cannot hold`;
  const said = `${start} ${hasEarlier ? "the conversation with " : ""}this message.`;
  showError(said);
  const fitsAlone = async () => {
    const body = JSON.stringify({ model: model.id, messages: messagesFor([], question) });
    return (await postJson("tokenize", body)).count < model.max_model_len;
  };
  const helps = hasEarlier && (await fitsAlone().catch(() => false));
  const shorten = `Shorten it${question.pictures.length ? ", remove a picture" : ""}${chats() && systemPrompt() ? ", or the system prompt" : ""}.`;
  if (element("error").textContent === said) showError(`${said} ${helps ? "New chat makes room." : shorten}`);
}

function contentOf({ text, pictures }) {
  if (!pictures.length) return text;
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

/** A server that refuses a body while it is being sent looks to the browser like one that is down. */
function checkPictures(questions) {
  const urls = questions.flatMap((question) => question.pictures.map(({ url }) => url));
  if (!urls.length) return;
  const remedy = questions.at(-1).pictures.length < urls.length ? "New chat makes room." : "Remove some.";
  if (!model.input_modalities?.includes("image")) throw new ApiError(`This model does not take pictures. ${remedy}`);
  const { max_images, max_body } = model.limits;
  if (urls.length > max_images) throw new ApiError(`The limit of pictures in a chat is ${max_images}. ${remedy}`);
  if (urls.reduce((sum, url) => sum + url.length, 0) > max_body) {
    throw new ApiError(`This chat's pictures are too large to send together. ${remedy}`);
  }
}

function messagesFor(turns, question) {
  return [
    ...(systemPrompt() ? [{ role: "system", content: systemPrompt() }] : []),
    ...turns.flatMap((turn) => [
      { role: "user", content: contentOf(turn.question) },
      { role: "assistant", content: turn.answer.text },
    ]),
    { role: "user", content: contentOf(question) },
  ];
}

/** The path and the body that ask for the answer after `turns`. */
function requestFor(turns, question) {
  checkPictures([...(chats() ? turns : []).map((turn) => turn.question), question]);
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const shared = { model: model.id, stream: true, stream_options };
  if (chats()) return ["v1/chat/completions", withSettings({ ...shared, messages: messagesFor(turns, question) })];
  const max_tokens = model.max_model_len ?? null; // that route's own default is only 16
  return ["v1/completions", withSettings({ ...shared, prompt: question.text, max_tokens })];
}

/** Adds a turn after `turns`. If it fails or is stopped before any text has come, all is as it was. */
async function ask(turns, question, action) {
  const before = conversation.state;
  const answer = new Answer();
  const turn = new Turn(question, answer);
  const controller = new AbortController();

  const end = (failure, stopped = false) => {
    if (controller.signal.aborted) return;
    controller.abort(); // after an error of ours, the server would otherwise go on
    setStop(null);
    element("spoken").textContent = "";
    if (answer.finishReason) [failure, stopped] = [null, false];
    if ((failure || stopped) && !answer.begun) {
      conversation.set(before);
      if (!action) composer.putBack(question);
      if (failure?.code === "context_length_exceeded") reportTooLong(question, chats() && turns.length > 0);
      else if (failure) report(failure);
      return;
    }
    const note = stopped ? "Stopped." : (failure?.message ?? answer.remark(model?.max_model_len, chats()));
    turn.finish(note, Boolean(failure));
    conversation.save();
    element("spoken").textContent = `${answer.text} ${note}`;
  };

  setStop(() => end(null, true));
  showError("");
  element("spoken").textContent = "Answering.";
  conversation.change([...turns, turn], action);
  try {
    if (!model) await findModel();
    turn.markdown = chats();
    for await (const events of postForEvents(...requestFor(turns, question), controller.signal)) {
      if (controller.signal.aborted) break;
      answer.add(events);
      turn.update();
    }
    end(null);
  } catch (error) {
    end(error);
  }
}

function send(question) {
  ask(conversation.turns, question);
}

function setStop(end) {
  stop = end;
  statusBar.busy = composer.busy = menu.busy = Boolean(end);
  statusBar.refresh();
}

element("turns").addEventListener("click", ({ target }) => {
  if (!target.matches(".retry") || stop) return;
  element("scroller").focus(); // the button that has the focus is about to go
  ask(conversation.turns.slice(0, -1), conversation.turns.at(-1).question, "Retry");
});
element("new").addEventListener("click", () => {
  stop?.();
  if (conversation.turns.length) conversation.change([], "New chat");
  showError("");
  element("spoken").textContent = "";
  message.focus();
});
element("undo").addEventListener("click", () => {
  const { earlier } = conversation.state; // first, as a Retry that is stopped early undoes itself
  stop?.();
  conversation.undo(earlier);
  showError("");
  element("scroller").focus();
});

connect();
