"""Explain why a layer could not be applied, with the narrowest fix."""

import errno
import os
import sys
from collections.abc import Callable

from immure.errors import HostUnsupported

_FIXES = {
    "init": "mount the /proc of the PID namespace that immure runs in",
    "landlock": "use Linux 5.14 or later with `landlock` in its `lsm=` list; in a container, allow the landlock calls",
    "seccomp": "use a kernel with CONFIG_SECCOMP_FILTER; in a container, allow prctl(PR_SET_SECCOMP)",
}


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


def explain(layer: str, code: int, detail: str, read: Callable[[str], str | None] = _setting) -> HostUnsupported:
    """`read` gives the text of a file on the host, or None."""
    message = f"cannot apply the {layer} layer: {detail}"
    refused = code in (errno.EPERM, errno.EACCES)
    if layer == "namespaces" or (refused and layer in ("network", "mounts") and _is_restricted(detail, read)):
        cause, fix = _why_no_namespaces(code, read)
        return HostUnsupported(f"{message}; {cause}", fix=f"{fix}; or use the weaker `--isolation process`")
    if layer == "mounts" and code == errno.EPERM and detail.startswith("/proc:"):
        return HostUnsupported(
            f"{message}; parts of this host's /proc are masked, so the kernel gives no new one",
            fix="start the container with `--security-opt systempaths=unconfined`; or use `--isolation process`",
        )
    if layer == "review":
        return HostUnsupported(
            f"cannot make a copy-on-write view of {detail}",
            fix="it needs overlayfs, no other mount within the workspace, and IMMURE_HOME on ext4, XFS or btrfs",
        )
    if layer == "mounts" and code in (errno.ENOTDIR, errno.ELOOP, errno.EINVAL, errno.ENOENT):
        return HostUnsupported(message, fix="that path changed during the start, or is in the way in a kept home")
    return HostUnsupported(message, fix=_FIXES.get(layer, "run `immure doctor`"))


def _is_restricted(detail: str, read: Callable[[str], str | None]) -> bool:
    return not detail.startswith("/") and read("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1"


def _why_no_namespaces(code: int, read: Callable[[str], str | None]) -> tuple[str, str]:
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
    if read("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1":
        python = os.path.realpath(sys.executable)
        return (
            "AppArmor keeps user namespaces from programs that have no profile",
            f"as root, put `abi <abi/4.0>, profile immure {python} flags=(unconfined) {{ userns, }}` in "
            "/etc/apparmor.d/immure and run `apparmor_parser -r /etc/apparmor.d/immure`",
        )
    if "Seccomp:\t2" in (read("/proc/self/status") or ""):
        return (
            "a seccomp filter around immure, such as Docker's default one, forbids user namespaces",
            "give the container a profile that allows `clone` and `unshare` with new namespaces, and the mount calls",
        )
    return "this kernel or chroot gives no user namespaces", "use a kernel with CONFIG_USER_NS, outside any chroot"
