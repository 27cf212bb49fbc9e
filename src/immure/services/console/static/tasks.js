// The list of tasks, and one task's timeline, blast radius and held changes.

import { badge, call, clipped, complain, el, facts, fill, login, moment, redraw, repeat, taskLink } from "./page.js";

const TABS = { timeline: "Timeline", denials: "Denials", radius: "Blast radius", changes: "Held changes" };
const PAGE = 50;

export function tasksPage(signal) {
  const [running, ended] = [el("div"), el("div")];
  let limit = PAGE;
  const more = el("button", { type: "button", hidden: "", click: () => (limit = Math.min(2 * limit, 1000)) }, "Show more");
  repeat(signal, 2000, async () => {
    const [live, all] = await Promise.all([call(`tasks?state=running&limit=${limit}`), call(`tasks?limit=${limit}`)]);
    redraw(running, live.tasks, (tasks) => table(tasks, "No task is running."));
    const over = all.tasks.filter(({ state }) => state !== "running");
    redraw(ended, over, (tasks) => table(tasks, "None yet."));
    more.hidden = !(live.has_more || all.has_more) || limit === 1000;
  });
  return [el("h1", {}, "Tasks"), el("h2", {}, "Running"), running, el("h2", {}, "Earlier"), ended, more];
}

function table(tasks, otherwise) {
  if (!tasks.length) return el("p.quiet", {}, otherwise);
  const headings = ["Task", "State", "Started", "Who", "Latest command"];
  const row = (task) => [
    taskLink(task.id),
    badge(task.state),
    moment(task.started),
    task.key ? `${task.agent}, key ${task.key}` : task.agent,
    el("code.clip", {}, clipped(task.command ?? "", 300)),
  ];
  return el(
    "table",
    {},
    el("thead", {}, el("tr", {}, headings.map((text) => el("th", { scope: "col" }, text)))),
    el("tbody", {}, tasks.map((task) => el("tr", {}, row(task).map((cell) => el("td", {}, cell))))),
  );
}

export function taskPage(signal, id, wanted) {
  const tab = Object.hasOwn(TABS, wanted) ? wanted : "timeline";
  const [about, body] = [el("div"), el("section", { "aria-label": TABS[tab] })];
  const stopping = stopButton(id);
  const known = { isRunning: true };
  let [verdict, checked] = [null, 0];
  repeat(signal, 1000, async () => {
    const task = await call(`tasks/${id}`);
    const wasRunning = known.isRunning;
    known.isRunning = task.state === "running";
    stopping.hidden = !(known.isRunning || task.sandbox) || !login.mayAnswer();
    if (known.isRunning !== wasRunning || Date.now() - checked > 10000) {
      const unreadable = (error) => ({ state: "unreadable", detail: error.message });
      [verdict, checked] = [await call(`tasks/${id}/verification`).catch(unreadable), Date.now()];
    }
    redraw(about, [task, verdict], summary);
    return known.isRunning || Boolean(task.sandbox);
  });
  ({ timeline, denials: timeline, radius, changes })[tab](signal, id, body, known, tab);
  const links = Object.entries(TABS).map(([name, text]) =>
    el("a", { href: `#/tasks/${id}/${name}`, "aria-current": name === tab && "page" }, text),
  );
  const heading = el("div.heading", {}, el("h1", {}, "Task ", el("span.id", {}, id)), stopping);
  return [heading, about, el("nav.tabs", { "aria-label": "Views of the task" }, links), body];
}

function summary([task, verdict]) {
  return facts([
    ["State", badge(task.state)],
    ["Record", el("span", { id: "verification" }, badge(verdict.state), " ", verdict.detail)],
    ["Agent", task.agent],
    ["Key", task.key],
    ["Sandbox", task.sandbox],
    ["Parent", task.parent && taskLink(task.parent)],
    ["Purpose", task.purpose],
    ["Started", moment(task.started)],
  ]);
}

function stopButton(id) {
  function choice(label, quarantine) {
    function click() {
      dialog.close();
      call(`tasks/${id}/stop`, { quarantine }).catch(complain);
    }
    return el("button.danger", { type: "button", click }, label);
  }
  const dialog = el(
    "dialog",
    { "aria-label": "Stop the task" },
    el("p", {}, "Every process of the task and its children ends now. A quarantine also keeps its private files."),
    el(
      "div.actions",
      {},
      el("button", { type: "button", click: () => dialog.close() }, "Cancel"),
      choice("Stop now", false),
      choice("Quarantine", true),
    ),
  );
  return el("div", { hidden: "" }, el("button.danger", { type: "button", click: () => dialog.showModal() }, "Stop"), dialog);
}

function timeline(signal, id, body, known, tab) {
  const list = el("ol.timeline");
  const empty = el("p.quiet", { hidden: "" }, "Nothing has been denied or asked about.");
  let [start, room] = [0, 1000];
  const more = el("button", { type: "button", hidden: "", click: () => (room += 1000) }, "Show more");
  fill(body, list, empty, more);
  repeat(signal, 700, async () => {
    if (list.childElementCount >= room) return true;
    const wasRunning = known.isRunning;
    const found = await call(`tasks/${id}/entries?start=${start}&limit=1000&only=${tab === "denials" ? "refusals" : "all"}`);
    list.append(...found.entries.map((entry, at) => entryRow(entry, found.texts[at])));
    start = found.next;
    more.hidden = list.childElementCount < room;
    empty.hidden = list.childElementCount > 0;
    return wasRunning || found.has_more;
  });
}

function entryRow(entry, rest) {
  const why = entry.decision === "allow" ? entry.approved_by && `approved by ${entry.approved_by}` : entry.reason;
  const notes = [why ?? entry.message, entry.fix && `fix: ${entry.fix}`, "exit_code" in entry && `exit ${entry.exit_code}`];
  const summary = el(
    "summary",
    {},
    el("time", { datetime: entry.time }, new Date(entry.time).toLocaleTimeString()),
    entry.decision ? badge(entry.decision) : el("span"),
    el("span.operation", {}, entry.operation),
    el("span.what", {}, el("code.clip", {}, entry.resource), notes.filter(Boolean).map((note) => el("span.note", {}, note))),
  );
  const details = el("details", {}, summary, el("pre", {}, entry.resource), el("pre", {}, rest));
  return el("li", { "data-decision": entry.decision ?? false }, details);
}

async function radius(signal, id, body) {
  try {
    const { flags, sections } = await call(`tasks/${id}/radius`);
    const row = ({ thing, detail }) => el("li", {}, thing, " ", el("span.quiet", {}, detail));
    fill(
      body,
      flags.map((flag) => el("p.flag", {}, badge(flag.kind, flag.is_severe ? "deny" : "ask"), " ", flag.message)),
      el("div.grid", {}, sections.map(({ title, rows }) => el("div.card", {}, el("h2", {}, title), el("ul", {}, rows.map(row))))),
      el("p.quiet", {}, "For the policy that it started with, on this machine as it is now. A key's ceiling can only take away."),
    );
  } catch (error) {
    fill(body, el("p", {}, `Its blast radius cannot be worked out: ${error.message}`));
  }
}

function changes(signal, id, body, known) {
  repeat(signal, 5000, async () => {
    const wasRunning = known.isRunning;
    const held = (await call(`tasks/${id}/changes`)).filter((each) => each.changes.length);
    redraw(body, held, () => (held.length ? held.flatMap((each) => holding(id, each)) : el("p.quiet", {}, "It holds no changes.")));
    return wasRunning;
  });
}

function holding(id, { sandbox, changes, diff, is_whole }) {
  const row = (change) =>
    el(
      "li",
      {},
      badge(change.action),
      " ",
      el("code", {}, change.path.replaceAll("\n", "\\n")),
      change.guarded && badge("this machine runs or trusts it", "deny"),
      change.conflict && badge("also changed outside", "ask"),
      change.left_out && badge(`left out: ${change.left_out}`, "ended"),
    );
  const kind = (line) => (line.startsWith("diff ") ? "file" : ({ "+": "added", "-": "deleted", "@": "hunk" }[line[0]] ?? "same"));
  const lines = diff.split("\n", 20000).map((line) => el(`span.${kind(line)}`, {}, `${line}\n`));
  return [
    el("h2", {}, `Sandbox ${sandbox}`),
    el("ul.changes", {}, changes.map(row)),
    el("pre.diff", { tabindex: 0 }, lines),
    (!is_whole || lines.length === 20000) && el("p.flag", {}, badge("cut short", "ask"), " ", el("code", {}, `immure diff ${id}`), " shows all of it."),
    el("p.quiet", {}, "Once the task has ended, ", el("code", {}, `immure apply ${id} --sandbox ${sandbox}`), " makes these changes."),
  ];
}
