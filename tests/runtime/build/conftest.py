import textwrap

import pytest
from support import images

from immure import build_image
from immure.images import built, pull
from immure.policy.sections.image import ImageName


@pytest.fixture(scope="session")
def base_layout(tmp_path_factory):
    extras = images.layer(
        images.folder("tmp", mode=0o1777),
        images.folder("root", mode=0o700),
        images.folder("home/app", uid=1000, gid=1001),
        images.file("usr/lib/old/a", "a"),
        images.symlink("lib", "usr/lib"),
    )
    image = images.Image(images.busybox(), extras, compress=bytes, Env=["PATH=/bin"], Cmd=["sh"])
    # buildah goes by the media types.
    config = {**image.config, "mediaType": "application/vnd.oci.image.config.v1+json"}
    layers = [{**each, "mediaType": "application/vnd.oci.image.layer.v1.tar"} for each in image.layers]
    image.top = image.add({"schemaVersion": 2, "config": config, "layers": layers}, images.MANIFEST)
    return image.write(tmp_path_factory.mktemp("layout"))


class Builds:
    """Builds Dockerfiles that start from `base`, and keeps the last one's log."""

    def __init__(self, folder):
        self.folder, self.log = folder, []
        folder.mkdir()

    def write(self, text, files=None):
        text = textwrap.dedent(text).lstrip()
        start = "" if text.startswith(("FROM", "ARG")) else "FROM base\n"
        for name, content in {"Dockerfile": start + text, **(files or {})}.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)

    def __call__(self, text, files=None, **options):
        self.write(text, files)
        self.log = []
        return build_image(self.folder, log=self.log.append, **options)

    @property
    def cached(self):
        """Whether each step was reused."""
        return [line.endswith("(cached)") for line in self.log if line.startswith("[")]

    @staticmethod
    def files(image):
        """Return the owners, the mode and the content or link of each path in an image."""
        files = {}
        with pull.use(image.name) as found:
            for member, content in built.entries_of(found, "/"):
                facts = (member.uid, member.gid, member.mode, content.read() if content else member.linkname)
                files[member.name] = files[member.linkname] if member.islnk() else facts
        return {path: facts for path, facts in files.items() if path.strip("/")}


@pytest.fixture
def build(base_layout, tmp_path, monkeypatch):
    # A name that is not found here goes to a port of this machine's that nothing can listen on.
    monkeypatch.setenv("IMMURE_REGISTRY_MIRROR", "127.0.0.1:1")
    monkeypatch.chdir(tmp_path)
    with pull.use(ImageName.read(base_layout, "/")) as image:
        built.tag(image, ImageName.read("base", "/"))
    return Builds(tmp_path / "context")
