"""Count the Dockerfiles in some folders that immure accepts, and list the rest by cause.

    python -m bench.corpus FOLDER...

Each file is parsed and planned, as if its base images set no variables. Nothing is pulled or run.
"""

import argparse
import collections
import re
from pathlib import Path

from immure.errors import ImmureError
from immure.images.dockerfile.planning import plan_file
from immure.images.formats import Settings

#: For each kind of file, the pattern of its names and a function that raises `ImmureError` if it is refused.
KINDS = {
    "Dockerfiles": (
        r"(?i)(.*\.)?dockerfile([._-](?!.*(dockerignore|\.py)$).*)?",
        lambda path: plan_file(path, lambda _: Settings()),
    ),
}


def report(folder, kind):
    pattern, accept = KINDS[kind]
    files = [path for path in sorted(folder.rglob("*")) if re.fullmatch(pattern, path.name) and path.is_file()]
    refused = collections.defaultdict(list)
    for path in files:
        try:
            accept(str(path))
        except ImmureError as error:
            cause = re.sub(r"^(line \d+: )", "", error.message.removeprefix(f"{path}: "))
            refused[cause].append(path.relative_to(folder))
    accepted = len(files) - sum(map(len, refused.values()))
    print(
        f"{folder}: {accepted} of {len(files)} {kind} accepted" + (f" ({accepted / len(files):.1%})" if files else "")
    )
    for cause, paths in sorted(refused.items(), key=lambda item: -len(item[1])):
        print(f"  {len(paths)}: {cause}")
        for path in paths:
            print(f"      {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    for folder in parser.parse_args().folders:
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")
        for kind in KINDS:
            report(folder, kind)


if __name__ == "__main__":
    main()
