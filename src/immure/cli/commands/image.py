"""`immure image`."""

import argparse
import os
import time

from immure import text
from immure.cli.amounts import read_amount
from immure.cli.messages import print_json, print_table, say
from immure.errors import ImmureError
from immure.policy.sections.image import ImageName
from immure.policy.values import Size
from immure.walls.diagnosis import require_linux


def pull(options: argparse.Namespace) -> None:
    require_linux()
    from immure.images.pull import use

    try:
        name = ImageName.read(options.name, os.getcwd())
    except ValueError as error:
        raise ImmureError(str(error)) from None
    with use(name, refresh=True) as image:
        if options.json:
            print_json({"name": image.name, "digest": image.digest, "id": image.id})
        else:
            print(image.digest)


def show(options: argparse.Namespace) -> None:
    require_linux()
    from immure.images import cache

    rows = []
    for entry in cache.entries():
        used = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(entry.last_used))
        names = {each.name: each.digest for each in entry.names}
        if options.json:
            print_json({"id": entry.id, "size": entry.size, "last_used": used, "names": names})
        for name, digest in names.items() or [("(its name now stands for another)", "")]:
            rows.append([_short(entry.id), _short(digest), text.size(entry.size), used, name])
    if rows and not options.json:
        print_table(("ID", "DIGEST", "SIZE", "LAST USED", "NAME"), rows)
    elif not options.json:
        say("no image is in the cache")


def prune(options: argparse.Namespace) -> None:
    require_linux()
    from immure.images import cache

    size = 0 if options.size.strip() == "0" else read_amount("--size", Size, options.size)
    for entry, kept_for in cache.prune(size):
        known_as = ", ".join(each.name for each in entry.names) or _short(entry.id)
        if options.json:
            print_json({"id": entry.id, "size": entry.size, "removed": not kept_for})
        else:
            say(f"kept {known_as}: {kept_for}" if kept_for else f"removed {known_as}, {text.size(entry.size)}")


def guest(options: argparse.Namespace) -> None:
    require_linux()
    from immure.images import kernel
    from immure.images.progress import Progress

    progress = Progress("guest", lambda: None)
    ready = kernel.from_packages(progress) if options.source is None else kernel.from_folder(options.source, progress)
    if options.json:
        print_json({name: getattr(ready, name) for name in ("release", "digest", "origin", "image", "modules")})
    else:
        print(ready.digest)


def _short(digest: str) -> str:
    return digest.removeprefix("sha256:")[:12]
