// Buttons that copy a text.

const SHOWN = 1500; // ms

export function copyOnClick(button, getText) {
  button.addEventListener("click", async () => {
    button.textContent = (await copy(getText())) ? "Copied" : "Cannot copy";
    setTimeout(() => (button.textContent = "Copy"), SHOWN);
  });
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  // Over plain HTTP, a browser offers only this older way.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return copied;
}
