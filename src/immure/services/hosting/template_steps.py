"""Carry out the steps of a template on the image builder, with the meanings that E2B gives them. All of it blocks."""

import contextlib
import functools
import itertools
import posixpath
import re
from collections.abc import Callable, Collection, Generator, Iterator
from typing import Annotated, Literal

import msgspec

from immure import text
from immure.errors import ImmureError
from immure.gate import Allow, Request
from immure.images import built, pull, tenants, tree
from immure.images.built import Entry
from immure.images.dockerfile import plan
from immure.images.dockerfile.words import Expander
from immure.images.formats import DEFAULT_PATH, Settings
from immure.images.logins import Login
from immure.images.pull import Image
from immure.policy.sections.image import ImageName, ImagePath, ImageUser, UntrustedName
from immure.runtime.build import archives, copying, grants
from immure.runtime.build.building import Builder, BuildRequest
from immure.runtime.build.reporting import Log
from immure.runtime.features.tree_image import take_labels
from immure.runtime.task import TaskRuntime
from immure.services.hosting import start_up, template_users
from immure.services.hosting.template_users import USER

#: The `image` of a build's policy. It stands for whichever image a step starts from, and is never looked up.
UNFINISHED = ImageName(f"{pull.NO_REGISTRY}template:unfinished")

Hash = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16,128}\Z")]


class Step(msgspec.Struct, rename="camel"):
    type: Literal["RUN", "COPY", "ENV", "ARG", "WORKDIR", "USER"]
    args: Annotated[list[str], msgspec.Meta(min_length=1, max_length=2000)]
    files_hash: Hash | None = None
    #: Whether this step and all after it are done again.
    force: bool | None = None

    def __post_init__(self) -> None:
        if self.type == "COPY" and not (self.files_hash and len(self.args) > 1):
            raise ValueError("COPY needs a source, a destination and `filesHash`")
        if self.type in ("ENV", "ARG") and len(self.args) % 2:
            raise ValueError(f"{self.type} needs a value for each name")
        if any("\0" in each for each in self.args):
            raise ValueError("a step cannot hold NUL")

    @property
    def title(self) -> str:
        """The step on one line. Values of variables are left out, since the record has this too."""
        shown = self.args[::2] if self.type in ("ENV", "ARG") else self.args[: 2 if self.type == "COPY" else 1]
        return text.escape_controls(text.clipped(" ".join([self.type, *shown]), 200))


class Draft:
    """A template's image so far, with the user, folder and variables that its next step gets."""

    #: Set by `start_from`.
    image: Image

    def __init__(
        self, task: TaskRuntime, held: contextlib.ExitStack, namespace: str, uploads: str, log: Log, room: int
    ) -> None:
        """`uploads` is the folder of the template's archives. Its images may take `room` bytes more."""
        self._task, self._held, self._namespace, self._uploads = task, held, namespace, uploads
        self._log, self._room = log, room
        self._builder = Builder(task, BuildRequest(folder=uploads, files=self, namespace=namespace, log=log), held)
        self._expander = Expander("\\")
        self._user, self._workdir, self._env = USER, "", {"PATH": DEFAULT_PATH}
        #: Whether cached steps are passed over.
        self.is_fresh = False

    @property
    def made(self) -> list[Image]:
        return self._builder.made

    def start_from(self, name: ImageName, login: Login, own_layers: Collection[str]) -> None:
        """Load the base. A name that is not an `UntrustedName` is the server's own, and may lead anywhere."""
        self._task.gate.require(Request("image.load", str(name), {}), Allow("policy", "a template is built on it"))
        tick = self._task.require_running
        if isinstance(name, UntrustedName):
            self._cached(
                f"FROM {name}", lambda: tenants.pulled(name, login, pull.Allowance(self._room, own_layers), tick)
            )
        else:
            base = self._held.enter_context(pull.use(name, complete=True, tick=tick))
            self.image = self._held.enter_context(built.with_settings(base, base.settings))
        settings = self.image.settings
        self._env |= dict(each.partition("=")[::2] for each in settings.env or ())
        if name.startswith(pull.BUILT):
            take_labels(self._task, settings)
            self._user, self._workdir = settings.user or USER, settings.working_dir or ""

    def add_user(self) -> None:
        self._add("account user", lambda image: template_users.new_account(image, USER))

    def add_comforts(self) -> None:
        self._add("comforts", template_users.comforts)

    def _cached(self, key: str, make: Callable[[], contextlib.AbstractContextManager[Image]]) -> None:
        tick = self._task.require_running
        step = built.step(key, make, namespace=self._namespace, fresh=self.is_fresh, on_wait=tick)
        self.image = self._held.enter_context(step)

    def _add(self, what: str, entries: Callable[[Image], Iterator[Entry]]) -> None:
        parent, tick = self.image, self._task.require_running
        self._cached(f"{what} {parent.id}", lambda: built.with_entries(parent, Settings(), entries(parent), tick=tick))

    def apply(self, step: Step, number: int, total: int) -> None:
        origin, title = plan.Origin("template", number, step.title), f"[{number}/{total}] {step.title}"
        self.is_fresh = self.is_fresh or bool(step.force)
        planned: plan.Step
        if step.type == "RUN":
            user = str(ImageUser.read(step.args[1])) if any(step.args[1:2]) else self._user
            argv, folder = start_up.in_a_shell(step.args[0]), self._folder(user)
            env = {"USER": copying.look_up(self.image, user).name or user} | self._env
            planned = plan.Run(origin=origin, argv=argv, env=env, user=user, workdir=folder)
        elif step.type == "COPY":
            planned = self._copy(step, origin)
        elif step.type == "WORKDIR":
            self._workdir = str(ImagePath.read(posixpath.normpath(self._path(step.args[0]))))
            planned = plan.MakeFolder(origin=origin, path=self._workdir, user=self._user)
        else:
            self._log(title)
            self._set(step)
            return
        self.image = self._builder.step(planned, self.image, UNFINISHED, title, fresh=self.is_fresh)

    def _set(self, step: Step) -> None:
        if step.type == "USER":
            self._user = str(ImageUser.read(step.args[0]))
            name = self._user.partition(":")[0]
            self._add(f"account {name}", lambda image: template_users.new_account(image, name))
            copying.look_up(self.image, self._user)
            return
        for name, value in zip(step.args[::2], step.args[1::2], strict=True):
            if not name or "=" in name:
                raise ImmureError("a variable's name is empty, or has `=` in it")
            self._env[name] = self._expanded(value)

    def _expanded(self, value: str) -> str:
        """Fill in variables. A backslash is an ordinary character, except that it makes a `$` after it one."""
        return self._expander.document(re.sub(r"\\(?!\$)", r"\\\\", value), self._env)

    def _folder(self, user: str) -> str:
        """Return the working folder. Until a step sets one, it is the user's home."""
        home = copying.look_up(self.image, user).home
        return self._workdir or (home if home and tree.has_folder(self.image.root, home) else "/")

    def _path(self, given: str) -> str:
        path = self._expanded(given)
        if f"{path}/".startswith("~/"):
            path = (copying.look_up(self.image, self._user).home or "") + path[1:]
        return posixpath.join(self._folder(self._user), path)

    def _copy(self, step: Step, origin: plan.Origin) -> plan.Copy:
        source, destination, owner, mode, *_ = *step.args, "", ""
        if not re.fullmatch("0?[0-7]{0,4}", mode):
            raise ImmureError("a mode is an octal number, such as 0755")
        account = copying.look_up(self.image, owner or self._user)
        return plan.Copy(
            origin=origin,
            paths=(step.files_hash or "", source),
            destination=self._path(destination),
            owner=f"{account.uid}:{account.gid}",
            mode=int(mode, 8) if mode else None,
        )

    def select(self, step: plan.Copy) -> tuple[list[copying.Source], str]:
        """Return what a `COPY` takes from its upload: the file or folder at the path before the first wildcard."""
        upload, pattern = step.paths
        parts = (each for each in posixpath.normpath(pattern).split("/") if each != ".")
        top = "/".join(itertools.takewhile(lambda part: not re.search(r"[*?[{]", part), parts))
        entries = functools.partial(self._entries, f"{self._uploads}/{upload}.tar", top)
        with contextlib.closing(entries()) as found:
            first = next(found, None)
        if first is None:
            raise ImmureError(f"the upload has nothing at {pattern}")
        return [copying.Source(posixpath.basename(top), first[0].isdir() or bool(first[0].name), entries)], upload

    def _entries(self, archive: str, top: str) -> Generator[Entry, None, None]:
        """Yield an upload's entries at and beneath `top`, with names relative to that, each after its folders."""
        folders = {""}
        try:
            with open(archive, "rb") as file, archives.reading():
                for member, content in archives.entries(file, self._room):
                    self._task.require_running()
                    if top and not f"{member.name}/".startswith(f"{top}/"):
                        continue
                    member.name = member.name.removeprefix(top).lstrip("/")
                    if member.islnk():
                        member.linkname = member.linkname.removeprefix(top).lstrip("/")
                    for path in itertools.accumulate(member.name.split("/")[:-1], posixpath.join):
                        if path not in folders:
                            folders.add(path)
                            yield built.folder_entry(path, (0, 0), member.mtime)
                    if member.isdir():
                        folders.add(member.name)
                    yield member, content
        except FileNotFoundError:
            raise ImmureError("its files were not uploaded") from None

    def finish(self) -> None:
        """Make the user, the folder and the variables the image's own."""
        env = [f"{name}={value}" for name, value in self._env.items()]
        labels = grants.noting_labels(self._task).labels
        settings = Settings(env=env, user=self._user, working_dir=self._folder(self._user), labels=labels)
        self.image = self._held.enter_context(built.with_settings(self.image, settings))
