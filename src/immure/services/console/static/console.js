// The login, and the way from an address to a page.

import { call, complain, el, fill, login, repeat } from "./page.js";
import { questionsPage } from "./questions.js";
import { taskPage, tasksPage } from "./tasks.js";

const main = document.querySelector("main");
let leaving = new AbortController();

function loginPage() {
  const key = el("input", { id: "key", type: "password", autocomplete: "current-password", required: "" });
  async function submit(event) {
    event.preventDefault();
    try {
      login.set(await call("login", {}, key.value.trim().replace(/[^!-~]/g, "?")));
    } catch (error) {
      complain(error);
      key.select();
    }
  }
  return [
    el("h1", {}, "Log in"),
    el(
      "form.card",
      { submit },
      el("label", { for: "key" }, "Operator's or viewer's key"),
      key,
      el("button.primary", {}, "Log in"),
      el("p.quiet", {}, "The server printed one when it started. A key that creates sandboxes does not work here."),
    ),
  ];
}

function showCount(count) {
  fill(document.querySelector("#waiting"), count).hidden = !count;
  document.title = count ? `(${count}) immure` : "immure";
}

function page(signal) {
  const [, name, task, tab] = location.hash.split("/");
  for (const link of document.querySelectorAll("header a")) {
    link.ariaCurrent = link.hash === (name === "approvals" ? "#/approvals" : "#/tasks") ? "page" : null;
  }
  if (name === "approvals") return questionsPage(signal, showCount);
  repeat(signal, 2000, async () => showCount((await call("questions")).length));
  return name === "tasks" && /^\w+$/.test(task ?? "") ? taskPage(signal, task, tab) : tasksPage(signal);
}

function show() {
  leaving.abort();
  leaving = new AbortController();
  complain(null);
  const who = login.get();
  const wasOnTab = Boolean(document.activeElement.closest(".tabs"));
  document.querySelector("header nav").hidden = !who;
  fill(document.querySelector("#who"), who && `${who.name} (${who.role})`);
  fill(main, who ? page(leaving.signal) : loginPage());
  main.querySelector("h1").tabIndex = -1;
  (main.querySelector(wasOnTab ? ".tabs [aria-current]" : "#key") ?? main.querySelector("h1")).focus();
}

document.querySelector("#logout").addEventListener("click", async () => {
  await call("logout", {}).catch(() => {});
  login.set(null);
});
addEventListener("hashchange", show);
show();
