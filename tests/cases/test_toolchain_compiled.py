"""cargo, Go, Maven, Gradle and CMake do inside what they do outside."""

import hashlib
import shutil
from pathlib import Path

import pytest
from support import SLOW_PROCESS, need
from support.island import on_an_island
from support.projects import Mirror, attempt, compare, inside, outside, tarred, use, write, zipped

pytestmark = pytest.mark.parametrize("wall", ["container", SLOW_PROCESS])


@pytest.fixture
def mirror():
    with Mirror() as mirror:
        yield mirror


@pytest.mark.slow
@on_an_island
def test_cargo(home, project, mirror, monkeypatch, wall):
    use("cargo", "clients", monkeypatch)
    manifest = "[package]\nname = '{}'\nversion = '1.0.0'\nedition = '2021'\n"
    library = 'pub const WORD: &str = "hello";'
    crate = tarred({"greeting-1.0.0/Cargo.toml": manifest.format("greeting"), "greeting-1.0.0/src/lib.rs": library})
    release = {"name": "greeting", "vers": "1.0.0", "deps": [], "features": {}}
    mirror.files = {
        "/config.json": {"dl": mirror.base},
        "/gr/ee/greeting": release | {"cksum": hashlib.sha256(crate).hexdigest()},
        "/greeting/1.0.0/download": crate,
    }
    source = f"[source.crates-io]\nreplace-with = 'own'\n[source.own]\nregistry = 'sparse+{mirror.base}/'\n"
    write(home, {".cargo/config.toml": source})
    write(project, {"Cargo.toml": manifest.format("app") + "[dependencies]\ngreeting = '1'\n"})
    write(project, {"src/main.rs": 'fn main() { println!("{}", greeting::WORD) }'})
    compare(project, mirror, "cargo build", "cargo run --quiet", wall=wall, varying=["incremental", "deps"])


@pytest.mark.slow
@on_an_island
def test_go(home, project, mirror, monkeypatch, wall):
    use("go", "clients", monkeypatch)
    module, stem = "example.test/Greeting", "/example.test/!greeting/@v/v1.0.0"
    files = {"go.mod": f"module {module}\n", "word.go": '// hello\npackage greeting\nconst Word = "hello"\n'}
    mirror.files = {
        f"{stem}.info": {"Version": "v1.0.0"},
        f"{stem}.mod": files["go.mod"],
        f"{stem}.zip": zipped({f"{module}@v1.0.0/{name}": text for name, text in files.items()}),
    }
    write(home, {".config/go/env": f"GOPROXY={mirror.base}\nGOSUMDB=off\n"})
    write(project, {"go.mod": f"module app\n\ngo 1.21\n\nrequire {module} v1.0.0\n"})
    # A library, since a program would have each run compile Go's runtime.
    write(project, {"app.go": f'package app\nimport "{module}"\nconst Word = greeting.Word\n'})
    compare(project, mirror, "go mod tidy", f"go build; go list -f '{{{{.Doc}}}}' {module}", wall=wall)


def pom(name, more=""):
    coordinates = f"<groupId>test.example</groupId><artifactId>{name}</artifactId><version>1</version>"
    return f"<project><modelVersion>4.0.0</modelVersion>{coordinates}{more}</project>"


@pytest.fixture
def java(monkeypatch):
    need("javac")
    use("gradle", "toolchains/java", monkeypatch)


MAVEN_CHECK = "mvn --batch-mode validate | grep -o hello"


@pytest.fixture
def maven(home, project, mirror, java):
    """A project whose name comes from a parent in the mirror. Any later phase would need Maven's own plug-ins there."""
    parent = pom("parent", "<packaging>pom</packaging><properties><word>hello</word></properties>")
    mirror.files = {"/test/example/parent/1/parent-1.pom": parent}
    own = f"<mirror><id>own</id><mirrorOf>*</mirrorOf><url>{mirror.base}</url></mirror>"
    write(home, {".m2/settings.xml": f"<settings><mirrors>{own}</mirrors></settings>"})
    inherits = "<parent><groupId>test.example</groupId><artifactId>parent</artifactId><version>1</version></parent>"
    write(project, {"pom.xml": pom("app", inherits + "<name>${word}</name>")})


@pytest.mark.slow
@on_an_island
def test_maven(project, mirror, maven, wall):
    compare(project, mirror, "mvn --batch-mode validate", MAVEN_CHECK, wall=wall, works_offline=False)


@pytest.mark.slow
@on_an_island
def test_mavens_repository_is_said_to_be_missing_and_the_fix_works(home, mirror, maven, wall):
    (home / ".m2/repository").mkdir()
    failed = attempt("mvn validate", "--isolation", wall)
    assert (failed.returncode, f"{home}/.m2/repository is not shown" in failed.stderr) == (1, True)
    inside(MAVEN_CHECK, "--isolation", wall, "--home", "app", *mirror.allow)
    assert inside(MAVEN_CHECK, "--isolation", wall, "--home", "app").stdout == "hello\n"


@pytest.mark.slow
@on_an_island
def test_gradle(home, project, tmp_path, mirror, java, wall):
    write(tmp_path, {"Greeting.java": 'public class Greeting { public static String word = "hello"; }'})
    outside(f"javac {tmp_path}/Greeting.java")
    mirror.files = {
        "/test/example/greeting/1/greeting-1.pom": pom("greeting"),
        "/test/example/greeting/1/greeting-1.jar": zipped(
            {"Greeting.class": (tmp_path / "Greeting.class").read_bytes()}
        ),
    }
    repository = f"allprojects {{ repositories {{ maven {{ url = '{mirror.base}'; allowInsecureProtocol = true }} }} }}"
    write(home, {".gradle/init.d/own.gradle": repository, ".gradle/gradle.properties": "org.gradle.daemon=false\n"})
    files = {
        "settings.gradle": "rootProject.name = 'app'\n",
        "build.gradle": "plugins { id 'application' }\napplication { mainClass = 'App' }\n"
        "dependencies { implementation 'test.example:greeting:1' }\n",
        "src/main/java/App.java": "class App { public static void main(String[] words) {"
        "System.out.println(Greeting.word); } }",
    }
    write(project, files)
    install, check = "gradle --quiet installDist", "build/install/app/bin/app"
    compare(project, mirror, install, check, wall=wall, varying=[".gradle"])


@pytest.mark.slow
@on_an_island
def test_the_gradle_wrapper_finds_the_release_that_the_host_has(project, mirror, java, wall):
    release = Path(shutil.which("gradle")).resolve().parents[1]
    entries = {}
    for path in (release, *sorted(release.rglob("*"))):
        name = path.relative_to(release.parent)
        entries |= {f"{name}/": b""} if path.is_dir() else {str(name): path.read_bytes()}
    mirror.files = {"/gradle-1-bin.zip": zipped(entries)}
    write(project, {"settings.gradle": ""})
    outside(f"gradle --no-daemon wrapper --gradle-distribution-url {mirror.base}/gradle-1-bin.zip")
    assert attempt("./gradlew --version", "--isolation", wall).returncode != 0
    outside("./gradlew --version")
    for flags in ((), ("--home", "app")):
        assert "Groovy:" in inside("./gradlew --version", "--isolation", wall, *flags).stdout


CMAKE = """
cmake_minimum_required(VERSION 3.24)
project(app C)
include(FetchContent)
FetchContent_Declare(greeting URL {}/greeting.tar.gz)
FetchContent_MakeAvailable(greeting)
add_executable(app main.c ${{greeting_SOURCE_DIR}}/word.c)
"""


@on_an_island
def test_cmake_with_ccache(home, project, mirror, monkeypatch, wall):
    need("cmake"), need("ccache")
    monkeypatch.setenv("CMAKE_C_COMPILER_LAUNCHER", "ccache")
    mirror.files = {"/greeting.tar.gz": tarred({"greeting/word.c": 'const char *word = "hello";\n'})}
    main = "#include <stdio.h>\nextern const char *word;\nint main(void) { puts(word); }\n"
    write(project, {"CMakeLists.txt": CMAKE.format(mirror.base), "main.c": main})
    install = "cmake -B build; cmake --build build --clean-first; ccache --print-stats | grep -E '(miss|hit)\\s[1-9]'"
    compare(project, mirror, install, "build/app", wall=wall)
