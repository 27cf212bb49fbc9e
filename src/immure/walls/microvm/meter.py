"""Meter a micro-VM.

The guest's cgroup limits memory, processes and CPU, and reports its counts. The host limits disk.
"""

import os
import threading

from immure.inside.core import linux
from immure.walls.limits.meter import Metering, Reading
from immure.walls.limits.usage import Consumption

_COUNTED = ("memory", "processes", "cpus", "unrouted")


class GuestReports:
    """The guest's latest counts, which the host-to-guest bridge writes to a memfd.

    They are untrusted and decide nothing.
    """

    def __init__(self) -> None:
        self._file = open(linux.memfd_create("immure-counts"), "rb", 0)  # noqa: SIM115
        self._counts = dict.fromkeys(_COUNTED, 0)
        self._lock = threading.Lock()

    def fileno(self) -> int:
        return self._file.fileno()

    def read(self) -> dict[str, int]:
        with self._lock:
            words = [] if self._file.closed else os.pread(self.fileno(), 256, 0).split()
            for name, word in zip(_COUNTED, words, strict=False):
                if word.isdigit() and len(word) < 19:
                    self._counts[name] = max(self._counts[name], int(word))
            return dict(self._counts)

    def close(self) -> None:
        self._file.close()

    def finish(self) -> None:
        self.read()
        with self._lock:
            self.close()


class GuestMeter:
    #: A guest's kernel runs even when nothing else does.
    is_idle = False

    def __init__(self, reports: GuestReports, on_host: Metering, of_qemu: Metering) -> None:
        self._reports, self._on_host, self._of_qemu = reports, on_host, of_qemu
        self.started = on_host.started

    def wake(self) -> None:
        self._on_host.wake()

    def read(self, *, thorough: bool = False) -> Reading:
        reading = self._on_host.read(thorough=thorough)
        counts = self._reports.read()
        reading.hits.update({name: counts[name] for name in ("memory", "processes", "cpus")})
        reading.kills.update(memory=counts["memory"])
        return reading

    def consumption(self) -> Consumption | None:
        """Add up what QEMU and the file server use, so that nothing depends on the guest's word."""
        served, qemu = self._on_host.consumption(), self._of_qemu.consumption()
        if not served or not qemu:
            return None
        cpu_seconds = served.cpu_seconds + qemu.cpu_seconds
        return Consumption(cpu_seconds, served.memory + qemu.memory, served.cache, served.disk)

    def close(self) -> None:
        self._on_host.close()
