"""The code that runs inside a micro-VM's guest, and in the container on the host that serves the guest."""
