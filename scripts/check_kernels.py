"""Checks the CPU's kernels in ways that an ordinary test cannot. It runs on x86-64 Linux.

sanitizers   the tests against the plain ops, watched for bad addresses and undefined behaviour
neon         the same tests on the build for Arm, under qemu
races        the tests of the pool of threads, watched for data races
cross        builds for Windows and macOS, and looks for the functions. It cannot run them.

It needs g++ and `pip install -e ".[test,test-kernels]"`, and for neon Debian's apt and qemu-user.
CNNLAB_TEST_CASES scales the number of random shapes. The clone's own libraries are not touched.
"""

import argparse
import configparser
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cnnlab.backends.cpu import build, library

ROOT = Path(__file__).resolve().parent.parent
AGAINST_PLAIN = "tests/backends/cpu/test_against_plain.py"
POOL = "tests/backends/cpu/test_pool.py"
ARM = ROOT / ".venv-arm64"  # a Python for Arm and its packages, kept for the next time
OTHER_SYSTEMS = [("x86_64", "win32"), ("x86_64", "darwin"), ("aarch64", "darwin")]

# Tests that skip, or that find other libraries, pass too. So this looks at what they have loaded.
RUN_TESTS = """
import pathlib, sys, pytest

# A sanitizer ends the process at once, and its report would be lost if pytest held stderr's file.
status = pytest.main(["--quiet", "--noconftest", "--capture=sys", sys.argv[1]])
loaded = pathlib.Path("/proc/self/maps").read_text()
unused = [file for file in sys.argv[2:] if file not in loaded]
sys.exit(status or (f"The tests never loaded {unused}" if unused else 0))
"""


class Failure(Exception):
    """The message says what went wrong."""


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, encoding="utf-8").strip()


def copy_clone(copy: Path) -> None:
    ignored = shutil.ignore_patterns("__pycache__", build.BUILT.name)
    for name in ["cnnlab", "configs", "kernels/cpu", "tests/backends/cpu"]:
        shutil.copytree(ROOT / name, copy / name, ignore=ignored)


def build_in(copy: Path, compiler: build.Compiler, name: str) -> Path:
    folder = copy / "cnnlab/backends/cpu" / build.BUILT.name
    return build.build_library(compiler, name, copy / "kernels/cpu", folder)


def run_tests(
    python: list[str], tests: str, copy: Path, libraries: list[Path], settings: dict[str, str]
) -> None:
    # BLAS's threads are not the subject, and the sanitizers cannot see how they take turns.
    environment = os.environ | {"PYTHONPATH": str(copy), "OPENBLAS_NUM_THREADS": "1"} | settings
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    environment.pop("CNNLAB_KERNELS", None)
    command = [*python, "-c", RUN_TESTS, tests, *map(str, libraries)]
    status = subprocess.call(command, cwd=copy, env=environment)
    if status:
        raise Failure(f"{tests} ended with status {status}")


# ---- The sanitizers ----


def watching(sanitizers: str) -> build.Compiler:
    """A compiler that adds those checks, and stops at the first fault with its file and line."""
    flags = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-g1"]
    return build.Compiler(["g++", *flags], [], ".so")


def preload(runtime: str) -> str:
    """Python was built without the sanitizer, whose library must be the first to load."""
    names = [runtime, "libstdc++.so"]  # it hooks into the second, which NumPy would load too late
    return " ".join(output_of("g++", f"-print-file-name={name}") for name in names)


def runnable() -> list[str]:
    if not library.runnable():
        raise Failure("this processor can run none of the kernels")
    return library.runnable()


def sanitizers(copy: Path) -> None:
    libraries = [build_in(copy, watching("address,undefined"), name) for name in runnable()]
    settings = {
        "LD_PRELOAD": preload("libasan.so"),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python leaks on purpose, and the kernels never allocate
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "PYTHONMALLOC": "malloc",  # so that ctypes' small arrays are fenced in too
    }
    run_tests([sys.executable], AGAINST_PLAIN, copy, libraries, settings)


def races(copy: Path) -> None:
    fastest = build_in(copy, watching("thread"), runnable()[0])
    settings = {
        "LD_PRELOAD": preload("libtsan.so"),
        "TSAN_OPTIONS": "halt_on_error=1 die_after_fork=0",  # a child starts a pool of its own
    }
    run_tests([sys.executable], POOL, copy, [fastest], settings)


# ---- Arm, under qemu ----


def unpack_arm_python(system: Path, scratch: Path) -> None:
    """apt gets a state of its own, in which it is on an empty Arm machine. Nothing is installed."""
    for name in ["lists/partial", "archives/partial"]:
        (scratch / name).mkdir(parents=True)
    (scratch / "status").touch()
    settings = [
        "#clear APT::Architectures;",
        "#clear APT::Update;",  # hooks that look after the real system
        'APT::Architecture "arm64";',
        'APT::Sandbox::User "";',
        f'Dir::State "{scratch}";',
        f'Dir::State::status "{scratch}/status";',
        f'Dir::Cache "{scratch}";',
    ]
    (scratch / "apt.conf").write_text("\n".join(settings) + "\n", encoding="utf-8")
    apt = ["apt-get", "-qq", "--config-file", str(scratch / "apt.conf")]
    subprocess.check_call([*apt, "update"])
    only_fetch = ["--download-only", "--no-install-recommends"]
    subprocess.check_call([*apt, "install", *only_fetch, "python3", "libstdc++6"])
    system.mkdir(parents=True)
    for package in scratch.glob("archives/*.deb"):
        subprocess.check_call(["dpkg-deb", "--extract", package, system])
    if not (system / "lib").exists():  # from Debian 13 on, all is under /usr
        (system / "lib").symlink_to("usr/lib")


def install_arm_wheels(folder: Path, system: Path, requirements: list[str]) -> None:
    version = (system / "usr/bin/python3").readlink().name.removeprefix("python")
    # pip matches a wheel's glibc version exactly, so each must be named.
    systems = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 35))]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
    pip += ["--target", str(folder), "--only-binary=:all:", "--python-version", version]
    pip += [f"--platform={name}_aarch64" for name in systems]
    subprocess.check_call([*pip, *requirements])


def prepare_arm() -> None:
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg", encoding="utf-8")
    requirements = [*setup["options"]["install_requires"].split(), "pytest"]
    stamp = ARM / "installed"
    if stamp.exists() and stamp.read_text(encoding="utf-8").split() == requirements:
        return
    if ARM.exists():
        shutil.rmtree(ARM)
    with tempfile.TemporaryDirectory() as scratch:
        unpack_arm_python(ARM / "system", Path(scratch))
    install_arm_wheels(ARM / "packages", ARM / "system", requirements)
    stamp.write_text("\n".join(requirements), encoding="utf-8")


def neon(copy: Path) -> None:
    if shutil.which("qemu-aarch64") is None:
        raise Failure("there is no qemu-aarch64. Run: apt-get install qemu-user")
    built = build_in(copy, build.zig("aarch64", "linux"), "neon")
    prepare_arm()
    system = ARM / "system"
    # A Raspberry Pi 4's processor, which has none of the later extensions.
    qemu = ["qemu-aarch64", "-cpu", "cortex-a72", "-L", str(system)]
    settings = {
        "PYTHONHOME": str(system / "usr"),
        "PYTHONPATH": f"{copy}:{ARM / 'packages'}",
        "PYTHONNOUSERSITE": "1",
        "PYTHONDONTWRITEBYTECODE": "",  # compiling is slow under qemu, so keep what it gives
    }
    run_tests([*qemu, str(system / "usr/bin/python3")], AGAINST_PLAIN, copy, [built], settings)


# ---- Other systems ----


def exports(file: Path) -> list[str]:
    listing = output_of("nm", "--dynamic", "--defined-only", file)
    symbols = [line.split() for line in listing.splitlines()]
    return [name for _, kind, name in symbols if kind == "T" and not name.startswith("_")]


def look_for(functions: list[str], file: Path) -> None:
    """Zig's libraries are stripped, so a function's name is there only if it is exported."""
    content = file.read_bytes()
    prefix = "_" if file.suffix == ".dylib" else ""
    missing = [name for name in functions if f"\0{prefix}{name}\0".encode() not in content]
    if missing:
        raise Failure(f"{file.name} does not export {', '.join(missing)}")
    print(f"{file.name} exports all {len(functions)} functions", flush=True)


def cross(copy: Path) -> None:
    functions = exports(build_in(copy, build.find_compiler(), build.instruction_sets()[-1]))
    if not functions:
        raise Failure("the library for Linux exports nothing")
    for processor, system in OTHER_SYSTEMS:
        for name in build.FAMILIES[processor]:
            look_for(functions, build_in(copy, build.zig(processor, system), name))


PARTS = {"sanitizers": sanitizers, "neon": neon, "races": races, "cross": cross}


def passes(part: str) -> bool:
    print(f"== {part}", flush=True)
    start = time.monotonic()
    try:
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder).resolve()
            copy_clone(copy)
            PARTS[part](copy)
    except (Failure, build.BuildError, subprocess.CalledProcessError, OSError) as error:
        print(f"== {part} FAILED: {error}", flush=True)
        return False
    print(f"== {part} passed in {time.monotonic() - start:.0f} s", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="all of them, if none is named")
    parts = parser.parse_args().parts or list(PARTS)
    if not set(parts) <= set(PARTS):
        parser.error(f"choose from: {', '.join(PARTS)}")
    failed = [part for part in parts if not passes(part)]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
