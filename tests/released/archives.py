"""Pack a folder with what git does not store, and unpack it as if the released version had written it there."""

import io
import json
import os
import stat
import tarfile
from pathlib import Path

FIXTURES = Path(__file__).parent / "fixtures"
#: Where the fixtures were made.
ORIGIN = "/srv/fixture"


def pack(folder, archive):
    """Each member's comment has its mode, times, inode and extended attributes."""
    with tarfile.open(archive, "w:xz", format=tarfile.PAX_FORMAT) as packed:
        for path in sorted(Path(folder).rglob("*")):
            status = path.lstat()
            member = tarfile.TarInfo(str(path.relative_to(folder)))
            content = path.read_bytes() if stat.S_ISREG(status.st_mode) else b""
            member.size = len(content)
            if path.is_symlink():
                member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
            elif path.is_dir():
                member.type = tarfile.DIRTYPE
            names = [name for name in os.listxattr(path, follow_symlinks=False) if name.startswith("user.")]
            facts = {
                "mode": status.st_mode,
                "modified": status.st_mtime_ns,
                "changed": status.st_ctime_ns,
                "stamp": _stamp(status),
                "attributes": {name: os.getxattr(path, name).hex() for name in names},
            }
            member.pax_headers = {"comment": json.dumps(facts)}
            packed.addfile(member, io.BytesIO(content))


def unpack(archive, folder):
    """Only paths, owners, inodes and change times differ from what was packed. No record is edited."""
    made = {}
    with tarfile.open(archive) as packed:
        for member in packed:
            path = folder / member.name
            made[path] = facts = json.loads(member.pax_headers["comment"])
            if member.isdir():
                path.mkdir()
            elif member.issym():
                path.symlink_to(member.linkname)
            elif stat.S_ISREG(facts["mode"]):
                content = packed.extractfile(member).read()
                if path.suffix == ".json":
                    content = content.replace(ORIGIN.encode(), bytes(folder))
                path.write_bytes(content)
            else:
                os.mknod(path, facts["mode"])  # A socket, or an overlay's whiteout.
            for name, value in facts["attributes"].items():
                os.setxattr(path, name, bytes.fromhex(value))
    for path, facts in reversed(made.items()):
        if not path.is_symlink():
            path.chmod(stat.S_IMODE(facts["mode"]))
        os.utime(path, ns=(facts["modified"],) * 2, follow_symlinks=False)
    for notes in folder.glob("state/held/*/*/notes.json"):
        _adapt_held_changes(notes, made)


def _stamp(status):
    return f"{status.st_ino}:{status.st_mode}:{status.st_size}:{status.st_ctime_ns}"


def _adapt_held_changes(path, made):
    """Held changes name files by inode and change time, which nobody can set."""
    stamps = {facts["stamp"]: _stamp(file.lstat()) for file, facts in made.items()}
    notes = json.loads(path.read_text())
    notes["began"] = max(file.lstat().st_ctime_ns for file in made)
    notes["applied"] = {name: stamps.get(stamp, stamp) for name, stamp in notes["applied"].items()}
    for name, changed in notes["seen"].items():
        if Path(name) in made and changed == made[Path(name)]["changed"]:
            notes["seen"][name] = os.lstat(name).st_ctime_ns
    _rewrite(path, notes)
    for plan_file in path.parent.glob("apply-*/plan.json"):
        plan = json.loads(plan_file.read_text())
        for step in plan["steps"]:
            step["stamp"] = stamps.get(step["stamp"], step["stamp"])
            for entry in (step["before"], step["after"]):
                if entry and entry.get("owner") == [0, 0]:
                    entry["owner"] = [os.getuid(), os.getgid()]
        _rewrite(plan_file, plan)


def _rewrite(path, value):
    modified = path.stat().st_mtime_ns
    path.write_text(json.dumps(value))
    os.utime(path, ns=(modified, modified))
