import contextlib
import itertools
import os
import shutil
import stat
from pathlib import Path

import pytest
from support import images

from immure import Sandbox
from immure.images.pull import use
from immure.policy.sections.image import ImageName


@pytest.fixture(autouse=True)
def _away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def shell():
    return images.busybox()


@pytest.fixture
def named(tmp_path, shell):
    """Writes an image with a shell, these entries above it and these settings, and gives its name."""
    numbers = itertools.count()

    def write(*entries, **settings):
        image = images.Image(shell, images.layer(*entries), compress=bytes, **settings)
        return image.write(tmp_path / f"layout-{next(numbers)}")

    return write


@pytest.fixture
def sandbox():
    with contextlib.ExitStack() as stack:
        yield lambda image, **sections: stack.enter_context(Sandbox({"image": image, **sections}))


@pytest.fixture
def pull(tmp_path_factory):
    """Gives the root of the image with this name: its only layer, or else a copy of what its layers show."""

    def root_of(name, **options):
        with use(ImageName.read(name, "/"), **options) as image:
            if len(image.root.folders) == 1:
                return Path(image.root.folders[0])
            copy = tmp_path_factory.mktemp("root")
            for path in image.root.walk("/"):
                if image.root.kind(path) == stat.S_IFDIR:
                    os.makedirs(f"{copy}{path}", exist_ok=True)
                else:
                    shutil.copy2(image.root.locate(path), f"{copy}{path}", follow_symlinks=False)
            return copy

    return root_of
