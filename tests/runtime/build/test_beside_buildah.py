"""The same Dockerfiles give the same files, owners, modes and configuration as under buildah."""

import bz2
import gzip
import json
import lzma
import os
import subprocess
import tarfile

import msgspec
import pytest
from support import images, need

from immure.images import pull
from immure.workspace import subordinate_ids

pytestmark = pytest.mark.slow

ARCHIVE = images.layer(
    images.folder("top", uid=7, gid=8, mode=0o750),
    images.file("top/tool", "tool", uid=7, gid=8, mode=0o4755),
    images.entry("top/same", tarfile.LNKTYPE, linkname="top/tool", uid=7, gid=8, mode=0o4755),
    images.symlink("top/link", "/etc/motd"),
    images.file("deep/er/file", "deep"),
)
CONTEXT = {
    "a.txt": "a",
    "b.txt": "b",
    "with space": "space",
    "tree/one": "1",
    "tree/sub/two": "2",
    "tree/sub/skip.log": "ignored",
    "tree/keep.log": "kept",
    "overlay/etc/motd": "replaced",
    "overlay/home/app/note": "note",
    "plain.tar": ARCHIVE,
    "packed.tgz": gzip.compress(ARCHIVE),
    "packed.bz2": bz2.compress(ARCHIVE),
    "packed.xz": lzma.compress(ARCHIVE),
    "text.gz": gzip.compress(b"not an archive"),
    ".dockerignore": "**/*.log\n!tree/keep.log\n",
}
DOCKERFILES = {
    "destinations": """
        COPY a.txt /renamed
        COPY a.txt b.txt /new/folder/
        COPY *.txt /etc/
        COPY a.txt /etc
        COPY ["with space", "/spaced out/"]
        COPY tree /tree
        COPY tree/ tree/sub /merged/
        COPY overlay /
        COPY a.txt /lib/through-a-link
        COPY tree /lib
        COPY link /followed
        WORKDIR /app
        WORKDIR inner
        COPY b.txt .
        COPY b.txt ../up
        COPY . /all
    """,
    "owners and modes": """
        COPY --chown=app:staff tree /owned/by/app
        COPY --chown=12:34 a.txt /made/for/file
        COPY --chown=55 a.txt /number
        COPY --chown=app:app tree /etc
        COPY --chmod=0640 a.txt /mode
        COPY --chmod=4755 --chown=app:app b.txt /set-id
        COPY --chmod=700 tree/ /tmp/
        USER app
        COPY a.txt /still-roots
    """,
    "archives": """
        ADD plain.tar /plain
        ADD packed.tgz /gz/
        ADD packed.bz2 packed.xz /both/
        ADD text.gz /
        ADD tree /added
        COPY packed.tgz /whole
    """,
    "commands": """
        RUN rm /etc/motd /bin/yes && rm -r /usr/lib/old && mkdir /usr/lib/old && echo b > /usr/lib/old/b
        RUN ["touch", "/exec form"]
        RUN mkdir -m 700 /closed /workspace && echo x > /closed/x && chmod 0 /closed/x && chown -R app:staff /closed
        RUN cp /bin/busybox /set-id && chmod 6755 /set-id && ln /set-id /same && ln -s nowhere /dangling && mkfifo /pipe
        RUN echo kept > /tmp/kept && echo '[user]' > /etc/gitconfig && echo more >> /closed/x
        USER app
        RUN id > ~/id && echo $HOME $PWD > /tmp/place && umask > /tmp/umask
        USER 4321:50
        RUN id -u > /tmp/numbers && id -g >> /tmp/numbers
    """,
    "stages": """
        ARG BASE=base
        FROM $BASE AS first
        ENV WHERE=/out
        RUN mkdir -p $WHERE/sub && echo 1 > $WHERE/sub/one && echo 2 > $WHERE/two && chown -R app:staff $WHERE/sub
        RUN ln -s sub/one $WHERE/link && chmod 2750 $WHERE/sub
        FROM base AS unused
        RUN false
        FROM first AS second
        RUN echo $WHERE > /where
        FROM scratch
        COPY --from=first /out /out
        COPY --from=0 /out/t* /out/link /some/
        COPY --from=second --chown=5:6 /where /
        COPY --from=base /etc/motd /motd
        CMD ["/nothing"]
    """,
    "configuration": """
        ARG GIVEN=default OTHER=other
        FROM base
        ARG GIVEN
        ARG LOCAL=${GIVEN}-local
        ENV A=1 B="two words" PATH=/opt:$PATH
        ENV C ${A}${UNSET:-fallback}
        RUN echo "$GIVEN|$OTHER|$LOCAL|$B|$C|$LANG|$USER" > /variables
        SHELL ["/bin/ash", "-ec"]
        RUN echo $0 > /shell
        LABEL one=1 "t w o"=$LOCAL
        EXPOSE 80 53/udp
        STOPSIGNAL SIGINT
        WORKDIR /srv/$A
        USER app:staff
        HEALTHCHECK --interval=5s --timeout=2s --retries=7 CMD test -e /shell
        ENTRYPOINT ["/bin/echo"]
        CMD ["hello"]
        VOLUME /tmp
    """,
}
#: What buildah leaves in an image of its own mounts.
MOUNT_POINTS = {"/dev", "/proc", "/sys", "/run", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf"}
KEYS = ("Env", "User", "WorkingDir", "Cmd", "Entrypoint", "Shell", "Healthcheck", "Labels", "ExposedPorts", "Volumes")


@pytest.fixture
def buildah(tmp_path, base_layout):
    def run(*arguments):
        storage = ["--root", tmp_path / "storage", "--runroot", tmp_path / "run", "--storage-driver", "vfs"]
        variables = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
        command = [need("buildah"), *storage, *arguments]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("tag", run("pull", "--quiet", base_layout).strip(), "docker.io/library/base")
    yield run
    subordinate_ids.remove(str(tmp_path / "storage"))


def files_in(layer):
    with tarfile.open(layer) as archive:
        return {
            f"/{member.name}": (
                member.uid,
                member.gid,
                member.mode & 0o7777,
                archive.extractfile(member).read() if member.isreg() or member.islnk() else member.linkname,
            )
            for member in archive
        }


@pytest.mark.parametrize("text", DOCKERFILES.values(), ids=DOCKERFILES)
def test_an_image_is_the_same_as_buildahs(build, buildah, tmp_path, text):
    build.write(text, CONTEXT)
    (build.folder / "tree/sub").chmod(0o750)
    (build.folder / "tree/one").chmod(0o711)
    (build.folder / "tree/out").symlink_to("/etc/passwd")
    (build.folder / "link").symlink_to("tree/sub/two")
    ours = build(text, args={"GIVEN": "given"})

    options = ["--isolation", "chroot", "--pull-never", "--format", "docker", "--squash", "--identity-label=false"]
    buildah("build", *options, "--build-arg", "GIVEN=given", "-t", "theirs", build.folder)
    buildah("push", "theirs", f"dir:{tmp_path / 'theirs'}")
    manifest = json.loads((tmp_path / "theirs/manifest.json").read_text())
    config, layer = (tmp_path / "theirs" / each["digest"][7:] for each in (manifest["config"], *manifest["layers"]))

    expected = {path: facts for path, facts in files_in(layer).items() if path not in MOUNT_POINTS}
    assert build.files(ours) == expected
    with pull.use(ours.name) as image:
        settings = json.loads(msgspec.json.encode(image.settings))
    theirs = json.loads(config.read_text())["config"]
    if health := settings.get("Healthcheck"):
        settings["Healthcheck"] = {key: value for key, value in health.items() if value}
    for each in (settings, theirs):
        each["Env"] = sorted(each["Env"])
    for key in (*KEYS, "StopSignal"):
        assert (settings.get(key) or None) == (theirs.get(key) or None), key
