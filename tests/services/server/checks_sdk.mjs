// Ordinary JavaScript for E2B, against the server that the environment names.

import assert from "node:assert/strict";
import { createRequire } from "node:module";
import test from "node:test";

const load = createRequire(`${process.env.SDKS}/`);
const { Sandbox: Plain } = load("e2b");
const { Sandbox } = load("@e2b/code-interpreter");

function withBox(name, work) {
  test(name, { timeout: 60000 }, async () => {
    const box = await Sandbox.create({ metadata: { name } });
    await work(box).finally(() => box.kill());
  });
}

withBox("a life", async (box) => {
  const again = await Plain.connect(box.sandboxId);
  await again.setTimeout(100000);
  const listed = await Plain.list({ query: { metadata: { name: "a life" } } }).nextItems();
  assert.deepEqual(listed.map((each) => each.sandboxId), [box.sandboxId]);
  await box.files.write("note", "kept");
  const { snapshotId } = await again.createSnapshot();
  for (const copy of [await Plain.create(snapshotId), ...(await again.fork())]) {
    assert.equal(await copy.files.read("note"), "kept");
    await copy.kill();
  }
  assert.equal(await Plain.deleteSnapshot(snapshotId), true);
  await again.pause();
  assert.equal((await again.getInfo()).state, "paused");
  await again.connect();
  assert.equal(await again.isRunning(), true);
  await again.kill();
  assert.equal(await again.isRunning(), false);
});

withBox("commands", async (box) => {
  assert.equal((await box.commands.run("echo $A; pwd", { envs: { A: "é" } })).stdout, "é\n/home/user\n");
  await assert.rejects(box.commands.run("exit 3"), { exitCode: 3 });
  await assert.rejects(box.commands.run("sleep 60", { timeoutMs: 300 }), { name: "TimeoutError" });
  const reader = await box.commands.run("head -n 1", { background: true, stdin: true });
  await box.commands.sendStdin(reader.pid, "line\n");
  assert.equal((await reader.wait()).stdout, "line\n");
  const sleeper = await box.commands.run("sleep 60", { background: true });
  assert.ok((await box.commands.list()).some((each) => each.pid === sleeper.pid));
  assert.equal(await sleeper.kill(), true);
  await assert.rejects(sleeper.wait(), { exitCode: -1 });
});

withBox("a terminal", async (box) => {
  let screen = "";
  const shell = await box.pty.create({ cols: 80, rows: 24, onData: (data) => (screen += Buffer.from(data)) });
  await box.pty.resize(shell.pid, { cols: 100, rows: 30 });
  await box.pty.sendInput(shell.pid, Buffer.from("stty size; exit\n"));
  await shell.wait();
  assert.match(screen, /30 100/);
});

withBox("files", async (box) => {
  await box.files.write([{ path: "a/one", data: "1" }, { path: "/tmp/two", data: new Uint8Array([0, 255]).buffer }]);
  assert.deepEqual([...(await box.files.read("/tmp/two", { format: "bytes" }))], [0, 255]);
  await box.files.rename("a/one", "a/moved");
  assert.deepEqual((await box.files.list("a")).map((each) => [each.path, each.size]), [["/home/user/a/moved", 1]]);
  assert.equal(await (await fetch(await box.downloadUrl("a/moved"))).text(), "1");
  await box.files.remove("a");
  assert.equal(await box.files.exists("a"), false);
  await assert.rejects(box.files.read("a"), /No such file/);
});

withBox("a watch", async (box) => {
  let hear;
  const heard = new Promise((resolve) => (hear = resolve));
  const watch = await box.files.watchDir("/home/user", hear);
  await box.files.write("new", "text");
  assert.equal((await heard).name, "new");
  await watch.stop();
});

withBox("code", async (box) => {
  await box.runCode("x = 21");
  const ran = await box.runCode("print('out')\nclass Bold:\n  def _repr_html_(self): return '<b>'\ndisplay(Bold())\nx * 2");
  assert.deepEqual([ran.text, ran.logs.stdout.join(""), ran.results[0].html], ["42", "out\n", "<b>"]);
  const context = await box.createCodeContext();
  assert.equal((await box.runCode("x", { context })).error.name, "NameError");
  await box.removeCodeContext(context);
  await assert.rejects(box.runCode("1", { language: "java" }), /400/);
});
