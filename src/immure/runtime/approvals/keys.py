"""Tell a person's keys from the rest of what a terminal types, which a workload can cause. It does no I/O."""

import re

#: Seconds without a key, after which a person counts as having stopped typing.
TYPING_PAUSE = 1.0

ESCAPE, ENTER, BACKSPACE = "\x1b", "\r", "\x7f"
CTRL_D, CTRL_U = "\x04", "\x15"
UP, DOWN, HOME, END, PAGE_UP, PAGE_DOWN = "\x1b[A", "\x1b[B", "\x1b[H", "\x1b[F", "\x1b[5~", "\x1b[6~"

_STRING = rb"\x1b[]P_^X][^\x07\x1b]*+"
# Answers to queries, and reports of the mouse, the focus, the size and the colour scheme.
_REPORT = re.compile(
    rb"\x1b\[M[ -\xff]{3}|\x1b\[(?:[<=>?][0-?]*+[ -/]*+[@-~]|[0-9;]*+(?:\$y|[IMORnt]))|" + _STRING + rb"(?:\x07|\x1b\\)"
)
_KEY = re.compile(rb"\x1b\[\[?[0-?]*+[ -/]*+[@-~]|\x1bO[ -~]|\r\n|\x1b?(?:[\xc2-\xf4][\x80-\xbf]{1,3}|[^\x1b])|\x1b")
_UNFINISHED = re.compile(rb"(?:\x1b(?:\[[0-?]*+[ -/]*+|\[M[ -\xff]{0,2}|O)?|" + _STRING + rb"\x1b?)\Z")
# A key in kitty's keyboard protocol, or under xterm's modifyOtherKeys. A key's release does not match.
_KITTY_KEY = re.compile(r"\x1b\[(?P<code>[0-9]{1,3})(?::[0-9:]*)?(?:;(?P<held>[0-9]{0,3})(?::[12])?(?:;[0-9:]*)?)?u")
_XTERM_KEY = re.compile(r"\x1b\[27;(?P<held>[0-9]{1,3});(?P<code>[0-9]{1,3})~")
_SHIFT, _CTRL, _LOCKS = 1, 4, 64 | 128

_OTHER_SPELLINGS = {
    **dict.fromkeys(("\n", "\r\n", "\x1bOM"), ENTER),
    "\b": BACKSPACE,
    "\x1bOA": UP,
    "\x1bOB": DOWN,
    "\x1bOH": HOME,
    "\x1b[1~": HOME,
    "\x1bOF": END,
    "\x1b[4~": END,
    **{f"\x1bO{letter}": str(digit) for digit, letter in enumerate("pqrstuvwxy")},  # The keypad in application mode.
}


def has_key(data: bytes) -> bool:
    """Return whether a terminal's input holds anything but reports."""
    return bool(_REPORT.sub(b"", data))


def is_report(piece: bytes) -> bool:
    return bool(_REPORT.fullmatch(piece))


def split(data: bytes, *, is_all: bool) -> tuple[list[bytes], bytes]:
    """Split input into keys and reports. Also returns an unfinished sequence at its end, unless no more will come."""
    pieces, position = [], 0
    while is_all or not _UNFINISHED.match(data, position):
        if not (match := _REPORT.match(data, position) or _KEY.match(data, position)):
            break
        pieces.append(match[0])
        position = match.end()
    return pieces, data[position:]


def meaning(key: bytes) -> str:
    """Return a key as a terminal in its usual modes sends it, whichever keyboard protocol is on."""
    text = key.decode(errors="replace")
    if match := _KITTY_KEY.fullmatch(text) or _XTERM_KEY.fullmatch(text):
        held = (int(match["held"] or 1) - 1) & ~(_SHIFT | _LOCKS)
        if held in (0, _CTRL):
            text = chr(int(match["code"]) & 0x1F if held else int(match["code"]))
    return _OTHER_SPELLINGS.get(text, text)
