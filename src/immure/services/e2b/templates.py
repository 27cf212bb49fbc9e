"""E2B's template API: request a build, upload its files, start and follow it, and tag, list and delete the results."""

import asyncio
import hmac
import os
import tempfile
import time
from datetime import UTC, datetime
from typing import IO, Annotated

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from immure import text
from immure.errors import ImmureError
from immure.images.logins import Login
from immure.policy import Policy
from immure.policy.sections.image import ImageName, UntrustedName
from immure.runtime.delegation import Tenant
from immure.services import web
from immure.services.e2b import entry
from immure.services.e2b.sandboxes import ENVD_VERSION
from immure.services.hosting import service, templates
from immure.services.hosting.accounts import Account
from immure.services.hosting.library import DEFAULT_TAG, MAX_TAGS, Build, Level, Library, Template, checked
from immure.services.hosting.start_up import StartUp
from immure.services.hosting.template_builds import Job, Recipe, policy_for_building
from immure.services.hosting.template_steps import Hash, Step
from immure.services.web import Refusal

#: What a template is built on if it names one of the operator's that has no image. It is the SDKs' default too.
BASE_IMAGE = "e2bdev/base"
MAX_STEPS, MAX_RECIPE_BYTES = 500, 1 << 20
UPLOAD_SECONDS = 3600

#: Signs the URLs for uploads, which last no longer than the server.
_SECRET = os.urandom(32)

_Tags = Annotated[list[str], msgspec.Meta(max_length=MAX_TAGS)]
_Command = Annotated[str, msgspec.Meta(max_length=16 << 10, pattern=r"\A[^\0]*\Z")]


class _NewBuild(msgspec.Struct, rename="camel"):
    name: str = ""
    alias: str = ""
    tags: _Tags | None = None
    cpu_count: Annotated[int, msgspec.Meta(ge=1, le=65536)] | None = None
    memory_mb: Annotated[int, msgspec.Meta(ge=16, le=2**30)] | None = msgspec.field(default=None, name="memoryMB")


class _Registry(msgspec.Struct):
    type: str
    username: str = ""
    password: str = ""


class _Definition(msgspec.Struct, rename="camel"):
    from_image: str | None = None
    from_template: str | None = None
    from_image_registry: _Registry | None = None
    force: bool = False
    steps: Annotated[list[Step], msgspec.Meta(max_length=MAX_STEPS)] = []
    start_cmd: _Command | None = None
    ready_cmd: _Command | None = None


class _Upload(msgspec.Struct):
    key: str
    expires: int
    signature: str


class _Following(msgspec.Struct, rename="camel"):
    logs_offset: Annotated[int, msgspec.Meta(ge=0, le=2**31)] = 0
    limit: Annotated[int, msgspec.Meta(ge=0, le=100)] = 100
    level: Level = "debug"


class _Tagging(msgspec.Struct):
    tags: _Tags
    #: NAME:TAG when tags are assigned, and NAME when they are removed.
    target: str = ""
    name: str = ""


class _Listing(msgspec.Struct, rename="camel"):
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 1000
    next_token: str = ""


def _library(request: Request) -> tuple[Account, Library]:
    account = entry.account(request)
    return account, service.of(request).libraries.of(account.key)


def _template(library: Library, name: str) -> Template:
    """Another key's template is treated exactly as one that does not exist."""
    if not (template := library.named(name)):
        raise Refusal(404, f"the template `{text.clipped(name, 130)}` was not found")
    return template


def _build(request: Request, library: Library) -> tuple[Template, Build]:
    template = _template(library, request.path_params["template"])
    if not (build := template.builds.get(request.path_params["build"])):
        raise Refusal(404, "the build was not found")
    return template, build


def _policy(request: Request, account: Account, name: str) -> tuple[Policy, Tenant]:
    shared = service.of(request)
    return shared.templates.choose(name, account.key, shared.accounts.keyring.current().values())


def _tags(name: str, given: list[str]) -> list[str]:
    """Check tags, each of which may be written as NAME:TAG."""
    return list(dict.fromkeys(checked(each.removeprefix(f"{name}:"), "tag") for each in given))


async def request_build(request: Request) -> Response:
    account, library = _library(request)
    asked = await web.body(request, _NewBuild, 64 << 10)
    name, has_tag, tag = (asked.name or asked.alias).partition(":")
    tags = _tags(checked(name, "name"), [*([tag] if has_tag else []), *(asked.tags or ())]) or [DEFAULT_TAG]
    if service.of(request).templates.offers(name):
        raise Refusal(400, f"`{name}` is one of the server's own templates; choose another name")
    if service.of(request).snapshots.named(account, name):
        raise Refusal(400, f"`{name}` is the name of a snapshot; choose another name")
    build = Build(wanted_tags=tags, memory=asked.memory_mb and asked.memory_mb << 20, cpus=asked.cpu_count)
    async with library.turn:
        await asyncio.to_thread(library.tidy)
        account.disk.require_room()
        template = library.add(name, build)
        await asyncio.to_thread(library.save, template)
    return web.answer(_named(template) | {"buildID": build.id, "tags": tags}, 202)


def _signature(digest: str, request: Request, expires: int) -> str:
    signed = ascii((digest, request.path_params["template"], request.path_params["hash"], expires))
    return hmac.new(_SECRET, signed.encode(), "sha256").hexdigest()


def _archive(request: Request, library: Library) -> str:
    template = _template(library, request.path_params["template"])
    if not any(each.status == "waiting" for each in template.builds.values()):
        raise Refusal(409, "no build of this template is waiting for files")
    try:
        return library.path(template, f"{msgspec.convert(request.path_params['hash'], Hash)}.tar")
    except msgspec.ValidationError:
        raise Refusal(400, "the hash of an upload is 16 to 128 hexadecimal digits") from None


async def upload_link(request: Request) -> Response:
    account, library = _library(request)
    is_present, expires = os.path.exists(_archive(request, library)), int(time.time()) + UPLOAD_SECONDS
    signature = _signature(account.key.digest, request, expires)
    url = request.url.replace_query_params(key=account.key.id, expires=expires, signature=signature)
    if request.headers.get("x-forwarded-proto") == "https":
        url = url.replace(scheme="https")
    return web.answer({"present": is_present, "url": str(url)}, 201)


def _uploader(request: Request) -> Account:
    accounts, given = service.of(request).accounts, web.query(request, _Upload)
    for key in (each for each in accounts.keyring.current().values() if each.id == given.key):
        expected = _signature(key.digest, request, given.expires)
        if hmac.compare_digest(expected.encode(), given.signature.encode()) and time.time() < given.expires:
            return accounts.authenticate(key.digest, "tenant")
    raise Refusal(401, "the signature is wrong or has expired")


async def upload(request: Request) -> Response:
    """Store an archive whole. It is not read until a step copies from it."""
    shared, account = service.of(request), _uploader(request)
    web.at_end(request).enter_context(account.request())
    library = shared.libraries.of(account.key)
    async with account.transfers:
        path = _archive(request, library)
        with tempfile.NamedTemporaryFile(dir=os.path.dirname(path), prefix=".") as file:
            web.at_end(request).callback(account.disk.charge, file.name, None)
            async for chunk in web.chunks(request, shared.largest_file):
                account.disk.charge(file.name, file.tell() + len(chunk))
                await asyncio.to_thread(file.write, chunk)
            await asyncio.to_thread(_keep, file, path)
        account.disk.charge(file.name, None)
        await asyncio.to_thread(library.measure)
    return Response()


def _keep(file: IO[bytes], path: str) -> None:
    file.flush()
    os.fsync(file.fileno())
    os.link(file.name, whole := f"{file.name}.whole")
    os.replace(whole, path)


def _base(request: Request, account: Account, asked: _Definition) -> tuple[ImageName, str, StartUp | None]:
    """Return the image to build on, the operator's template whose grants apply, and the commands that are inherited."""
    if bool(asked.from_image) == bool(asked.from_template):
        raise Refusal(400, "a template needs either `fromImage` or `fromTemplate`")
    if not (name := asked.from_template):
        try:
            return UntrustedName.read(asked.from_image), templates.DEFAULT_NAMES[0], None
        except ValueError as error:
            raise Refusal(400, str(error)) from None
    if parent := service.of(request).libraries.of(account.key).ready(name):
        return parent.image, parent.policy, parent.start_up
    policy = _policy(request, account, name)[0]
    if policy.user:
        raise Refusal(403, f"the template `{name}` allows only the user {policy.user}, so nothing can be built on it")
    return policy.image or UntrustedName.read(BASE_IMAGE), name, None


def _login(registry: _Registry | None) -> Login:
    if registry and registry.type != "registry":
        raise web.unsupported("logins to AWS's or Google's registries, other than by a user's name and a password")
    return Login(f"{registry.username}:{registry.password}".encode()) if registry else Login()


async def start_build(request: Request) -> Response:
    account, library = _library(request)
    asked = await web.body(request, _Definition, MAX_RECIPE_BYTES)
    async with library.turn:
        template, build = _build(request, library)
        if build.status != "waiting":
            raise Refusal(409, "the build has been started already")
        try:
            base, build.policy, inherited = _base(request, account, asked)
            policy, tenant = _policy(request, account, build.policy)
            policy = policy_for_building(templates.with_limits(policy, tenant, build.memory, build.cpus), tenant)
            own = StartUp(asked.start_cmd, asked.ready_cmd)
            build.start_up = inherited if own == StartUp() else None if own.only_waits else own
            build.memory = int(policy.limits.memory or 0)
            build.uploads = [each.files_hash for each in asked.steps if each.files_hash]
            recipe = Recipe(base, _login(asked.from_image_registry), asked.steps, asked.force, policy, tenant)
            service.of(request).builds.start(Job(account, library, template, build, recipe))
        except (Refusal, ImmureError) as error:
            await asyncio.to_thread(library.conclude, template, build, error.message)
            raise
    return Response(status_code=202)


async def status(request: Request) -> Response:
    account, library = _library(request)
    (template, build), asked = _build(request, library), web.query(request, _Following)
    # The status is taken first, so that a client that sees the end has every line.
    found: dict[str, object] = {"templateID": template.id, "buildID": build.id, "status": build.status}
    if build.status == "error":
        found["reason"] = {"message": build.problem, "step": build.step, "logEntries": []}
    async with account.transfers:
        lines = await asyncio.to_thread(library.log_lines, template, build, asked.level, asked.logs_offset, asked.limit)
    entries = [msgspec.structs.asdict(each) | {"timestamp": _time(each.time)} for each in lines]
    return web.answer(found | {"logs": [each.message for each in lines], "logEntries": entries})


async def alias(request: Request) -> Response:
    library, reference = _library(request)[1], request.path_params["alias"]
    name, _, tag = reference.partition(":")
    if not library.named(name) and service.of(request).templates.offers(reference):
        return web.answer({"templateID": reference, "public": True})
    template = _template(library, name)
    if tag:
        template.ready(tag)
    elif all(each.status == "error" for each in template.builds.values()):
        raise Refusal(404, f"every build of the template `{name}` has failed")
    return web.answer({"templateID": template.id, "public": False})


async def tags_of(request: Request) -> Response:
    template = _template(_library(request)[1], request.path_params["template"])
    builds = ((tag, template.builds[build]) for tag, build in template.tags.items())
    return web.answer([{"tag": tag, "buildID": each.id, "createdAt": _time(each.created)} for tag, each in builds])


async def assign_tags(request: Request) -> Response:
    library, asked = _library(request)[1], await web.body(request, _Tagging, 64 << 10)
    async with library.turn:
        template = _template(library, asked.target.partition(":")[0])
        build, tags = template.ready(asked.target.partition(":")[2]), _tags(template.name, asked.tags)
        template.require_room_for(tags)
        template.tags = template.tags | dict.fromkeys(tags, build.id)
        await asyncio.to_thread(library.save, template)
    return web.answer({"tags": tags, "buildID": build.id}, 201)


async def remove_tags(request: Request) -> Response:
    library, asked = _library(request)[1], await web.body(request, _Tagging, 64 << 10)
    async with library.turn:
        template = _template(library, asked.name)
        tags = _tags(template.name, asked.tags)
        template.tags = {tag: build for tag, build in template.tags.items() if tag not in tags}
        await asyncio.to_thread(library.save, template)
    return Response(status_code=204)


async def delete(request: Request) -> Response:
    """Delete a template and all its builds. Its sandboxes go on."""
    library = _library(request)[1]
    async with library.turn:
        template = library.templates.pop(_template(library, request.path_params["template"]).id)
    await service.of(request).builds.stop("the deletion of its template", template)
    async with library.turn:
        await asyncio.to_thread(library.remove, template)
    return Response(status_code=204)


async def listing(request: Request) -> Response:
    library, asked = _library(request)[1], web.query(request, _Listing)
    found = [each for name, each in sorted(library.templates.items()) if name > asked.next_token]
    page = found[: asked.limit]
    more = {"X-Next-Token": page[-1].id} if len(found) > len(page) else None
    return web.answer([_described(each) for each in page], headers=more)


async def show(request: Request) -> Response:
    template = _template(_library(request)[1], request.path_params["template"])
    builds = [_of_build(each) for each in reversed(template.builds.values())]
    return web.answer(_described(template) | {"builds": builds})


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def _named(template: Template) -> dict[str, object]:
    return {"templateID": template.id, "public": False, "names": [template.name], "aliases": [template.name]}


def _of_build(build: Build) -> dict[str, object]:
    return {
        "buildID": build.id,
        "status": build.status,
        "createdAt": _time(build.created),
        "updatedAt": _time(build.finished or build.created),
        "cpuCount": build.cpus or os.cpu_count(),
        "memoryMB": (build.memory or 0) >> 20,
        "envdVersion": ENVD_VERSION,
    }


def _described(template: Template) -> dict[str, object]:
    newest = next(reversed(template.builds.values()))
    uncounted = {"diskSizeMB": 0, "spawnCount": 0, "lastSpawnedAt": None, "createdBy": None}
    own = {"createdAt": _time(template.created), "buildCount": len(template.builds), "buildStatus": newest.status}
    return _of_build(newest) | _named(template) | uncounted | own


ROUTES = [
    Route(path, endpoint, methods=[method])
    for method, path, endpoint in (
        ("POST", "/v3/templates", request_build),
        ("GET", "/templates", listing),
        ("GET", "/v2/templates", listing),
        ("POST", "/templates/tags", assign_tags),
        ("DELETE", "/templates/tags", remove_tags),
        ("GET", "/templates/aliases/{alias:path}", alias),
        ("GET", "/templates/{template}", show),
        ("GET", "/templates/{template}/tags", tags_of),
        ("GET", "/templates/{template}/files/{hash}", upload_link),
        ("PUT", "/templates/{template}/files/{hash}", upload),
        ("POST", "/v2/templates/{template}/builds/{build}", start_build),
        ("GET", "/templates/{template}/builds/{build}/status", status),
    )
]
