// The system prompt and the sampling settings. The server judges the values.

import { load, store } from "./storage.js";

const complaint = document.getElementById("settings-error");
const panel = document.getElementById("settings");
const toggle = document.getElementById("toggle");
const form = panel.querySelector("form");
const inputs = [...form.querySelectorAll("input")];

export function systemPrompt() {
  const { value } = form.elements.system;
  return value.trim() ? value : "";
}

/** A request's body: `fields`, and over them the settings that are filled in. */
export function withSettings(fields) {
  const members = new Map(Object.entries(fields).map(([name, value]) => [name, JSON.stringify(value)]));
  for (const input of inputs) {
    unmark(input);
    if (input.value.trim()) members.set(input.name, asJson(input));
  }
  return `{${[...members].map(([name, json]) => `"${name}":${json}`).join(",")}}`;
}

export function showDefaults(defaults) {
  for (const input of inputs) {
    if (input.name in defaults) input.placeholder = `default ${defaults[input.name]}`;
  }
}

/** If the server has refused a setting, leads to it and says why, in the form's own words. */
export function blameSetting({ field, message }) {
  const input = inputs.find(({ name }) => name === field);
  if (!input) return false;
  const label = input.labels[0].textContent.trim();
  const kind = input.inputMode === "numeric" ? "a whole number" : "a number";
  const isText = asJson(input).startsWith('"');
  complaint.textContent = isText ? `${label} must be ${kind}.` : message.replaceAll(field, label);
  show(true);
  input.setAttribute("aria-invalid", "true");
  input.setAttribute("aria-describedby", complaint.id);
  input.focus();
  return true;
}

function asJson(input) {
  const typed = input.value.trim();
  if (/^-?\d+$/.test(typed)) return BigInt(typed).toString(); // a Number would round a 64-bit seed
  // Many keyboards have a decimal comma. In a whole number it could mark thousands, so there it is refused.
  const text = input.inputMode === "numeric" ? typed : typed.replace(",", ".");
  const isNumber = input.inputMode !== "numeric" && Number.isFinite(Number(text));
  return JSON.stringify(isNumber ? Number(text) : typed);
}

function keep(filled) {
  store("settings", filled.length ? filled : null);
  toggle.classList.toggle("changed", filled.length > 0);
}

function unmark(input) {
  if (input.hasAttribute("aria-invalid")) complaint.textContent = "";
  input.removeAttribute("aria-invalid");
  input.removeAttribute("aria-describedby");
}

function show(open) {
  panel.hidden = !open;
  toggle.setAttribute("aria-expanded", open);
}

toggle.addEventListener("click", () => show(panel.hidden));
panel.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing) return;
  show(false);
  toggle.focus();
});
form.addEventListener("input", ({ target }) => {
  unmark(target);
  keep([...new FormData(form)].filter(([, value]) => value.trim()));
});
form.addEventListener("reset", () => {
  inputs.forEach(unmark);
  keep([]);
});

const kept = load("settings") ?? [];
for (const [name, value] of kept) if (form.elements[name]) form.elements[name].value = value;
keep(kept);
