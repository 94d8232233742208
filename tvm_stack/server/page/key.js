// The dialog that asks for the API key.

import { hasKey, setKey } from "./api.js";

const [dialog, input, error] = ["key-dialog", "key", "key-error"].map((id) => document.getElementById(id));

/** After a 401. `connect` tries the new key, and calls this again or `closeKeyDialog`. */
export function askForKey(connect) {
  error.textContent = hasKey() ? "The server refused that key. Check it, and try again." : "";
  setKey(null);
  if (!dialog.open) dialog.showModal();
  input.select();
  dialog.onsubmit = (event) => {
    event.preventDefault();
    const key = input.value.trim();
    if (/^[!-~]+$/.test(key)) {
      error.textContent = "";
      setKey(key);
      connect();
    } else {
      error.textContent = "A key has only ASCII letters, digits and punctuation, with no spaces.";
    }
  };
}

export function closeKeyDialog() {
  input.value = "";
  if (!dialog.open) return;
  dialog.close();
  document.getElementById("message").focus();
}
