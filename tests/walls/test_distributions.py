"""Hosts that keep their programs, libraries and authorities elsewhere than Debian does."""

import os
import shutil
import ssl
import subprocess
from pathlib import Path

import pytest
from support import immure, need
from support.roots import Root
from support.servers import Authority, Http

from immure import http_client, system_programs, system_trust

pytestmark = pytest.mark.suite("system")

STORE = "/nix/store/0-"


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


@pytest.fixture
def nixos(tmp_path, authority):
    """Only /bin/sh, /usr/bin/env and the loader are outside the store, and libseccomp is only Nix's own dependency."""
    root = Root(tmp_path / "root", STORE)
    programs = {name: need(name) for name in ("sh", "env", "git", "cat", "ls", "mv", "mkdir")}
    for name, program in programs.items():
        shutil.copy(program, root.at(f"{STORE}{name}/bin/{name}"))
    loader = root.add_libraries(f"{STORE}libraries/lib", programs.values())
    root.link(loader, f"{STORE}libraries/lib/{os.path.basename(loader)}")
    root.link("/bin/sh", f"{STORE}sh/bin/sh")
    root.link("/usr/bin/env", f"{STORE}env/bin/env")

    seccomp = subprocess.check_output([need("cc"), "-print-file-name=libseccomp.so.2"], text=True).strip()
    shutil.copy(seccomp, root.at(f"{STORE}libseccomp/lib/libseccomp.so.2"))
    build = ["-x", "c", "-", "-x", "none", "-Wl,--no-as-needed", seccomp, f"-Wl,-rpath,{STORE}libseccomp/lib"]
    nix = root.at(f"{STORE}nix-store/bin/nix-store")
    subprocess.run([need("cc"), *build, "-o", nix], input=b"int main(void) { return 1; }", check=True)

    for name in ("mine", "managed", "systemd-run", "newuidmap"):
        root.write(f"{STORE}{name}/bin/{name}", f"#!/usr/bin/env sh\necho {name}\n", 0o755)
    for name in ("sh", "env", "cat", "ls", "mv", "mkdir", "nix-store", "systemd-run", "newuidmap"):
        root.link(f"{STORE}system-path/bin/{name}", f"{STORE}{name}/bin/{name}")
    root.link(f"{STORE}system/sw", f"{STORE}system-path")
    root.link("/run/current-system", f"{STORE}system")
    root.write("/run/wrappers/wrappers.abc/newuidmap", "#!/bin/sh\n", 0o755)
    root.link("/run/wrappers/bin", "/run/wrappers/wrappers.abc")

    for name in ("mine", "git"):
        root.link(f"{STORE}profile/bin/{name}", f"{STORE}{name}/bin/{name}")
    root.link("/home/me/.nix-profile", "/home/me/.local/state/nix/profiles/profile")
    root.link("/home/me/.local/state/nix/profiles/profile", "profile-1-link")
    root.link("/home/me/.local/state/nix/profiles/profile-1-link", f"{STORE}profile")

    root.write(f"{STORE}cacert/ca-bundle.crt", Path(authority.path).read_text())
    root.link("/etc/static", f"{STORE}etc")
    for name, to in {
        "profiles/per-user/me": "managed",
        "ssl/certs/ca-certificates.crt": "cacert/ca-bundle.crt",
    }.items():
        root.link(f"{STORE}etc/{name}", f"{STORE}{to}")
        root.link(f"/etc/{name}", f"/etc/static/{name}")
    root.at("/opt").mkdir()
    root.write("/etc/nixos/configuration.nix", "dummy")
    root.write("/nix/var/nix/daemon-socket/socket", "dummy")
    folders = ("/run/wrappers", "/home/me/.nix-profile", "/etc/profiles/per-user/me", "/run/current-system/sw")
    root.variables["PATH"] = ":".join(f"{folder}/bin" for folder in folders)
    return root


@pytest.fixture
def fedora(tmp_path, authority):
    """Fedora 44 has one bundle, and none of the links to it that earlier releases had."""
    root = Root(tmp_path / "root", "/opt/")
    root.bind("/usr", "/usr")
    for name in ("bin", "lib", "lib64"):
        root.link(f"/{name}", f"usr/{name}")
    root.add_libraries("/opt/libraries", ())
    root.write("/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", Path(authority.path).read_text())
    root.at("/etc/pki/tls/certs").mkdir()
    root.link("/etc/ssl/certs", "../pki/tls/certs")
    root.variables["PATH"] = "/usr/bin"
    return root


@pytest.mark.parametrize("isolation", ["container", "process"])
def test_on_nixos_path_and_settings_survive_and_the_rest_stays_out(nixos, isolation):
    nixos.variables |= {
        "NIX_CFLAGS_COMPILE": "-isystem /nix/store/0-headers",
        "PKG_CONFIG_PATH": f"/home/me/private:{STORE}libraries/lib",
        "NIX_CONFIG": "access-tokens = example.com=dummy",
    }
    script = """
        mine && managed && git init -q . && git add README && git commit -qm First && git log --format=%an
        echo "$NIX_CFLAGS_COMPILE|$PKG_CONFIG_PATH|$NIX_CONFIG"
        cat /etc/ssl/certs/ca-certificates.crt >/dev/null && echo authorities
        cat /etc/nixos/configuration.nix /nix/var/nix/daemon-socket/socket"""
    done = nixos.immure("run", "--isolation", isolation, "--", "sh", "-c", script)
    settings = f"-isystem /nix/store/0-headers|{STORE}libraries/lib|"
    assert done.stdout.splitlines() == ["mine", "managed", "Me", settings, "authorities"], done.stderr


def test_on_nixos_the_systems_programs_are_found_and_no_planted_one(nixos):
    nixos.write("/home/me/project/bin/git", "#!/bin/sh\n", 0o755)
    nixos.write(f"{STORE}flake-source/git", "#!/bin/sh\n", 0o755)
    nixos.link("/home/me/project/linked", f"{STORE}flake-source")
    nixos.variables["PATH"] = f"/home/me/project/bin:/home/me/project/linked:{nixos.variables['PATH']}"
    program = "import sys; from immure.system_programs import find; print(*map(find, sys.argv[1:]))"
    assert nixos.run(nixos.python, "-c", program, "systemd-run", "newuidmap", "git", "missing").stdout.split() == [
        "/run/current-system/sw/bin/systemd-run",
        "/run/wrappers/bin/newuidmap",
        f"{STORE}profile/bin/git",
        "None",
    ]


def test_a_library_is_found_through_a_program_that_is_linked_to_it():
    assert os.path.isfile(system_programs.library_of("sh", "libc.so.6"))
    assert system_programs.library_of("sh", "libmissing.so.1") is None


@pytest.mark.parametrize("distribution", ["nixos", "fedora"])
def test_the_systems_authorities_are_trusted_inside_and_upstream(request, authority, distribution):
    root = request.getfixturevalue(distribution)
    bundle = "/etc/pki/tls/cert.pem" if distribution == "fedora" else "/etc/ssl/certs/ca-certificates.crt"
    fetch = (
        "import ssl, sys, urllib.request as web\n"
        "for file in (None, sys.argv[2]):\n"
        "    print(web.urlopen(sys.argv[1], context=ssl.create_default_context(cafile=file)).read().decode())\n"
    )
    root.variables["TOKEN"] = "dummy-0123456789abcdef"  # A secret has the supervisor open the connection.
    with Http(b"hello", tls=authority.context("api.test")) as server:
        grant = f'[[network]]\nhost = "api.test"\nports = [{server.port}]\naddress = "127.0.0.1"\n'
        root.write("/home/me/policy.toml", grant)
        flags = ("--policy", "/home/me/policy.toml", "--secret", f"TOKEN=api.test:{server.port}", "--read", "/opt")
        done = root.immure("run", *flags, "--", root.python, "-c", fetch, server.url("api.test"), bundle)
    assert done.stdout == "hello\nhello\n", done.stderr


def test_our_own_clients_trust_the_systems_bundle_unless_told_otherwise(tmp_path, authority, monkeypatch):
    def is_trusted(ca=None):
        try:
            return http_client.send(server.url("127.0.0.1"), None, {}, ca, 60) == (200, b"hello\n")
        except http_client.Unanswered as error:
            assert isinstance(error.cause, ssl.SSLCertVerificationError)
            return False

    other = Authority(tmp_path, "Other").path
    with Http(tls=authority.context("127.0.0.1")) as server:
        assert not is_trusted()
        monkeypatch.setattr(system_trust, "BUNDLES", (authority.path,))
        assert is_trusted() and not is_trusted(ca=other)
        monkeypatch.setenv("SSL_CERT_FILE", other)
        assert is_trusted()
        monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
        assert not is_trusted()


@pytest.mark.parametrize(("variable", "named"), [("REQUESTS_CA_BUNDLE", "certs/ca.pem"), ("SSL_CERT_DIR", "certs")])
def test_a_workload_cannot_add_to_the_authorities_that_the_caller_names(project, monkeypatch, variable, named):
    (file := project / "certs/ca.pem").parent.mkdir()
    file.write_text("")
    monkeypatch.setenv(variable, str(project / named))
    immure("run", "--", "sh", "-c", "echo planted | tee certs/ca.pem control")
    assert (file.read_text(), (project / "control").read_text()) == ("", "planted\n")
