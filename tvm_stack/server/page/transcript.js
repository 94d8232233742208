// The conversation on the screen. Text goes only into text nodes.

const [scroller, list, welcome, latest, template] = ["scroller", "turns", "welcome", "latest", "turn"].map(
  (id) => document.getElementById(id),
);

let following = true;
let lastTop = 0;

/** A question, and its answer as it grows. */
export class Turn {
  #element = template.content.firstElementChild.cloneNode(true);
  #text = this.#part(".answer").appendChild(new Text());
  #reasoning = this.#part(".reasoning p").appendChild(new Text());

  constructor(question, answer, onRetry) {
    this.question = question;
    this.answer = answer;
    this.#part(".question").textContent = question;
    this.#part(".retry").addEventListener("click", onRetry);
  }

  attach() {
    list.append(this.#element);
    welcome.hidden = true;
    follow();
  }

  detach() {
    this.#element.remove();
    welcome.hidden = list.childElementCount > 0;
  }

  update() {
    // Appended, so that a selection survives.
    this.#text.appendData(this.answer.text.slice(this.#text.length));
    this.#reasoning.appendData(this.answer.reasoning.slice(this.#reasoning.length));
    this.#part(".reasoning").hidden = !this.answer.reasoning;
    this.#part(".speed").textContent = this.answer.speed;
  }

  finish(note, failed) {
    this.update();
    this.#element.setAttribute("aria-busy", "false");
    this.#part(".note").textContent = note;
    this.#part(".note").classList.toggle("failed", failed);
  }

  #part(selector) {
    return this.#element.querySelector(selector);
  }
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
