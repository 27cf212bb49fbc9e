"""The guest's kernel, from made-up packages in a signed apt repository on loopback."""

import gzip
import hashlib
import json
import lzma
import os
import pwd
import struct
import subprocess
import sys
import tempfile
import threading
import time
from email.utils import formatdate
from pathlib import Path

import pytest
from support import IMMURE, immure, need
from support.images import file, hard_link, layer, symlink
from support.leaks import no_descriptor_free
from support.servers import Http

from immure import HostUnsupported, ImmureError
from immure.images import kernel
from immure.images.progress import Progress
from immure.images.streams import zstd

QUIET = Progress("guest", lambda: None)
COMPRESSORS = {"": bytes, ".xz": lzma.compress, ".gz": gzip.compress, ".zst": zstd.compress}
MODULES = {
    "drivers/virtio": [],
    "drivers/virtio_ring": [],
    "drivers/virtio_mmio": ["depends=virtio,virtio_ring"],
    "drivers/virtio_console": ["depends=virtio_ring,virtio"],
    "fs/fuse": ["depends="],
    "net/nf_tables": ["depends=libcrc32c"],
    "net/nft_tproxy": ["depends=nf_tables,nf-defrag"],
    "net/nf-defrag": [],
    "lib/libcrc32c": ["softdep=pre: crc32c"],
    "arch/x86/crc32c-intel": ["alias=crc32c"],
    "crypto/crc32c_generic": ["alias=crc32c"],
    "sound/unused": [],
}
REQUIRED = ["virtio", "virtio_ring", "virtio_mmio", "virtio_console", "fuse"]
LOADED = [*REQUIRED, "crc32c_generic", "libcrc32c", "nf_tables", "nf_defrag", "nft_tproxy"]


def module(facts):
    """An ELF file with a table of section names and a .modinfo."""
    names, info = b"\0.shstrtab\0.modinfo\0", "\0".join([*facts, ""]).encode()
    rows = [(0, 0, 0), (1, 64, len(names)), (11, 64 + len(names), len(info))]
    header = struct.pack("<40sQ10xHHH", b"\x7fELF\x02\x01", 64 + len(names) + len(info), 64, len(rows), 1)
    return header + names + info + b"".join(struct.pack("<I20xQQ24x", *row) for row in rows)


def image(release):
    return bytes(0x202) + b"HdrS" + release.encode()


def files(release="6.1.0-9", *, without=(), built_in=(), suffix="", lib="lib", modules=MODULES):
    top = f"{lib}/modules/{release}"
    return {
        f"boot/vmlinuz-{release}": image(release),
        f"{top}/modules.builtin": "".join(f"kernel/{name}.ko\n" for name in built_in).encode(),
        **{
            f"{top}/kernel/{name}.ko{suffix}": COMPRESSORS[suffix](module(facts))
            for name, facts in modules.items()
            if name not in (*without, *built_in)
        },
    }


def write(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return str(root)


def names(ready):
    return [Path(path).stem for path in ready.modules]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, timeout=60, **options).stdout


def deb(control, contents, compressor="xz"):
    with tempfile.TemporaryDirectory() as folder:
        root = write(Path(folder, "root"), {"DEBIAN/control": control.encode(), **contents})
        os.chmod(f"{root}/DEBIAN", 0o755)
        run(need("dpkg-deb"), f"-Z{compressor}", "--build", root, f"{folder}/built.deb")
        return Path(folder, "built.deb").read_bytes()


def control(name, version="1", depends=""):
    fields = {"Package": name, "Version": version, "Architecture": "all", "Depends": depends}
    fields |= {"Maintainer": "Test <test@example.com>", "Description": "x"}
    return "".join(f"{key}: {value}\n" for key, value in fields.items() if value)


def snapshot(*folders):
    paths = [path for folder in folders for path in (Path(folder), *Path(folder).rglob("*"))]
    return {path: (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


@pytest.fixture
def prepare(tmp_path):
    return lambda contents: kernel.from_folder(write(Path(tempfile.mkdtemp(dir=tmp_path)), contents), QUIET)


@pytest.fixture(scope="module")
def gpg():
    """Runs gpg with two keys: one for the archive, and a stranger's."""
    with tempfile.TemporaryDirectory() as folder:
        command = [need("gpg"), "--homedir", folder, "--batch", "--passphrase", ""]
        try:
            for name in ("archive", "stranger"):
                run(*command, "--quick-generate-key", f"{name}@example.com", "ed25519", "sign", "never")
            yield lambda *words, **options: run(*command, *words, **options)
        finally:
            run(need("gpgconf"), "--homedir", folder, "--kill", "gpg-agent")


class Host:
    """A host's apt, whose settings and state are all in `root`, and the repository that is its one source."""

    def __init__(self, root, gpg):
        self.root, self._gpg, self.served = root, gpg, {}
        self.server = Http(lambda request: self.served.get(request.target.rpartition("/")[2]) or (404, {}, b""))
        source = f"deb [signed-by={root}/etc/archive.gpg] {self.server.url('127.0.0.1')} ./\n"
        places = {"Etc": "etc", "State": "var", "State::lists": "var/lists", "State::status": "var/status"}
        places |= {"Cache": "var", "Cache::pkgcache": "var/pkgcache.bin", "Log": "var"}
        hooks = ("Pre-Invoke", "Post-Invoke", "Post-Invoke-Success")
        settings = {
            "apt.conf": "".join(f'Dir::{key} "{root}/{path}";\n' for key, path in places.items()),
            "etc/sources.list": source,
            "etc/apt.conf.d/hooks": "".join(f'APT::Update::{hook} {{"touch {root}/var/{hook}";}};\n' for hook in hooks),
            "var/status": "",
        }
        write(root, {name: content.encode() for name, content in settings.items()})
        write(root, {"etc/archive.gpg": gpg("--export", "archive@example.com")})
        for name in ("etc/preferences.d", "etc/sources.list.d", "var/lists"):
            (root / name).mkdir()

    def publish(self, *packages, signer="archive"):
        """Each package is its control file and its files."""
        index = ""
        for number, (fields, contents) in enumerate(packages):
            self.served[f"{number}.deb"] = built = deb(fields, contents)
            index += f"{fields}Filename: {number}.deb\nSize: {len(built)}\n"
            index += f"SHA256: {hashlib.sha256(built).hexdigest()}\n\n"
        self.served["Packages"] = index.encode()
        digest = hashlib.sha256(index.encode()).hexdigest()
        release = f"Date: {formatdate(usegmt=True)}\nSHA256:\n {digest} {len(index)} Packages\n".encode()
        self.served["InRelease"] = self._gpg("-u", f"{signer}@example.com", "--clearsign", input=release)

    def publish_debian(self, release="6.1.0-9", version="1", contents=None, **options):
        self.publish(
            (control("linux-image-cloud-amd64", version, f"linux-image-{release} (= {version})"), {}),
            (control(f"linux-image-{release}", version, "kmod, linux-base (>= 4)"), contents or files(release)),
            **options,
        )

    def downloads(self):
        return sum(request.target.endswith(".deb") for request in self.server.requests)


@pytest.fixture
def host(gpg, monkeypatch):
    need("apt-get")
    if os.uname().machine != "x86_64":
        pytest.skip("needs x86_64")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)  # apt reads the keyring as another user.
        (temporary := Path(folder, "tmp")).mkdir()
        temporary.chmod(0o1777)
        monkeypatch.setenv("TMPDIR", str(temporary))
        monkeypatch.setenv("APT_CONFIG", f"{folder}/apt.conf")
        made = Host(Path(folder), gpg)
        with made.server:
            made.publish_debian()
            yield made


def guest(*arguments):
    done = immure("image", "guest", "--json", *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refusal(*arguments):
    """It also checks that nothing was lost or left."""
    before = kernel.current()
    done = immure("image", "guest", *arguments)
    assert done.returncode and not done.stdout and "fix: " in done.stderr and "Traceback" not in done.stderr
    assert kernel.current() == before
    assert not Path(kernel.folder(), "unpacked").exists()
    return done.stderr


def test_one_command_prepares_debians_kernel(host):
    assert kernel.current() is None
    done = immure("image", "guest")
    ready = kernel.current()
    assert done.stdout == f"{ready.digest}\n"
    assert "downloading linux-image-6.1.0-9 1" in done.stderr
    assert (ready.release, ready.origin, names(ready)) == ("6.1.0-9", "linux-image-6.1.0-9 1", LOADED)
    assert Path(ready.image).read_bytes() == image("6.1.0-9")
    kept = {str(path) for path in Path(kernel.folder()).rglob("*") if path.is_file()}
    assert kept == {ready.image, *ready.modules, f"{kernel.folder()}/kernel.json", f"{kernel.folder()}/kernel.lock"}


def test_ubuntus_image_and_modules_are_two_packages(host):
    modules = files(release := "6.8.0-31-generic", suffix=".zst", built_in=["fs/fuse", "drivers/virtio_console"])
    boot = {f"boot/vmlinuz-{release}": modules.pop(f"boot/vmlinuz-{release}")}
    host.publish(
        (control("linux-image-virtual", "7", f"linux-image-{release}"), {}),
        (control(f"linux-image-{release}", "2", f"kmod, linux-base (>= 4.5), linux-modules-{release}"), boot),
        (control(f"linux-modules-{release}", "2", f"linux-image-{release} | linux-image-unsigned-{release}"), modules),
    )
    assert guest()["origin"] == f"linux-image-{release} 2, linux-modules-{release} 2"
    assert names(kernel.current()) == [name for name in LOADED if name not in ("fuse", "virtio_console")]


def test_the_hosts_apt_is_left_as_it_was(host):
    before = snapshot(host.root / "etc", host.root / "var")
    guest()
    assert snapshot(host.root / "etc", host.root / "var") == before
    assert not os.listdir(host.root / "tmp")
    run("apt-get", "update")  # The control: by itself, apt does run these hooks and write these lists.
    assert len(list(host.root.glob("var/P*-Invoke*"))) == 3
    assert list(host.root.glob("var/lists/*Packages*"))


def test_an_ordinary_user_prepares_it(host, monkeypatch):
    # Imported beforehand, because a Python under root's home is closed to other users.
    program = """if True:
        import os, sys
        from immure.images import apt, kernel, kernel_files, kernel_modules, progress
        if not os.geteuid():
            os.setgroups([]), os.setgid(int(sys.argv[2])), os.setuid(int(sys.argv[1]))
        kernel.from_packages(progress.Progress("guest", lambda: None))"""
    nobody = pwd.getpwnam("nobody")
    monkeypatch.setenv("IMMURE_HOME", str(host.root / "tmp/state"))
    run(sys.executable, "-c", program, nobody.pw_uid, nobody.pw_gid, cwd="/")
    assert names(kernel.current()) == LOADED
    assert os.stat(kernel.current().image).st_uid == (os.geteuid() or nobody.pw_uid)


def test_only_a_new_version_is_downloaded(host):
    first = guest()
    assert (guest(), host.downloads()) == (first, 1)
    host.publish_debian("6.1.0-10", "2")
    assert (guest()["release"], host.downloads()) == ("6.1.0-10", 2)


def test_concurrent_runs_download_once(host):
    runs = [subprocess.Popen([*IMMURE, "image", "guest"], stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert [each.communicate(timeout=120)[0] for each in runs] == [f"{kernel.current().digest}\n"] * 3
    assert host.downloads() == 1


def test_a_tampered_package_is_refused(host, prepare):
    prepare(files("5.0"))
    genuine = host.served["1.deb"]
    # In a date that nothing reads, so that only the signed hash can tell.
    host.served["1.deb"] = genuine[:24] + b"9" + genuine[25:]
    assert "Hash Sum mismatch" in refusal()
    host.served["1.deb"] = genuine
    assert guest()["release"] == "6.1.0-9"


def test_a_list_that_the_keyring_does_not_vouch_for_is_refused(host):
    lax = b'Acquire::AllowInsecureRepositories "true";\nAPT::Get::AllowUnauthenticated "true";\n'
    write(host.root, {"etc/apt.conf.d/lax": lax})
    host.publish_debian(signer="stranger")
    assert "is not signed" in refusal()
    assert not host.downloads()


def test_a_source_that_is_down_is_not_passed_over(host):
    with Http(lambda _: (503, {}, b"")) as down:
        line = f"deb {down.url('127.0.0.1')} ./\n".encode()
        write(host.root, {"etc/sources.list.d/security.list": line, "etc/apt.conf.d/once": b"Acquire::Retries 0;"})
        assert "503" in refusal()


def test_sources_without_a_kernel_name_the_way_out(host):
    host.publish((control("other"), {}))
    assert "offer no kernel" in (said := refusal()) and "--from" in said


def test_a_download_can_be_interrupted(host):
    answer, ended = host.server.answer, threading.Event()
    host.server.answer = lambda request: (request.target.endswith(".deb") and ended.wait(60), answer(request))[1]

    def tick():
        if host.downloads():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        kernel.from_packages(Progress("guest", tick))
    ended.set()
    assert kernel.current() is None
    assert guest()["release"] == "6.1.0-9"


def test_an_apt_that_was_planted_on_path_is_not_run(host, tmp_path, monkeypatch):
    for name in ("apt-get", "apt-cache", "apt-config", "gpgv"):
        (tmp_path / name).write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert guest()["release"] == "6.1.0-9"
    assert not (tmp_path / "ran").exists()


def test_a_host_without_apt_is_told_of_from(monkeypatch):
    monkeypatch.setattr("immure.system_programs._FOLDERS", ())
    with pytest.raises(HostUnsupported, match="--from"):
        kernel.from_packages(QUIET)


def test_another_processor_is_told_of_from(host, monkeypatch):
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "host", "6.1", "1", "aarch64")))
    with pytest.raises(HostUnsupported, match=r"(?s)not aarch64.*--from"):
        kernel.from_packages(QUIET)


@pytest.mark.parametrize("damage", ["description", "path", "missing file", "changed file"])
def test_the_command_repairs_damage(host, damage):
    first, description = guest(), Path(kernel.folder(), "kernel.json")
    {
        "description": lambda: description.write_text("{"),
        "path": lambda: description.write_text(description.read_text().replace("fuse.ko", "../../kernel.lock")),
        "missing file": lambda: os.unlink(first["modules"][0]),
        "changed file": lambda: Path(first["image"]).write_text("other"),
    }[damage]()
    if damage != "changed file":
        with pytest.raises(ImmureError, match=r"(?s)damaged.*`immure image guest`"):
            kernel.current()
    assert guest() == first
    assert Path(kernel.current().image).read_bytes() == image("6.1.0-9")


def test_a_shortage_of_descriptors_is_not_called_damage(host):
    guest()
    with pytest.raises(HostUnsupported, match="too many open files"), no_descriptor_free():
        kernel.current()
    assert kernel.current()


@pytest.mark.parametrize("compressor", ["xz", "gzip", "zstd", "none"])
def test_a_package_gives_the_same_kernel_as_its_folder(tmp_path, prepare, compressor):
    contents = files() | {"usr/share/doc/large": bytes(2 << 20)}
    (package := tmp_path / "kernel.deb").write_bytes(deb(control("linux"), contents, compressor))
    ready = guest("--from", "kernel.deb")
    assert (ready["origin"], ready["digest"]) == (str(package), prepare(contents).digest)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_modules_are_kept_uncompressed(prepare, suffix):
    ready = prepare(files(suffix=suffix, lib="usr/lib"))
    assert names(ready) == LOADED
    assert Path(ready.modules[2]).read_bytes() == module(MODULES["drivers/virtio_mmio"])


def test_the_digest_covers_the_image_and_the_modules_that_are_kept(prepare):
    def digest(**changes):
        return prepare(files(modules=MODULES | changes)).digest

    assert digest() == digest(**{"sound/unused": ["a=b"]})
    assert len({digest(), digest(**{"fs/fuse": ["a=b"]}), prepare(files("7.0")).digest}) == 3


def test_the_newest_whole_release_is_taken(prepare):
    removed = {name: content for name, content in files("6.2.0-1").items() if not name.startswith("boot")}
    assert prepare(files("6.1.0-9") | files("6.1.0-10") | files("5.19.0-30") | removed).release == "6.1.0-10"


@pytest.mark.parametrize(
    ("changes", "providers"),
    [({"built_in": ["crypto/crc32c_generic"]}, []), ({"without": ["crypto/crc32c_generic"]}, ["crc32c_intel"])],
)
def test_a_soft_dependency_is_met_by_whatever_provides_it(prepare, changes, providers):
    assert [name for name in names(prepare(files(**changes))) if name.startswith("crc32c")] == providers


def test_a_wanted_module_that_cannot_load_is_left_out_with_its_dependencies(prepare, capsys):
    needy = MODULES | {"net/nf_tables": ["depends=libcrc32c,absent"]}
    assert names(prepare(files(modules=needy))) == REQUIRED
    assert "going without nf_tables" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["fs/fuse", "drivers/virtio_ring"])
def test_a_missing_required_module_is_named(host, name):
    guest()
    host.publish_debian(version="2", contents=files(without=[name]))
    assert f"lacks the module {Path(name).name}," in refusal()


def test_bad_sources_are_refused_and_lose_nothing(tmp_path, prepare):
    prepare(files())
    whole, fuse = deb(control("linux"), files()), "lib/modules/6.1.0-9/kernel/fs/fuse.ko"
    write(tmp_path, {"text": b"hello", "short": whole[:-40], "bent": whole[:-200] + bytes(50) + whole[-150:]})
    write(tmp_path, {"other": deb(control("other"), {})})
    write(tmp_path / "no-image", files() | {"boot/vmlinuz-6.1.0-9": b"hello"})
    write(tmp_path / "no-module", files() | {fuse: module([])[:70]})
    write(tmp_path / "bad-xz", files(suffix=".xz") | {f"{fuse}.xz": lzma.compress(module([]))[:-20]})
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").mkdir()
    reasons = {
        "": "cannot find",
        "absent": "cannot find",
        "text": "not a .deb",
        "short": "cut short",
        "bent": "cannot read bent",
        "pipe": "neither a file nor a folder",
        "other": "holds no kernel",
        "empty": "holds no kernel",
        "no-image": "not a Linux kernel image",
        "no-module": "fuse.ko is not a module",
        "bad-xz": "cannot read fuse.ko.xz",
    }
    for path, reason in reasons.items():
        assert reason in refusal("--from", path)


def test_a_package_writes_nothing_outside(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept.ko").write_text("kept")
    before, top = snapshot(outside), "lib/modules/6.1.0-9"
    data = layer(
        symlink(f"{top}/link", outside),
        hard_link(f"{top}/hard.ko", outside / "kept.ko"),
        *(file(name, "x") for name in (f"{top}/link/a.ko", f"{top}/hard.ko", f"{outside}/b.ko")),
        file(f"{top}/{'../' * 30}{str(outside)[1:]}/c.ko"),
        *(file(name, content) for name, content in files().items()),
    )
    (tmp_path / "odd.deb").write_bytes(f"!<arch>\n{'data.tar':48}{len(data):<10}`\n".encode() + data)
    assert guest("--from", "odd.deb")["release"] == "6.1.0-9"
    assert snapshot(outside) == before


def test_a_replaced_kernel_stays_for_its_readers_and_then_goes(prepare):
    def age(path):
        os.utime(Path(path).parent, (long_ago := time.time() - 30 * 24 * 3600, long_ago))

    held = prepare(files("1"))
    write(Path(kernel.folder()), {"machines/snapshot": b"kept"})
    age(held.image), age(snapshot_file := Path(kernel.folder(), "machines/snapshot"))
    prepare(files("2")), prepare(files("3"))
    assert Path(held.image).read_bytes() == image("1") and all(map(os.path.exists, held.modules))
    age(held.image)
    prepare(files("4"))
    assert not Path(held.image).parent.exists()
    assert snapshot_file.read_bytes() == b"kept"


def test_a_reader_never_sees_half_a_kernel(tmp_path):
    roots = [write(tmp_path / release, files(release)) for release in "12"]
    kernel.from_folder(roots[0], QUIET)
    writer = threading.Thread(target=lambda: [kernel.from_folder(root, QUIET) for root in roots * 10])
    writer.start()
    try:
        while writer.is_alive():
            ready = kernel.current()
            assert Path(ready.image).read_bytes() == image(ready.release)
    finally:
        writer.join()
    assert kernel.current().release == "2"


def test_asking_for_the_current_kernel_loads_no_unpacking_code(prepare):
    prepare(files())
    program = "import sys; from immure.images import kernel; kernel.current(); print(*sys.modules)"
    loaded = set(run(sys.executable, "-c", program, text=True).split())
    assert "immure.images.kernel" in loaded
    assert not loaded & {"tarfile", "lzma", "hashlib", "subprocess"}
