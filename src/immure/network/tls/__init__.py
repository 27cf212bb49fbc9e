"""TLS interception: the task's certificate authority, and how programs in the sandbox come to trust it."""
