// What every page shares. Text reaches the document only through `el`, and never as markup.

const INVISIBLE = /[^\n\t \p{L}\p{M}\p{N}\p{P}\p{S}]|[\p{Default_Ignorable_Code_Point}\u{2800}\u{fffc}\u{1d159}]/gu;

export const login = {
  get: () => JSON.parse(sessionStorage.getItem("login")),
  set(value) {
    sessionStorage.setItem("login", JSON.stringify(value));
    dispatchEvent(new Event("hashchange"));
  },
  mayAnswer: () => login.get()?.role === "operator",
};

/** Control, direction and other invisible characters are spelt out. */
export function harmless(text) {
  return String(text).replace(INVISIBLE, (char) => `\\u{${char.codePointAt(0).toString(16)}}`);
}

export function clipped(text, most) {
  return text.length <= most ? text : `${text.slice(0, most)}... (${text.length - most} more characters)`;
}

export function el(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(key, value);
    else if (value !== false) node.setAttribute(key, value);
  }
  return fill(node, ...children);
}

export function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat()) {
    if (child || child === 0) node.append(child instanceof Node ? child : harmless(child));
  }
  return node;
}

export function badge(text, kind = text) {
  return el("span.badge", { "data-kind": kind }, text);
}

export function facts(pairs) {
  const shown = pairs.filter(([, value]) => value);
  return el("dl", {}, shown.map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value))));
}

export function taskLink(id) {
  return el("a.id", { href: `#/tasks/${encodeURIComponent(id)}` }, id);
}

export function moment(time) {
  return time ? el("time", { datetime: time }, new Date(time).toLocaleString()) : "";
}

export async function call(path, body, bearer = login.get()?.token) {
  const response = await fetch(`operator/${path}`, {
    method: body ? "POST" : "GET",
    headers: { Authorization: `Bearer ${bearer}`, "Content-Type": "application/json" },
    body: body && JSON.stringify(body),
  });
  if (response.ok) return response.status === 204 ? null : response.json();
  if (response.status === 401 && login.get()) login.set(null);
  const refusal = await response.json().catch(() => ({ message: `the server answered ${response.status}` }));
  throw new Error(refusal.message);
}

export function complain(error) {
  const line = document.querySelector("#trouble");
  fill(line, error instanceof TypeError ? "The server does not answer." : error?.message);
  line.hidden = !error;
}

/** Run `work` now and again until it returns false or `signal` aborts. */
export async function repeat(signal, milliseconds, work) {
  let hasFailed = false;
  while (!signal.aborted) {
    try {
      const goesOn = await work();
      if (hasFailed) complain(null);
      if (goesOn === false) return;
      hasFailed = false;
    } catch (error) {
      hasFailed = true;
      if (!signal.aborted) complain(error);
    }
    await new Promise((wake) => setTimeout(wake, milliseconds));
  }
}

/** Draw only what has changed, and keep the keyboard's place. */
export function redraw(node, data, draw) {
  const text = JSON.stringify(data);
  if (node.drawn === text) return;
  const focused = node.contains(document.activeElement) && document.activeElement.getAttribute("href");
  node.drawn = text;
  fill(node, draw(data));
  if (focused) [...node.querySelectorAll("a")].find((link) => link.getAttribute("href") === focused)?.focus();
}
