"""npm, pnpm, Yarn and Bun do inside what they do outside."""

import base64
import hashlib
import json

import pytest
from support import SLOW_PROCESS, need
from support.island import on_an_island
from support.projects import Mirror, compare, inside, outside, tarred, use, write

walls = pytest.mark.parametrize("wall", ["container", SLOW_PROCESS])

APP = {"name": "app", "version": "1.0.0", "scripts": {"greet": "greet"}, "dependencies": {"greeting": "1.0.0"}}


@pytest.fixture
def mirror(home, project):
    need("npm")
    about = {"name": "greeting", "version": "1.0.0", "bin": {"greet": "greet.js"}}
    program = "#!/usr/bin/env node\nconsole.log('hello')\n"
    package = tarred({"package/package.json": json.dumps(about), "package/greet.js": program})
    with Mirror() as mirror:
        about["dist"] = {
            "tarball": f"{mirror.base}/greeting/-/greeting-1.0.0.tgz",
            "shasum": hashlib.sha1(package).hexdigest(),
            "integrity": f"sha512-{base64.b64encode(hashlib.sha512(package).digest()).decode()}",
        }
        listing = {"name": "greeting", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": about}}
        listing["time"] = {"1.0.0": "2020-01-01T00:00:00.000Z"}
        mirror.files = {"/greeting": listing, "/greeting/-/greeting-1.0.0.tgz": package}
        settings = {
            ".npmrc": f"registry={mirror.base}/\naudit=false\nupdate-notifier=false\n",
            ".yarnrc": f'registry "{mirror.base}/"\ndisable-self-update-check true\n',
            ".yarnrc.yml": f"npmRegistryServer: {mirror.base}\nunsafeHttpWhitelist: [localhost]\n"
            "enableTelemetry: false\n",
        }
        write(home, settings)
        write(project, {"package.json": APP})
        yield mirror


@walls
@on_an_island
def test_npm(project, mirror, wall):
    compare(project, mirror, "npm install", "npm run --silent greet", wall=wall)


@pytest.mark.slow
@walls
@on_an_island
def test_pnpm(project, mirror, monkeypatch, wall):
    use("pnpm", "toolchains/node", monkeypatch)
    compare(project, mirror, "pnpm install", "pnpm --silent greet", wall=wall)


@pytest.mark.slow
@walls
@on_an_island
def test_pnpm_in_a_subfolder_leaves_what_the_hosts_pnpm_can_change(project, mirror, monkeypatch, wall):
    use("pnpm", "toolchains/node", monkeypatch)
    (project / "package.json").unlink()
    write(project, {"web/package.json": APP})
    inside("cd web; pnpm install", "--isolation", wall, *mirror.allow)
    assert not (project / ".pnpm-store").exists()
    outside("cd web; pnpm remove greeting; pnpm add greeting")
    inside("cd web; pnpm remove greeting", "--isolation", wall, *mirror.allow)


@pytest.mark.slow
@walls
@on_an_island
def test_yarn_1(project, mirror, monkeypatch, wall):
    use("yarn", "toolchains/node", monkeypatch)
    compare(project, mirror, "yarn install", "yarn --silent greet", wall=wall)


@pytest.mark.slow
@walls
@on_an_island
def test_yarn_with_plug_and_play(project, mirror, monkeypatch, wall):
    use("yarn", "toolchains/berry", monkeypatch)
    monkeypatch.setenv("YARN_ENABLE_IMMUTABLE_INSTALLS", "false")  # It is on where CI is set.
    compare(project, mirror, "yarn install", "yarn greet", wall=wall, varying=["cache"])


@pytest.mark.slow
@on_an_island
def test_bun(project, mirror, monkeypatch):
    """Bun 1.3 must list every folder above the project, which the process wall refuses."""
    use("bun", "clients", monkeypatch)
    compare(project, mirror, "bun install", "bun run --silent greet")
