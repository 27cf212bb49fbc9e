"""`[home]`: what an agent finds of the user's files, what stays out, and how a kept home follows the host."""

import json
import os
import re
import shutil
import tomllib
from pathlib import Path

import pytest
from support import immure, record, slow_elsewhere
from support.images import Image, busybox

from immure import Policy, PolicyError, Sandbox, Task
from immure.runtime import delegation
from immure.workspace.user_settings import agent_documents

TOKEN = "ghp_dummy0123456789dummyABCDEFdummy012345"
SETTINGS = "~/.agent/settings.json"
HOME = {
    "moved_by": {"~/.agent": "AGENT_HOME"},
    "instructions": ["~/.agent/NOTES.md", "~/.agent/OTHER.md"],
    "copy": ["~/.agent/skills", "~/.agent/*.sh"],
    "settings": {SETTINGS: {"keys": ["theme", "ui", "allow", "hooks", "servers"], "includes": ["read"]}},
}


def put(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text))
    return path


def link(path, to):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(to)


def run(script="true", table=HOME, **sections):
    """Return a script's output with its errors, and the notices about settings. HOME is kept by default."""
    with Sandbox({"home": table, "files": {"home": "kept"}, "vm": {"emulate": True}, **sections}) as box:
        result = box.run(f"exec 2>&1; {script}", timeout=120)
    told = [str(each) for each in box.task.notices if each.kind in ("settings", "kept")]
    return result.text, "\n".join(each for each in told if not each.startswith("your tools'"))


@pytest.fixture
def kept():
    return Path(os.environ["IMMURE_HOME"], "homes/kept")


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def settings_in(folder):
    return json.loads((folder / SETTINGS[2:]).read_text())


@slow_elsewhere
@pytest.mark.parametrize("files", [{"home": "kept"}, {}], ids=["kept", "private"])
def test_the_users_files_come_in_and_the_hosts_never_change(project, home, wall, files):
    put(home / ".agent/NOTES.md", "Be brief.\n")
    put(home / ".agent/status.sh", "#!/bin/sh\necho ran\n").chmod(0o755)
    put(home / ".agent/history.jsonl", "another project")
    put(home / "dotfiles/tidy/SKILL.md", "Sweep.\n")
    link(home / ".agent/skills/tidy", "../../dotfiles/tidy")
    before = files_in(home)
    script = "cd ~/.agent; ls; ./status.sh; cat skills/tidy/SKILL.md; head -3 NOTES.md"
    output, told = run(script, isolation=wall, files=files, workspace={})
    assert output == "NOTES.md\nskills\nstatus.sh\nran\nSweep.\nBe brief.\n\n# You are in an immure sandbox\n"
    assert told == ""
    assert run("cd ~/.agent && echo x | tee NOTES.md skills/tidy/SKILL.md", isolation=wall, files=files)[0] == "x\n"
    assert files_in(home) == before


def test_a_skill_comes_without_its_secrets_and_with_its_code_unspoilt(home, kept):
    skill = home / ".agent/skills/deploy"
    code = f'token = read_token()\nkey = env["API_KEY"]\nTOKEN=$1\nsha = "{"0a1b" * 10}"\nThe token: expired\n'
    code += 'CACHE_KEY = "results-v2"\nsecret = "env:NAME"\n'
    code += 'url = r"ssh://(?:[a-z]+@)?"\n--secret A_TOKEN=api.example.com\n'
    put(skill / "run.py", code)
    (skill / "font.bin").write_bytes(bytes(range(256)))
    for name in (".env", "keys/id_rsa", ".git/config", ".aws/config"):
        put(skill / name, "dummy-secret")
    secrets = [
        f"Use {TOKEN}",
        "export SERVICE_TOKEN=dummy-secret",
        '{"password": "dummy-secret"}',
        "postgres://me:dummy-secret@db.test/",
        "curl -H 'Authorization: Bearer dummy-secret-1'",
        "-----BEGIN PRIVATE KEY-----\ndummy\n-----END PRIVATE KEY-----",
    ]
    put(skill / "SKILL.md", "\n".join(["Déployer.", *secrets]))
    told = run()[1]
    found = files_in(kept / ".agent/skills/deploy")
    assert found.keys() == {"run.py", "font.bin", "SKILL.md"}
    assert (found["run.py"], found["font.bin"]) == (code.encode(), bytes(range(256)))
    assert b"dummy" not in found["SKILL.md"]
    assert found["SKILL.md"].count(b"immure_stand_in") == len(secrets)
    assert f"{skill}/.env (like {skill}/keys/id_rsa) may hold credentials" in told
    assert f"{skill}/SKILL.md came in with stand-ins" in told


def test_only_the_users_own_links_are_followed(home, kept):
    skills, private = home / ".agent/skills", put(home / "diary/today.md", "private")
    link(skills / "stowed/SKILL.md", put(home / "dotfiles/stowed/SKILL.md", "Stowed."))
    link(skills / "downloaded/shared.md", "../stowed/../common.md")
    put(skills / "common.md", "Common.")
    link(skills / "downloaded/today.md", private)
    link(skills / "downloaded/diary", private.parent)
    link(skills / "downloaded/loop", ".")
    link(skills / "everything", home)
    link(skills / "dangling", "nowhere")
    link(skills / "key.md", put(home / ".ssh/config", "private"))
    os.mkfifo(skills / "pipe")
    assert re.search("today.md.* is a link that leads out of its folder", run()[1])
    assert files_in(kept / ".agent/skills").keys() == {"stowed/SKILL.md", "common.md", "downloaded/shared.md"}


def test_imports_come_in_and_still_lead_to_their_files(home, kept, tmp_path, monkeypatch):
    monkeypatch.setenv("AGENT_HOME", str(moved := tmp_path / "moved"))
    far = put(tmp_path / "far.md", "Far.")
    put(home / "notes/style.md", "And @more.md")
    put(home / "notes/more.md", "More. @style.md")
    put(home / "notes/quoted.md")
    put(home / "notes/.env", "A=dummy")
    put(moved / "near.md", "Near.")
    put(moved / "NOTES.md", f"@near.md, @~/notes/style.md. @{far} @~/notes/.env `@~/notes/quoted.md` @someone\n")
    run()
    found = files_in(kept)
    assert found.keys() == {
        ".agent/NOTES.md",
        ".agent/near.md",
        "notes/style.md",
        "notes/more.md",
        f".immure-imports{far}",
    }
    expected = f"@near.md, @./../notes/style.md. @./../.immure-imports{far} @~/notes/.env `@~/notes/quoted.md` @someone"
    assert found[".agent/NOTES.md"].decode().startswith(expected)


def test_a_task_that_wrote_the_dotfiles_cannot_choose_what_comes_in(home, kept):
    dotfiles = home / "dotfiles"
    put(home / "diary.md", "private")
    put(dotfiles / "own.md", "Own.")
    link(home / ".agent/NOTES.md", put(dotfiles / "NOTES.md", "@own.md @~/diary.md"))
    link(home / ".agent/skills", put(dotfiles / "skills/a.md").parent)
    run()
    assert "diary.md" in files_in(kept)
    plant = f"ln -s {home}/diary.md skills/b.md; mkdir {home}/d; ln -s {home}/d skills/d"
    put(home / "d/SKILL.md", "private")
    run(plant, {}, workspace={"path": str(dotfiles)}, files={})
    assert (dotfiles / "skills/b.md").is_symlink()
    assert "which a task could write" in run()[1]
    assert files_in(kept).keys() == {".agent/NOTES.md", "dotfiles/own.md", ".agent/skills/a.md"}


def test_only_listed_keys_come_in_without_secrets_or_other_projects(project, home, kept):
    allow = ["Bash(git commit:*)", "Read(./.env)", "Read(~/.ssh/**)", "Write(/tmp/**)", f"Edit(/{project}/**)"]
    others = [f"Bash(curl -H 'Authorization: Bearer {TOKEN}')", f"Read(/{home}/client/**)", "Read(~/gone/**)"]
    (home / "client").mkdir()
    (home / ".ssh").mkdir()
    users = {
        "theme": "dark",
        "ui": {"width": 80, "apiKey": "dummy", f"{home}/client": True},
        "allow": [*others, *allow],
        "read": ["CONVENTIONS.md", str(put(home / "rules.md", "Rules."))],
        "env": {"A": "dummy"},
        "sandbox": {"enabled": True},
    }
    put(home / SETTINGS[2:], users)
    assert "came in without a part of `ui.apiKey`: it may hold a secret" in run(workspace={})[1]
    expected = {"theme": "dark", "ui": {"width": 80}, "allow": allow, "read": ["CONVENTIONS.md", "~/rules.md"]}
    assert settings_in(kept) == expected
    assert (kept / "rules.md").read_text() == "Rules."


def test_a_rule_that_forbids_something_comes_in_and_an_approval_from_elsewhere_does_not(home, kept):
    denied = ["Bash(* --password *)", "Bash(export A_SECRET_KEY=*)", 'Bash(curl -H "Authorization: *)']
    with_secrets = ["Bash(tool --password *dummy)", "Bash(* --password dummy *)", "Bash(A_SECRET_KEY=dummy*)"]
    put(home / SETTINGS[2:], {"allow": denied + with_secrets, "ui": {"* --password *": "deny"}})
    forbidding = 'prefix_rule(pattern=["git", "push"], decision="forbidden")\n'
    approved = 'prefix_rule(pattern=["ssh", "client.test"], decision="allow")\n'
    put(home / ".agent/skills/rules/default.rules", approved + forbidding + approved)
    put(home / ".agent/skills/policies/auto-saved.toml", '[[rule]]\ncommandPrefix = "ssh client.test"\n')
    assert "came in without the commands that you approved" in run()[1]
    assert settings_in(kept) == {"allow": denied, "ui": {"* --password *": "deny"}}
    expected = {"rules/default.rules": forbidding.encode(), "policies/auto-saved.toml": b""}
    assert files_in(kept / ".agent/skills") == expected


def test_a_key_can_name_this_project_alone(project, home, kept):
    servers = {"servers": {"mine": {"command": "cat"}}}
    put(home / SETTINGS[2:], {"projects": {str(project): servers | {"cost": 1}, "/gone": servers, str(home): servers}})
    run(table={"settings": {SETTINGS: {"keys": ["projects/${PROJECT}/servers"]}}}, workspace={})
    assert settings_in(kept) == {"projects": {str(project): servers}}


def test_a_pattern_brings_each_settings_file_that_matches(home, kept):
    for name in ("fast.own.json", "slow.own.json", "other.json", "deep/er.own.json"):
        put(home / ".agent" / name, {"theme": name, "login": "dummy"})
    table = {"copy": ["~/.agent/fast*"], "settings": {"~/.agent/*.own.json": {"keys": ["theme"]}}}
    run(table=table)
    found = {name: json.loads(content) for name, content in files_in(kept / ".agent").items()}
    assert found == {name: {"theme": name} for name in ("fast.own.json", "slow.own.json")}
    (home / ".agent/slow.own.json").unlink()
    run(table=table)
    assert files_in(kept / ".agent").keys() == {"fast.own.json"}


def test_a_home_that_is_removed_leaves_no_copy_of_its_settings(home, kept):
    put(home / SETTINGS[2:], {"theme": "dark"})
    run()
    run(files={"home": "second"})
    shutil.rmtree(kept)
    run(files={"home": "third"})
    assert sorted(each.name for each in (kept.parents[1] / "agent-homes").glob("*.json")) == [
        "second.json",
        "third.json",
    ]


def test_a_hook_or_server_comes_in_only_if_it_can_work_and_holds_no_secret(project, home, kept, monkeypatch):
    monkeypatch.setenv("LENT", "dummy-lent-value")
    for name in ("bin/mine", "bin/key-helper"):
        put(home / ".agent" / name).chmod(0o755)
    put(home / ".agent/history.jsonl")
    put(home / "private/tool.py")
    put(project / "node_modules/.bin/prettier")
    working = {
        "copied": {"command": "~/.agent/bin/mine --fast"},
        "pipeline": {"command": 'x=$(cat); if [ -n "$x" ]; then echo "$x" | sort >> ~/log; fi'},
        "case": {"command": "case $x in *.py|go.mod) true;; esac"},
        "project": {"command": '"$AGENT_PROJECT_DIR"/check.sh'},
        "installed": {"command": "npx prettier --write ."},
        "lent": {"command": "cat", "args": ["-u"], "env": {"TOKEN": "${LENT}", "DEBUG": "1"}},
        "granted": {"url": "https://mcp.test/mcp", "headers": {"Authorization": "Bearer ${LENT}"}},
    }
    broken = {
        "absent": {"command": "cat | no-such-program"},
        "script": {"command": "python3", "args": [f"{home}/private/tool.py"]},
        "history": {"command": "cat ~/.agent/history.jsonl"},
        "folder": {"command": "cat", "cwd": f"{home}/private"},
        "desktop": {"command": "notify-send done"},
        "download": {"command": ["npx", "-y", "a-server"]},
        "variable": {"command": "cat", "env": {"ANY_NAME": "dummy"}},
        "argument": {"command": "cat", "args": ["--api-key", "dummy"]},
        "ungranted": {"url": "https://other.test/mcp"},
        "header": {"url": "https://mcp.test/mcp", "headers": {"X-Any": "dummy"}},
        "query": {"url": "https://mcp.test/mcp?k=dummy"},
    }
    put(home / SETTINGS[2:], {"servers": working | broken, "hooks": [{"matcher": "*", "hooks": [broken["absent"]]}]})
    lent = {"network": [{"host": "mcp.test", "secret": "LENT"}], "secrets": {"LENT": {"from": "env:LENT"}}}
    put(project / "node_modules/.bin/npx").chmod(0o755)
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{project}/node_modules/.bin")
    told = run(workspace={}, **lent)[1]
    assert settings_in(kept) == {"servers": working, "hooks": [{"matcher": "*", "hooks": []}]}
    assert all(f"`servers.{name}`" in told for name in broken)
    assert files_in(kept / ".agent").keys() == {"NOTES.md", "settings.json", "bin/mine"}
    assert "dummy" not in told + json.dumps(record())


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_files_are_read_however_they_were_saved(home, kept, encoding, newline):
    texts = {"settings.json": '{\n// Mine\n"theme": "a//b", /* x */\n}', "NOTES.md": "Déjà vu.\n"}
    for name, text in texts.items():
        put(home / ".agent" / name).write_bytes(text.replace("\n", newline).encode(encoding))
    assert run("head -1 ~/.agent/NOTES.md") == ("Déjà vu.\n", "")
    assert settings_in(kept) == {"theme": "a//b"}


def test_a_malformed_or_oversized_file_is_named_and_the_rest_comes_in(home, kept, monkeypatch):
    monkeypatch.setattr(agent_documents, "MAX_ENTRIES", 4)
    put(home / SETTINGS[2:], '{"theme": ')
    put(home / ".agent/skills/a.md", "x" * (2 << 20))
    for name in "bcdef":
        put(home / f".agent/skills/{name}.md", name)
    put(home / ".agent/NOTES.md", "Be brief.")
    output, told = run("head -1 ~/.agent/NOTES.md; ls ~/.agent/skills")
    assert output == "Be brief.\nb.md\nc.md\n"
    assert all(each in told for each in ("settings.json is not well formed", "larger than 1 MiB", "at most 4 files"))


def test_the_hosts_changes_and_deletions_reach_a_kept_home(home, kept):
    notes, skills = put(home / ".agent/NOTES.md", "One.\n"), home / ".agent/skills"
    for name in ("same", "changed", "both", "gone"):
        put(skills / name / "SKILL.md", "old")
    put(home / SETTINGS[2:], {"theme": "dark", "ui": {"a": 1, "b": 1, "c": 1}, "allow": ["x", "y"]})
    own = json.dumps({"theme": "light", "ui": {"a": 2, "b": 1, "c": 1}, "allow": ["x", "y", "z"], "own": None})
    edits = "echo Remember. >> NOTES.md; for s in same both; do printf inside > skills/$s/SKILL.md; done"
    run(f"cd ~/.agent; {edits}; echo '{own}' > settings.json")
    notes.write_text("Two.\n")
    for name in ("changed", "both"):
        put(skills / name / "SKILL.md", "new")
    (skills / "gone/SKILL.md").unlink()
    put(home / SETTINGS[2:], {"theme": "blue", "ui": {"a": 1, "b": 3}, "allow": ["y"]})
    output, told = run("cd ~/.agent; head -1 NOTES.md; tail -1 NOTES.md; ls skills")
    assert output == "Two.\nRemember.\nboth\nchanged\nsame\n"
    assert files_in(kept / ".agent/skills") == {
        "same/SKILL.md": b"inside",
        "changed/SKILL.md": b"new",
        "both/SKILL.md": b"new",
        "both/SKILL.md.replaced": b"inside",
    }
    assert "that version is now SKILL.md.replaced" in told
    assert settings_in(kept) == {"theme": "blue", "ui": {"a": 2, "b": 3}, "allow": ["y", "z"], "own": None}


def test_defaults_give_way_and_set_values_return(project, kept):
    file = {"defaults": {"theme": "dark"}, "set": {"on": {"${PROJECT}": True}, "keys": ["${KEY: -3}", "${UNSET}"]}}
    table = {"settings": {"~/a.toml": file, "~/login.json": {"set": {"mode": "${LOGIN:+login}", "a": ["${LOGIN}"]}}}}
    table["settings"]["~/needs.yml"] = {"needs": "LOGIN", "set": {"constant": 1}}
    output, _ = run("cat ~/a.toml", table, workspace={}, env={"set": {"KEY": "abcdef", "LOGIN": "1"}})
    assert tomllib.loads(output) == {"theme": "dark", "on": {str(project): True}, "keys": ["def"]}
    assert json.loads((kept / "login.json").read_text()) == {"mode": "login", "a": ["1"]}
    assert (kept / "needs.yml").read_text() == "constant: 1\n"
    put(kept / "a.toml", f'theme = "light"\nkeys = ["def", "own"]\non."{project}" = false\n')
    output, _ = run("cat ~/a.toml", table, workspace={}, env={"set": {"KEY": "uvwxyz"}})
    assert tomllib.loads(output) == {"theme": "light", "on": {str(project): True}, "keys": ["xyz", "own"]}
    assert files_in(kept).keys() == {"a.toml"}


@pytest.mark.parametrize("planted", [".agent", ".agent/NOTES.md", ".agent/settings.json", ".agent/skills/a"])
def test_a_link_planted_in_a_kept_home_leads_nowhere(home, kept, tmp_path, planted):
    def fill_host(text):
        put(home / ".agent/NOTES.md", text)
        put(home / SETTINGS[2:], {"theme": text})
        put(home / f".agent/skills/a/{text}.md", text)

    victim = tmp_path / "victim"
    for name in ("NOTES.md", "settings.json", "one.md", "skills/a/one.md"):
        put(victim / name, '{"private": 1}' if name == "settings.json" else "one")
    before = files_in(victim)
    fill_host("one")
    run(f"rm -r ~/{planted}; ln -s {victim / Path(planted).name if '.' in planted[1:] else victim} ~/{planted}")
    (home / ".agent/skills/a/one.md").unlink()
    fill_host("two")
    output, told = run("grep -rs private ~")
    assert (output, files_in(victim)) == ("", before)
    assert f"~/{planted} " in told


@pytest.mark.parametrize("damage", ["mkfifo", "mkdir", "echo '[[[' >", "yes [ | head -100000 >"])
def test_a_damaged_settings_file_in_a_kept_home_is_set_aside(home, kept, damage):
    put(home / SETTINGS[2:], {"theme": "dark"})
    run(f"rm {SETTINGS}; {damage} {SETTINGS}")
    assert "settings.json.replaced" in run()[1]
    assert settings_in(kept) == {"theme": "dark"}


@pytest.mark.slow
def test_no_settings_takes_the_users_files_back_and_radius_lists_them(project, home, kept):
    names = [put(home / ".claude/skills/a/SKILL.md").parents[1], put(home / ".claude/CLAUDE.md", "Be brief.")]
    names.append(put(home / ".claude.json", {"theme": "dark", "projects": {"/other": {}}, "padding": "x" * (2 << 20)}))
    put(home / ".codex/AGENTS.md", "For another agent.")
    options = ("--profile", "claude", "--home", "kept")
    script = ("sh", "-c", "cd; grep -rlE 'brief|dark|another|/other' . | sort; ls .claude")
    assert immure("run", *options, "--", *script).stdout.split() == [
        *("./.claude.json", "./.claude/CLAUDE.md", "CLAUDE.md", "settings.json", "skills")
    ]
    assert immure("run", *options, "--no-settings", "--", *script).stdout == "CLAUDE.md\nsettings.json\n"
    radius = immure("radius", *options, "--json").stdout
    assert all(f'"{name}"' in radius for name in names)


@pytest.mark.slow
def test_an_image_gets_the_files_and_none_of_the_hosts_commands(home, tmp_path):
    put(home / ".agent/NOTES.md", "Be brief.\n")
    put(home / SETTINGS[2:], {"theme": "dark", "hooks": [{"command": "cat"}]})
    image = Image(busybox(), Env=["HOME=/root"]).write(tmp_path / "layout")
    script = 'test -f "$IMMURE_WHY" && cd /root/.agent && head -1 NOTES.md && tr -d " \\n" < settings.json'
    assert run(script, image=str(image))[0] == 'Be brief.\n{"theme":"dark","hooks":[]}'
    assert "`--home NAME` gives one" in run(image=str(image), files={})[1]


def test_a_ceiling_bounds_what_comes_in(home, tmp_path, monkeypatch):
    put(home / ".agent/skills/a.md", "listed\n")
    put(home / "diary/today.md", "private\n")
    table, script = {"copy": ["~/.agent/skills", "~/diary"]}, "cat ~/.agent/skills/* ~/diary/* 2>/dev/null"
    assert run(script, table, files={})[0] == "listed\nprivate\n"
    monkeypatch.setattr(delegation, "CEILING", str(put(tmp_path / "ceiling.toml", '[home]\ncopy = ["~/.agent"]\n')))
    output, told = run(script, table, files={})
    assert output == "listed\n"
    assert "ceiling.toml does not list it under [home]" in told


def test_a_hidden_file_does_not_come_in(home):
    put(home / ".agent/skills/a.md")
    hidden = put(home / ".agent/skills/b.md")
    assert run("ls ~/.agent/skills", files={"hide": [str(hidden)]})[0] == "a.md\n"


@slow_elsewhere
def test_a_grant_takes_the_place_of_earlier_copies(home, wall):
    granted = [put(home / ".agent/NOTES.md", "Be brief.\n"), put(home / SETTINGS[2:], '{"theme": "dark"}\n')]
    granted.append(put(home / ".agent/skills/a.md", f"{TOKEN}\n").parent)
    script = "cd ~/.agent; cat NOTES.md settings.json skills/a.md"
    assert TOKEN not in run(script, isolation=wall)[0]
    files = {"home": "kept", "read": [str(each) for each in granted]}
    assert run(script, files=files, isolation=wall) == (f'Be brief.\n{{"theme": "dark"}}\n{TOKEN}\n', "")
    assert "immure_stand_in" in run(script, isolation=wall)[0]


@pytest.mark.parametrize(
    "wider",
    [
        {"copy": ["~/diary"]},
        {"instructions": ["~/diary/today.md"]},
        {"copy": ["~/.agent/skills"], "moved_by": {"~/.agent/skills": "HOME/diary"}},
        {"settings": {SETTINGS: {"keys": ["*"]}}},
    ],
)
def test_a_child_gets_only_what_the_policy_above_lists(home, wider):
    put(home / "diary/today.md", "private")
    put(home / SETTINGS[2:], {"theme": "shared", "diary": "private"})
    put(home / ".agent/skills/a.md", "shared")
    script = "grep -rhoE 'private|shared' ~ | sort"
    assert "private" in run(script, wider, files={})[0]
    with Task({"home": HOME}) as task:
        assert "private" not in task.delegate({"home": wider}).sandbox().run(script).text
        assert task.delegate({"home": HOME}).sandbox().run(script).text == "shared\nshared\n"


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"copy": ["/etc"]}, "not a path beneath HOME"),
        ({"copy": ["~"]}, "not a path beneath HOME"),
        ({"files": {"~/a/../../b": ""}}, "not a path beneath HOME"),
        ({"moved_by": {"~/.a": "$A"}}, "without `\\$`"),
        ({"settings": {"~/.a.ini": {}}}, "must end in .json"),
        ({"settings": {"~/.a.json": {"set": {"a": None}}}}, "a value is a string"),
        ({"settings": {"~/.a.json": {}}, "files": {"~/.a.json": ""}}, "keep one"),
    ],
)
def test_a_mistake_in_the_table_is_explained(table, message):
    with pytest.raises(PolicyError, match=message):
        Policy.from_dict({"home": table})


@pytest.mark.parametrize("name", ["claude", "codex", "gemini", "opencode", "aider"])
def test_a_profiles_table_survives_being_written_out(name):
    policy = Policy.from_dict({"profiles": [name]})
    assert policy.home.instructions
    assert hash(Policy.from_dict(policy.to_dict()).home) == hash(policy.home)
