"""The micro-VM wall."""
