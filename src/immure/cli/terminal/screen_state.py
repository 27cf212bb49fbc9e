"""Follow what a command's output does to the terminal, so that a question can put it aside and bring it back.

The main screen is kept by the terminal itself, while a question is on the alternate one. There is no third, so what
a command draws on the alternate screen is recorded, and drawn again. This module does no I/O.
"""

import re

from immure.cli.terminal import sequences
from immure.runtime.approvals.terminal import CLEAR, NO_MARGINS, PLAIN_TEXT

#: The most output that is recorded since the alternate screen was last cleared. Past it, the command must redraw.
MAX_RECORDED = 1 << 20
_MAX_STYLES = 256

_CSI = "\x1b["
_ENTER_ALTERNATE, _LEAVE_ALTERNATE = "\x1b[?1049h", "\x1b[?1049l"
_END_LINK = "\x1b]8;;\x1b\\"
_DELETE_IMAGES = "\x1b_Ga=d,q=2\x1b\\"
_ORIGIN, _WRAP, _CURSOR, _SIDE_MARGINS, _SYNCHRONISED = 6, 7, 25, 69, 2026
#: The modes that are off during a question: the mouse's, so that text can be selected, and Windows' key events.
_INPUT_MODES = (9, 1000, 1002, 1003, 9001)

_STRING_END = r"[^\x07\x1b]*+(?:\x07|\x1b\\)"
#: The sequences that change what is followed here, apart from styles. Each group names a case of `_change`.
_CHANGE = re.compile(
    r"[\x0e\x0f]|\x1b(?:"
    r"\[(?:(?P<modes>\?[0-9;]+[hlrs])|(?P<insert>4[hl])|(?P<margins>[0-9;]*r|[0-9;]+s)|(?P<soft_reset>!p)"
    r"|(?P<clear>(?:1;1)?H\x1b\[2?J|2J\x1b\[(?:1;1)?H)|(?P<kitty_keys>[>=][0-9;]*u))"
    r"|(?P<save>7|\[s)|(?P<restore>8|\[u)|(?P<reset>c)|(?P<charset>[()*+].)"
    rf"|(?P<link>\]8;{_STRING_END})|(?P<colours>\](?:[45]|1[0-9]|10[45]|11[0-9])(?![0-9]){_STRING_END})"
    rf"|(?P<image>(?:_G|P[0-9;]*q|\]1337;(?:Multipart)?File){_STRING_END})"
    r"|(?P<passthrough>Ptmux;(?:[^\x1b]++|\x1b\x1b)*+\x1b\\)"
    r")"
)
_LAST_CHARACTER = re.compile(r"(\x1b[^\x1b]?[0-?]*[ -/]*[@-~]|\x1b.)\Z|([ -~]|[\xc2-\xf4][\x80-\xbf]+)\Z")
_IMAGE_QUERY = re.compile(r"\x1b_G(?:[b-z]=\w+,)*a=q(?:,[b-z]=\w+)*;\w*\x1b\\")
_STYLE = re.compile(r"\x1b\[[0-9;:]*m")
_COLOUR_VALUE = re.compile(r"(?<=[\[;][345]8)(?:;5;[0-9]+|;2;[0-9]+;[0-9]+;[0-9]+|:[0-9:]+)")
# What only draws. A query, a bell or a write to the clipboard must not happen twice.
_DRAWS = (
    rf"(?!\[3J)(?:{sequences.COMMON})|\[[0-9;]*[Ts]|\[u|[78DEHMNO]|\[\?[0-2]?[JK]"
    rf"|\[[0-9;]*(?:\$[rtvxz{{]| [@A]|\"q)|[()*+].|#."
    rf"|\[4[hl]|\[\?(?:6|7|45|69|1048)[hl]|\](?:8|66);{_STRING_END}"
)
_DRAWING_OR_NOT = re.compile(
    rf"((?:[^\x07\x1b]++|\x1b(?:{_DRAWS}))++)|\x07|\x1b(?:[]P_k]{_STRING_END}|\[[0-?]*[ -/]*[@-~]|[ -/]*[0-~])"
)


def _put_last(settings: dict[str, str], name: str, sequence: str) -> None:
    """Settings are kept in the order of their last change, since a later one may override an earlier."""
    settings.pop(name, None)
    settings[name] = sequence


class ScreenState:
    """It is fed whole sequences only, as `EscapeFilter` passes them. Text is in Latin-1, so each byte is kept."""

    def __init__(self) -> None:
        #: The colours that were changed, by the numbers that name them, such as `11` or `4;1`.
        self._colours: dict[str, str] = {}
        self._uses_kitty_keys = False
        #: What deletes the command's images, which could lie over a question.
        self._image_deletions: set[str] = set()
        self._reset()

    def _reset(self) -> None:
        self.is_alternate = False
        self._modes: dict[int, bool] = {}
        self._saved_modes: dict[int, bool] = {}
        #: The sequences that are in force: for margins, for styles, and for the rest of how text is written.
        self._margins: dict[str, str] = {}
        self._styles: dict[str, str] = {}
        self._writing: dict[str, str] = {}
        #: The styles that were saved with the cursor, by whether that was on the alternate screen.
        self._saved_styles: dict[bool, dict[str, str]] = {}
        self._main_styles: dict[str, str] = {}
        #: How often the main screen's cursor was restored since it was saved. None if it never was saved.
        self._restores: int | None = None
        #: The character with which the output ends, if it does not end with a control.
        self._last_character = ""
        self._record_from("")

    def _record_from(self, start: str, entry: str | None = None) -> None:
        """Begin a recording. `entry` is the layout at its start, if it goes on from the main screen's cursor."""
        self._recorded, self._recorded_length, self._entry = [start], 0, entry
        #: Whether the recording gives all of the alternate screen.
        self.is_complete = True

    def feed(self, data: bytes) -> None:
        text, position = data.decode("latin-1"), 0
        for match in _CHANGE.finditer(text):
            self._draw(text[position : match.start()])
            position = match.end()
            if match.lastgroup not in ("modes", "image", "passthrough"):
                self._record(match[0])
            self._change(match.lastgroup, match[0])
        self._draw(text[position:])
        if text:
            last = _LAST_CHARACTER.search(text[position:][-64:])
            self._last_character = (last and last[2]) or ""

    def resized(self) -> None:
        """A terminal drops its margins when it is resized, and the recording was for another size."""
        self._margins, self.is_complete = {}, False

    def _record(self, text: str) -> None:
        if self.is_alternate:
            self._recorded_length += len(text)
            if self._recorded_length <= MAX_RECORDED:
                self._recorded.append(text)
            else:
                self._recorded, self.is_complete = [], False

    def _draw(self, text: str) -> None:
        self._record(text)
        if (last_reset := max(text.rfind("\x1b[0m"), text.rfind("\x1b[m"))) >= 0:
            self._styles = {}
        # A style has no further effect once it is sent again, with the same colours or with others.
        latest_first = list(dict.fromkeys(reversed(_STYLE.findall(text, max(last_reset, 0)))))
        for style in reversed(latest_first[:_MAX_STYLES]):
            _put_last(self._styles, _COLOUR_VALUE.sub("", style), style)
            if len(self._styles) > _MAX_STYLES:
                del self._styles[next(iter(self._styles))]

    def _change(self, kind: str | None, sequence: str) -> None:
        match kind:
            case "modes":
                for number in filter(None, sequence[3:-1].split(";")):
                    self._change_mode(int(number), sequence[-1])
            case "margins" if sequence.endswith("r") or self._modes.get(_SIDE_MARGINS):
                self._margins[sequence[-1]] = sequence
            case None | "insert" | "link":  # None is a shift between two character sets.
                self._writing[kind or "shift"] = sequence
            case "charset":
                self._writing[sequence[1]] = sequence
            case "save":
                self._saved_styles[self.is_alternate] = dict(self._styles)
                self._restores = self._restores if self.is_alternate else 0
            case "restore":
                self._styles = dict(self._saved_styles.get(self.is_alternate, {}))
                if self._restores is not None and not self.is_alternate:
                    self._restores += 1
            case "clear" if "r" not in self._margins or not self._modes.get(_ORIGIN):
                self._record_from(self._layout() + self._pen() + sequence)
            case "colours":
                self._change_colours(*sequence[2:].rstrip("\a\x1b\\").split(";"))
            case "kitty_keys":
                self._uses_kitty_keys = True
            case "image" | "passthrough":
                self._note_image(sequence)
            case "soft_reset":
                self._margins, self._styles, self._writing = {}, {}, {}
                self._modes |= {_ORIGIN: False, _WRAP: True, _CURSOR: True, _SIDE_MARGINS: False}
            case "reset":
                self._reset()

    def _change_mode(self, number: int, action: str) -> None:
        usual = number in (_WRAP, _CURSOR)
        if action == "s":
            self._saved_modes[number] = self._modes.get(number, usual)
            return
        is_set = self._saved_modes.get(number, usual) if action == "r" else action == "h"
        self._modes.pop(number, None)
        self._modes[number] = is_set
        self._record(self._mode_changes(number))
        if number == _SIDE_MARGINS and not is_set:
            self._margins.pop("s", None)
        if number not in (47, 1047, 1049) or is_set == self.is_alternate:
            return
        self.is_alternate = is_set
        if is_set:
            self._main_styles = dict(self._styles)
            self._record_from(self._pen(), self._layout() if number == 1049 else None)
        elif number == 1049:
            self._styles = dict(self._main_styles)

    def _change_colours(self, command: str, *values: str) -> None:
        number = int(command)
        if number in (4, 5):
            changed = {f"{number};{index}": value for index, value in zip(values[::2], values[1::2], strict=False)}
        else:
            changed = {str(each): value for each, value in zip(range(number, 20), values, strict=False)}
        self._colours |= {name: value for name, value in changed.items() if value != "?"}
        if number >= 100:  # It resets the colours that it lists, or else all of its kind.
            for name in list(self._colours):
                kind, _, index = name.partition(";")
                if int(kind) == number - 100 and (index in values or not any(values)):
                    del self._colours[name]

    def _note_image(self, sequence: str) -> None:
        if _IMAGE_QUERY.fullmatch(sequence):
            return
        self.is_complete = False
        if sequence.startswith("\x1b_G"):
            self._image_deletions.add(_DELETE_IMAGES)
        elif "\x1b_G" in sequence:
            self._image_deletions.add("\x1bPtmux;" + _DELETE_IMAGES.replace("\x1b", "\x1b\x1b") + "\x1b\\")

    def _mode_changes(self, *numbers: int) -> str:
        """Return what gives these modes the values that the command gave them, in the command's order."""
        modes = self._modes.items()
        return "".join(f"{_CSI}?{number}{'h' if is_set else 'l'}" for number, is_set in modes if number in numbers)

    def _layout(self) -> str:
        """Return what sets the margins and origin mode, which moves the cursor."""
        return self._mode_changes(_SIDE_MARGINS) + "".join(self._margins.values()) + self._mode_changes(_ORIGIN)

    def _pen(self) -> str:
        """Return what makes text look as it now does."""
        return PLAIN_TEXT + "".join([*self._styles.values(), *self._writing.values()]) + self._mode_changes(_WRAP)

    @property
    def _has_saved_cursor(self) -> bool:
        """Whether the command may yet go back to a saved place, which a change of screens would overwrite."""
        return self._restores not in (None, 1)

    @property
    def needs_cursor(self) -> bool:
        """Whether `put_aside` asks the terminal where the cursor is, before it covers the screen."""
        return not self.is_alternate and (self._has_saved_cursor or bool(self._last_character))

    def put_aside(self, *, covers: bool) -> bytes:
        """Return what turns off whatever could spoil a question. If it `covers` the screen, that is put aside too."""
        parts = []
        if covers and self.needs_cursor:  # From a saved place, the change of screens saves that same place again.
            parts.append("\x1b[6n\x1b8" if self._has_saved_cursor else "\x1b[6n")
        if covers and not self.is_alternate:
            parts.append(_ENTER_ALTERNATE)
        parts += [f"{_CSI}?{number}l" for number in _INPUT_MODES if self._modes.get(number)]
        for name in self._colours:  # The other colours are left alone, since the user's shell may have set them.
            kind, separator, index = name.partition(";")
            parts.append(f"\x1b]{int(kind) + 100}{separator}{index}\a")
        if self._uses_kitty_keys:
            parts.append("\x1b[>0u")
        if "link" in self._writing:
            parts.append(_END_LINK)
        return "".join([*parts, *self._image_deletions]).encode("latin-1")

    def bring_back(self, *, covers: bool, cursor: tuple[int, int] | None = None, width: int = 0) -> bytes:
        """Return what undoes `put_aside`. `cursor` is the row and column that the terminal gave, if it was asked."""
        parts = ["\x1b[<u"] if self._uses_kitty_keys else []
        parts += [f"\x1b]{name};{value}\a" for name, value in self._colours.items()]
        if not covers:
            parts.append(f"\x1b7{self._layout()}\x1b8")
        elif self.is_alternate:
            parts.append(self._redrawing())
        else:
            parts += [self._layout(), _LEAVE_ALTERNATE]
        if cursor and self._has_saved_cursor:
            parts.append(f"{_CSI}{cursor[0]};{cursor[1]}H")
        parts.append(self._pen())
        if cursor and cursor[1] == width + 1:  # tmux forgets that a line is full, and would overwrite its end.
            parts.append(self._last_character)
        parts.append(self._mode_changes(_CURSOR, _SYNCHRONISED, *_INPUT_MODES))
        return "".join(parts).encode("latin-1")

    def _redrawing(self) -> str:
        start = NO_MARGINS + CLEAR
        if not self._recorded:
            return start + self._layout()
        # Entering again puts the cursor where the command found it. Some terminals would forget kitty's key modes.
        if self._entry is not None and not self._uses_kitty_keys:
            start += self._entry + _LEAVE_ALTERNATE + _ENTER_ALTERNATE
        drawing = _DRAWING_OR_NOT.sub(r"\1", "".join(self._recorded))
        return f"{_CSI}?{_SYNCHRONISED}h{start}{drawing}{_CSI}?{_SYNCHRONISED}l"
