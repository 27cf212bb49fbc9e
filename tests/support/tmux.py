"""A real terminal emulator, on a socket of the test's own, whose screen and modes a test can read."""

import os
import re
import shlex
import subprocess
import tempfile
import time

from immure.inside.core import descendants
from support import eventually, need, this_host
from support.processes import is_running

_MODES = (
    "alternate_on cursor_x cursor_y cursor_flag insert_flag keypad_cursor_flag keypad_flag mouse_all_flag "
    "mouse_button_flag mouse_standard_flag mouse_sgr_flag origin_flag scroll_region_upper scroll_region_lower "
    "wrap_flag pane_fg pane_bg history_size"
)


class Tmux:
    """Runs a command in a window that stays open after the command has ended."""

    def __init__(self, command, *, size=(24, 80)):
        self._folder = tempfile.TemporaryDirectory(dir="/tmp")  # A socket's path must be short.
        line = f"{shlex.join(map(str, command))}; exec sleep 600"
        options = ("set", "-g", "status", "off", ";", "set", "-g", "default-terminal", "tmux-256color", ";")
        self._tmux(*options, "new-session", "-d", "-y", size[0], "-x", size[1], "sh", "-c", line)

    def _tmux(self, *arguments):
        start = [need("env"), "--default-signal", need("tmux"), "-u", "-f", os.devnull, "-S", f"{self._folder.name}/s"]
        environment = os.environ | {"LC_ALL": "C.UTF-8"}
        environment.pop("STY", None)
        return subprocess.check_output([*start, *map(str, arguments)], encoding="utf-8", env=environment, timeout=60)

    def type(self, keys):
        self._tmux("send-keys", "-H", *(f"{byte:x}" for byte in keys.encode()))

    def resize(self, rows, columns):
        self._tmux("resize-window", "-y", rows, "-x", columns)

    def text(self):
        return self._tmux("capture-pane", "-p")

    def modes(self):
        values = self._tmux("display-message", "-p", " ".join(f"#{{{name}}}" for name in _MODES.split()))
        return dict(zip(_MODES.split(), values.rstrip("\n").split(" "), strict=True))

    def snapshot(self):
        """All that can be seen of the terminal: each line with its styles, and the modes."""
        return self._tmux("capture-pane", "-p", "-e").splitlines(), self.modes()

    def expect(self, pattern, patience=30):
        """Wait until the screen shows text that matches."""
        deadline = time.monotonic() + patience
        while not (match := re.search(pattern, text := self.text())):
            assert time.monotonic() < deadline, f"no {pattern!r} in\n{text}"
            this_host.stop_waiting_if_refused()
            time.sleep(0.03)
        return match

    def expect_snapshot(self, wanted, patience=30):
        deadline = time.monotonic() + patience
        while (found := self.snapshot()) != wanted:
            assert time.monotonic() < deadline, f"the terminal is\n{found}\nand not\n{wanted}"
            time.sleep(0.03)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Close the terminal, and wait for what ran on it to end."""
        with self._folder:
            started = list(descendants.descendants(int(self._tmux("display-message", "-p", "#{pid}"))))
            self._tmux("kill-server")
            eventually(lambda: not any(map(is_running, started)), patience=60)
