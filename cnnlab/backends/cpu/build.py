"""Compiles kernels/cpu/ into one shared library for each instruction set of this machine's family.

`pip install` does this. After editing a kernel, run this file to do it again.
It needs only the standard library, since setup.py loads it before cnnlab is installed.
"""

import argparse
import contextlib
import hashlib
import importlib.util
import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
BUILT = HERE / "built"
# Inside the package once installed, and beside it in a clone.
SOURCE = HERE.parents[1] / "kernels/cpu"
if not SOURCE.is_dir():
    SOURCE = HERE.parents[2] / "kernels/cpu"

# No -march=native, as a wheel must run on other machines. No -ffast-math, as NaN must stay NaN.
FLAGS = [
    "-O2",
    "-std=c++17",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    "-fno-rtti",
    "-fvisibility=hidden",
    "-fPIC",
]
INSTRUCTION_SETS = {
    "avx512": ["-mavx2", "-mfma", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
    "avx2": ["-mavx2", "-mfma"],
    "neon": [],  # every 64-bit Arm processor has it
}
FAMILIES = {"x86_64": ["avx512", "avx2"], "aarch64": ["neon"]}  # the fastest comes first
SUFFIXES = {"win32": ".dll", "darwin": ".dylib"}


class BuildError(Exception):
    """The first line fits after "because ". The rest is what the compiler said."""


class Compiler(NamedTuple):
    command: list[str]
    link_flags: list[str]
    suffix: str


# ---- What there is to build ----


def family() -> str:
    """The processor that this Python was built for, which on Windows may be an emulated one."""
    if sys.maxsize < 2**32:
        return "32-bit processors"
    name = sysconfig.get_platform() if sys.platform == "win32" else platform.machine()
    name = name.removeprefix("win-")
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def instruction_sets() -> list[str]:
    return FAMILIES.get(family(), [])


def fingerprint(source: Path) -> str:
    """A hash of the source and the flags. Git changes files' times, and on Windows their lines."""
    digest = hashlib.sha256(repr([FLAGS, INSTRUCTION_SETS]).encode())
    files = [*source.glob("[!.]*.cpp"), *source.glob("[!.]*.h")]
    for name in sorted(file.name for file in files):
        text = (source / name).read_bytes().replace(b"\r\n", b"\n")
        digest.update(f"{name} {len(text)}\n".encode() + text)
    return digest.hexdigest()[:12]


def suffix(system: str = sys.platform) -> str:
    return SUFFIXES.get(system, ".so")


def library_file(folder: Path, name: str, source: Path, ending: str) -> Path:
    """The hash is part of the name, so a library from other source is never mistaken for this."""
    return folder / f"{name}-{fingerprint(source)}{ending}"


def reason_file(folder: Path, name: str, source: Path) -> Path:
    """Where a build that fails says why. pip hides its output, so the next run has to tell."""
    return library_file(folder, name, source, ".txt")


# ---- Finding a compiler ----


def installed(command: list[str]) -> Compiler:
    """g++ or clang++. Both would link C++'s library unasked, which another machine may lack."""
    if sys.platform == "linux":
        return Compiler(command, ["-nodefaultlibs", "-lc", "-lgcc", "-Wl,-z,defs"], suffix())
    return Compiler(command, ["-nostdlib++"], suffix())


def zig(processor: str, system: str = sys.platform) -> Compiler:
    """The clang in Zig's wheel, which builds for any system on any other."""
    target = {"win32": "windows-gnu", "darwin": "macos.11.0", "linux": "linux-gnu.2.17"}[system]
    if system == "linux" and "musl" in str(sysconfig.get_config_var("HOST_GNU_TYPE")):
        target = "linux-musl"
    # `cc` compiles C++ too. `c++` would first spend minutes on building C++'s library.
    command = [sys.executable, "-m", "ziglang", "cc", "-target", f"{processor}-{target}", "-g0"]
    link_flags = ["-Wl,-x" if system == "darwin" else "-s"]  # keep no names but the exports
    if system == "win32":
        # Nor do the kernels need C's library, which takes 90 s to build for Windows.
        # compiler-rt has memcpy, memset and the routine that grows the stack.
        link_flags += ["-nostdlib", "-rtlib=compiler-rt", "-lkernel32", "-Wl,--no-entry"]
    return Compiler(command, link_flags, suffix(system))


def system_compiler() -> Compiler | None:
    """The one that CXX names, or else the first that works."""
    if os.environ.get("CXX"):
        words = shlex.split(os.environ["CXX"], posix=sys.platform != "win32")
        return installed([word.strip('"') for word in words])
    if sys.platform == "win32":
        return None  # MinGW's g++ misaligns vectors on the stack, and MSVC lacks their extension
    candidates = [installed([name]) for name in ["g++", "clang++"]]
    return next(filter(_works, candidates), None)


def _works(compiler: Compiler) -> bool:
    """Being on the PATH is not enough: a Mac has a g++ that only offers to install one."""
    with tempfile.TemporaryDirectory() as folder:
        probe = Path(folder, "probe.cpp")
        probe.write_text("#include <stdint.h>\nint32_t one() { return 1; }\n", encoding="ascii")
        flags = [*FLAGS, *INSTRUCTION_SETS[instruction_sets()[0]], "-shared"]
        try:
            _run(compiler, *flags, probe, *compiler.link_flags, "-o", Path(folder, "probe"))
        except BuildError:
            return False
    return True


def _zig_has_a_wheel() -> bool:
    if sys.platform == "darwin":
        return int(platform.mac_ver()[0].split(".")[0]) >= 12
    return sys.platform in ("linux", "win32")


def requirements() -> list[str]:
    """What pip must fetch for the build. One that it cannot find would end the whole install."""
    if instruction_sets() and _zig_has_a_wheel() and system_compiler() is None:
        # 0.16 is the last that macOS 12 can run, but it cannot link for Windows as we do.
        oldest = "0.17" if sys.platform == "win32" else "0.16"
        return [f"ziglang>={oldest},<0.18"]
    return []


def find_compiler() -> Compiler:
    compiler = system_compiler()
    if compiler is not None:
        return compiler
    if _zig_has_a_wheel() and importlib.util.find_spec("ziglang"):
        return zig(family())
    raise BuildError("there was no C++ compiler: neither g++, clang++ nor the package ziglang")


# ---- Building ----


def _run(compiler: Compiler, *arguments: str | Path) -> None:
    command = [*compiler.command, *map(str, arguments)]
    name = "ziglang" if "ziglang" in command else command[0]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"the compiler {name} could not be started: {error.strerror}") from error
    if done.returncode:
        said = f"{shlex.join(command)}\n{done.stdout}{done.stderr}"
        raise BuildError(f"the compiler {name} failed\n{said}")
    sys.stderr.write(done.stderr)  # its warnings


def _compile(compiler: Compiler, name: str, source: Path, scratch: Path) -> list[Path]:
    def compile_one(file: Path) -> Path:
        output = scratch / f"{file.stem}.o"
        _run(compiler, *FLAGS, *INSTRUCTION_SETS[name], "-c", file, "-o", output)
        return output

    files = sorted(source.glob("[!.]*.cpp"))
    if not files:
        raise BuildError(f"there was no source in {source}")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(compile_one, files))


def build_library(compiler: Compiler, name: str, source: Path, folder: Path) -> Path:
    """Builds for the instruction set `name`, and gives the library's path."""
    library = library_file(folder, name, source, compiler.suffix)
    folder.mkdir(parents=True, exist_ok=True)
    # It is made beside its place and then renamed, so that no process can load half of it.
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
        objects = _compile(compiler, name, source, Path(scratch))
        linked = Path(scratch, library.name)
        _run(compiler, "-shared", *objects, *compiler.link_flags, "-o", linked)
        linked.replace(library)
    for older in set(folder.glob(f"{name}-*")) - {library}:
        with contextlib.suppress(PermissionError):  # Windows keeps a library that is in use
            older.unlink(missing_ok=True)
    return library


def leave_reason(reason: str, name: str, source: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    reason_file(folder, name, source).write_text(reason, encoding="utf-8")


def build(names: Iterable[str], source: Path, folder: Path) -> bool:
    """Whether all were built. Each that was not leaves its reason in `folder`."""
    succeeded = True
    for name in names:
        try:
            print(f"Built {build_library(find_compiler(), name, source, folder)}", flush=True)
        except (BuildError, OSError) as error:
            print(f"The {name} kernels were not built because {error}", file=sys.stderr)
            leave_reason(str(error), name, source, folder)
            succeeded = False
    return succeeded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=instruction_sets(), help="build this one alone")
    only = parser.parse_args().only
    if not instruction_sets():
        sys.exit(f"There are no kernels for {family()}.")
    if not build([only] if only else instruction_sets(), SOURCE, BUILT):
        sys.exit(1)


if __name__ == "__main__":
    main()
