"""What a compose file asks for, once it has been read and checked."""

from typing import Literal

import msgspec

from immure.network.topology import Member, Segment, Topology
from immure.policy import Limits
from immure.policy.sections.image import ImageName, ImagePath, ImageUser
from immure.runtime.results import Notice

Condition = Literal["service_started", "service_healthy", "service_completed_successfully"]


class Build(msgspec.Struct, frozen=True):
    #: The real paths of the folder and the Dockerfile. With `text`, there is no file.
    context: str
    file: str | None
    text: str | None = None
    target: str | None = None
    args: tuple[tuple[str, str], ...] = ()
    #: As in a `BuildRequest`. No compose file can set these.
    secrets: bool = False
    is_whole: bool = False


class Mount(msgspec.Struct, frozen=True):
    kind: Literal["bind", "volume", "tmpfs"]
    target: str
    #: The host's path for a bind, or a volume's name.
    source: str = ""
    is_read_only: bool = False
    #: Whether an empty volume is filled with what the image has at `target`.
    copies: bool = True
    size: int | None = None
    mode: int | None = None
    #: The file and the line that ask for it.
    place: str = ""


class HealthCheck(msgspec.Struct, frozen=True):
    """A health check, with its times in seconds. What is empty or zero comes from the image, or else is Docker's."""

    test: tuple[str, ...] = ()
    interval: float = 0
    timeout: float = 0
    start_period: float = 0
    start_interval: float = 0
    retries: int = 0


class Service(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    #: A service has an image, a build, or both. Other services that name that image then get what was built.
    image: ImageName | None = None
    build: Build | None = None
    may_pull: bool = True
    #: None means the image's.
    entrypoint: tuple[str, ...] | None = None
    command: tuple[str, ...] | None = None
    environment: dict[str, str] = {}
    user: ImageUser | None = None
    allows_set_id: bool = True
    workdir: ImagePath | None = None
    keeps_stdin_open: bool = False
    #: How often the command is started again, and whether that also happens after it has succeeded.
    restarts: float = 0
    always_restarts: bool = False
    depends_on: dict[str, Condition] = {}
    health_check: HealthCheck = HealthCheck()
    limits: Limits = Limits()
    #: Each resource limit, by its name in `resource`. -1 is no limit.
    ulimits: dict[str, int] = {}
    mounts: tuple[Mount, ...] = ()
    shm_size: int | None = None
    is_read_only: bool = False
    #: Its networks, names and ports.
    member: Member = Member()


class Project(msgspec.Struct, frozen=True):
    #: The default service is the first.
    services: dict[str, Service]
    networks: dict[str, Segment]
    #: What the user should know of how the file was read.
    notices: tuple[Notice, ...] = ()

    @property
    def default(self) -> str:
        return next(iter(self.services))

    def topology(self) -> Topology:
        """Lay out the networks. Raises `PolicyError` if that cannot be done."""
        members = {name: service.member for name, service in self.services.items()}
        members[self.default] = msgspec.structs.replace(members[self.default], is_default=True)
        return Topology(self.networks, members)
