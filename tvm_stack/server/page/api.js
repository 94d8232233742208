// Requests to the server. Paths are relative, so the page works under a proxy's prefix.

import { load, store } from "./storage.js";

const POST = { method: "POST", headers: { "content-type": "application/json" } };

let key = load("key");

/** `status` is HTTP's, or 0 if there is none. `field` is the request's field at fault. */
export class ApiError extends Error {
  constructor(message, status = 0, field = null, code = null) {
    super(message);
    Object.assign(this, { status, field, code });
  }

  /** Whether the server is down, or says that it is. */
  get isOutage() {
    return this.code === "unreachable" || [502, 503, 504].includes(this.status);
  }
}

export function hasKey() {
  return Boolean(key);
}

export function setKey(value) {
  key = value;
  store("key", value);
}

export async function getJson(path, options = {}) {
  const response = await request(path, { ...options, signal: AbortSignal.timeout(15_000) });
  return parse(await response.text().catch(brokenOff), response.status);
}

export function postJson(path, body) {
  return getJson(path, { ...POST, body });
}

/** Posts JSON text, and yields the answer's events: an array of those that arrived together. */
export async function* postForEvents(path, body, signal) {
  const response = await request(path, { ...POST, body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(brokenOff);
    if (done) brokenOff();
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    const data = lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim());
    yield data.filter((text) => text !== "[DONE]").map((text) => parse(text));
    if (data.includes("[DONE]")) {
      while (!(await reader.read().catch(() => ({ done: true }))).done); // or it counts as a hang-up
      return;
    }
  }
}

async function request(path, options) {
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    const message = "The server cannot be reached. Check that it is running, then try again.";
    throw new ApiError(message, 0, null, "unreachable");
  });
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error; // a proxy's own error is not JSON
  const plain = `The server answered ${`${response.status} ${response.statusText}`.trim()}.`;
  throw new ApiError(error?.message ?? plain, response.status, error?.param, error?.code);
}

function parse(text, status = 0) {
  try {
    return JSON.parse(text);
  } catch {
    throw new ApiError(`The server sent something other than JSON: ${text.slice(0, 80)}`, status);
  }
}

function brokenOff() {
  const message = "The connection to the server broke before the answer was finished.";
  throw new ApiError(message, 0, null, "unreachable");
}
