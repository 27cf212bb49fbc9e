"""Which terminal sequences a workload may send: those that draw, ask harmless questions, or were granted.

A sequence that no row lists is withheld. A terminal answers a query by typing, so a query is listed only if the answer
can hold no text of the workload's choosing, and nothing private.
"""

import functools
import re
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from immure.policy.sections.basic import TerminalAction


class Effect(NamedTuple):
    """What a sequence does beyond drawing."""

    description: str
    #: The value of `terminal.allow` that lets it pass.
    grant: "TerminalAction"


UNLISTED = Effect("sequences that are not known to be harmless", "all")
EIGHT_BIT = Effect("8-bit control characters", "all")
ANSWERBACK = Effect("requests for the answerback message", "all")
#: Queries for optional features are withheld silently: with no answer, as on most terminals, a program does without.
PROBE = Effect("probes for optional features", "all")
_CLIPBOARD = Effect("writes to the clipboard", "clipboard")
_CLIPBOARD_READ = Effect("reads of the clipboard", "clipboard-read")
_NOTIFICATION = Effect("notifications", "notifications")

_NUMBERS = "[0-9;]{0,64}"
_TEXT = r"[^\x00-\x1f\x7f-\x9f]"
_BASE64 = r"[A-Za-z0-9+/=\r\n]*+"
_COLOUR = r"(?:\?|[A-Za-z0-9#:/., ]{1,64})"
_ITERM_OPTION = r"(?:(?:name|size|width|height|preserveAspectRatio|type|doNotMoveCursor)=[A-Za-z0-9+/=%.-]*+)?"
_ITERM_INLINE = rf"(?:{_ITERM_OPTION};){{0,16}}inline=1(?:;{_ITERM_OPTION}){{0,16}}"
_KITTY_OPTION = r"(?:t=d|[a-su-zA-Z]=(?:-?[0-9]{1,10}|[A-Za-z]))"

#: Nearly all of a program's sequences are these, so the filter looks for them first.
COMMON = r"\[[0-9;:]{0,200}m|\[[0-9;]{0,64}[@A-MPSXZ`abdefgr]"

#: What passes, by purpose. Each pattern is for a whole sequence, without its ESC and without a string's terminator.
HARMLESS = {
    "colours and styles, cursor movement, erasing and scrolling": COMMON,
    "scrolling down, and not the mouse tracking that has the same letter": r"\[[0-9]{0,5}T",
    "saving the cursor, and side margins": rf"[78]|\[{_NUMBERS}s|\[u",
    "line feeds, tab stops and the visual bell": "[DEHMg]",
    "erasing and copying parts of the screen": rf"\[\?[0-2]?[JK]|\[{_NUMBERS}(?:\$[rtvxz{{]| [@A]|\"q)",
    "saving styles": rf"\[{_NUMBERS}#[{{}}PQ]",
    "the cursor's shape, also on the Linux console": rf"\[[0-9]? q|\[\?[0-9]{_NUMBERS}c",
    "line drawing characters, UTF-8 and double-size lines": "[()*+][012AB]|[NO]|%G|#[3-68]",
    "resets": r"c|\[!p",
    "insert, newline and cursor modes, but not the keyboard's lock": r"\[(?:4|20|34)[hl]",
    "keyboard protocols: the keypad's, xterm's and kitty's": rf"[=>]|\[[>?]{_NUMBERS}m|\[>[0-9]?n|\[[<=>?]{_NUMBERS}u",
    "queries of the terminal's kind and version": r"\[>?0?c|\[>0?q",
    "queries of its status, cursor, colour scheme and modes": r"\[(?:5|\??6|\?996)n|\[\??[0-9]{1,5}\$p",
    "the two meaningless sequences by which vim tests the terminal's parser": r"Pzz|\[0%m",
    "queries of its size, and of the room for images": r"\[1[4-689](?:;2)?t|\[\?[12];[14](?:;0)*S",
    "queries of styles and margins, by exact name since some terminals repeat it": r'P\$q(?:[mrs]| q|"[pq]|>4m)',
    "queries of capabilities, whose names are only hexadecimal digits": r"P\+q[0-9A-Fa-f;]{1,1024}",
    "setting the title, which cannot be read back": rf"(?:\][012];|k){_TEXT}{{0,4096}}",
    "saving and restoring the title": r"\[2[23](?:;[0-2]){0,2}t",
    "setting and querying colours": rf"\][45](?:;[0-9]{{1,3}};{_COLOUR})+|\]1[0-279](?:;{_COLOUR})+",
    "resetting colours": r"\]1(?:0[45]|1[0-279])[0-9;]{0,1024}",
    "links that open a browser or a new message, and the end of a link": (
        rf"\]8;[ -:<-~]{{0,256}};(?:(?i:https?://|mailto:){_TEXT}{{1,8192}})?"
    ),
    "a progress bar": r"\]9;4(?:;[0-9]{0,3}){0,3}",
    "the mouse pointer's shape": r"\]22;[<=>]?[a-z_,-]{0,256}",
    "text of another size": rf"\]66;[a-z0-9=:]{{0,64}};{_TEXT}{{0,4096}}",
    "the marks around a shell's prompt, without a command line": r"\]133;[A-DLNP](?:;(?:[a-z_]+=)?[a-z0-9]{0,20}){0,8}",
    "sixel images": rf"P{_NUMBERS}q[ -~\r\n]*+",
    "kitty's images, if the data is in the sequence and not in a file": (
        rf"_G(?:{_KITTY_OPTION},?){{0,64}}+(?:;{_BASE64})?"
    ),
    "iTerm2's images, if they are shown and not downloaded": (
        rf"\]1337;(?:File={_ITERM_INLINE}:{_BASE64}|MultipartFile={_ITERM_INLINE}|FilePart={_BASE64}|FileEnd)"
    ),
    "iTerm2's cell size and cursor shape": r"\]1337;(?:ReportCellSize|CursorShape=[0-2])",
}

#: The private modes that may be set, reset, saved and restored, by purpose.
MODES = {
    "what keys send": (1, 8, 66, 67, 1034, 1035, 1036, 1039, 7727, 9001),
    "scrolling, wrapping, margins and reverse video": (4, 5, 6, 7, 45, 69, 1007),
    "the cursor": (12, 25, 1048),
    "the alternate screen": (47, 1047, 1049),
    "the mouse": (9, 1000, 1002, 1003, 1005, 1006, 1015, 1016),
    "reports of focus, colour scheme and size": (1004, 2031, 2048),
    "bracketed paste": (2004,),
    "synchronised output": (2026,),
    "grapheme clusters": (2027,),
    "the placing and colours of sixel images": (80, 1070, 8452),
}

#: Sequences known to do more than draw. The first matching row gives the description and the grant that allows it.
ACTIONS = (
    (r"\]52;[cpqs0-7]*;\?", _CLIPBOARD_READ),
    (rf"\]5522;type=read(?::[a-z]+=[A-Za-z0-9+/=_.-]*)*(?:;{_BASE64})?", _CLIPBOARD_READ),
    (rf"\]52;[cpqs0-7]*;(?:!|{_BASE64})", _CLIPBOARD),
    (rf"\]5522;type=w(?:rite|data|alias)(?::(?!type=)[a-z]+=[A-Za-z0-9+/=_.-]*)*(?:;{_BASE64})?", _CLIPBOARD),
    (rf"\]1337;(?:Copy=:{_BASE64}|CopyToClipboard=[a-z]*|EndCopy)", _CLIPBOARD),
    # Coding agents ask what the terminal can do, and offer their status to any that may show it.
    (r"\]7501;.*|\]99;(?:i=[\w-]*:)?p=\?;|\]1337;Capabilities", PROBE),
    # After `9;`, a number chooses one of ConEmu's commands, some of which run programs.
    (rf"\](?:9;(?!\s*[-+]?[0-9]+\s*(?:;|$))|99;|777;notify;){_TEXT}*|\]1337;RequestAttention=[a-z]+", _NOTIFICATION),
    (r"\]8;.*", Effect("links that are not http, https or mailto", "all")),
    (r"\]7;.*|\]9;9;.*|\]1337;CurrentDir=.*", Effect("changes of the terminal's current folder", "all")),
    (r"\]1337;(?:Multipart)?File=.*|\]5113;.*|_G.*", Effect("file transfers", "all")),
    (r"\[[0-9;]*t", Effect("window operations and reports", "all")),
    (r"\[\??[0-9;]*i", Effect("printing", "all")),
    (r"P[0-9;]*\|.*", Effect("key definitions", "all")),
    (r"P@kitty.*|P1000p.*|\](?:1337|633|50);.*", Effect("commands to the terminal program", "all")),
)

_MODE_CHANGE = r"\[\?([0-9]{1,5}(?:;[0-9]{1,5})*)([hlrs])"
_ALLOWED_MODES = frozenset(mode for modes in MODES.values() for mode in modes)


@functools.cache
def _harmless() -> re.Pattern[str]:
    return re.compile("|".join(HARMLESS.values()), re.ASCII)


def effect_of(sequence: str) -> Effect | None:
    """Return what a sequence does beyond drawing, if anything. It comes without its ESC and its terminator."""
    if _harmless().fullmatch(sequence):
        return None
    return next((effect for row, effect in ACTIONS if re.fullmatch(row, sequence, re.DOTALL)), UNLISTED)


@functools.lru_cache(maxsize=256)
def allowed_modes(sequence: str) -> tuple[str, Effect | None] | None:
    """Filter a sequence that changes private modes, or return None for any other sequence.

    The result is the sequence with only the allowed modes, and the effect to report for those that were removed.
    """
    if not (match := re.fullmatch(_MODE_CHANGE, sequence)):
        return None
    asked = match[1].split(";")
    change = match[2]
    kept = [mode for mode in asked if int(mode) in _ALLOWED_MODES]
    # Programs tidy up by resetting modes that they never set, so only an attempt to set a mode is reported.
    effect = UNLISTED if kept != asked and change == "h" else None
    return (f"[?{';'.join(kept)}{change}" if kept else ""), effect
