"""Parse an image's JSON documents, which are hostile input, and follow an index or a manifest to the layers."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, Protocol, TypeVar

import msgspec

from immure.text import clipped

T = TypeVar("T")

Digest = Annotated[str, msgspec.Meta(pattern=r"^sha256:[0-9a-f]{64}\Z")]
_Text = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*\Z", max_length=100_000)]

#: The PATH of an image that sets none, as in Docker.
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MAX_DOCUMENT_BYTES = 4 << 20
MAX_LAYERS = 256
MEDIA_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)

_DEEPEST_INDEX = 4
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


class BadImage(Exception):
    """An image cannot be used. The message says why, and may quote untrusted text from the image."""

    def __init__(self, message: str, fix: str | None = None) -> None:
        super().__init__(message)
        self.fix = fix


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


Opener = Callable[[], contextlib.AbstractContextManager[Readable]]


class Platform(msgspec.Struct, frozen=True):
    os: str = ""
    architecture: str = ""
    variant: str = ""

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"


class Descriptor(msgspec.Struct, frozen=True):
    """A reference to a blob. The `urls` field is ignored, so a blob always comes from the same source as its image."""

    digest: Digest
    size: Annotated[int, msgspec.Meta(ge=0)]
    platform: Platform | None = None
    annotations: dict[str, str] | None = None


class Manifest(msgspec.Struct, frozen=True):
    """A manifest, which has `config` and `layers`, or an index, which has `manifests`."""

    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None


class Healthcheck(msgspec.Struct, frozen=True, rename="pascal", omit_defaults=True):
    """How to tell that a service is ready. Times are in nanoseconds, and 0 stands for the default."""

    test: list[_Text] | None = None
    interval: int = 0
    timeout: int = 0
    start_period: int = 0
    start_interval: int = 0
    retries: int = 0


class Settings(msgspec.Struct, frozen=True, rename="pascal", omit_defaults=True):
    env: list[_Text] | None = None
    working_dir: _Text | None = None
    user: _Text | None = None
    cmd: list[_Text] | None = None
    entrypoint: list[_Text] | None = None
    shell: list[_Text] | None = None
    healthcheck: Healthcheck | None = None
    labels: dict[str, str] | None = None
    #: Only the keys of `exposed_ports` and `volumes` mean anything.
    exposed_ports: dict[str, Any] | None = None
    volumes: dict[str, Any] | None = None
    stop_signal: _Text | None = None
    on_build: list[_Text] | None = None


class _RootFs(msgspec.Struct, frozen=True):
    #: The digest of each layer once it is decompressed.
    diff_ids: Annotated[list[Digest], msgspec.Meta(max_length=MAX_LAYERS)]


class Config(msgspec.Struct, frozen=True):
    os: str
    architecture: str
    rootfs: _RootFs
    config: Settings | None = None


class Blob(NamedTuple):
    open: Opener
    size: int
    #: None in the older format of `docker save`, where a layer is checked only against the configuration's digests.
    digest: str | None


class Found(NamedTuple):
    """An image whose layers are yet to be read."""

    #: The digest of its manifest, or of its configuration where it has no manifest.
    digest: str
    config: bytes
    layers: list[Blob]


class Store(Protocol):
    """A registry's repository, or an OCI layout."""

    def open_manifest(self, digest: str) -> contextlib.AbstractContextManager[Readable]: ...

    def open_blob(self, digest: str) -> contextlib.AbstractContextManager[Readable]: ...


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def require_digest(actual: str, expected: str | None) -> None:
    if expected not in (None, actual):
        raise BadImage(f"what should have the digest {expected} has {actual}")


def read_document(opened: contextlib.AbstractContextManager[Readable], digest: str | None = None) -> bytes:
    with opened as stream:
        content = stream.read(MAX_DOCUMENT_BYTES + 1)
    if len(content) > MAX_DOCUMENT_BYTES:
        raise BadImage(f"one of its documents is larger than {MAX_DOCUMENT_BYTES >> 20} MiB")
    require_digest(digest_of(content), digest)
    return content


def parse(content: bytes, model: type[T], noun: str) -> T:
    try:
        return msgspec.json.decode(content, type=model)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadImage(f"its {noun} is malformed: {clipped(str(error), 200)}") from None


def this_platform() -> Platform:
    machine = os.uname().machine
    return Platform("linux", _ARCHITECTURES.get(machine, machine))


def read_config(found: Found) -> Config:
    config = parse(found.config, Config, "configuration")
    if (built_for := Platform(config.os, config.architecture)) != this_platform():
        raise BadImage(f"it is for {clipped(str(built_for), 80)}, and this machine is {this_platform()}")
    if len(config.rootfs.diff_ids) != len(found.layers):
        raise BadImage("its manifest and its configuration list different numbers of layers")
    return config


def for_this_machine(choices: Sequence[Descriptor]) -> Descriptor:
    """Choose the entry for this platform, preferring the baseline variant, which runs on every processor."""
    fitting = [each for each in choices if each.platform is None or str(each.platform) == str(this_platform())]
    if not fitting:
        offered = clipped(", ".join(sorted({str(each.platform) for each in choices})), 200)
        raise BadImage(f"it has nothing for {this_platform()}" + (f", only for {offered}" if offered else ""))
    return min(fitting, key=lambda each: (each.platform is None, each.platform.variant if each.platform else ""))


def descend(store: Store, content: bytes) -> Found:
    """Follow a manifest or an index to its image, checking each document against the digest that led to it."""
    for _ in range(_DEEPEST_INDEX):
        manifest = parse(content, Manifest, "manifest")
        if (manifest.manifests is None) == (manifest.config is None):
            raise BadImage("its manifest is neither an OCI nor a Docker version 2 manifest or index")
        if manifest.config:
            config = read_document(store.open_blob(manifest.config.digest), manifest.config.digest)
            return Found(digest_of(content), config, [_blob(store, each) for each in manifest.layers or ()])
        chosen = for_this_machine(manifest.manifests or ()).digest
        content = read_document(store.open_manifest(chosen), chosen)
    raise BadImage("its indexes are nested too deeply")


def _blob(store: Store, layer: Descriptor) -> Blob:
    return Blob(lambda: store.open_blob(layer.digest), layer.size, layer.digest)
