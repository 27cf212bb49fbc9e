"""The micro-VM wall's own processes: the guest's first one, and the two that serve it from a container on the host."""
