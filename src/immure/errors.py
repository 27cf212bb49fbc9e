"""The exceptions that immure raises. A command that fails is a result, never one of these."""

import errno


class ImmureError(Exception):
    """immure itself refused or failed. `fix` is the way out, where one is known."""

    def __init__(self, message: str = "", *, fix: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.message}\n  fix: {self.fix}" if self.fix else self.message


class PolicyError(ImmureError):
    """A policy is malformed, or asks for something that cannot be granted."""


class UnknownUser(PolicyError):
    """An image or a sandbox has no such user or group."""


class HostUnsupported(ImmureError):
    """This host cannot enforce a wall, layer or limit, so nothing ran."""


class OutOfDescriptors(HostUnsupported, OSError):
    """The caller's process can open no more files, so nothing was done."""

    def __init__(self, number: int) -> None:
        fix = "close some sandboxes or files, or raise the hard limit of `ulimit -n`"
        whose, fix = ("this process", fix) if number == errno.EMFILE else ("this machine", "raise `fs.file-max`")
        HostUnsupported.__init__(self, f"{whose} has too many open files", fix=fix)
        self.errno, self.strerror = number, self.message

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return type(self), (self.errno,)


def name_shortage(error: BaseException) -> None:
    """Raise `OutOfDescriptors` if this error means that no more files can be opened."""
    if (
        isinstance(error, OSError)
        and error.errno in (errno.EMFILE, errno.ENFILE)
        and not isinstance(error, ImmureError)
    ):
        raise OutOfDescriptors(error.errno) from error


class SandboxGone(ImmureError):
    """The sandbox or its task has ended."""


class Denied(ImmureError):
    """The gate refused an effect."""

    def __init__(self, reason: str = "", *, resource: str = "", rule: str = "", fix: str | None = None) -> None:
        super().__init__(f"{resource}: {reason}" if resource else reason, fix=fix)
        self.resource = resource
        self.rule = rule
        self.reason = reason


class Conflict(ImmureError):
    """A file has changed outside the review workspace as well, so nothing was applied or undone."""

    def __init__(self, message: str = "", *, fix: str | None = None, paths: tuple[str, ...] = ()) -> None:
        super().__init__(message, fix=fix)
        self.paths = paths
