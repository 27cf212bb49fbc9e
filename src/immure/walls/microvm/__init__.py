"""The micro-VM wall: a guest kernel under QEMU, between two containers."""
