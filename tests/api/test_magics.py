"""Cells that were written for Jupyter: indentation, shell lines, magics and `IPython.display`."""

import pytest
from support import PYTHON

from immure import Sandbox

pytestmark = pytest.mark.suite("system")


@pytest.fixture(scope="module")
def shared(module_home):
    with Sandbox({"python": {"executable": ".venv/bin/python"}}) as box:
        assert box.run([PYTHON, "-m", "venv", "--without-pip", ".venv"]).exit_code == 0
        yield box


@pytest.fixture
def run(shared):
    """Runs a cell that must not raise, on a Python with nothing installed."""

    def run(code):
        result = shared.run_code(code, timeout=60)
        assert result.error is None, result.error
        return result

    run("%reset -f\n%cd /workspace")
    return run


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("\n    x = 2\n\n    if x:\n        x += 1\n    x\n    ", 3),
        ("# note\n\tx = 1\r\n\tx", 1),
        ("    '''a\n      b\n    c'''", "a\n  b\nc"),
        ("    s = '''a\n      b\nc'''\n    s", "a\n      b\nc"),
        ("s = '''a\n    b\n!c\n%d'''\n!true\ns", "a\n    b\n!c\n%d"),
        ("  x = (7\n  % 4\n  != 1)\n  !echo \"it's (\" # '''\n  x", True),
        ("n = 4\nx = 7 \\\n%n\n%pwd\nx", 3),
        ("def f(n):\n    out = !echo {n + 1} $n\n    return out\nf(1)", ["2 1"]),
        ("a, b = !printf 'x\\ny'\nb", "y"),
        ("d = {}\nd['k'] = !echo a; echo b\nd['k'].s", "a b"),
        ("!exit 3\n_exit_code", 3),
        ("!echo a=b >f\n!!cat f", ["a=b"]),
        ("%cd /tmp\n%cd -\nhere = %pwd\nhere", "/workspace"),
        ("%env A=b c\n%env A", "b c"),
        ("x = %time {1: 2}\nx", {1: 2}),
        ("    %%time\n    import asyncio\n    y = await asyncio.sleep(0, 5)\n    y", 5),
        ("seen = []\nt = %timeit -n 3 -r2 -qo seen.append(1)\nlen(seen), t.loops", (6, 3)),
        ("b, a, _c = 1, '', 2\n%who_ls", ["a", "b"]),
        ("a = 1\n%reset -f\n'a' in dir()", False),
        ("%matplotlib inline\n%config InlineBackend.figure_format = 'retina'", None),
    ],
)
def test_a_cell_has_the_value_that_a_notebook_gives(run, code, value):
    assert run(code).value == (None if value is None else repr(value))


@pytest.mark.parametrize(
    ("code", "printed"),
    [
        ("print('a', end='')\n!echo b", "ab\n"),
        ("!touch listed\n%ls list*", "listed\n"),
        ("%time 1", "Wall time: "),
        ("%%timeit -n1 -r1 x = 'ran'\nprint(x)", "ran\n"),
        ("%timeit -n 2 1", "of 7 runs, 2 loops each"),
        ("one = 1\n%who", "one\n"),
        ("one = 1\n%whos", " int "),
        ("  %%bash\n  cat <<E\n  text\n  E", "text\n"),
        ("%cd /tmp", "/tmp\n"),
        ("%%writefile new.txt\na", "Writing new.txt\n"),
        ("\ufeff!echo a", "a\n"),
        ("len?", "Return the number of items"),
    ],
)
def test_a_magic_prints(run, code, printed):
    assert printed in run(code).stdout


@pytest.mark.parametrize(
    ("code", "name", "text"),
    [
        ("%prun 1", "UsageError", "%pip install ipython"),
        ("%history", "UsageError", "needs an interactive IPython session"),
        ("%%time x = 1\nx", "UsageError", "no statement"),
        ("%%bash\nexit 4", "CalledProcessError", "status 4"),
        ("\n  !true\n  1 / 0", "ZeroDivisionError", "line 3"),
        ("!true\ndef (", "SyntaxError", "line 2"),
        ("x = 1\n    y = 2", "IndentationError", "line 2"),
        ("%%capture\n1 / 0", "ZeroDivisionError", "1 / 0"),
        ("import IPython", "ModuleNotFoundError", "IPython"),
    ],
)
def test_a_mistake_is_named(shared, code, name, text):
    error = shared.run_code(code).error
    assert (error.name, text in error, "During handling" in error) == (name, True, False)
    assert shared.run_code("print(1)").stdout == "1\n"


@pytest.mark.parametrize(
    ("code", "line"),
    [("x = 1\r\n%cd nowhere", "%cd nowhere"), ("  x = %time 1 / 0", "x = %time 1 / 0"), ("\n%%sh\nfalse", "%%sh")],
)
def test_a_traceback_shows_a_magic_as_it_was_typed(shared, code, line):
    lines = [each.strip() for each in shared.run_code(code).error.splitlines()]
    assert (lines[2], "^" in lines[3]) == (line, False)


def test_a_setting_that_has_no_effect_says_so(run):
    assert run("%matplotlib inline").stderr == ""
    for line in ("%matplotlib qt", "%config InlineBackend.figure_format = 'svg'", "%precision 2"):
        assert run(line).stderr == f"immure: `{line}` has no effect here\n"


def test_capture_keeps_output_and_results_for_later(run):
    quiet = run("%%capture kept\nprint('a')\n!echo b; echo c >&2\ndisplay(1)")
    assert (quiet.stdout, quiet.stderr, quiet.results) == ("", "", ())
    later = run("kept.show(); display(len(kept.outputs))")
    assert (later.stdout, later.stderr, later.results[0].text) == ("a\nb\n", "c\n", "1")


def test_run_gives_a_script_its_arguments_and_takes_its_variables(run):
    run("%%writefile script.py\nimport sys\ngiven = sys.argv[1:], __name__")
    run("%%writefile -a script.py\nsys.exit(0)")
    assert run("n = 2\n%run script.py -x {n}\ngiven, sys.argv").value == "((['-x', '2'], '__main__'), [''])"


def test_autoreload_changes_functions_and_objects_that_a_cell_holds(run, shared):
    source = "def f(): return {0}\nclass C:\n    def m(self): return {0}".format
    shared.files.write("changing.py", source(1))
    run("%load_ext autoreload\n%autoreload 2\nfrom changing import f, C\nc = C()")
    for number in (22, 333):
        shared.files.write("changing.py", source(number))
        assert run("f(), c.m()").value == repr((number, number))
    run("%autoreload 0")
    shared.files.write("changing.py", source(4))
    assert run("f()").value == "333"


DISPLAYS = """from IPython.display import HTML, JSON, display
display(HTML("<b>"), JSON({"a": 1}))
display({"text/latex": "x", "application/x-own": [1]}, raw=True)"""


def require_displays(result):
    html, data, raw = result.results
    assert (html.html, data["application/json"], result.stdout) == ("<b>", '{"a": 1}', "")
    assert raw == {"text/plain": "", "text/latex": "x", "application/x-extra+json": '{"application/x-own": [1]}'}


def test_ipythons_display_needs_no_ipython(run):
    require_displays(run(DISPLAYS))


@pytest.mark.slow
@pytest.mark.suite("clients")
def test_an_installed_ipython_displays_and_runs_the_other_magics():
    pytest.importorskip("IPython")
    with Sandbox() as box:
        assert box.run_code("x = 3\n%time x\nimport sys; 'IPython' in sys.modules").value == "False"
        require_displays(box.run_code(DISPLAYS))
        profiled = box.run_code("%%prun\ny = x * 2")
        assert (profiled.error, "function calls" in profiled.stdout) == (None, True)
        assert box.run_code("%xdel x\ny, 'x' in dir(), 'In' in dir()").value == "(6, False, False)"
        assert box.run_code("%nonsense").error.name == "UsageError"
        require_displays(box.run_code(DISPLAYS))
