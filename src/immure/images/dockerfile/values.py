"""Read the small notations within a Dockerfile's instructions. Each function raises ValueError."""

import re
import signal

from immure.images.dockerfile.syntax import Instruction, is_marker
from immure.images.formats import Healthcheck

MAX_ENVIRONMENT = 256 << 10

_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
_DURATION_PART = r"([0-9]{1,9}(?:\.[0-9]{0,9})?|\.[0-9]{1,9})(ns|us|ms|s|m|h)"
_TARGET_KEYS = ("target", "dst", "destination")
#: These say how a cache is shared or how large it is. None matters to a folder that starts empty and anyone can write.
_MOUNT_KEYS = ("type", *_TARGET_KEYS, "id", "sharing", "size", "mode", "uid", "gid", "rw", "readwrite")


def check(instruction: Instruction) -> None:
    """Refuse what is wrong with an instruction whatever the variables are."""
    name, words = instruction.name, instruction.words
    if name == "FROM" and not (len(words) == 1 or (len(words) == 3 and words[1].upper() == "AS")):
        raise ValueError("write FROM IMAGE, or FROM IMAGE AS NAME")
    if name == "SHELL" and not instruction.is_json:
        raise ValueError('SHELL needs a list, such as ["/bin/bash", "-c"]')
    if name in ("COPY", "ADD") and (len(words) < 2 or is_marker(words[-1])):
        raise ValueError(f"{name} needs a source and a destination")
    if name == "HEALTHCHECK":
        healthcheck(instruction)
    if (network := instruction.flags.get("network", "default")) not in ("default", "none"):
        raise ValueError(f"RUN --network={network} is not supported: a build has only the network that it is granted")
    for mount in instruction.mounts:
        mount_target(mount)


def mount_target(mount: str) -> str:
    options = {key.lower(): value for key, _, value in (field.partition("=") for field in mount.split(","))}
    if (kind := options.get("type", "bind")) not in ("cache", "tmpfs"):
        raise ValueError(f"RUN --mount=type={kind} is not supported; only `cache` and `tmpfs` are")
    if unknown := [key for key in options if key not in _MOUNT_KEYS]:
        raise ValueError(f"`{unknown[0]}` in RUN --mount is not supported")
    if not (targets := [options[key] for key in _TARGET_KEYS if options.get(key)]):
        raise ValueError("RUN --mount needs a `target`")
    return targets[0]


def healthcheck(instruction: Instruction) -> Healthcheck:
    kind, *command = instruction.words
    if kind.upper() == "NONE" and not command:
        return Healthcheck(test=["NONE"])
    if kind.upper() != "CMD" or not command:
        raise ValueError("write HEALTHCHECK CMD COMMAND, or HEALTHCHECK NONE")
    flags = dict(instruction.flags)
    if not re.fullmatch("[0-9]{1,9}", retries := flags.pop("retries", "0")):
        raise ValueError(f"--retries={retries} is not a whole number")
    times = {name.replace("-", "_"): nanoseconds(value) for name, value in flags.items()}
    return Healthcheck(test=["CMD" if instruction.is_json else "CMD-SHELL", *command], retries=int(retries), **times)


def nanoseconds(duration: str) -> int:
    """Read a duration as Docker writes it, such as `1m30s`."""
    if not re.fullmatch(rf"0|(?:{_DURATION_PART}){{1,6}}", duration):
        raise ValueError(f"`{duration}` is not a duration such as 30s or 1m30s")
    total = sum(round(float(count) * _NANOSECONDS[unit]) for count, unit in re.findall(_DURATION_PART, duration))
    if total >= 1 << 63:
        raise ValueError(f"the duration `{duration}` is too long")
    return total


def ports(spec: str) -> list[str]:
    """Return each port that a word of `EXPOSE` names, as PORT/PROTOCOL. A host's port in front of it is dropped."""
    match = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?(?:/(tcp|udp|sctp)?)?", spec.rpartition(":")[2].lower())
    if not match or not int(match[1]) <= (last := int(match[2] or match[1])) <= 65535:
        raise ValueError(f"`{spec}` is not a port such as 80, 53/udp or 8000-8010")
    return [f"{port}/{match[3] or 'tcp'}" for port in range(int(match[1]), last + 1)]


def signal_name(text: str) -> str:
    name = text.upper().removeprefix("SIG")
    if f"SIG{name}" not in signal.Signals.__members__ and not re.fullmatch(r"(RTMIN\+|RTMAX-)?[1-9][0-9]?", name):
        raise ValueError(f"`{text}` is not a signal")
    return text


def mode(text: str) -> int:
    if not re.fullmatch("0*[0-7]{1,4}", text):
        raise ValueError(f"--chmod={text} is not supported; write the mode in octal, such as 755")
    return int(text, 8)


def checksum(text: str) -> str:
    if not re.fullmatch("sha256:[0-9a-f]{64}", text):
        raise ValueError("--checksum is `sha256:` and 64 hexadecimal digits, in lower case")
    return text


def file_name(name: str) -> str:
    if "/" in name or name in ("", ".", ".."):
        raise ValueError(f"the here-document `{name}` needs a name that a file can have")
    return name


def check_download(url: str, instruction: str) -> None:
    if instruction != "ADD":
        raise ValueError(f"{instruction} cannot download; use ADD")
    if not url.startswith("http") or url.partition("#")[0].endswith(".git"):
        raise ValueError("ADD of a git repository is not supported; use RUN git clone")
