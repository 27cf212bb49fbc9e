"""`immure image`."""

import argparse
import collections
import os
import time
from typing import TYPE_CHECKING

from immure import text
from immure.cli.amounts import read_amount
from immure.cli.messages import print_json, print_table, say
from immure.errors import ImmureError
from immure.policy.sections.image import ImageName, read_name
from immure.policy.values import Size
from immure.walls.diagnosis import require_linux

if TYPE_CHECKING:
    from immure.images.cache import Name


def pull(options: argparse.Namespace) -> None:
    require_linux()
    from immure.images import cache
    from immure.images.pull import use

    with use(name := read_name(options.name, os.getcwd()), refresh=True) as image:
        if options.json:
            print_json({"name": image.name, "digest": image.digest, "id": image.id})
        else:
            print(image.digest)
    if cache.load_built_name(name, None):
        say(f"an image that was built here still has this name; `immure image remove {name.familiar}` frees it")


def show(options: argparse.Namespace) -> None:
    require_linux()
    from immure.images import cache

    entries = cache.entries()
    images = [entry for entry in entries if not entry.is_build_cache]
    users = collections.Counter(layer for entry in images for layer in entry.layers)
    rows = []
    for entry in images:
        own = sum(size for layer, size in entry.layers.items() if users[layer] == 1)
        sizes = {"size": entry.size, "own_size": own, "shared_size": entry.size - own}
        used = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(entry.last_used))
        if options.json:
            names = {_spelt(each): each.digest for each in entry.names}
            print_json({"id": entry.id, **sizes, "last_used": used, "names": names, "built": entry.is_built})
        shown = [(_spelt(each, is_short=True), each.digest) for each in entry.names]
        for name, digest in shown or [("(its name now stands for another)", "")]:
            source = "built" if entry.is_built else _short(digest)
            rows.append([_short(entry.id), source, text.size(own), text.size(entry.size - own), used, name])
    if options.json:
        return
    if rows:
        print_table(("ID", "DIGEST", "OWN", "SHARED", "LAST USED", "NAME"), rows)
    layers = {layer: size for entry in entries for layer, size in entry.layers.items()}
    steps = sum(size for layer, size in layers.items() if layer not in users)
    total = f"{text.size(sum(layers.values()))} in all" + (
        f", of which {text.size(steps)} is build cache" if steps else ""
    )
    say(total if entries else "no image is in the cache")


def prune(options: argparse.Namespace) -> None:
    require_linux()
    from immure.images import cache
    from immure.workspace import subordinate_ids

    size = 0 if options.size.strip() == "0" else read_amount("--size", Size, options.size)
    steps = []
    for entry, freed, kept_for in cache.prune(size, subordinate_ids.remove):
        known_as = ", ".join(_spelt(each, is_short=True) for each in entry.names) or _short(entry.id)
        if options.json:
            print_json({"id": entry.id, "size": entry.size, "freed": freed, "removed": not kept_for})
        elif kept_for:
            say(f"kept {known_as}: {kept_for}")
        elif entry.is_build_cache:
            steps.append(freed)
        else:
            say(f"removed {known_as}, {text.size(freed)}")
    if steps:
        say(f"removed {len(steps)} cached step{'' if len(steps) == 1 else 's'} of builds, {text.size(sum(steps))}")


def remove(options: argparse.Namespace) -> None:
    require_linux()
    from immure.images import cache
    from immure.workspace import subordinate_ids

    name = read_name(options.name, os.getcwd())
    named = cache.load_built_name(name, options.namespace) or (None if options.namespace else cache.load_name(name))
    if named is None:
        raise ImmureError(f"no image in the cache is named {name.familiar}", fix="`immure image list` shows the names")
    cache.remove_name(named)
    kept_for = None
    for entry in cache.entries():
        if entry.id == named.id:
            kept_for = "it has another name" if entry.names else cache.evict(entry)
    cache.sweep(subordinate_ids.remove)
    if options.json:
        print_json({"name": named.name, "id": named.id, "removed": not kept_for})
    else:
        say(f"removed the name {name.familiar}, and " + (f"kept its image: {kept_for}" if kept_for else "its image"))


def _spelt(named: "Name", *, is_short: bool = False) -> str:
    name = ImageName(named.name).familiar if is_short else named.name
    namespace = getattr(named, "namespace", None)
    return name if namespace is None else f"{name} (in {text.escape_controls(namespace)})"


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
