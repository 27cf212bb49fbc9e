"""The worst that a task under a policy could do. Nothing here runs a command, reads a secret or starts a sandbox."""
