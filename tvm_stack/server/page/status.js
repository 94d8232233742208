// The device, the formats and the KV use in the header, polled while the tab is in view.

import { getJson } from "./api.js";

const [IDLE_PAUSE, BUSY_PAUSE] = [3000, 500]; // ms

const element = (id) => document.getElementById(id);

export class StatusBar {
  busy = false;
  model = null; // the name to ask about, if the server has several
  #onStatus;
  #timer;
  #polls = 0;
  #wanted = false;

  /** `onStatus` is called whenever the server is up, and returns whether it wants to be called again. */
  constructor(onStatus) {
    this.#onStatus = onStatus;
    document.addEventListener("visibilitychange", () => this.refresh());
  }

  start() {
    this.#wanted = true;
    this.refresh();
  }

  async refresh() {
    clearTimeout(this.#timer);
    const poll = ++this.#polls;
    if (!this.#wanted || document.hidden) return;
    const path = this.model === null ? "status" : `status?model=${encodeURIComponent(this.model)}`;
    const [status, error] = await getJson(path).then(
      (found) => [found, null],
      (failure) => [null, failure],
    );
    if (poll !== this.#polls) return;
    const down = Boolean(error) && (error.status === 0 || error.status >= 500);
    const trouble = !down ? "" : error.status ? error.message : "The server cannot be reached.";
    if (element("trouble").textContent !== trouble) element("trouble").textContent = trouble;
    const known = Boolean(status?.kv_pages);
    element("facts").hidden = !known;
    if (known) show(status);
    const wanted = !down && this.#onStatus(status);
    // Otherwise the key is wrong, or a router has no such route, and asking again would not help.
    this.#wanted = known || down || wanted;
    this.#timer = setTimeout(() => this.refresh(), this.busy ? BUSY_PAUSE : IDLE_PAUSE);
  }
}

function show({ device, weight_format, kv_format, kv_pages: { used, cached, total } }) {
  const place = device && (device.name ?? `${device.threads} thread${device.threads === 1 ? "" : "s"}`);
  showFact("device", device && `${device.target}, ${place}`);
  showFact("weight-format", weight_format);
  showFact("kv-format", kv_format);
  const count = (pages) => pages.toLocaleString("en");
  element("kv-use").textContent = `${count(used)} of ${count(total)} in use, ${count(cached)} cached`;
  for (const [id, pages] of Object.entries({ "gauge-used": used, "gauge-cached": cached })) {
    element(id).style.width = pages ? `max(2px, ${(100 * pages) / total}%)` : "0";
  }
}

function showFact(id, text) {
  element(id).parentElement.hidden = !text;
  if (element(id).textContent !== text) element(id).textContent = text; // or a selection would be lost
}
