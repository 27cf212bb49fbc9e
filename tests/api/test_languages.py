"""run_code in Bash, JavaScript, TypeScript and Jupyter kernels."""

import json
import shutil
from pathlib import Path

import pytest
from support import SYSTEM_PATH, need, record
from support.machines import EMULATED

from immure import Denied, HostUnsupported, Sandbox

BUILD = Path(__file__).parents[2] / "build"


def need_r():
    need("R")
    if not Path("/usr/share/jupyter/kernels/ir").is_dir():
        pytest.skip("needs R's Jupyter kernel")


@pytest.fixture
def bash(box):
    return lambda code, timeout=30: box.run_code(code, language="bash", timeout=timeout)


@pytest.fixture
def js(box):
    need("node")
    return lambda code, timeout=30: box.run_code(code, language="js", timeout=timeout)


def test_bash_keeps_its_state_through_failures(bash):
    assert bash("declare -A map=([a]='é \\n'); greet() { echo \"hi $1!\"; }\ncd /tmp; PS1='$ '").error is None
    failed = bash("echo out; echo err >&2; (exit 3)")
    assert (failed.stdout, failed.stderr, failed.error.message) == ("out\n", "err\n", "3")
    for broken in ("if then", "echo 'open", "echo ${missing?}", "echo $((1 / 0))", "read line"):
        result = bash(broken)
        assert (result.error.name, result.ended) == ("ExitStatus", "exited")
    strict = bash("set -e; fail() { (exit 4); echo late; }; fail; echo late")
    assert (strict.stdout, strict.error.message) == ("", "4")
    assert bash("set -e\nif false; then :; fi; false || echo on\nfalse\necho late").stdout == "on\n"
    assert bash("false; echo on").stdout == "on\n"
    result = bash('greet "${map[a]}"; cat <<END\n$PWD\nEND')
    assert (result.stdout, result.stderr, result.error) == ("hi é \\n!\n/tmp\n", "", None)


def test_bash_is_interrupted_at_any_depth(bash):
    bash("kept=1; spin() { while :; do :; done; }")
    for endless in ("for each in 1 2; do sleep 60; done; echo late", "while :; do spin; done; echo late"):
        result = bash(endless, timeout=0.2)
        assert (result.ended, result.stdout, result.state_lost) == ("time", "", False)
    assert bash("echo $kept").stdout == "1\n"


def test_a_shell_that_exits_is_replaced(bash):
    result = bash("kept=1; exit 7")
    assert (result.ended, result.state_lost, result.error.message) == ("crashed", True, "the interpreter exited with 7")
    assert bash("echo ${kept:-gone}").stdout == "gone\n"


def test_javascript_keeps_its_state_and_takes_await_and_imports(js):
    assert js("const n = 1; class A {}").error is None
    assert js("const n = await Promise.resolve(21); class A {}; n * 2").value == "42"
    js("require('fs').writeFileSync('own.mjs', 'export default 1; export const two = 2')")
    imports = "import one, {\n two as second } from './own.mjs'\nimport * as os from 'node:os'\n"
    result = js(imports + "export const text = `\nimport x from 'y'`; [one, second, os.EOL, text]")
    assert result.value == "[ 1, 2, '\\n', \"\\nimport x from 'y'\" ]"
    assert js("(await import('./own.mjs')).two + second").value == "4"
    assert js("(async () => [n, 10n, NaN])()").value == "[ 21, 10n, NaN ]"
    result = js("console.log('é'.repeat(100000)); console.error('err')")
    assert (result.stdout, result.stderr, result.value) == ("é" * 100_000 + "\n", "err\n", None)


def test_javascript_errors_leave_the_interpreter_running(js):
    error = js("import 'fs'\nfunction fail() { null.x }\nfail()").error
    assert (error.name, "cell-1:2" in error, "immure" in error) == ("TypeError", True, False)
    assert js("let let").error.name == js("import { nothing } from 'fs'").error.name == "SyntaxError"
    assert js("throw 5").error.message == "5"
    assert js("await Promise.reject(new RangeError('\\ud800'))").error.name == "RangeError"
    result = js("Promise.reject(new Error('unseen')); await new Promise((done) => setTimeout(done, 1)); typeof fail")
    assert (result.value, "unseen" in result.stderr) == ("'function'", True)
    assert js("process.exit(4)").error.message == "the interpreter exited with 4"


def test_javascript_is_interrupted_while_it_runs_or_waits(js):
    js("let kept = 1")
    for endless in ("while (true);", "await new Promise(() => {})", "for (;;) process.stdout.write('')"):
        result = js(endless, timeout=0.2)
        assert (result.ended, result.state_lost) == ("time", False)
    assert js("console.log(kept)").stdout == "1\n"


def test_a_long_javascript_value_is_cut():
    need("node")
    with Sandbox({"limits": {"output": "64K"}}) as box:
        result = box.run_code("'\\0é'.repeat(1e5)", language="js")
    assert (result.truncated, result.value[:6], result.error) == (True, "'\\x00é", None)


def test_typescript():
    node = Path(shutil.which("node", path=BUILD / "node/bin") or need("node")).resolve()
    policy = {"files": {"read": [str(node.parents[1])]}, "env": {"set": {"PATH": f"{node.parent}:{SYSTEM_PATH}"}}}
    with Sandbox(policy) as box:
        if box.run([node, "-e", "require('module').stripTypeScriptTypes.name"]).exit_code:
            with pytest.raises(HostUnsupported, match="TypeScript needs Node 22"):
                box.run_code("1", language="ts")
            return
        box.run_code("import { sep } from 'path'; interface A { n: number }; const a: A = { n: 1 }", language="ts")
        result = box.run_code("const two = <T,>(x: T) => x; sep + (a.n + two(2 as number))", language="ts")
    assert (result.value, result.stderr) == ("'/3'", "")


def test_an_unknown_language_names_those_there_are(box):
    with pytest.raises(HostUnsupported, match=r"cobol.*no such language here, only bash.*python"):
        box.run_code("1", language="cobol")
    with pytest.raises(ValueError, match="is a name"):
        box.run_code("1", language="-c\n")


def test_a_kernel_that_cannot_start_says_why(box):
    spec = {"argv": ["no-such-program", "{connection_file}"], "language": "Mine"}
    box.run(
        "mkdir -p ~/.local/share/jupyter/kernels/k && cat > ~/.local/share/jupyter/kernels/k/kernel.json",
        stdin=json.dumps(spec),
    )
    with pytest.raises(HostUnsupported, match="needs no-such-program"):
        box.run_code("1", language="mine")


def test_each_cell_passes_the_gate_and_is_recorded_with_its_language(tmp_path):
    rule = 'forbid (principal, action == Action::"code.run", resource) when { context.command like "*secret*" };'
    (tmp_path / "rules.cedar").write_text(rule)
    with Sandbox({"rules": [str(tmp_path / "rules.cedar")], "python": {"preload": ["json"]}}) as box:
        assert box.run_code("echo open", language="sh").stdout == "open\n"
        assert box.run_code("1").value == "1"
        with pytest.raises(Denied):
            box.run_code("echo secret", language="bash")
    cells = [line for line in record() if line["operation"] == "code.run"]
    assert [line["language"] for line in cells] == ["bash", "python", "bash"]


@pytest.mark.slow
def test_the_interpreters_behind_every_wall(wall):
    need("node")
    need_r()
    with Sandbox(EMULATED if wall == "microvm" else {"isolation": wall}) as box:
        assert box.run_code("echo $((6 * 7))", language="bash").stdout == "42\n"
        assert box.run_code("6 * 7", language="js").value == "42"
        if wall != "microvm":  # Emulated, R can take longer to start than an interpreter may.
            assert box.run_code("cat(6 * 7)", language="r").stdout == "42"


@pytest.mark.slow
def test_a_jupyter_kernel():
    need_r()
    with Sandbox() as box:

        def r(code, timeout=60):
            return box.run_code(code, language="R", timeout=timeout)

        result = r("x <- 21; cat('out\\n'); message('err'); plot(1:3); x * 2")
        assert (result.stdout, result.stderr.strip(), result.error) == ("out\n", "err", None)
        assert "[1] 42" in [each.text for each in result.results]
        assert [each.png[:4] for each in result.results if each.png] == [b"\x89PNG"]
        assert "boom" in r("stop('boom')").error.message
        assert r("x").results[0].text == "[1] 21"
        assert r("tools::pskill(Sys.getpid(), 9)").ended == "crashed"


@pytest.mark.slow
def test_a_jupyter_kernel_is_interrupted_and_keeps_its_state():
    need_r()
    with Sandbox() as box:
        box.run_code("x <- 21", language="r")
        result = box.run_code("Sys.sleep(60)", language="r", timeout=2)
        assert (result.ended, result.state_lost) == ("time", False)
        assert box.run_code("cat(x)", language="r").stdout == "21"
