"""run_code: a Python inside the wall that keeps its state."""

import asyncio
import os
import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PYTHON, SYSTEM_PATH, eventually, record
from support.leaks import require_no_leak
from support.processes import Sleeper

from immure import AsyncSandbox, Denied, HostUnsupported, Sandbox, SandboxGone
from immure.runtime import code

#: It says that it has begun, and then waits.
WAITS = "import time; open('/tmp/begun', 'w').close(); time.sleep(60)"
DEAF = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"
#: Where the interpreter keeps its end of the channel.
CHANNEL = 100


@pytest.fixture(params=["cold", "warm"])
def either(request):
    with Sandbox({"python": {"preload": ["json"] * (request.param == "warm")}}) as box:
        yield box


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(code, "GRACE", 0.3)


def is_clean(box):
    result = box.run_code("[name for name in dir() if not name.startswith('__')]", timeout=20)
    return (result.value, result.stdout, result.error, result.state_lost) == ("[]", "", None, False)


def test_a_cell_gives_its_output_and_its_last_value_and_keeps_its_state(either):
    assert either.run_code("x = 21").value is None
    result = either.run_code(
        "import os, sys\nprint('é', end=''); print('err', file=sys.stderr)\nos.system('echo !')\nx * 2"
    )
    assert (result.value, result.stderr, result.error, result.ended) == ("42", "err\n", None, "exited")
    assert sorted(result.stdout) == sorted("é!\n")
    assert (result.results, result.truncated, result.state_lost) == ((), False, False)


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("", None),
        ("# nothing", None),
        ("None", None),
        ("1 + 1;", None),
        ("'text'", "'text'"),
        ("__name__", "'__main__'"),
        ("import asyncio\nawait asyncio.sleep(0, 3)", "3"),
        ("import sys; sys.stdin.read()", "''"),
        ("def f(x: int): pass\nf.__annotations__", "{'x': <class 'int'>}"),
        ("import multiprocessing\ndef f(x): return x * 2\nmultiprocessing.Pool(2).map(f, [1, 2])", "[2, 4]"),
        ("import os\nos.fork() and os.wait()[1]", "0"),
        ("print('x = 5', file=open('mine.py', 'w'), flush=True)\nimport mine; mine.x", "5"),
        (f"len('{'x' * 3_000_000}')", "3000000"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_cells_behave_as_in_a_notebook(box, code, value):
    result = box.run_code(code, timeout=30)
    assert (result.value, result.error) == (value, None)
    assert box.run_code("7").value == "7"


def test_an_error_has_a_traceback_of_the_cells_alone_and_keeps_the_state(either):
    either.run_code("def divide(x):\n    return x / 0")
    result = either.run_code("print('before')\ndivide(1)")
    assert (result.stdout, result.error.name, result.error.message) == (
        "before\n",
        "ZeroDivisionError",
        "division by zero",
    )
    files = [line.split('"')[1] for line in result.error.traceback.splitlines() if line.startswith("  File")]
    assert files == ["<cell 2>", "<cell 1>"] and "return x / 0" in result.error
    assert pickle.loads(pickle.dumps(result)).error.name == "ZeroDivisionError"


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("def (", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("input()", "EOFError"),
        ("def f(): f()\nf()", "RecursionError"),
        ("class Odd:\n def __repr__(self): raise KeyError\nOdd()", "KeyError"),
        ("class Odd(Exception):\n def __str__(self): raise KeyError\nraise Odd", "Odd"),
        ("raise ValueError('\\udc80')", "ValueError"),
        ("'\udc80'", "UnicodeEncodeError"),
        ("import os, signal, time; os.kill(os.getpid(), signal.SIGINT); raise KeyboardInterrupt", "KeyboardInterrupt"),
    ],
    ids=lambda each: ascii(each)[:20],
)
def test_no_exception_ends_the_interpreter(box, code, name):
    box.run_code("kept = 1")
    result = box.run_code(code, timeout=30)
    assert (result.error.name, result.ended, box.run_code("kept").value) == (name, "exited", "1")
    assert name.encode() in result.error.encode()


@pytest.mark.parametrize(
    ("code", "timeout", "error"),
    [(b"1", None, TypeError), ("1", 0, ValueError), ("1", float("nan"), ValueError)],
)
def test_bad_arguments_raise(box, code, timeout, error):
    with pytest.raises(error):
        box.run_code(code, timeout=timeout)


@pytest.mark.suite("clients")
def test_figures_come_as_png_and_data_frames_as_html(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{SYSTEM_PATH}")
    with Sandbox({"python": {"executable": sys.executable}}) as box:
        frame = box.run_code("import pandas; pandas.DataFrame({'price': [314]})")
        assert "<td>314</td>" in frame.results[0].html and frame.results[0].text == frame.value
        drawn = box.run_code("import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show(); plt.plot([3, 1]);")
        assert [each.png[:4] for each in drawn.results] == [b"\x89PNG"] * 2
        assert len(box.run_code("plt.figure()").results) == 1
        assert box.run_code("1").results == ()


def test_display_adds_each_form_that_a_value_offers(box):
    result = box.run_code("""class Shown:
        def __repr__(self): return "shown"
        def _repr_html_(self): return b"<b>"
        def _repr_png_(self): return b"\\x89PNG", {}
        def _repr_jpeg_(self): return "not base 64"
        def _repr_latex_(self): raise NotImplementedError
display(Shown(), 5)""")
    assert result.results == ({"text/plain": "shown", "text/html": "<b>", "image/png": b"\x89PNG"}, {"text/plain": "5"})


@pytest.mark.parametrize(
    "code",
    [
        WAITS,
        "while True: pass",
        "import asyncio\nawait asyncio.sleep(60)",
        "import subprocess; subprocess.run(['sleep', '60'])",
    ],
    ids=["sleep", "spin", "await", "child"],
)
def test_a_time_out_interrupts_the_cell_and_keeps_the_state(either, code):
    either.run_code("import asyncio, subprocess; kept = 1")
    result = either.run_code(f"print('begun')\n{code}", timeout=0.2)
    assert (result.ended, result.error.name, result.stdout, result.state_lost) == (
        "time",
        "TimeoutError",
        "begun\n",
        False,
    )
    assert "<cell 2>" in result.error.traceback or "await" in code
    assert either.run_code("kept", timeout=20).value == "1"


def test_an_interruption_never_reaches_the_next_cell(box):
    box.run_code("import time")
    for step in range(40):
        assert not box.run_code("time.sleep(0.002)", timeout=0.0001 * (step + 1)).state_lost
        assert box.run_code("time.sleep(0.002)").error is None


@pytest.mark.usefixtures("impatient")
def test_a_cell_that_ignores_the_interruption_is_killed_with_what_it_started(either):
    sleeper = Sleeper()
    either.run_code(f"import os; os.system({sleeper.daemon!r})")
    sleeper.started()
    result = either.run_code(f"{DEAF}; print('deaf'); {WAITS}", timeout=0.3)
    assert (result.ended, result.state_lost, result.stdout) == ("time", True, "deaf\n")
    assert "killed" in result.error.message and is_clean(either)
    eventually(lambda: not sleeper.pids())


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("is_deaf", [False, True], ids=["hears", "deaf"])
def test_cancelling_an_await_stops_its_cell(is_deaf):
    async def main():
        async with AsyncSandbox() as box:
            await box.run_code("kept = 1")
            running = asyncio.ensure_future(box.run_code(f"{DEAF * is_deaf}\n{WAITS}"))
            queued = asyncio.ensure_future(box.run_code("kept = 2"))
            await box.run("until test -e /tmp/begun; do sleep 0.01; done", timeout=20)
            for each in (queued, running):
                each.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await each
            return await box.run_code("kept", timeout=20)

    result = asyncio.run(main())
    assert (result.value, result.state_lost) == ((None, True) if is_deaf else ("1", False))
    ends = [each["ended"] for each in record() if each["operation"] == "code.end"]
    assert ends == ["exited", "stopped", "exited"]


@pytest.mark.parametrize(
    ("code", "how"),
    [("os._exit(3)", "exited with 3"), ("import ctypes; ctypes.string_at(0)", "died of signal 11")],
    ids=["exit", "signal"],
)
def test_a_crash_is_reported_and_the_next_cell_starts_clean(either, code, how):
    result = either.run_code(f"import os; open('kept', 'w').close(); print('last words'); {code}")
    assert (result.ended, result.state_lost, result.stdout) == ("crashed", True, "last words\n")
    assert how in result.error.message and is_clean(either) and either.files.exists("kept")


@pytest.mark.parametrize("preload", [[], ["json"]], ids=["cold", "warm"])
def test_the_memory_limit_is_named_and_the_next_cell_starts_clean(preload):
    with Sandbox({"limits": {"memory": "96M"}, "python": {"preload": preload}}) as box:
        assert box.run_code("len(b'x' * (16 << 20))").value == str(16 << 20)
        result = box.run_code("import time; hog = b'x' * (400 << 20); time.sleep(20)")
        assert (result.ended, result.state_lost) == ("memory", True) and is_clean(box)


def test_an_end_between_cells_is_told_by_the_next(box):
    pid = box.run_code("import os; os.getpid()").value
    box.run(f"kill -9 {pid}; while test -e /proc/{pid}; do sleep 0.01; done", timeout=20)
    result = box.run_code("'os' in dir()")
    assert (result.value, result.state_lost, result.ended) == ("False", True, "exited")


def test_a_cell_says_that_its_sandbox_was_closed(box):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(box.run_code, WAITS)
        eventually(lambda: box.files.exists("/tmp/begun"))
        box.close()
        assert running.result(20).ended == "stopped"
    with pytest.raises(SandboxGone):
        box.run_code("1")


def test_a_cell_ends_at_the_time_limit_of_its_task():
    with Sandbox({"limits": {"time": "1.5s"}}) as box:
        result = box.run_code(WAITS)
        assert (result.ended, result.error.name, result.state_lost) == ("time", "TimeoutError", True)


def test_output_and_replies_are_cut_at_the_limit_and_the_state_is_kept():
    with Sandbox({"limits": {"output": "64K"}}) as box:
        limit = len(box.run("yes | head -c 1M").stdout)
        assert not box.run_code("kept = 1; print('x' * 1000); 'x' * 1000").truncated
        printed = box.run_code("print('start', 'x' * 5_000_000, 'end'); 5")
        assert (len(printed.stdout), printed.value, printed.truncated) == (limit, "5", True)
        assert printed.stdout.startswith("start x") and printed.stdout.endswith("x end\n")
        valued = box.run_code("'\\U0001f600' * 1_000_000")
        assert valued.truncated and 100 < len(valued.value) < limit
        assert valued.value[0] == valued.value[-1] == "'" and "bytes left out" in valued.value
        raised = box.run_code("raise ValueError('start' + '\\0' * 1_000_000)")
        assert raised.truncated and raised.error.message.startswith("start")
        shown = box.run_code("display(1, 'x' * 1_000_000, 2)")
        assert shown.truncated and [each.text for each in shown.results] == ["1", "2"]
        many = box.run_code("display(*range(100_000))", timeout=20)
        assert (many.ended, many.truncated, len(many.results)) == ("exited", True, 1000)
        assert box.run_code("kept").value == "1"


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize(
    "said",
    [
        r"b'nonsense\n'",
        r"b'\xff\n'",
        r"b'{}\n{}\n'",
        r"b'{\"value\": 5}\n'",
        r"b'{\"ended\": \"exited\"}\n'",
        r"b'{\"value\": \"\\ud800\"}\n'",
        r"b'{\"results\": ' + b'[' * 50_000 + b'\n'",
        r"b'x' * (1 << 20)",
        f"os.close({CHANNEL})",
    ],
)
def test_an_interpreter_that_garbles_the_channel_is_replaced(said):
    with Sandbox({"limits": {"output": "64K"}}) as box:
        result = box.run_code(f"import os\nif data := {said}: os.write({CHANNEL}, data)\n{WAITS}", timeout=20)
        assert (result.ended, result.state_lost) == ("crashed", True) and is_clean(box)


def test_a_forged_reply_is_only_the_workloads_word(box):
    forged = box.run_code(f"""import os; os.write({CHANNEL}, b'{{"value": "forged"}}\\n'); {WAITS}""")
    assert (forged.value, forged.ended) == ("forged", "exited")


def test_a_reply_cannot_swell_in_the_supervisor(box):
    box.run_code("import os")
    tracemalloc.start()
    try:
        line = "b'{\"results\": [' + b'{},' * 1_000_000 + b'{}]}\\n'"
        assert box.run_code(f"os.write({CHANNEL}, {line}); {WAITS}", timeout=20).ended == "crashed"
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_cells_from_threads_and_coroutines_take_turns(box):
    cell = "import time; seen = count; time.sleep(0.001); count = seen + 1; print({0}); {0}".format
    box.run_code("count = 0")
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(box.run_code, map(cell, range(40))))
    assert box.run_code("count").value == "40"

    async def main():
        async with AsyncSandbox() as other:
            await other.run_code("count = 0")
            return await asyncio.gather(*map(other.run_code, map(cell, range(40))))

    for found in (results, asyncio.run(main())):
        assert [(each.value, each.stdout) for each in found] == [(str(n), f"{n}\n") for n in range(40)]


def test_a_python_with_nothing_installed_will_do_even_in_the_workspace():
    with Sandbox({"python": {"executable": ".venv/bin/python"}}) as own:
        with pytest.raises(HostUnsupported, match=r"cannot start \.venv/bin/python") as refusal:
            own.run_code("1")
        assert "executable" in refusal.value.fix
        own.run([PYTHON, "-m", "venv", "--without-pip", ".venv"])
        assert own.run_code("import sys; sys.prefix").value == "'/workspace/.venv'"
        assert own.run_code("import immure").error.name == "ModuleNotFoundError"


def test_files_in_the_workspace_do_not_stand_in_for_the_interpreters_own_modules(box):
    for name in ("json", "ast", "select", "traceback"):
        box.files.write(f"{name}.py", "raise SystemExit")
    assert box.run_code("1 / 0").error.name == "ZeroDivisionError"
    assert box.run(["python3", "-c", "import json; print(1)"]).text == ""


def test_a_cell_is_told_what_the_gate_denied(box):
    result = box.run_code("import socket; socket.getaddrinfo('out.test', 80)")
    assert {denial.rule for denial in result.denials} == {"network.unlisted"}
    assert box.run_code("1").denials == ()


def test_each_cell_passes_the_gate_and_is_recorded(tmp_path):
    rule = 'forbid(principal, action == Action::"code.run", resource) when { context.command like "*forbidden*" };'
    (tmp_path / "rules.cedar").write_text(rule)
    with Sandbox({"rules": [str(tmp_path / "rules.cedar")]}) as box:
        with pytest.raises(Denied):
            box.run_code("x = 'forbidden'")
        assert box.run_code("x").error.name == "NameError"
    lines = [each for each in record() if each["operation"].startswith("code.")]
    assert [(each["operation"], each["resource"], each.get("decision") or each["raised"]) for each in lines] == [
        ("code.run", "x = 'forbidden'", "deny"),
        ("code.run", "x", "allow"),
        ("code.end", "x", "NameError"),
    ]


def test_cells_time_outs_and_crashes_leak_nothing(either):
    def work():
        assert [either.run_code("1").value for _ in range(20)] == ["1"] * 20
        assert either.run_code(WAITS, timeout=0.01).ended == "time"
        assert either.run_code("import os; os._exit(1)").ended == "crashed"

    require_no_leak(work)
