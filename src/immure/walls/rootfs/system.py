"""The part of the root that every sandbox has: the system's programs, the harmless parts of /etc, /dev and /proc."""

import functools
import os
import stat

from immure import paths
from immure.walls.plan import Bind, File, Folder, Link, Mask, MountStep, Proc, Scratch, Terminals
from immure.walls.rootfs import nix
from immure.walls.rootfs.user import User

HOSTNAME = "immure"
#: All of /sys that is shown.
CPUS = "/sys/devices/system/cpu"
#: An empty folder, at which a running sandbox can be given certificates to trust.
LATE_FOLDER = "/run/immure/trust"

PROGRAMS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store")

#: The parts of the host's /etc that are shown. This is an allowlist, and does not rely on file modes, because a
#: workload that root starts owns root's files.
#: Left out on purpose: shell profiles, pip.conf, npmrc, Maven's settings and the like, where sites put passwords.
ETC = {
    "programs and libraries": "alternatives ld.so.cache ld-musl-*.path",
    "which system this is": "os-release debian_version lsb-release redhat-release alpine-release",
    "time and language": "localtime timezone locale.alias",
    "tables of names": "services protocols mime.types shells",
    "public trust anchors": (
        "ssl/certs ssl/cert.pem ssl/ca-bundle.pem ssl/openssl.cnf ca-certificates/extracted crypto-policies "
        "pki/tls/certs pki/tls/cert.pem pki/tls/openssl.cnf pki/ca-trust pki/java ssh/ssh_known_hosts"
    ),
    "terminals and documents": "inputrc fonts groff manpath.config man_db.conf texmf ImageMagick-* papersize",
    "what runtimes cannot start without": (
        "java java-* python3.* maven/m2.conf maven/logging R php mono dotnet chromium.d libreoffice"
    ),
}

#: Credential files that are kept inside the folders above.
CREDENTIALS = (
    "/usr/etc/npmrc",
    "/usr/local/etc/npmrc",
    "/usr/lib/node_modules/npm/npmrc",
    "/usr/pip.conf",
    "/usr/local/pip.conf",
    "/usr/local/cargo/credentials",
    "/usr/local/cargo/credentials.toml",
    "/etc/R/Renviron.site",
)

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
#: The caller's keyring, and the host's boot arguments, which sometimes carry tokens.
_PROC_MASKS = ("keys", "cmdline")

TEMPORARY_FOLDERS = (Scratch("/tmp", "tmp", 0o1777), Scratch("/var/tmp", "var-tmp", 0o1777))
PRIVATE_FOLDERS = (*TEMPORARY_FOLDERS, Scratch("/dev/shm", "shm", 0o1777))


def steps(user: User) -> tuple[MountStep, ...]:
    return _steps(user, os.stat("/etc").st_mtime_ns, os.stat("/").st_mtime_ns)


@functools.lru_cache(maxsize=4)
def _steps(user: User, *_as_of: int) -> tuple[MountStep, ...]:
    present = sorted(os.listdir("/etc"))
    etc = [f"/etc/{each}" for names in ETC.values() for name in names.split() for each in _matches(name, present)]
    shown = [step for path in (*PROGRAMS, *etc, *nix.system_links(), CPUS) for step in _show(path)]
    java_passwords = filter(
        paths.exists, (f"/etc/{each}/management/jmxremote.password" for each in _matches("java*", present))
    )
    return (
        *_without_repeats(shown),
        *(Mask(path, "") for path in java_passwords if os.path.realpath(path) == path),
        *(File(f"/etc/{name}", content) for name, content in _own_etc(user).items()),
        Link("/etc/mtab", "/proc/self/mounts"),
        Folder("/run"),
        Folder(LATE_FOLDER),
        Link("/var/run", "/run"),
        *(Bind(f"/dev/{name}", f"/dev/{name}", devices=True) for name in _DEVICES if paths.exists(f"/dev/{name}")),
        *(Link(f"/dev/{name}", to) for name, to in _DEVICE_LINKS.items()),
        Terminals("/dev/pts"),
        Proc("/proc"),
        *(Mask(path, "") for path in _proc_masks(user)),
        *PRIVATE_FOLDERS,
    )


def _matches(pattern: str, names: list[str]) -> list[str]:
    start, star, end = pattern.partition("*")
    return [name for name in names if name.startswith(start) and name.endswith(end)] if star else [pattern]


def _show(path: str) -> list[MountStep]:
    """Return the steps that show a system path. A link stays a link, and what it leads to is shown too."""
    traced = paths.trace_if_there(path)
    if traced is None:
        return []
    return [*(Link(link, to) for link, to in traced.links.items()), Bind(traced.real, traced.real)]


def _without_repeats(shown: list[MountStep]) -> list[MountStep]:
    bound = {step.target for step in shown if isinstance(step, Bind)}
    return [step for step in dict.fromkeys(shown) if not paths.enclosing(os.path.dirname(step.target), bound)]


def _proc_masks(user: User) -> list[str]:
    masks = [f"/proc/{name}" for name in _PROC_MASKS if paths.exists(f"/proc/{name}")]
    if user.uid == 0:  # A root workload could read the entries that only their mode keeps from other users.
        names = [name for name in os.listdir("/proc") if not name.isdigit()]
        masks += [f"/proc/{name}" for name in names if os.lstat(f"/proc/{name}").st_mode & 0o444 == stat.S_IRUSR]
    return masks


def _own_etc(user: User) -> dict[str, str]:
    accounts = {
        0: "root:x:0:0:root:/root:/bin/sh",
        65534: "nobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin",
        user.uid: f"{user.name}:x:{user.uid}:{user.gid}:{user.full_name}:{user.home}:{user.shell}",
    }
    groups = {0: "root:x:0:", 65534: "nogroup:x:65534:", user.gid: f"{user.group}:x:{user.gid}:"}
    return {
        "passwd": "".join(f"{line}\n" for line in accounts.values()),
        "group": "".join(f"{line}\n" for line in groups.values()),
        "hostname": f"{HOSTNAME}\n",
        "hosts": f"127.0.0.1 localhost\n127.0.1.1 {HOSTNAME}\n::1 localhost ip6-localhost\n",
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    }
