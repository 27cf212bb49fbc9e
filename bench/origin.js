// The server of the network suite: `node origin.js KEY CERTIFICATE` prints its ports. GET /N answers with N bytes.
const fs = require("node:fs");
const { once } = require("node:events");

const block = Buffer.alloc(1 << 20, "x");
const identity = { key: fs.readFileSync(process.argv[2]), cert: fs.readFileSync(process.argv[3]) };

function answer(request, response) {
  let left = parseInt(request.url.slice(1));
  response.writeHead(200, { "content-length": left });
  (function send() {
    while (left > block.length) {
      left -= block.length;
      if (!response.write(block)) return response.once("drain", send);
    }
    response.end(block.subarray(0, left));
  })();
}

const servers = {
  plain: require("node:http").createServer(answer),
  tls: require("node:https").createServer(identity, answer),
  h2: require("node:http2").createSecureServer(identity, answer),
};

Promise.all(Object.values(servers).map((server) => once(server.listen(0, "127.0.0.1"), "listening"))).then(() => {
  const ports = Object.entries(servers).map(([name, server]) => [name, server.address().port]);
  console.log(JSON.stringify(Object.fromEntries(ports)));
});
process.stdin.on("end", () => process.exit()).resume();
