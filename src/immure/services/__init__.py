"""The long-running services: the E2B server and its console, the MCP gateway, the key broker and the device gateway."""
