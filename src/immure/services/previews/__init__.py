"""Previews: the ports of sandboxes, reached by name through the server."""
