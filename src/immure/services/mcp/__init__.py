"""The MCP gateway, which puts MCP servers and its own tools behind the gate."""
