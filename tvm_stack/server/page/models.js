// Choosing among a server's models. The choice outlasts a reload.

import { load, store } from "./storage.js";

const [heading, menu] = ["name", "model"].map((id) => document.getElementById(id));

export class ModelMenu {
  #cards = [];

  constructor(onChoice) {
    menu.addEventListener("change", () => {
      store("model", menu.value);
      onChoice(this.#cards[menu.selectedIndex]);
    });
  }

  set busy(busy) {
    menu.disabled = busy;
  }

  /** Offers the models that chat, or if none does, those that continue text. Returns the chosen one. */
  offer(cards) {
    const writing = cards.filter((card) => card.paths?.includes("/v1/completions") ?? true);
    const chatting = writing.filter((card) => card.has_chat_template);
    this.#cards = chatting.length ? chatting : writing;
    menu.replaceChildren(...this.#cards.map(({ id }) => new Option(id, id)));
    menu.selectedIndex = Math.max(this.#cards.findIndex(({ id }) => id === load("model")), 0);
    menu.hidden = this.#cards.length < 2;
    heading.classList.toggle("spoken", !menu.hidden);
    return this.#cards[menu.selectedIndex];
  }
}
