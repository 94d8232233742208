// An answer's Markdown, which the server parses. Only the elements and attributes named here are ever made.

import { postJson } from "./api.js";
import { copyOnClick } from "./clipboard.js";

const TAGS = /^(p|h[1-6]|[ou]l|li|blockquote|hr|table|thead|tbody|t[rhd]|em|strong|s|code|a)$/;
const LINK = /^(https?:\/\/|mailto:)/i;
const MOST_SENT = 2 ** 16; // characters, the server's limit
// The pause between parses grows with the text that is parsed again, so the server's load stays level.
const [SHORTEST_PAUSE, CHARACTERS_PER_MS] = [150, 10];

const codeBlock = document.getElementById("code-block").content.firstElementChild;
let queue = Promise.resolve(); // one request at a time, though a reload brings many answers at once

/** Shows a text that only grows. What has not been parsed yet follows as plain text. */
export class MarkdownView {
  #element;
  #onTrouble;
  #text = "";
  #finished = false;
  #settled = 0; // characters whose blocks are final
  #parsed = 0;
  #unsettled = []; // { json, node } for each block after those
  #plain = new Text();
  #working = false;
  #wake = () => {};

  /** `onTrouble` is told why a part stays plain text, or "" once none does. */
  constructor(element, onTrouble) {
    this.#element = element;
    this.#onTrouble = onTrouble;
    element.append(this.#plain);
  }

  show(text, finished) {
    this.#plain.appendData(text.slice(this.#text.length));
    this.#text = text;
    this.#finished = finished;
    if (finished) this.#wake();
    if (!this.#working && this.#parsed < text.length) this.#catchUp();
  }

  async #catchUp() {
    this.#working = true;
    this.#element.setAttribute("aria-busy", "true");
    try {
      while (this.#parsed < this.#text.length) {
        await (queue = queue.catch(() => {}).then(() => this.#parse()));
        if (!this.#finished) await this.#pause();
      }
      this.#onTrouble("");
    } catch (error) {
      this.#onTrouble(error.message);
      if (!this.#finished) await this.#pause();
    }
    this.#working = false;
    this.#element.removeAttribute("aria-busy");
  }

  #pause() {
    return new Promise((resolve) => {
      this.#wake = resolve;
      setTimeout(resolve, Math.max(SHORTEST_PAUSE, (this.#parsed - this.#settled) / CHARACTERS_PER_MS));
    });
  }

  async #parse() {
    const text = this.#text.slice(this.#settled, this.#settled + MOST_SENT).replace(/[\ud800-\udbff]$/, "");
    const end = this.#settled + text.length;
    if (end === this.#parsed) throw new Error("One of its blocks is too long.");
    const { settled, unsettled, rest } = await postJson("page/markdown", JSON.stringify({ text }));
    const earlier = this.#unsettled;
    const blocks = [...settled, ...unsettled].map((parts, index) => {
      const json = JSON.stringify(parts);
      // A block that is the same stays in place, and with it a selection.
      return earlier[index]?.json === json ? earlier[index] : { json, node: build(parts) };
    });
    blocks.forEach(({ node }, index) => {
      if (!earlier[index]) this.#element.append(node);
      else if (earlier[index].node !== node) earlier[index].node.replaceWith(node);
    });
    for (const { node } of earlier.slice(blocks.length)) node.remove();
    this.#unsettled = blocks.slice(settled.length);
    this.#settled = end - rest.length;
    this.#parsed = end;
    this.#placePlainText(rest);
  }

  /** Text that goes on with the last line is shown within its block. */
  #placePlainText(parsed) {
    const last = this.#unsettled.at(-1)?.node;
    const leaf = last && [last, ...last.querySelectorAll("p, li, td, pre code")].at(-1);
    const goesOn = leaf && (leaf.matches("code") || !parsed.endsWith("\n")) && !/(```|~~~)\s*$/.test(parsed.slice(-80));
    const space = goesOn && !leaf.matches("code") && !this.#finished && parsed.endsWith(" ") ? " " : "";
    this.#plain.data = space + this.#text.slice(this.#parsed);
    (goesOn ? leaf : this.#element).append(this.#plain);
  }
}

/** Each part starts an element, is text, or is null and ends an element. */
function build(parts) {
  const open = [new DocumentFragment()];
  for (const part of parts) {
    if (part === null) open.pop();
    else if (typeof part === "string") open.at(-1).append(part);
    else open.push(part.tag === "pre" ? addCode(open.at(-1), part) : addElement(open.at(-1), part));
  }
  return open[0].firstChild;
}

function addCode(parent, { language }) {
  const block = parent.appendChild(codeBlock.cloneNode(true));
  const code = block.querySelector("code");
  block.querySelector("span").textContent = language;
  copyOnClick(block.querySelector("button"), () => code.textContent.replace(/\n$/, ""));
  return code;
}

function addElement(parent, { tag, href, start, style }) {
  const node = parent.appendChild(document.createElement(TAGS.test(tag) ? tag : "span"));
  if (/^(p|h\d|[ou]l|blockquote)$/.test(tag)) node.dir = "auto";
  if (tag === "ol") node.start = start ?? 1;
  if (tag === "table") node.tabIndex = 0; // so that keys can scroll it
  if (style) node.style.textAlign = style.replace("text-align:", "");
  if (tag === "a" && LINK.test(href)) {
    Object.assign(node, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
  }
  return node;
}
