"""`immure serve`: sandboxes over the E2B protocol, and a console for their operator."""
