// The draft, with its Send and Stop buttons. They are two, so that a late press on Stop cannot be a Send.

import { load, store } from "./storage.js";

const [message, sendButton, stopButton, scroller] = ["message", "send", "stop", "scroller"].map((id) =>
  document.getElementById(id),
);
const touchOnly = matchMedia("(pointer: coarse)"); // such a keyboard has no Shift+Enter

export class Composer {
  #pictures;

  constructor(pictures, onSend, onStop) {
    this.#pictures = pictures;
    const send = () => {
      const text = message.value;
      if (sendButton.disabled || pictures.isReading || (!text.trim() && pictures.isEmpty)) return;
      setDraft("");
      onSend({ text, pictures: pictures.take() });
    };
    setDraft(load("draft") ?? "");
    message.addEventListener("input", draftChanged);
    window.addEventListener("resize", fitDraft);
    message.addEventListener("keydown", (event) => {
      // Safari ends a composition before its Enter, which only the code 229 gives away.
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
      if (touchOnly.matches && !event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      send();
    });
    sendButton.addEventListener("click", () => {
      send();
      if (!touchOnly.matches) message.focus(); // on a phone that would raise the keyboard
    });
    stopButton.addEventListener("click", (event) => {
      onStop();
      if (event.pointerType === "mouse") message.focus();
    });
  }

  set busy(busy) {
    if (document.activeElement === stopButton) scroller.focus(); // in the draft, a late Enter would send
    sendButton.disabled = busy;
    stopButton.hidden = !busy;
    fitDraft();
  }

  /** Returns a message that was not answered to the draft, where the next may have been begun. */
  putBack({ text, pictures }) {
    setDraft([text, message.value].filter(Boolean).join("\n\n"));
    this.#pictures.putBack(pictures);
  }
}

function setDraft(text) {
  message.value = text;
  draftChanged();
}

function draftChanged() {
  store("draft", message.value);
  fitDraft();
}

function fitDraft() {
  // The form keeps its height meanwhile, or the conversation above it would scroll.
  message.form.style.minHeight = `${message.form.offsetHeight}px`;
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
  message.form.style.minHeight = "";
}
