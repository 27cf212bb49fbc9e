"""Show, apply and undo a sandbox's changes."""
