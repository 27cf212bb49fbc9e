"""Everything that can be done with an open sandbox, for either API to drive."""

from collections.abc import Mapping

from immure.api import running
from immure.api.files import FileOperations
from immure.api.job import Command, Launch, StrPath
from immure.api.pipes import Data, as_bytes
from immure.api.result import Result
from immure.steps import Steps

Variables = Mapping[str, str] | None


class Operations(FileOperations):
    def run(
        self, command: Command, timeout: float | None, stdin: Data | None, env: Variables, cwd: StrPath | None
    ) -> Steps[Result]:
        data = as_bytes(b"" if stdin is None else stdin)
        return running.run(self._session, Launch.of(command, env, cwd, timeout), data)

    def spawn(
        self, command: Command, timeout: float | None, env: Variables, cwd: StrPath | None
    ) -> Steps[running.Spawned]:
        launch = Launch.of(command, env, cwd, timeout)
        number = yield from self._session.permit_command(launch.line, launch.cwd, launch.env)
        return running.Spawned(self._session, launch, number)

    def close(self) -> None:
        self._session.close()
