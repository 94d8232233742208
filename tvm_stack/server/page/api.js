// Requests to the server. Paths are relative, so the page works under a proxy's prefix.

// Named by the path, since servers behind one proxy share an origin.
const KEY_ITEM = `tvmstack key ${new URL(".", location.href).pathname}`;

let key = inTab((storage) => storage.getItem(KEY_ITEM));

/** `status` is HTTP's, or 0 if there is none. `field` is the request's field at fault. */
export class ApiError extends Error {
  constructor(message, status = 0, field = null) {
    super(message);
    this.status = status;
    this.field = field;
  }
}

export function hasKey() {
  return Boolean(key);
}

export function setKey(value) {
  key = value;
  inTab((storage) => (value ? storage.setItem(KEY_ITEM, value) : storage.removeItem(KEY_ITEM)));
}

export async function getJson(path) {
  const response = await request(path, { signal: AbortSignal.timeout(15_000) });
  return parse(await response.text().catch(brokenOff), response.status);
}

/** Posts JSON text, and yields the answer's events: an array of those that arrived together. */
export async function* postForEvents(path, body, signal) {
  const headers = { "content-type": "application/json" };
  const response = await request(path, { method: "POST", headers, body, signal });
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
    throw new ApiError("The server cannot be reached. Check that it is running, then try again.");
  });
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error; // a proxy's own error is not JSON
  const plain = `The server answered ${`${response.status} ${response.statusText}`.trim()}.`;
  throw new ApiError(error?.message ?? plain, response.status, error?.param);
}

function parse(text, status = 0) {
  try {
    return JSON.parse(text);
  } catch {
    throw new ApiError(`The server sent something other than JSON: ${text.slice(0, 80)}`, status);
  }
}

function brokenOff() {
  throw new ApiError("The connection to the server broke before the answer was finished.");
}

function inTab(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // the browser forbids storage, so a reload asks for the key again
  }
}
