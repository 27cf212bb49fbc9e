"""Make layers and images, well-formed or not."""

import gzip
import hashlib
import io
import json
import subprocess
import tarfile
from pathlib import Path

from immure.images.formats import MEDIA_TYPES, this_platform
from support import need

INDEX, MANIFEST = MEDIA_TYPES[:2]


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def entry(name, kind=tarfile.REGTYPE, content=b"", **fields):
    member = tarfile.TarInfo(name)
    member.type, member.size, member.mode = kind, len(content), 0o755 if kind == tarfile.DIRTYPE else 0o644
    for key, value in fields.items():
        setattr(member, key, value)
    return member, content


def file(name, content="", **fields):
    return entry(name, content=content.encode() if isinstance(content, str) else content, **fields)


def folder(name, **fields):
    return entry(name, tarfile.DIRTYPE, **fields)


def symlink(name, to):
    return entry(name, tarfile.SYMTYPE, linkname=str(to))


def hard_link(name, to):
    return entry(name, tarfile.LNKTYPE, linkname=str(to))


def layer(*entries):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for member, content in entries:
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def busybox():
    """A layer with a shell and its tools, and no Python."""
    program = need("busybox")
    names = set(subprocess.run([program, "--list"], capture_output=True, text=True).stdout.split()) - {"busybox"}
    return layer(
        file("bin/busybox", Path(program).read_bytes(), mode=0o755),
        *(symlink(f"bin/{name}", "busybox") for name in sorted(names)),
        file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n"),
        file("etc/group", "root:x:0:\napp:x:1001:\nstaff:x:50:\n"),
        file("etc/motd", "from the image\n"),
    )


class Image:
    """`blobs` has each of its parts by digest."""

    def __init__(self, *layers, compress=lambda data: gzip.compress(data, 1), diff_ids=None, platform=None, **settings):
        self.blobs = {}
        self.platform = platform or {"os": "linux", "architecture": this_platform().architecture}
        rootfs = {"type": "layers", "diff_ids": diff_ids or [digest(each) for each in layers]}
        self.config = self.add({**self.platform, "rootfs": rootfs, "config": settings})
        self.layers = [self.add(compress(each)) for each in layers]
        self.top = self.add({"schemaVersion": 2, "config": self.config, "layers": self.layers}, MANIFEST)
        self.digest = self.top["digest"]

    def add(self, content, kind="application/octet-stream"):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.blobs[digest(content)] = content
        return {"mediaType": kind, "digest": digest(content), "size": len(content)}

    def beside(self, *others):
        """Put it last in an index of several platforms."""
        listed = [{**each.top, "platform": each.platform} for each in (*others, self)]
        for other in others:
            self.blobs |= other.blobs
        self.top = self.add({"schemaVersion": 2, "manifests": listed}, INDEX)
        return self

    def write(self, place, tag="1"):
        """Into an OCI layout, which may hold others. Returns its name."""
        (place / "blobs/sha256").mkdir(parents=True, exist_ok=True)
        for name, content in self.blobs.items():
            (place / "blobs" / name.replace(":", "/")).write_bytes(content)
        index, key = place / "index.json", "org.opencontainers.image.ref.name"
        listed = json.loads(index.read_text())["manifests"] if index.exists() else []
        listed = [each for each in listed if each["annotations"][key] != tag]
        index.write_text(json.dumps({"manifests": [*listed, {**self.top, "annotations": {key: tag}}]}))
        return f"oci:{place}:{tag}"
