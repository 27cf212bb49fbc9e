"""`ssh`: git reaches a real sshd with keys that stay in a real agent."""

import glob
import os
import re
import subprocess
from pathlib import Path

import pytest
from support import eventually, git, images, immure, need, record, slow_elsewhere
from support.git_keys import GitServer, new_key, run, ssh_agent
from support.machines import behind
from support.person import Person, decisions
from support.servers import Tcp

from immure import Policy, PolicyError, Sandbox, Task
from immure.network.git import host as on_host
from immure.radius.widening import widenings
from immure.runtime import delegation

slow = pytest.mark.slow
PUSH = "git commit -q --allow-empty -m Second && git push -q origin HEAD:topic"


@pytest.fixture
def server(home, project, tmp_path, monkeypatch):
    """The project's `origin`. The user's SSH configuration calls it `forge`."""
    (home / ".ssh").mkdir()
    key = home / ".ssh/user"
    with GitServer(tmp_path / "server", new_key(key)) as server, ssh_agent(monkeypatch, key):
        (home / ".ssh/config").write_text(
            f"Host forge other\n HostName 127.0.0.1\n Port {server.port}\n User git\n"
            f"Host *\n IdentityFile {key}.pub\n IdentitiesOnly yes\n"
        )
        (home / ".ssh/config").chmod(0o600)
        (home / ".ssh/known_hosts").write_text(f"[127.0.0.1]:{server.port} {server.host_key}\n")
        server.app = server.repository("acme/app.git", project)
        git(project, "remote", "add", "origin", "forge:acme/app.git")
        yield server


def configure(home, text):
    """Put lines at the start of the user's SSH configuration, where they outrank the rest."""
    config = home / ".ssh/config"
    config.write_text(f"{text}\n{config.read_text()}")


def policy(**grant):
    return {"workspace": {}, "ssh": [{"host": "forge", **grant}]}


def rules(result):
    return [denial.rule for denial in result.denials]


def branches(server):
    return git(server.app, "branch", "--format=%(refname:short)").split()


@slow_elsewhere
def test_git_clones_and_pushes_with_no_key_or_agent_inside(server, project, home, wall):
    (project / "large").write_bytes(os.urandom(2 << 20))
    with Sandbox(policy() | behind(wall)) as box:
        done = box.run(
            f"git add large && {PUSH} && git clone -qb topic forge:acme/app.git /tmp/c && cmp large /tmp/c/large"
        )
        assert (done.exit_code, done.denials) == (0, ()), done.stderr
        probe = f"cat {home}/.ssh/user.pub || SSH_AUTH_SOCK={os.environ['SSH_AUTH_SOCK']} ssh-add -L"
        assert b"ssh-ed25519" not in box.run(probe).stdout
    assert b"ssh-ed25519" in subprocess.run([need("ssh-add"), "-L"], capture_output=True).stdout
    pushed = git(project, "rev-parse", "HEAD").strip()
    assert git(server.app, "rev-parse", "topic").strip() == pushed
    uses = [each for each in record() if each["operation"].startswith("ssh.")]
    assert [each["operation"] for each in uses] == ["ssh.fetch", "ssh.push", "ssh.fetch"]
    assert {(each["resource"], each["decision"]) for each in uses} == {(f"forge:{server.port}/acme/app", "allow")}
    assert uses[1]["updates"] == [f"create refs/heads/topic at {pushed}"]


def layer_with(*programs):
    """An image's layer with these programs of the host's, their libraries, and Python's modules."""
    modules = run(need("python3"), "-c", "import os; print(os.path.dirname(os.__file__))").strip()
    files = {*programs, *re.findall(r"(/\S+) \(0x", run(need("ldd"), *programs))}
    files.update(*(glob.glob(f"{modules}/{pattern}") for pattern in ("*.py", "*/*.py", "lib-dynload/*")))
    return images.layer(*(images.file(path[1:], Path(path).read_bytes(), mode=0o755) for path in sorted(files)))


@slow
def test_an_image_clones_signs_and_pushes(server, home, project, tmp_path):
    new_key(home / "signing")
    git(project, "config", "--global", "gpg.format", "ssh")
    git(project, "config", "--global", "user.signingKey", "~/signing")
    tools = layer_with(need("git"), need("python3"), need("ssh-keygen"))
    image = images.Image(images.busybox(), tools, compress=bytes, User="app").write(tmp_path / "layout")
    script = f"git clone -q forge:acme/app.git /tmp/app && cd /tmp/app && {PUSH} && git log -1 --format=%G?"
    done = immure("run", "--image", image, "--ssh", "forge", "--sign", "--", "sh", "-c", script)
    assert done.stdout == "G\n", done.stderr
    assert "BEGIN SSH SIGNATURE" in git(server.app, "cat-file", "commit", "topic")


def test_the_flag_grants_a_host_and_a_refusal_names_it(server):
    refused = immure("run", "--", "git", "ls-remote")
    assert "fix: --ssh forge\n" in refused.stderr
    assert (refused.returncode, server.connections) == (128, 0)
    assert "refs/heads/main" in immure("run", "--ssh", "forge", "--", "git", "ls-remote").stdout


@slow
def test_a_refusal_of_a_server_on_this_machine_names_the_flag_too(server, project):
    url, flag = f"ssh://git@127.0.0.1:{server.port}/~/acme/app.git", f"--ssh 127.0.0.1:{server.port}"
    assert flag in immure("run", "--", "git", "ls-remote", url).stderr
    git(project, "remote", "set-url", "origin", url)
    assert flag in immure("run", "--", "git", "ls-remote").stderr
    assert immure("run", *flag.split(), "--", "git", "ls-remote").returncode == 0


def test_the_keys_work_for_that_host_and_port_and_for_git_alone(server, home, tmp_path):
    configure(home, f'Match originalhost other exec "touch {tmp_path}/looked-up"')
    refused = {
        "git ls-remote other:acme/app.git": "ssh.unlisted",
        "git ls-remote ssh://forge:1/acme/app.git": "ssh.unlisted",
        "$GIT_SSH_COMMAND forge": "ssh.malformed",
        "$GIT_SSH_COMMAND forge id": "ssh.malformed",
        "$GIT_SSH_COMMAND forge \"git-upload-pack 'acme/app.git'; id\"": "ssh.malformed",
        "$GIT_SSH_COMMAND -l -oProxyCommand=id forge git-upload-pack acme/app.git": "ssh.malformed",
        "$GIT_SSH_COMMAND forge git-lfs-authenticate acme/app.git upload": "ssh.lfs",
    }
    with Sandbox(policy()) as box:
        for command, rule in refused.items():
            done = box.run(command)
            assert (rules(done), b"immure denied" in done.stderr) == ([rule], True), command
        assert server.connections == 0
        options = f"-A -o ProxyCommand='touch {tmp_path}/ran' -o HostName=127.0.0.2"
        assert box.run(f'GIT_SSH_COMMAND="$GIT_SSH_COMMAND {options}" git ls-remote').exit_code == 0
    assert server.commands == ["git-upload-pack 'acme/app.git'"]
    assert not {"looked-up", "ran"}.intersection(os.listdir(tmp_path))


@pytest.mark.parametrize("is_changed", [False, pytest.param(True, marks=slow)])
def test_an_unknown_or_changed_host_key_is_refused_whatever_the_user_configured(server, home, tmp_path, is_changed):
    configure(home, "StrictHostKeyChecking no")
    known = home / ".ssh/known_hosts"
    right = known.read_text()
    known.write_text(wrong := f"[127.0.0.1]:{server.port} {new_key(tmp_path / 'old')}\n" if is_changed else "")
    with Sandbox(policy()) as box:
        (denial,) = box.run("git ls-remote").denials
        assert (denial.rule, "is not the one" in denial.reason) == ("ssh.host_key", is_changed)
        assert "`ssh forge`" in denial.fix
        assert (known.read_text(), server.commands) == (wrong, [])
        known.write_text(right)
        assert box.run("git ls-remote").exit_code == 0


def test_a_grant_can_list_repositories_and_forbid_pushes(server, project):
    server.repository("acme/secret.git", project)
    with Sandbox(policy(repositories=["acme/a*"], push="deny")) as box:
        assert rules(box.run("git ls-remote forge:acme/secret.git")) == ["ssh.repositories"]
        assert rules(box.run("git ls-remote forge:acme/app.git/../secret.git")) == ["ssh.malformed"]
        assert rules(box.run(PUSH)) == ["ssh.push"]
        assert server.connections == 0
        assert box.run("git fetch").exit_code == 0


def test_a_push_after_reading_untrusted_content_asks_and_shows_its_refs(server):
    with Person(False) as person, Task(policy(labels=["untrusted"]), approver=person) as task:
        box = task.sandbox()
        assert (box.run("git fetch").exit_code, person.asked) == (0, [])
        assert (rules(box.run(PUSH)), branches(server)) == (["labels.untrusted"], ["main"])
        assert person.asked[0].arguments["updates"][0].startswith("create refs/heads/topic at ")
        person.says = True
        assert (box.run(PUSH).exit_code, branches(server)) == (0, ["main", "topic"])


def test_what_the_github_profile_asks_about_asks_over_ssh_too(server, monkeypatch):
    monkeypatch.setenv("GH_TOKEN", "dummy-token-value")
    monkeypatch.setenv("GH_REPO", "acme/app")
    with Person(False) as person, Task(policy() | {"profiles": ["github"]}, approver=person) as task:
        box = task.sandbox()
        assert (box.run(f"{PUSH} && {PUSH}").exit_code, person.asked) == (0, [])
        before = git(server.app, "for-each-ref")
        assert rules(box.run("git push origin +HEAD~:topic HEAD:trunk")) == ["network.ask"]
        assert git(server.app, "for-each-ref") == before
        person.says = True
        assert (box.run("git push origin :topic").exit_code, branches(server)) == (0, ["main"])
    assert [question.reason.removeprefix("the policy asks about ") for question in person.asked] == [
        "git:force/refs/heads/topic, git:create/refs/heads/trunk",
        "git:delete/refs/heads/topic",
    ]


def test_dropping_the_rules_that_ask_about_pushes_is_a_widening():
    asking = [{"host": "a.test", "ask": ["POST /** git:delete/**"]}]
    guarded, bare = (Policy.from_dict({"ssh": ["a.test"], "network": network}) for network in (asking, []))
    assert "no longer asks about git:delete/**" in widenings(bare, guarded)[0]
    assert widenings(guarded, guarded) == []


@slow
@pytest.mark.parametrize(("grant", "asks"), [({}, True), ({"accepts": ["private"]}, False)])
def test_private_data_goes_only_to_a_host_that_accepts_it(server, grant, asks):
    with Sandbox(policy(**grant) | {"workspace": {"labels": ["private"]}}) as box:
        assert rules(box.run(PUSH)) == ["labels.private"] * asks
    assert (server.connections == 0) == asks


@slow
def test_rules_see_the_repository_and_each_ref(server, tmp_path):
    (tmp_path / "rules.cedar").write_text(
        '@id("keep") forbid (principal, action == Action::"ssh.push", resource == Host::"forge")\n'
        'when { context.repository == "acme/app" && (context.deletes || context.ref == "refs/heads/main") };'
    )
    with Sandbox(policy() | {"rules": [str(tmp_path / "rules.cedar")]}) as box:
        assert box.run(PUSH).exit_code == 0
        assert rules(box.run("git push origin HEAD:another HEAD:main")) == ["rules.keep"]
        assert rules(box.run("git push origin :topic")) == ["rules.keep"]
        assert box.run("git push origin HEAD:topic").exit_code == 0  # There is nothing to push.
    assert branches(server) == ["main", "topic"]
    assert git(server.app, "log", "--format=%s", "main") == "First\n"


@slow
def test_a_ceiling_and_a_parent_bound_the_grant(server, tmp_path, monkeypatch):
    (tmp_path / "ceiling.toml").write_text('[workspace]\n[[ssh]]\nhost = "forge"\npush = "ask"\n')
    monkeypatch.setattr(delegation, "CEILING", str(tmp_path / "ceiling.toml"))
    with pytest.raises(PolicyError, match="does not grant SSH to other"):
        Task({"ssh": ["other"]})
    with Person(False) as person, Task(policy(repositories=["acme/app"]), approver=person) as task:
        with pytest.raises(PolicyError, match=r"does not list acme/\*"):
            task.delegate(policy(repositories=["acme/*"]))
        child = task.delegate(policy())
        box = child.sandbox()
        assert rules(box.run("git ls-remote forge:acme/secret.git")) == ["ssh.repositories"]
        assert (rules(box.run(PUSH)), person.rules) == (["ssh.push"], ["ssh.push"])
        assert [each["decision"] for each in decisions(child, "ssh.push")] == ["ask", "deny"]


@slow
@pytest.mark.parametrize("change", ["narrowed", "private", "closed"])
def test_an_open_connection_is_cut_and_its_ssh_ends(server, change):
    tools = {"payroll": {"operation": "read", "labels": ["private"]}}
    with Task(policy() | {"tools": tools}) as task:
        box = task.sandbox()
        process = box.spawn("mkfifo /tmp/f; $GIT_SSH_COMMAND forge git-upload-pack acme/app.git <>/tmp/f")
        eventually(lambda: server.commands)
        assert running_ssh()
        if change == "closed":
            box.close()
        else:
            task.narrow(drop_hosts=["forge"]) if change == "narrowed" else task.tool(lambda: 1, name="payroll")()
            assert process.wait().exit_code == 255
            assert rules(box.run("git fetch")) == ["task.narrowed" if change == "narrowed" else "labels.private"]
        eventually(lambda: not running_ssh())


def running_ssh():
    """Return whether any process has one of this test's configuration files on its command line."""
    pattern = f"{os.environ['IMMURE_HOME']}/git/"
    return subprocess.run([need("pgrep"), "-f", pattern], capture_output=True).returncode == 0


@slow
def test_a_jump_host_works_and_nothing_is_forwarded(server, home, tmp_path):
    unsafe = f"ForwardAgent yes\nPermitLocalCommand yes\nLocalCommand touch {tmp_path}/ran\nStrictHostKeyChecking no"
    configure(home, f"{unsafe}\nHost forge\n ProxyJump other\nHost other\n HostKeyAlias jump")
    with Sandbox(policy()) as box:
        assert rules(box.run("git ls-remote")) == ["ssh.host_key"]
        with (home / ".ssh/known_hosts").open("a") as known:
            known.write(f"jump {server.host_key}\n")
        assert box.run("git ls-remote").exit_code == 0
    assert (server.connections, server.commands) == (3, ["git-upload-pack 'acme/app.git'"])
    assert not (tmp_path / "ran").exists()


@slow
def test_a_locked_key_fails_at_once_and_a_silent_host_in_the_end(server, home, monkeypatch):
    (server.folder / "authorized").write_text(new_key(home / ".ssh/locked", "dummy passphrase"))
    with Tcp(lambda line: line.makefile("rb").read()) as silent:
        configure(home, f"IdentityFile {home}/.ssh/locked\nHost other\n Port {silent.port}")
        with Sandbox({"workspace": {}, "ssh": ["forge", "other"]}) as box:
            (denial,) = box.run("git ls-remote").denials
            assert (denial.rule, "ssh-add" in denial.fix) == ("ssh.login", True)
            # This has ssh read its configuration now, so that only the login is under the short limit.
            assert rules(box.run("git ls-remote ssh://other:1/app")) == ["ssh.unlisted"]
            monkeypatch.setattr(on_host, "KEY_SECONDS", 0.5)
            assert rules(box.run("git ls-remote other:acme/app.git")) == ["ssh.timeout"]
            eventually(lambda: not running_ssh())


@slow
@pytest.mark.parametrize("scope", ["--global", "--local"])
def test_the_key_that_gits_ssh_command_chooses_is_used(server, home, project, scope):
    (server.folder / "authorized").write_text(new_key(home / ".ssh/work"))
    assert "accepted none of the keys" in immure("run", "--ssh", "forge", "--", "git", "fetch").stderr
    git(project, "config", scope, "core.sshCommand", "ssh -i ~/.ssh/work -o IdentitiesOnly=yes")
    assert immure("run", "--ssh", "forge", "--", "git", "fetch").returncode == 0


@pytest.mark.parametrize(
    "line", ["Include {project}/*.conf", "ProxyCommand sh {project}/proxy", "UserKnownHostsFile={project}/known"]
)
def test_a_configuration_that_the_sandbox_could_change_is_refused(home, project, line):
    (home / ".ssh").mkdir()
    (home / ".ssh/config").write_text("Include more\n")
    (home / ".ssh/more").write_text(line.format(project=project))
    with pytest.raises(PolicyError, match="which this sandbox can write"):
        Sandbox(policy())
    Sandbox(policy() | {"workspace": {"mode": "readonly"}}).close()


def test_a_repository_cannot_name_a_command_for_the_host(home, project):
    (home / ".ssh").mkdir()
    git(project, "config", "core.sshCommand", "ssh -o ProxyCommand=id")
    with pytest.raises(PolicyError, match="more than immure can repeat"):
        Sandbox(policy())


@slow
def test_no_program_comes_from_the_project(server, home, project, tmp_path, monkeypatch):
    for folder in (project / "bin", tmp_path / "bin"):
        folder.mkdir()
        for name in ("ssh", "dummy-check"):
            (folder / name).write_text(f"#!/bin/sh\necho {name} >>{folder}/ran\n")
            (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{project}/bin:{tmp_path}/bin:{os.environ['PATH']}")
    configure(home, "Match exec dummy-check")
    with Sandbox(policy()) as box:
        assert box.run("git ls-remote").exit_code == 0
    assert set(Path(tmp_path, "bin/ran").read_text().split()) == {"dummy-check"}
    assert not (project / "bin/ran").exists()


@slow
def test_ssh_wins_over_a_token_for_the_same_host_and_the_users_rewrites_apply(server, project, monkeypatch):
    monkeypatch.setenv("TOKEN", "dummy-token-value")
    git(project, "config", "--global", "url.git@forge:acme/.insteadOf", "https://forge/acme/")
    script = "git ls-remote --get-url; git ls-remote --get-url https://forge/acme/app.git"
    flags = ("run", "--secret", "TOKEN=forge")
    assert immure(*flags, "--", "sh", "-c", script).stdout.split() == ["https://forge/acme/app.git"] * 2
    urls = immure(*flags, "--ssh", "forge", "--", "sh", "-c", script).stdout.split()
    assert urls == ["forge:acme/app.git", "git@forge:acme/app.git"]


@slow
def test_a_host_that_is_allowed_and_not_lent_keys_gets_the_sandboxes_own_ssh(server):
    options = "-i /tmp/own -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null"
    with Sandbox(policy() | {"network": [server.grant("plain.test")]}) as box:
        box.run("ssh-keygen -q -t ed25519 -N '' -f /tmp/own")
        (server.folder / "authorized").write_bytes(box.files.read("/tmp/own.pub"))
        url = f"ssh://git@plain.test:{server.port}/~/acme/app.git"
        done = box.run(f'GIT_SSH_COMMAND="$GIT_SSH_COMMAND {options}" git ls-remote {url}')
    assert b"refs/heads/main" in done.stdout, done.stderr


@slow
def test_an_upload_by_git_lfs_is_a_push(server):
    transfer = "$GIT_SSH_COMMAND -oControlMaster=auto forge git-lfs-transfer acme/app.git"
    with Sandbox(policy(push="ask")) as box:
        assert rules(box.run(f"{transfer} upload")) == ["ssh.push"]
        assert rules(box.run(f"{transfer} download")) == []
    assert server.commands == ["git-lfs-transfer acme/app.git download"]


def test_a_flag_does_not_loosen_a_files_entry_and_radius_shows_both(tmp_path):
    (file := tmp_path / "p.toml").write_text(
        '[[ssh]]\nhost = "a.test"\npush = "deny"\nrepositories = ["acme/app.git"]\n'
    )
    shown = immure("radius", file, "--ssh", "a.test", "--ssh", "a.test:2222", "--sign", cwd=tmp_path).stdout
    assert shown.count("git over SSH; acme/app; fetch only") == 2
    assert "for git at a.test, a.test:2222" in shown
    assert "your signing key" in shown


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ("git@a.test", "host alone"),
        ("*.a.test", "name one host"),
        ("-oProxyCommand=id", "not a host name"),
        ("a.test:0", "a port is a number"),
        ({"host": "a.test:22", "port": 23}, "different ports"),
        ({"host": "a.test", "push": False}, '"allow", "ask" or "deny"'),
        ({"host": "a.test", "repositories": ["a.test:acme/app"]}, "without its host"),
    ],
)
def test_a_bad_entry_is_explained(entry, problem):
    with pytest.raises(PolicyError, match=problem):
        Policy.from_dict({"ssh": [entry]})
