"""`python -m bench [SUITE...]`: install the peers, then measure in a second process that has no network."""

import argparse
import compileall
import importlib
import pkgutil
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import immure
from bench import host, peers, suites

SUITES = sorted(module.name for module in pkgutil.iter_modules(suites.__path__))


def main() -> int:
    options = _parse()
    chosen = [importlib.import_module(f"{suites.__name__}.{name}") for name in options.suites or SUITES]
    if options.isolated_in:
        _measure(chosen, options.isolated_in, options.effort)
        return 0
    for suite in chosen:
        for package in suite.PEERS:
            package.install()
    # An installed package has its bytecode, and a checkout may not.
    compileall.compile_dir(Path(immure.__file__).parent, quiet=1)
    with_ids = [suite for suite in chosen if getattr(suite, "NEEDS_SUBORDINATE_IDS", False)]
    status = _run_apart(with_ids, options.effort)
    host.leave_the_network()
    return _run_apart([suite for suite in chosen if suite not in with_ids], options.effort) or status


def _run_apart(chosen: list[ModuleType], effort: float) -> int:
    if not chosen:
        return 0
    names = [suite.__name__.rpartition(".")[2] for suite in chosen]
    with tempfile.TemporaryDirectory(prefix="immure-bench-") as folder:
        command = [sys.executable, "-m", "bench", *names, f"--effort={effort}", "--isolated-in", folder]
        return host.run_isolated(command, Path(folder))


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description="Measure immure beside its peers.")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; by default, all")
    parser.add_argument("--effort", type=float, default=1.0, help="scale the numbers of rounds; 0.1 is a quick look")
    parser.add_argument("--isolated-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)!r}; choose from {', '.join(SUITES)}")
    if not 0 < options.effort <= 1000:
        parser.error("--effort must be above 0, and at most 1000")
    return options


def _measure(chosen: list[ModuleType], folder: Path, effort: float) -> None:
    sys.path.append(str(peers.PYTHON_PACKAGES))
    print(host.describe(), flush=True)
    for suite in chosen:
        for section in suite.measure(Path(tempfile.mkdtemp(dir=folder)), effort):
            print(f"\n{section}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
