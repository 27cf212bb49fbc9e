"""The caller's own functions, behind the gate."""
