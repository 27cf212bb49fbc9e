"""One MCP server, with sandboxed tools of its own, in front of other servers."""
