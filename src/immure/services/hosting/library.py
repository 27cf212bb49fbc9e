"""The templates that tenants have built. Each key has a library of its own, which outlasts the server.

    server-templates/OWNER/ID/template.json    a `Template`
    server-templates/OWNER/ID/BUILD.log        a `LogLine` on each line
    server-templates/OWNER/ID/HASH.tar         an upload

The images are in the image cache, which is told to keep those of ready builds.
"""

import asyncio
import contextlib
import glob
import itertools
import logging
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Literal, get_args

import msgspec

from immure import state, text
from immure.errors import ImmureError
from immure.images import cache, layers, pull
from immure.policy import Policy
from immure.policy.sections.image import ImageName
from immure.runtime.delegation import Tenant
from immure.services.hosting import keys
from immure.services.hosting.accounts import Accounts, DiskQuota
from immure.services.hosting.keys import Key
from immure.services.hosting.start_up import StartUp
from immure.services.hosting.templates import DEFAULT_NAMES, Templates, owner_of, with_limits
from immure.services.web import Refusal, unsupported
from immure.state import store
from immure.workspace import subordinate_ids

FOLDER = "server-templates"
DEFAULT_TAG = "default"
MAX_TEMPLATES, MAX_TAGS = 1000, 100
#: How many of a template's builds are kept although no tag names them.
MAX_UNTAGGED = 5
#: Seconds after which a build that was requested and never started has failed.
_LONGEST_WAIT = 3600
_DISK_BLOCK = 4096

_WORD = re.compile(r"[A-Za-z0-9][\w.-]{0,127}", re.ASCII)

Level = Literal["debug", "info", "warn", "error"]


class LogLine(msgspec.Struct, array_like=True):
    time: float
    level: Level
    step: str
    message: str


class Build(msgspec.Struct, kw_only=True):
    id: str = msgspec.field(default_factory=lambda: str(uuid.uuid4()))
    created: float = msgspec.field(default_factory=time.time)
    finished: float | None = None
    status: Literal["waiting", "building", "ready", "error"] = "waiting"
    #: The tags that move to it once it is ready.
    wanted_tags: list[str] = []
    memory: int | None
    cpus: int | None
    #: The operator's template whose grants it has.
    policy: str = DEFAULT_NAMES[0]
    start_up: StartUp | None = None
    #: The id of each step's image. The last of a ready build's is the result.
    images: list[str] = []
    #: The hashes of the uploads that it copies.
    uploads: list[str] = []
    #: The step that it has reached, as the SDKs number them, and why it failed there.
    step: str = "base"
    problem: str = ""

    @property
    def image(self) -> ImageName:
        return ImageName(pull.BUILT + self.images[-1])

    @property
    def is_over(self) -> bool:
        return self.status in ("ready", "error")

    def fail(self, problem: str) -> None:
        self.problem, self.finished, self.status = problem, time.time(), "error"


class Template(store.Versioned, kw_only=True):
    name: str
    created: float = msgspec.field(default_factory=time.time)
    #: By id, oldest first.
    builds: dict[str, Build] = msgspec.field(default_factory=dict)
    #: The id of the build that each tag names.
    tags: dict[str, str] = msgspec.field(default_factory=dict)

    def ready(self, tag: str) -> Build:
        """Return the build that a tag or a build's id names."""
        tag = tag or DEFAULT_TAG
        build = self.builds.get(self.tags.get(tag, tag))
        if not build or build.status != "ready":
            problem = f"the tag `{text.clipped(tag, 130)}` does not exist for the template `{self.name}`"
            raise Refusal(404, f"{problem}, or its build is not ready")
        return build

    def require_room_for(self, tags: list[str]) -> None:
        promised = (tag for each in self.builds.values() if not each.is_over for tag in each.wanted_tags)
        if len({*self.tags, *promised, *tags}) > MAX_TAGS:
            raise Refusal(400, f"a template has at most {MAX_TAGS} tags; remove some")


class _Discarded(store.Versioned, kw_only=True):
    """The images that no build needs any more, and that count against the key until they can be removed."""

    images: list[str] = msgspec.field(default_factory=list)


def checked(word: str, noun: str) -> str:
    if not _WORD.fullmatch(word):
        rule = "use up to 128 letters, digits, dots, dashes and underscores"
        raise Refusal(400, f"`{text.clipped(word, 130)}` cannot be a template's {noun}; {rule}")
    return word


def in_image(policy: Policy, image: ImageName) -> Policy:
    """Return a policy with the same grants, in an image whose own user and folder apply."""
    if policy.isolation == "process":
        raise unsupported("built templates behind the process wall, which has no images")
    python = msgspec.structs.replace(policy.python, preload=())
    return msgspec.structs.replace(policy, image=image, user=None, workdir=None, python=python)


class Library:
    """One key's templates. Methods that say that they block are called in a thread, by whoever holds `turn`."""

    def __init__(self, owner: str, disk: DiskQuota) -> None:
        self.owner, self.folder = owner, os.path.join(state.folder(), FOLDER, owner)
        self.templates: dict[str, Template] = {}
        #: The layers of its images, when they were last measured.
        self.layers: set[str] = set()
        self._disk = disk
        self.turn, self._saving = asyncio.Lock(), threading.Lock()
        self._discarded = _Discarded(id=owner)
        if os.path.isdir(self.folder):
            self._load()

    def _load(self) -> None:
        """Read what an earlier server left. One damaged template does not hide the others."""
        with _warning():
            self._discarded = store.load(f"{self.folder}/discarded.json", _Discarded) or self._discarded
        for name in filter(_WORD.fullmatch, os.listdir(self.folder)):
            with _warning():
                if name != "discarded.json" and (found := store.load(f"{self.folder}/{name}/template.json", Template)):
                    self.templates[found.id] = found
        for build in self._builds():
            if not build.is_over:
                build.fail("the server stopped before the build had finished; build it again")
        with _warning():
            self.tidy()

    def _builds(self) -> list[Build]:
        return [build for each in list(self.templates.values()) for build in list(each.builds.values())]

    def named(self, name: str) -> Template | None:
        """Return the template that has this name or id."""
        return self.templates.get(name) or next((each for each in self.templates.values() if each.name == name), None)

    def ready(self, reference: str) -> Build | None:
        """Return the build for NAME, NAME:TAG or NAME:BUILD, or None if no template has that name."""
        name, _, tag = reference.partition(":")
        return template.ready(tag) if (template := self.named(name)) else None

    def add(self, name: str, build: Build) -> Template:
        template = self.named(name)
        if not template and len(self.templates) >= MAX_TEMPLATES:
            raise Refusal(403, f"a key may have {MAX_TEMPLATES} templates; delete some")
        template = template or Template(id=os.urandom(10).hex(), name=name)
        if sum(each.status == "waiting" for each in template.builds.values()) >= MAX_TAGS:
            raise Refusal(429, f"this template has {MAX_TAGS} builds that were requested and not started")
        template.require_room_for(build.wanted_tags)
        template.builds[build.id], self.templates[template.id] = build, template
        return template

    def path(self, template: Template, file: str = "") -> str:
        return f"{self.folder}/{template.id}/{file}"

    def save(self, template: Template) -> None:
        """This blocks. A running build calls it out of turn."""
        with self._saving:
            store.save(self.path(template, "template.json"), template, durable=True)

    def conclude(self, template: Template, build: Build, problem: str) -> None:
        """End a build, which has failed if there is a `problem`. No client sees it ready before it is stored.

        This blocks.
        """
        replace = msgspec.structs.replace
        if not problem:
            ready = replace(build, status="ready", finished=time.time())
            tags = template.tags | dict.fromkeys(build.wanted_tags, build.id)
            try:
                self.save(replace(template, builds=template.builds | {build.id: ready}, tags=tags))
                template.builds[build.id], template.tags = ready, tags
            except ImmureError:
                problem = "the server cannot store the template"
        if problem:
            build.fail(problem)
        with _warning():
            self.save(template)  # Another build may have saved it meanwhile.
            self.tidy()

    def log_lines(self, template: Template, build: Build, least: Level, start: int, count: int) -> list[LogLine]:
        """Read some of the lines whose level is at least `least`. This blocks, and needs no turn."""
        levels = get_args(Level)[get_args(Level).index(least) :]
        with contextlib.suppress(FileNotFoundError), open(self.path(template, f"{build.id}.log"), "rb") as file:
            lines = (msgspec.json.decode(line, type=LogLine) for line in file if line.endswith(b"\n"))
            return list(itertools.islice((each for each in lines if each.level in levels), start, start + count))
        return []

    def remove(self, template: Template) -> None:
        """Remove a template that is no longer in `templates`, and has no running build. This blocks."""
        self._discard(template.builds.values())
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path(template, "template.json"))
            shutil.rmtree(self.path(template))
        self.tidy()

    def _discard(self, builds: Iterable[Build]) -> None:
        for build in builds:
            self._discarded.images = list(dict.fromkeys((*self._discarded.images, *build.images)))
            if build.images:
                self._save_discarded()
                cache.release(build.images[-1], build.id)

    def _save_discarded(self) -> None:
        store.save(f"{self.folder}/discarded.json", self._discarded, durable=False)

    def tidy(self) -> None:
        """Remove the builds, uploads and images that are no longer needed, and measure the rest. This blocks."""
        for template in list(self.templates.values()):
            self._tidy_template(template)
        if spare := set(self._discarded.images) - self._images():
            staying = [each.id for each in cache.entries() if each.id in spare and not each.names and cache.evict(each)]
            cache.sweep(subordinate_ids.remove)
            self._discarded.images = staying
            self._save_discarded()
        self.measure()

    def _images(self) -> set[str]:
        return {image for build in self._builds() for image in build.images}

    def measure(self) -> None:
        """Charge the key for its images, uploads and logs. This blocks, and needs no turn."""
        stacks = filter(None, map(cache.metadata_of, {*self._images(), *self._discarded.images}))
        self.layers = {layer for each in stacks for layer in each.layers}
        size = sum(map(layers.size_of, self.layers))
        for path in glob.iglob(f"{glob.escape(self.folder)}/*/*"):
            with contextlib.suppress(FileNotFoundError):
                size += max(os.path.getsize(path), _DISK_BLOCK)
        self._disk.charge(FOLDER, size, must=True)

    def _tidy_template(self, template: Template) -> None:
        builds = list(template.builds.values())
        for build in builds:
            if build.status == "waiting" and time.time() > build.created + _LONGEST_WAIT:
                build.fail("it was requested, and never started")
        untagged = [each for each in builds if each.is_over and each.id not in template.tags.values()]
        if old := untagged[:-MAX_UNTAGGED]:
            template.builds = {each.id: each for each in builds if each not in old}
            self.save(template)
            self._discard(old)
        builds = list(template.builds.values())
        needed = {"template", *template.builds, *(upload for each in builds for upload in each.uploads)}
        is_idle = all(each.is_over for each in builds)
        with contextlib.suppress(FileNotFoundError):
            for name in os.listdir(self.path(template)):
                if name.partition(".")[0] not in needed and (is_idle or name.endswith(".log")):
                    os.unlink(self.path(template, name))


@contextlib.contextmanager
def _warning() -> Iterator[None]:
    try:
        yield
    except (ImmureError, OSError) as error:
        logging.getLogger("immure").warning("immure: templates: %s", error)


class Libraries:
    def __init__(self, accounts: Accounts) -> None:
        """Load each key's library, so that it counts against the key's quota, and remove those of revoked keys."""
        self._accounts = accounts
        self._by_owner: dict[str, Library] = {}
        if not state.has_any(FOLDER):
            return
        for key in accounts.keyring.current().values():
            if key.role == "tenant":
                self.of(key)
        known = {key.id for key in keys.stored([])}
        for owner in os.listdir(state.ensure(FOLDER)):
            if owner not in self._by_owner and owner.rpartition("-")[0] in known:
                library = Library(owner, DiskQuota(0))
                with _warning():
                    while library.templates:
                        library.remove(library.templates.popitem()[1])

    def of(self, key: Key) -> Library:
        if (owner := owner_of(key)) not in self._by_owner:
            self._by_owner[owner] = Library(owner, self._accounts.authenticate(key.digest, "tenant").disk)
        return self._by_owner[owner]

    def choose(self, name: str, key: Key, offered: Templates) -> tuple[Policy, Tenant, StartUp | None]:
        """Do what `Templates.choose` does, for a built template too. Also returns what its sandboxes run first."""
        build = self.of(key).ready(name)
        policy, tenant = offered.choose(build.policy if build else name, key, self._accounts.keyring.current().values())
        if not build:
            return policy, tenant, None
        policy = with_limits(in_image(policy, build.image), tenant, build.memory, build.cpus)
        return policy, tenant._replace(template=policy), build.start_up
