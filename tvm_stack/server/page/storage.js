// What outlasts a reload or Back. It is the tab's own, and ends with it.

// Named by the path, since servers behind one proxy share an origin.
const item = (name) => `tvmstack ${name} ${new URL(".", location.href).pathname}`;

export function load(name) {
  try {
    return JSON.parse(sessionStorage.getItem(item(name)));
  } catch {
    return null; // the browser forbids storage
  }
}

/** Returns whether the browser has kept it. If not, no earlier value stays to be taken for this one. */
export function store(name, value) {
  try {
    sessionStorage.removeItem(item(name));
    if (value) sessionStorage.setItem(item(name), JSON.stringify(value));
    return true;
  } catch {
    return !value;
  }
}
