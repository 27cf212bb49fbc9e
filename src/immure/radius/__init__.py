"""Report a policy's blast *radius*: the worst that a task under it could do.

Nothing here runs a command, reads a secret or starts a sandbox.
"""
