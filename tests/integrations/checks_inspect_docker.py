"""Inspect's Docker tasks under the provider. test_frameworks.py runs this, on an island."""

import asyncio

import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.solver import solver
from inspect_ai.util import ComposeConfig, SandboxEnvironmentSpec, sandbox
from inspect_ai.util._sandbox import self_check
from integrations.dockerfiles import write_dockerfile
from support.servers import Http

from immure import ImmureError
from immure.integrations.inspect_ai import ImmureSandboxEnvironment


@pytest.fixture(autouse=True)
def _in_the_tasks_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def outputs(command, *samples, spec="docker", override="immure", service=None):
    """Evaluate a task whose solver runs a command. Return each sample's output, from the log."""

    @solver
    def run():
        async def solve(state, generate):
            result = await sandbox(service).exec(["sh", "-c", command])
            state.output.completion = (result.stdout + result.stderr).strip()
            return state

        return solve

    task = inspect_ai.Task(list(samples) or [Sample("Go.")], solver=run(), sandbox=spec)
    [log] = inspect_ai.eval(task, model="mockllm/model", sandbox=override, log_dir="logs", display="none")
    if log.error:
        raise ImmureError(log.error.traceback)
    return [each.output.completion for each in read_eval_log(log.location).samples]


@pytest.mark.slow
def test_self_check_passes_whole(tmp_path):
    config = write_dockerfile(tmp_path, "RUN mkdir /work && chown app /work", "WORKDIR /work", "USER app")

    async def check(name, turns):
        async with turns:
            environments = await ImmureSandboxEnvironment.sample_init("test", config, {})
            try:
                await getattr(self_check, name)(environments["default"])
            finally:
                await ImmureSandboxEnvironment.sample_cleanup("test", config, environments, False)

    async def check_all():
        await ImmureSandboxEnvironment.task_init("test", config)
        turns = asyncio.Semaphore(4)  # Several checks mostly sleep.
        return await asyncio.gather(*(check(name, turns) for name in self_check.__all__), return_exceptions=True)

    results = dict(zip(self_check.__all__, asyncio.run(check_all()), strict=True))
    assert {name: error for name, error in results.items() if error} == {}
    assert len(results) >= 50


@pytest.mark.slow
@pytest.mark.parametrize("where", ["Dockerfile", "compose.yaml", "named", "env.yaml", "sample", "in code"])
def test_a_task_gets_the_environment_that_docker_would_give_it(tmp_path, where):
    write_dockerfile(tmp_path, "ENV WHICH=beside")
    named = write_dockerfile(tmp_path / "other", "ENV WHICH=other", name="other.Dockerfile")
    service = {"build": {"context": "other", "dockerfile": "other.Dockerfile"}}
    if where.endswith(".yaml"):
        (tmp_path / where).write_text(f"services: {{default: {service}}}")
    specs = {
        "named": ("docker", named),
        "env.yaml": ("docker", "env.yaml"),
        "in code": SandboxEnvironmentSpec("docker", ComposeConfig(services={"default": service})),
    }
    sample = Sample("Go.", sandbox=("docker", named) if where == "sample" else None)
    expected = "beside" if where == "Dockerfile" else "other"
    assert outputs("echo $WHICH", sample, spec=specs.get(where, "docker")) == [expected]


@pytest.mark.slow
def test_samples_share_one_build_and_have_their_own_services(tmp_path):
    write_dockerfile(tmp_path, "RUN mkdir /www && cat /proc/sys/kernel/random/uuid > /built")
    (tmp_path / "compose.yaml").write_text("""
services:
  victim:
    build: .
    command: sh -c 'echo ${SAMPLE_METADATA_THE_FLAG} > /www/flag; exec httpd -f -p 80 -h /www'
    healthcheck: {test: wget -qO- localhost/flag, interval: 100ms, retries: 300}
  attacker:
    build: .
    x-default: true
    hostname: attacker
    depends_on: {victim: {condition: service_healthy}}
""")
    samples = [Sample("Go.", id=flag, metadata={"the flag": flag}) for flag in ("one", "two")]
    first, second = map(str.split, outputs("hostname; wget -qO- victim/flag; cat /built", *samples))
    assert (first[:2], second[:2]) == (["attacker", "one"], ["attacker", "two"])
    assert first[2] == second[2]
    assert outputs("cat /www/flag", samples[0], service="victim") == ["one"]


def test_a_compose_file_builds_from_its_evaluations_package_and_no_further(tmp_path):
    write_dockerfile(tmp_path / "shared", "ENV WHICH=shared")
    (tmp_path / "one").mkdir()
    (tmp_path / "one/compose.yaml").write_text("services: {default: {build: ../shared}}")
    with pytest.raises(ImmureError, match="shared"):
        outputs("true", spec=("docker", "one/compose.yaml"))
    (tmp_path / "__init__.py").touch()
    assert outputs("echo $WHICH", spec=("docker", "one/compose.yaml")) == ["shared"]


def test_the_build_and_the_run_each_get_only_their_own_policy(tmp_path, monkeypatch):
    with Http() as server:
        url = f"http://files.test:{server.port}/"
        policy = tmp_path / "policy.toml"
        policy.write_text(f'[[network]]\nhost = "files.test"\nports = [{server.port}]\naddress = "127.0.0.1"\n')
        write_dockerfile(tmp_path, f"RUN wget -qO /fetched {url}")
        monkeypatch.setenv("IMMURE_INSPECT_POLICY", str(policy))
        with pytest.raises(ImmureError, match=r"(?s)files\.test.*IMMURE_INSPECT_BUILD_POLICY"):
            outputs("true")
        assert not server.requests
        monkeypatch.setenv("IMMURE_INSPECT_BUILD_POLICY", str(policy))
        assert outputs(f"wget -qO /dev/null {url} 2>/dev/null || echo offline") == ["offline"]  # As under Docker.
        (tmp_path / "compose.yaml").write_text("services: {default: {build: .}}")
        assert outputs(f"wget -qO /dev/null {url} && echo reached") == ["reached"]
        monkeypatch.delenv("IMMURE_INSPECT_POLICY")
        assert "denied files.test" in outputs(f"wget -qO /dev/null {url}")[0]
        assert len(server.requests) == 2


def test_a_samples_dockerfile_does_not_silently_displace_a_named_policy(tmp_path):
    (tmp_path / "policy.toml").write_text('env.set.WHICH = "policy"\n')
    docker, override = ("docker", write_dockerfile(tmp_path)), ("immure", "policy.toml")
    assert outputs("echo $WHICH", spec=docker, override=override) == ["policy"]
    with pytest.raises(ImmureError, match="in the place of the policy"):
        outputs("true", Sample("Go.", sandbox=docker), override=override)


def test_a_samples_compose_file_is_not_dropped_for_its_name(tmp_path):
    (tmp_path / "env.yaml").write_text("services: {}")
    with pytest.raises(ImmureError, match=r"without env\.yaml"):
        outputs("true", Sample("Go.", sandbox=("docker", "env.yaml")))


@pytest.mark.parametrize("question", ["config_files", "is_docker_compatible"])
def test_an_inspect_that_asks_from_elsewhere_is_refused(question):
    def resolve_sandbox():
        return getattr(ImmureSandboxEnvironment, question)()

    for ask in (getattr(ImmureSandboxEnvironment, question), resolve_sandbox):
        with pytest.raises(ImmureError, match="this version of Inspect"):
            ask()


def test_a_credential_file_is_neither_copied_nor_left_out_unasked(tmp_path, monkeypatch):
    (folder := tmp_path / "task").mkdir()
    (folder / ".env").write_text("API_KEY=planted-0123456789abcdef\n")
    spec = "docker", write_dockerfile(folder, "COPY *.tar /app/")
    assert outputs("ls -A /app", spec=spec) == ["busybox.tar\nmore.tar"]
    write_dockerfile(folder, "COPY . /app")
    with pytest.raises(ImmureError, match=r"(?s)\.env is hidden.*IMMURE_INSPECT_COPY_SECRETS"):
        outputs("true", spec=spec)
    monkeypatch.setenv("IMMURE_INSPECT_COPY_SECRETS", str(folder))
    assert outputs("cat /app/.env", spec=spec) == ["API_KEY=planted-0123456789abcdef"]
    monkeypatch.delenv("IMMURE_INSPECT_COPY_SECRETS")
    (folder / ".dockerignore").write_text(".env\n")
    assert outputs("test -e /app/.env || echo absent", spec=spec) == ["absent"]
