"""Explain why a layer could not be applied, with the narrowest fix."""

import errno
import os
import sys
from collections.abc import Callable

from immure.errors import HostUnsupported
from immure.walls import apparmor

APPARMOR_FIX = "run `immure doctor --fix`, which gives a profile to a root-owned launcher of immure's own"
CONTAINER_FIX = (
    "start the container as an ordinary user, with `--security-opt seccomp=immure-seccomp.json --security-opt "
    "systempaths=unconfined`, and if its host has AppArmor, `--security-opt apparmor=immure-docker` (`immure doctor "
    "--print seccomp` and `--print apparmor` give the two profiles; load the second there with `apparmor_parser -r`)"
)

_OR_PROCESS = "or use the weaker `--isolation process`, which `immure doctor --fix process` makes your default"
_FIXES = {
    "init": "mount the /proc of the PID namespace that immure runs in",
    "seccomp": "use a kernel with CONFIG_SECCOMP_FILTER; in a container, allow prctl(PR_SET_SECCOMP)",
}

_Reader = Callable[[str], str | None]


def require_linux() -> None:
    machine = os.uname().machine if sys.platform == "linux" else ""
    if machine not in ("x86_64", "aarch64") or sys.maxsize < 2**32:
        raise HostUnsupported(
            f"a sandbox needs 64-bit Linux on x86_64 or aarch64, and this is {sys.platform} {machine}".strip(),
            fix="use WSL2 on Windows, or a Linux virtual machine on macOS",
        )


def _setting(path: str) -> str | None:
    try:
        with open(path, errors="replace") as file:
            return file.read(65536).strip()
    except OSError:
        return None


def explain(layer: str, code: int, detail: str, read: _Reader = _setting) -> HostUnsupported:
    """Return the error for a layer that failed. `read` gives the text of a file on the host, or None."""
    message = f"cannot apply the {layer} layer: {detail}"
    # A detail that starts with a path is about that path alone.
    is_refused = code in (errno.EPERM, errno.EACCES) and not detail.startswith("/")
    if layer == "namespaces" or (is_refused and layer in ("network", "mounts")):
        cause, fix = _why_no_namespaces(code, detail, read)
        return HostUnsupported(f"{message}; {cause}", fix=f"{fix}; {_OR_PROCESS}")
    if layer == "mounts" and code == errno.EPERM and detail.startswith("/proc:"):
        return HostUnsupported(
            f"{message}; parts of this host's /proc are masked, so the kernel gives no new one",
            fix=f"start the container with `--user` and `--security-opt systempaths=unconfined`; {_OR_PROCESS}",
        )
    if layer == "landlock":
        from immure.walls import landlock  # It imports only on Linux, and `require_linux` is for every system.

        return HostUnsupported(message, fix=landlock.FIX)
    if layer == "review":
        return HostUnsupported(
            f"cannot make a copy-on-write view of {detail}",
            fix="it needs overlayfs, no other mount within the workspace, and IMMURE_HOME on ext4, XFS or btrfs",
        )
    if layer == "mounts" and code in (errno.ENOTDIR, errno.ELOOP, errno.EINVAL, errno.ENOENT):
        return HostUnsupported(message, fix="that path changed during the start, or is in the way in a kept home")
    return HostUnsupported(message, fix=_FIXES.get(layer, "run `immure doctor`"))


def _is_in_a_container(read: _Reader) -> bool:
    has_marker = any(read(path) is not None for path in ("/.dockerenv", "/run/.containerenv"))
    return has_marker or (read("/proc/self/attr/current") or "").startswith(("docker-", "containers-", "cri-"))


def _why_no_namespaces(code: int, detail: str, read: _Reader) -> tuple[str, str]:
    if "Microsoft" in (read("/proc/sys/kernel/osrelease") or ""):
        return "WSL1 has no user namespaces", "convert this distribution: `wsl --set-version NAME 2`"
    if read("/proc/sys/user/max_user_namespaces") == "0":
        return "user namespaces are switched off", "as root, `sysctl user.max_user_namespaces=16384`"
    if code == errno.ENOSPC:
        return "a limit on namespaces is used up", "close other sandboxes, or raise the user.max_*_namespaces sysctls"
    if code in (errno.EAGAIN, errno.ENOMEM):
        return "the host is out of processes or memory", "close other sandboxes, or raise `ulimit -u`"
    if read("/proc/sys/kernel/unprivileged_userns_clone") == "0":
        return "user namespaces are for root alone here", "as root, `sysctl kernel.unprivileged_userns_clone=1`"
    # Check this before Ubuntu's AppArmor sysctl, which is visible in a container but is not the cause there.
    if _is_in_a_container(read):
        return "this container's seccomp or AppArmor profile forbids user namespaces or their mounts", CONTAINER_FIX
    is_filtered = "Seccomp:\t2" in (read("/proc/self/status") or "")
    is_restricted = read("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1"
    # Ubuntu lets `clone` make the namespace, and then denies it every capability.
    if is_filtered and (detail.startswith("clone") or not is_restricted):
        cause = "a seccomp filter around immure, such as Docker's default one, forbids user namespaces or their mounts"
        return cause, CONTAINER_FIX
    if is_restricted:
        return _why_apparmor_refuses(), APPARMOR_FIX
    if not detail.startswith("clone"):
        return "a security module denies user namespaces their capabilities", "see its denial in the kernel's log"
    return "this kernel or chroot gives no user namespaces", "use a kernel with CONFIG_USER_NS, outside any chroot"


def _why_apparmor_refuses() -> str:
    if apparmor.find_launcher():
        return "AppArmor has not given the launcher's profile its user namespaces, so it may no longer be loaded"
    if apparmor.is_installed():
        return "immure has changed since its launcher was given an AppArmor profile"
    return "AppArmor keeps user namespaces from programs that have no profile"
