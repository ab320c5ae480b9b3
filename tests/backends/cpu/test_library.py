"""Building, installing and loading the CPU's kernels, with a tiny source in their place."""

import importlib.util
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from cnnlab.backends.cpu import build, library
from cnnlab.support.errors import InputError
from tests.needs import missing

ROOT = Path(__file__).parents[3]
SETS = build.instruction_sets()
LANES = {"avx512": 16, "avx2": 8, "neon": 4}
HEADER = """
#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif
#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#elif defined(__aarch64__)
constexpr int LANES = 4;
#endif
"""
FILES = {
    "tiny.h": HEADER,
    "inner.cpp": '#include "tiny.h"\nextern "C" int inner() { return LANES; }\n',
    "outer.cpp": HEADER + 'extern "C" int inner();\nEXPORT int lanes() { return inner(); }\n',
}

pytestmark = pytest.mark.skipif(not library.runnable(), reason="no kernels suit this processor")
x86_only = pytest.mark.skipif(build.family() != "x86_64", reason="it needs two instruction sets")


def write_source(folder):
    folder.mkdir(parents=True)
    for name, text in FILES.items():
        (folder / name).write_bytes(text.encode())


def forget():
    for function in [library._fastest, library._forced, library._open]:
        function.cache_clear()


def refusal():
    with pytest.raises(library.NoKernels) as raised:
        library.load()
    return raised.value


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    write_source(tmp_path / "source")
    monkeypatch.setattr(build, "SOURCE", tmp_path / "source")
    monkeypatch.setattr(build, "BUILT", tmp_path / "built")
    monkeypatch.delenv("CNNLAB_KERNELS", raising=False)
    monkeypatch.delenv("CXX", raising=False)
    forget()
    yield tmp_path / "source"
    forget()


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    try:
        build.find_compiler()
    except build.BuildError as error:
        missing(str(error))
    folder = tmp_path_factory.mktemp("tiny")
    write_source(folder / "source")
    assert build.build(SETS, folder / "source", folder / "built")
    return folder / "built"


@pytest.fixture
def built(libraries, source):
    return shutil.copytree(libraries, build.BUILT)


def lacking(monkeypatch, feature):
    features = library._features() | {feature: False}
    monkeypatch.setattr(library, "_features", lambda: features)


# ---- Choosing ----


def test_the_fastest_is_loaded_once_and_hides_its_insides(built):
    loaded = library.load()
    assert loaded.instruction_set == library.available()[0] == library.runnable()[0]
    assert loaded.functions.lanes() == LANES[loaded.instruction_set]
    assert not hasattr(loaded.functions, "inner")
    assert library.load() is loaded


def test_the_environment_is_read_at_each_call(built, monkeypatch):
    library.load()
    for name in library.available():
        monkeypatch.setenv("CNNLAB_KERNELS", name)
        assert library.load().functions.lanes() == LANES[name]
    monkeypatch.setenv("CNNLAB_KERNELS", "none")
    assert str(refusal()) == "CNNLAB_KERNELS is none"


@x86_only
@pytest.mark.parametrize("feature", ["AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL"])
def test_avx512_needs_all_its_parts(built, monkeypatch, feature):
    lacking(monkeypatch, feature)
    assert library.available() == ["avx2"]
    assert library.load().instruction_set == "avx2"
    monkeypatch.setenv("CNNLAB_KERNELS", "avx512")
    with pytest.raises(InputError, match=r"this processor lacks.*avx2, none"):
        library.load()


@x86_only
def test_an_old_processor(built, monkeypatch):
    lacking(monkeypatch, "FMA3")
    assert library.available() == []
    assert "too old" in str(refusal())


def test_another_family_of_processors(monkeypatch):
    monkeypatch.setattr(build, "family", lambda: "riscv64")
    assert "not written for riscv64" in str(refusal())
    assert build.requirements() == []


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("avx-2", "Did you mean 'avx2'"),
        ("avx2" if SETS == ["neon"] else "neon", "this processor lacks"),
        ("neon" if SETS == ["neon"] else "avx2", r"not been built\.\n.*build\.py"),
    ],
)
def test_a_choice_that_cannot_be_met(monkeypatch, choice, message):
    monkeypatch.setenv("CNNLAB_KERNELS", choice)
    with pytest.raises(InputError, match=message):
        library.load()


# ---- Libraries that will not do ----


@pytest.mark.parametrize("name", ["tiny.h", "inner.cpp", "new.cpp"])
def test_a_library_from_other_source_is_not_loaded(built, source, name):
    with (source / name).open("a") as file:
        file.write("// changed\n")
    assert library.available() == []
    assert "source has changed" in str(refusal())
    assert "build.py" in refusal().fix


def test_other_line_ends_and_times_are_the_same_source(built, source):
    for file in source.iterdir():
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert library.available() == library.runnable()


def test_a_damaged_library(built):
    for file in built.iterdir():
        file.write_bytes(b"no library")
    assert "cannot be loaded" in str(refusal())


# ---- Building ----


def test_a_failure_is_told_until_the_command_has_built_anew(built, source, monkeypatch):
    (source / "new.cpp").write_text("#error a slip\n")
    monkeypatch.setattr(sys, "argv", ["build.py"])
    with pytest.raises(SystemExit, match="1"):
        build.main()
    log = build.reason_file(built, library.runnable()[0], source)
    assert str(refusal()).startswith("the kernels were not built: the compiler")
    assert str(log) in refusal().fix
    assert "a slip" in log.read_text()

    (source / "new.cpp").write_text("// mended\n")
    monkeypatch.setattr(sys, "argv", ["build.py", "--only", SETS[-1]])
    build.main()
    assert library.load().instruction_set == SETS[-1]
    assert len(list(built.glob(f"{SETS[-1]}-*"))) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="the flags for Linux")
def test_source_that_needs_the_library_of_cpp_is_refused(libraries, source):
    (source / "new.cpp").write_text("int* make() { return new int; }\n")
    with pytest.raises(build.BuildError, match="operator new"):
        build.build_library(build.find_compiler(), SETS[-1], source, build.BUILT)


def test_without_any_compiler(source, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    assert not build.build(SETS, source, build.BUILT)
    assert "there was no C++ compiler" in str(refusal())


def test_zig_builds_where_the_compiler_does_not_work(source, tmp_path, monkeypatch):
    if importlib.util.find_spec("ziglang") is None:
        missing("ziglang is not installed (pip install ziglang)")
    (tmp_path / "g++").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "g++").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert build.build(SETS[-1:], source, build.BUILT)
    assert library.load().functions.lanes() == LANES[SETS[-1]]


def test_zig_is_not_asked_for_where_it_has_no_wheel(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    monkeypatch.setattr(sys, "platform", "freebsd14")
    assert build.requirements() == []


# ---- Installing ----


@pytest.fixture
def hook(tmp_path, monkeypatch):
    """Calls one of the functions that pip calls, in a clone with the tiny source."""
    clone = tmp_path / "clone"
    ignored = shutil.ignore_patterns("__pycache__", "built")
    for name in ["cnnlab", "configs"]:
        shutil.copytree(ROOT / name, clone / name, ignore=ignored)
    for name in ["setup.cfg", "setup.py", "pyproject.toml"]:
        shutil.copy(ROOT / name, clone)
    write_source(clone / "kernels/cpu")

    def call(expression):
        program = f"from setuptools import build_meta; print(build_meta.{expression})"
        output = subprocess.check_output([sys.executable, "-c", program], cwd=clone, text=True)
        return output.splitlines()[-1]

    return call


def loaded_from(folder):
    """What a process makes of the cnnlab in that folder."""
    program = "from cnnlab.backends.cpu import library; print(library.load().functions.lanes())"
    environment = os.environ | {"PYTHONPATH": str(folder), "CNNLAB_KERNELS": ""}
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_pip_is_asked_for_zig_only_without_a_compiler(hook, tmp_path, monkeypatch):
    if build.system_compiler() is not None:
        assert "ziglang" not in hook("get_requires_for_build_wheel()")
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    assert "ziglang" in hook("get_requires_for_build_wheel()")
    assert "ziglang" in hook("get_requires_for_build_editable()")
    monkeypatch.setenv("CNNLAB_KERNELS", "none")
    assert "ziglang" not in hook("get_requires_for_build_wheel()")


def test_an_editable_install_builds_in_the_clone(libraries, hook, tmp_path):
    hook("build_editable('dist')")
    assert int(loaded_from(tmp_path / "clone")) == LANES[library.runnable()[0]]


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("CXX", "no-such-compiler -O3", "the compiler no-such-compiler could not be started"),
        ("CNNLAB_KERNELS", "none", "CNNLAB_KERNELS was none when cnnlab was installed"),
    ],
)
def test_an_install_without_kernels_gives_its_reason(
    hook, tmp_path, monkeypatch, variable, value, reason
):
    monkeypatch.setenv(variable, value)
    with zipfile.ZipFile(tmp_path / "clone/dist" / hook("build_wheel('dist')")) as wheel:
        wheel.extractall("installed")
    assert f"NoKernels: the kernels were not built: {reason}" in loaded_from(tmp_path / "installed")
