"""Compiles the runtime and the kernels with g++, into libraries that are kept between runs."""

import contextlib
import functools
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent

COMMON = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", f"-I{HERE}"]
KERNEL = [
    *COMMON,
    *["-O1", "-fno-exceptions", "-fno-math-errno", "-fno-plt", "-fno-gnu-unique"],
    # Like NVRTC, turn a · b + c into one instruction that rounds once. -O1 alone would not.
    *["-ffp-contract=fast", "-fexpensive-optimizations"],
    # For the line of a fault. With DWARF 5, some versions of addr2line name the wrong file.
    *["-gdwarf-4", "-g1"],
    # memory.cc explains these two.
    "-fsanitize=thread,alignment,bounds-strict,integer-divide-by-zero",
    "--param=tsan-instrument-func-entry-exit=0",
    # A load that is moved out of its `if` would be blamed on a thread that never asked for it.
    "-fno-tree-loop-im",
    # Either would crash the process, where we want an error.
    *["-Werror=frame-larger-than=32768", "-Werror=return-type"],
    "-Werror=switch",  # a switch over an enum must have a case for each member
]


class CompileError(Exception):
    """g++ refused the source."""


@functools.cache
def obstacle():
    """Why the emulator cannot run on this machine, or None."""
    if platform.system() != "Linux" or platform.machine() not in ("x86_64", "aarch64"):
        return "the emulator needs Linux on x86-64 or aarch64"
    if not all(map(shutil.which, ["g++", "nm", "addr2line"])):
        return "the emulator needs g++ and binutils"
    if int(run("g++", "-dumpversion").split(".")[0]) < 11:
        return "the emulator needs g++ 11 or later"
    if _processor_flags() and not {"avx2", "fma"} <= set(Path("/proc/cpuinfo").read_text().split()):
        return "the emulator needs a processor with AVX2 and FMA"
    return None


def build_runtime(portable_fibers):
    flags = [*COMMON, "-O2", *_processor_flags()] + ["-DPORTABLE_FIBERS"] * portable_fibers

    def make(folder):
        sources = sorted(HERE.glob("*.cc"))
        run("g++", *flags, "-shared", *sources, "-o", "library.so", cwd=folder)

    return cached(make, "runtime", str(portable_fibers))


def build_kernels(source, names, runtime):
    """A library that exports an emulator::Kernel called kernel_NAME for each name."""

    def make(folder):
        (folder / "source.cu").write_text(source, encoding="utf-8")
        head = '#include "shim.h"\n#include "source.cu"\n'
        (folder / "main.cc").write_text(head)
        expanded = run("g++", *COMMON, "-E", "-P", "main.cc", cwd=folder)
        exports = [f"EMULATOR_EXPORT({name}, ({_max_threads(expanded, name)}))\n" for name in names]
        (folder / "main.cc").write_text(
            "#define __launch_bounds__(...)\n" + head + "".join(exports)
        )
        run("g++", *KERNEL, *_processor_flags(), "-c", "main.cc", cwd=folder)
        # Linking is a step of its own, so that g++ does not add the sanitizers' libraries.
        run("g++", "-shared", "-Wl,-z,defs", "main.o", runtime, "-o", "library.so", cwd=folder)

    return cached(make, source, *names, str(runtime), *_processor_flags())


def variables(library):
    """(offset, size, whether it is __shared__, name) for each variable in a library."""
    for line in run("nm", "--print-size", "--demangle", library).splitlines():
        found = re.fullmatch(r"(\w{16}) (\w{16}) ([bBdDrR]) (.+)", line)
        if found and not found[4].startswith(("completed.", "__")):
            offset, size, section, name = found.groups()
            yield int(offset, 16), int(size, 16), section in "bB", name.rpartition("::")[2]


def source_line(library, offset, source):
    """The line of `source` that an instruction came from, or "" if it is not known."""
    lines = dict(_numbered_lines(source))
    # The innermost function comes first, and may be one of the shim's.
    places = run("addr2line", "--inlines", "--basenames", "-e", library, hex(offset)).split()
    return next((f"{place}: {lines[place]}" for place in places if place in lines), "")


def _numbered_lines(source):
    """("file:line", text) for each line, counted as the compiler does after a #line."""
    file, number = "source.cu", 1
    for text in source.splitlines():
        if directive := re.fullmatch(r'#line (\d+) "(.+)"', text):
            file, number = Path(directive[2]).name, int(directive[1])
        else:
            yield f"{file}:{number}", text.strip()
            number += 1


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CompileError(done.stderr)
    return done.stdout


def _max_threads(expanded, name):
    """The first argument of a kernel's __launch_bounds__, as C++."""
    found = re.search(rf"__launch_bounds__\s*\(([^;{{}}]*)\)\s*(?:void\s+)?{name}\s*\(", expanded)
    return f"emulator::first({found[1]})" if found else "1024"


def _processor_flags():
    """Every aarch64 processor has fused multiply-add and vectors. On x86-64 they are options."""
    return ["-mfma", "-mavx2"] * (platform.machine() == "x86_64")


def cached(make, *inputs):
    """The library.so that `make` builds in a folder. It is built once for the same inputs."""
    key = hashlib.sha256("\0".join([_own_version(), *inputs]).encode()).hexdigest()[:24]
    library = _cache() / f"{key}.so"
    if not library.exists():
        # Build aside and link it in, so that another process sees all of it or nothing.
        with tempfile.TemporaryDirectory(dir=_cache()) as folder:
            make(Path(folder))
            with contextlib.suppress(FileExistsError):  # another process was quicker
                library.hardlink_to(Path(folder) / "library.so")
    return library


@functools.cache
def _own_version():
    files = sorted([*HERE.glob("*.h"), *HERE.glob("*.cc"), Path(__file__)])
    return run("g++", "--version") + "".join(file.read_text(encoding="utf-8") for file in files)


@functools.cache
def _cache():
    folder = Path(tempfile.gettempdir()) / f"cnnlab-emulator-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.stat().st_uid != os.getuid():
        raise PermissionError(f"{folder} is another user's, so its code is not safe to load")
    return folder
