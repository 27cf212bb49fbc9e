"""A base for the tasks' Dockerfiles that needs no registry."""

from support import images

#: What the frameworks expect of an image, and Debian's busybox lacks.
_ADDUSER = """#!/bin/sh
[ "$1" = --help ] && echo BusyBox && exit
echo "$2:x:1234:1234::/:/bin/sh" >> /etc/passwd
"""


def write_dockerfile(folder, *lines, name="Dockerfile"):
    """Write a Dockerfile whose lines follow busybox, and the files that it needs."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "busybox.tar").write_bytes(images.busybox())
    more = images.file("bin/bash", '#!/bin/sh\n[ "$1" = --login ] && shift\nexec sh "$@"\n', mode=0o755)
    links = images.symlink("usr/bin", "../bin"), images.folder("tmp", mode=0o1777)
    (folder / "more.tar").write_bytes(images.layer(more, images.file("bin/adduser", _ADDUSER, mode=0o755), *links))
    (folder / name).write_text("\n".join(["FROM scratch", "ADD busybox.tar more.tar /", *lines, ""]))
    return str(folder / name)
