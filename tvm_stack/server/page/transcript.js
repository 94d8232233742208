// The conversation on the screen. Text goes only into text nodes.

import { copyOnClick } from "./clipboard.js";
import { MarkdownView } from "./markdown.js";
import { thumbnail } from "./pictures.js";

const [scroller, list, welcome, latest, template] = ["scroller", "turns", "welcome", "latest", "turn"].map(
  (id) => document.getElementById(id),
);
const UNFINISHED = { note: "Cut off: the page was left during this answer.", failed: false };

let following = true;
let lastTop = 0;

/** A question, which is { text, pictures }, and its answer as it grows. */
export class Turn {
  element = template.content.firstElementChild.cloneNode(true);
  markdown = false; // a text that is only continued stays plain
  #ending = null;
  #view = null;
  #text = this.#part(".answer").appendChild(new Text());
  #reasoning = this.#part(".reasoning p").appendChild(new Text());

  constructor(question, answer) {
    this.question = question;
    this.answer = answer;
    this.#part(".question").textContent = question.text;
    this.#part(".pictures").append(...question.pictures.map(thumbnail));
    this.#part(".pictures").hidden = !question.pictures.length;
    copyOnClick(this.#part(".copy"), () => answer.text);
  }

  static restored({ question: text, pictures = [], answer, markdown, note, failed }) {
    const turn = Object.assign(new Turn({ text, pictures }, answer), { markdown });
    turn.finish(note, failed);
    return turn;
  }

  toJSON() {
    const { question, markdown, answer: { text, reasoning, speed } } = this;
    const asked = { question: question.text, pictures: question.pictures };
    return { ...asked, markdown, answer: { text, reasoning, speed }, ...(this.#ending ?? UNFINISHED) };
  }

  update() {
    // Appended, so that a selection survives.
    if (this.markdown) this.#markdownView().show(this.answer.text, Boolean(this.#ending));
    else this.#text.appendData(this.answer.text.slice(this.#text.length));
    this.#reasoning.appendData(this.answer.reasoning.slice(this.#reasoning.length));
    this.#part(".reasoning").hidden = !this.answer.reasoning;
    this.#part(".speed").textContent = this.answer.speed;
  }

  finish(note, failed) {
    this.#ending = { note, failed };
    this.update();
    this.element.setAttribute("aria-busy", "false");
    this.#part(".note").textContent = note;
    this.#part(".note").classList.toggle("failed", failed);
    this.#part(".copy").hidden = !this.answer.text;
  }

  #markdownView() {
    if (this.#view) return this.#view;
    this.#text.remove();
    this.#part(".answer").classList.add("markdown");
    return (this.#view = new MarkdownView(this.#part(".answer"), (reason) => {
      this.#part(".unformatted").textContent = reason && `Some of this is not formatted. ${reason}`;
    }));
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }
}

/** The turns that are already in place stay as they are. */
export function showTurns(turns) {
  const differs = turns.findIndex((turn, index) => turn.element !== list.children[index]);
  const same = differs < 0 ? turns.length : differs;
  while (list.childElementCount > same) list.lastElementChild.remove();
  list.append(...turns.slice(same).map((turn) => turn.element));
  welcome.hidden = turns.length > 0;
  follow();
}

function follow() {
  following = true;
  latest.hidden = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

// Any move up ends the following, and reaching the end starts it again.
function noticeScroll() {
  if (scroller.scrollHeight - scroller.clientHeight - scroller.scrollTop < 2) following = true;
  else if (scroller.scrollTop < lastTop) following = false;
  lastTop = scroller.scrollTop;
  latest.hidden = following;
}

scroller.addEventListener("scroll", noticeScroll);
latest.addEventListener("click", () => {
  follow();
  scroller.focus();
});
const observer = new ResizeObserver(() => {
  noticeScroll();
  if (following) follow();
});
observer.observe(list);
observer.observe(scroller);
