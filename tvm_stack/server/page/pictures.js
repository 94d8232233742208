// The draft's pictures: chosen, dropped or pasted. Each is { name, url }, whose data URL holds the whole file.

import { load, store } from "./storage.js";

const [tray, attach, chooser, message, unkept] = ["tray", "attach", "chooser", "message", "tray-unkept"].map((id) =>
  document.getElementById(id),
);
const TYPES = chooser.accept.split(",");
const megabytes = (bytes) => `${(bytes / 2 ** 20).toLocaleString("en", { maximumFractionDigits: 1 })} MB`;

export function thumbnail({ name, url }) {
  return Object.assign(new Image(), { src: url, alt: name, title: name, decoding: "async" });
}

export class Pictures {
  #all = [];
  #limits = null; // the server's, if its model takes pictures
  #reading = Promise.resolve(); // files are added in the order in which they came
  #waiting = 0;
  #onError;

  constructor(onError) {
    this.#onError = onError;
    this.#set(load("draft pictures") ?? []);
    attach.addEventListener("click", () => chooser.click());
    chooser.addEventListener("change", () => {
      this.#add([...chooser.files]);
      chooser.value = ""; // or the same file could not be chosen again
      message.focus();
    });
    document.addEventListener("paste", (event) => {
      const { files, types } = event.clipboardData;
      // An office program copies a picture of its text too.
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      this.#add([...files]);
    });
    for (const kind of ["dragover", "dragleave", "drop"]) {
      document.addEventListener(kind, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault(); // or the browser would leave the chat for the file
        message.form.classList.toggle("dropping", kind === "dragover" && Boolean(this.#limits));
        if (kind === "drop") this.#add([...event.dataTransfer.files]);
      });
    }
  }

  /** `card` is the model's entry in v1/models. */
  set model(card) {
    this.#limits = card.input_modalities?.includes("image") ? card.limits : null;
    attach.hidden = !this.#limits;
  }

  get isEmpty() {
    return !this.#all.length;
  }

  /** While a file is being read, a message would go without it. */
  get isReading() {
    return this.#waiting > 0;
  }

  take() {
    const taken = this.#all;
    this.#set([]);
    return taken;
  }

  putBack(pictures) {
    this.#set([...pictures, ...this.#all]);
  }

  #add(files) {
    this.#onError("");
    for (const file of files) {
      this.#waiting++;
      this.#reading = this.#reading
        .then(async () => {
          this.#check(file);
          const url = await dataUrl(file);
          this.#set([...this.#all, { name: file.name, url }]);
        })
        .catch((error) => this.#onError(error.message))
        .finally(() => this.#waiting--);
    }
  }

  #check({ name, type, size }) {
    if (!this.#limits) throw new Error("This model does not take pictures.");
    const { max_images: count, max_image_bytes: bytes } = this.#limits;
    if (!TYPES.includes(type)) throw new Error(`${name} is not a picture in JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF.`);
    if (size > bytes) throw new Error(`${name} has ${megabytes(size)}, and the limit is ${megabytes(bytes)}.`);
    if (this.#all.length >= count) throw new Error(`${name} is left out, as a chat may have ${count} at most.`);
  }

  #set(pictures) {
    this.#all = pictures;
    tray.replaceChildren(...pictures.map((picture) => this.#item(picture)));
    tray.hidden = !pictures.length;
    unkept.hidden = store("draft pictures", pictures.length ? pictures : null);
  }

  #item(picture) {
    const [item, remove] = ["li", "button"].map((tag) => document.createElement(tag));
    Object.assign(remove, { type: "button", textContent: "×" });
    remove.setAttribute("aria-label", `Remove ${picture.name}`);
    remove.addEventListener("click", () => {
      this.#set(this.#all.filter((other) => other !== picture));
      message.focus();
    });
    item.append(thumbnail(picture), remove);
    return item;
  }
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}
