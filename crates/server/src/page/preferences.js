// Small values in the browser's Web Storage, as JSON. Conversations are in store.js.

/** Values that the storage refused, because it is full or forbidden. They last until the page is closed. */
const refused = new Map();

/** `area` is "localStorage", which all tabs share, or "sessionStorage", which is this tab's. Null is no value. */
export function load(area, name) {
  if (refused.has(`${area}.${name}`)) return refused.get(`${area}.${name}`);
  try {
    return JSON.parse(window[area].getItem(`lowbeam.${name}`));
  } catch {
    return null;
  }
}

/** Null removes the value. Returns whether the storage took it. */
export function save(area, name, value) {
  try {
    if (value === null) window[area].removeItem(`lowbeam.${name}`);
    else window[area].setItem(`lowbeam.${name}`, JSON.stringify(value));
    refused.delete(`${area}.${name}`);
    return true;
  } catch {
    refused.set(`${area}.${name}`, value);
    return false;
  }
}

/** Keeps a value that each tab may have its own of. A new tab starts with the one that was kept last. */
export function remember(name, value) {
  save("localStorage", name, value);
  return save("sessionStorage", name, value);
}

export function recall(name) {
  const own = load("sessionStorage", name);
  if (own !== null) return own;
  // From now on, another tab's changes do not show in this one.
  const inherited = load("localStorage", name);
  if (inherited !== null) save("sessionStorage", name, inherited);
  return inherited;
}
