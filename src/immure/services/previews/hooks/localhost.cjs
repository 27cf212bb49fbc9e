// Make a client's Node resolve each name beneath `localhost` to loopback, as RFC 6761 says. NODE_OPTIONS loads this.
const dns = require("node:dns");

const lookup = dns.lookup;
dns.lookup = new Proxy(lookup, {
  apply: (_, self, [name, ...rest]) => lookup.call(self, /\.localhost\.?$/i.test(name) ? "localhost" : name, ...rest),
});
