// The interpreter for JavaScript and TypeScript cells. It speaks the protocol of cells.py, on descriptor 3.
// This is the body of a function. `require` and `load`, which is `import()`, resolve from the working folder.
"use strict";

const fs = require("fs");
const net = require("net");
const readline = require("readline");
const util = require("util");
const vm = require("vm");
const { Session } = require("inspector");

const session = new Session();
const channel = new net.Socket({ fd: 3 });
/** Functions that rewritten cells, and the inspector, reach through one hidden global. */
const hooks = { load };
/** Ends the wait for the running cell, if there is one. */
let interrupt = null;
/** Whether an empty line has followed the cell. A SIGINT that comes without one was meant for an earlier cell. */
let isToStop = false;

/** Return a function that turns TypeScript into JavaScript, or exit if there is none. */
function typeStripper() {
  const { stripTypeScriptTypes: strip } = require("module");
  if (!strip) {
    console.error(`TypeScript needs Node 22.13 or later, and this is ${process.version}`);
    process.exit(1);
  }
  const { emitWarning } = process;
  process.emitWarning = () => {}; // The first use warns that the function is experimental.
  strip("");
  process.emitWarning = emitWarning;
  return (code) => {
    try {
      return strip(code);
    } catch (error) {
      try {
        return strip(code, { mode: "transform" }); // This takes enums too, but moves lines. Not every Node has it.
      } catch {
        throw error;
      }
    }
  };
}

/** Yield every node of a syntax tree. */
function* nodesOf(node) {
  if (typeof node.type === "string") yield node;
  for (const child of Object.values(node)) {
    if (child && typeof child === "object") yield* nodesOf(child);
  }
}

/** Return a script's statement for an `import` declaration. */
function importing({ source, specifiers, attributes = [] }) {
  const nameOf = (node) => node.name ?? node.value;
  const options = { with: Object.fromEntries(attributes.map(({ key, value }) => [nameOf(key), value.value])) };
  const module = `await __immure.load(${source.raw}, ${JSON.stringify(options)})`;
  const bindings = specifiers.map(({ type, imported, local }) => {
    if (type === "ImportNamespaceSpecifier") return `const ${local.name} = ${module};`;
    const name = JSON.stringify(imported ? nameOf(imported) : "default");
    return `const ${local.name} = __immure.pick(${module}, ${name}, ${source.raw});`;
  });
  return bindings.join(" ") || `void ${module};`;
}

hooks.pick = (module, name, source) => {
  if (!(name in module)) throw new SyntaxError(`the module '${source}' has no export named '${name}'`);
  return module[name];
};

/** Rewrite `import` and `export`, which only a module may have. Every line keeps its number. */
function asScript(code) {
  if (!/\b(import|export)\b/.test(code)) return code;
  const acorn = require("internal/deps/acorn/acorn/dist/acorn");
  const tree = acorn.parse(code, {
    ecmaVersion: "latest",
    allowAwaitOutsideFunction: true,
    allowImportExportEverywhere: true,
  });
  const edits = [];
  for (const node of nodesOf(tree)) {
    if (node.type === "ImportDeclaration") edits.push([node.start, node.end, importing(node)]);
    if (node.type === "ImportExpression") edits.push([node.start, node.start + "import".length, "__immure.load"]);
    if (/^Export\w+Declaration$/.test(node.type)) edits.push([node.start, node.declaration?.start ?? node.end, ";"]);
  }
  for (const [start, end, text] of edits.sort((a, b) => b[0] - a[0])) {
    code = code.slice(0, start) + text + code.slice(start, end).replace(/[^\n]/g, "") + code.slice(end);
  }
  return code;
}

/** Return the value that the inspector describes. */
function valueOf({ objectId, value, unserializableValue }) {
  let found;
  hooks.take = (taken) => (found = taken);
  session.post("Runtime.callFunctionOn", {
    objectId: hooks.id,
    functionDeclaration: "function (value) { this.take(value); }",
    arguments: [{ objectId, value, unserializableValue }],
  });
  session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
  return found;
}

/** Run a cell as a browser's console does: `await` works at the top level, and a name can be declared again. */
function evaluate(code, name) {
  return new Promise((resolve, reject) => {
    interrupt = () => reject(Object.assign(new Error("the cell was interrupted"), { name: "Interrupted", stack: "" }));
    const expression = `${code}\n//# sourceURL=${name}`;
    hooks.start = () =>
      session.post("Runtime.evaluate", { expression, replMode: true, objectGroup: "cell" }, (failure, reply) => {
        if (failure) interrupt?.();
        else if (reply.exceptionDetails) reject(valueOf(reply.exceptionDetails.exception));
        else resolve(valueOf(reply.result));
      });
    try {
      vm.runInThisContext("__immure.start()", { breakOnSigint: true });
    } catch {
      interrupt();
    }
  });
}

function describeError(error) {
  if (!util.types.isNativeError(error) && !(error instanceof Error)) {
    const message = util.inspect(error);
    return { name: "Uncaught", message, traceback: `Uncaught ${message}` };
  }
  const [name, message] = [String(error.name), String(error.message)];
  const frames = String(error.stack).split("\n").filter((line) => /^\s+at /.test(line));
  const ours = frames.findIndex((line) => /node:inspector|<immure>/.test(line));
  return { name, message, traceback: [`${name}: ${message}`, ...(ours < 0 ? frames : frames.slice(0, ours))].join("\n") };
}

/** Encode a reply in at most `room` bytes. */
function encode(reply, room) {
  const within = (most) => (_, value) =>
    typeof value === "string" ? Buffer.from(value.slice(0, most)).toString() : value; // This mends lone surrogates.
  const whole = JSON.stringify(reply, within(Infinity));
  // Three texts, at up to six bytes a character, then fit.
  return Buffer.byteLength(whole) <= room ? whole : JSON.stringify({ ...reply, truncated: true }, within(room / 20));
}

async function run({ code, number, room, env }) {
  const before = Object.keys(env).map((name) => [name, process.env[name]]);
  Object.assign(process.env, env);
  const reply = {};
  try {
    const value = await evaluate(asScript(asJavaScript(code)), `cell-${number}`);
    const layout = typeof value === "string" ? { breakLength: Infinity, maxStringLength: null } : {};
    if (value !== undefined) reply.value = util.inspect(value, layout);
  } catch (error) {
    reply.error = describeError(error);
  }
  interrupt = null;
  await new Promise(setImmediate); // Callbacks that are due print as part of this cell.
  for (const [name, value] of before) {
    if (value === undefined) delete process.env[name];
    else process.env[name] = value;
  }
  channel.write(`${encode(reply, room)}\n`);
}

/** Make a stream write at once, with no state that an interruption could leave half changed. */
function unbuffer(stream) {
  stream._handle?.setBlocking(true);
  stream.write = (data, ...rest) => {
    const bytes = Buffer.from(data, rest.find((each) => typeof each === "string"));
    for (let at = 0; at < bytes.length; ) at += fs.writeSync(stream.fd, bytes, at);
    const done = rest.find((each) => typeof each === "function");
    if (done) process.nextTick(done);
    return true;
  };
}

const asJavaScript = process.argv[2] === "typescript" ? typeStripper() : (code) => code;
process.argv.length = 1;
process.execArgv.length = 0; // A forked child would otherwise become another interpreter.
[process.stdout, process.stderr].forEach(unbuffer);
Object.defineProperty(globalThis, "__immure", { value: hooks });
session.connect();
session.post("Runtime.evaluate", { expression: "__immure" }, (_, reply) => (hooks.id = reply.result.objectId));
process.on("SIGINT", () => isToStop && interrupt?.());
process.on("uncaughtException", (error) => console.error(describeError(error).traceback));
readline
  .createInterface({ input: channel })
  .on("line", (line) => {
    isToStop = !line;
    if (line) run(JSON.parse(line));
  })
  .on("close", () => process.exit());
channel.write("{}\n");
