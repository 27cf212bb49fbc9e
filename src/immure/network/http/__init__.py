"""HTTP/1.1 and HTTP/2 between a sandbox and a server, with each request judged."""
