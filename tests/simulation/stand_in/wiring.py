"""Puts the stand-in's functions where CuPy looks for CUDA's and NCCL's.

The driver and NCCL are shared libraries, so loading ours first under their names is enough. The
runtime is not. From 14.3, CuPy takes its functions from the tables of `cuda.bindings`, which we
fill in before it looks. Earlier versions have the runtime linked in, so there each function gets a
jump to ours written over its first bytes, in memory.
"""

import atexit
import ctypes
import importlib
import mmap
import os
import platform
import re
import struct
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from unittest.mock import patch

from tests.simulation.emulator import build
from tests.simulation.stand_in import calls, nccl

for _module in ("cards", "streams", "graphs", "memory", "kernels"):  # each declares its functions
    importlib.import_module(f"tests.simulation.stand_in.{_module}")

WORDS = 10  # no function has more arguments that we read
_LEFT_ALONE = {"cudaGetErrorName", "cudaGetErrorString", "cudaRuntimeGetVersion"}  # need no card
_Callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
_callback = _Callback(lambda name, words: calls.call(name.decode(), words))

# Every argument of these functions is an integer or a pointer, so one signature serves for all.
# Once Python has begun to end, `callback` is null and they do nothing.
_HEAD = f"""
using Word = unsigned long;
#define WORDS {", ".join(f"Word a{i}" for i in range(WORDS))}
#define FORWARD(name, parameters, ...)                   \\
    extern "C" int name parameters {{                    \\
        Word words[] = {{__VA_ARGS__}};                  \\
        return callback ? callback(#name, words) : 0;    \\
    }}
#define FUNCTION(name) FORWARD(name, (WORDS), {", ".join(f"a{i}" for i in range(WORDS))})
int (*callback)(const char*, Word*);
"""

# The exceptions: NCCL passes its id by value, and returns its error's text.
_NCCL = f"""
struct Id {{ char bytes[{nccl.ID_BYTES}]; }};
FORWARD(ncclCommInitRank, (Word a, Word b, Id id, Word c), a, b, Word(&id), c)
FORWARD(ncclCommInitRankConfig, (Word a, Word b, Id id, Word c), a, b, Word(&id), c)
extern "C" const char* ncclGetErrorString(int) {{ return "the stand-in refused"; }}
"""


def _library(soname, names, extra=""):
    """A loaded library whose functions call ours."""
    source = _HEAD + extra + "".join(f"FUNCTION({name})\n" for name in sorted(names))

    def make(folder):
        (folder / "main.cc").write_text(source)
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{soname}", "-Wl,-Bsymbolic"]
        build.run("g++", *flags, "main.cc", "-o", "library.so", cwd=folder)

    library = ctypes.CDLL(str(build.cached(make, soname, source)))
    slot = ctypes.c_void_p.in_dll(library, "callback")
    slot.value = _address(_callback)
    atexit.register(setattr, slot, "value", None)
    return library


def _address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def _declared(pattern):
    return {name for name in calls.FUNCTIONS if re.match(pattern, name)}


@cache
def load_libraries():
    if build.obstacle():
        raise SystemExit(f"stand-in: {build.obstacle()}")
    os.environ["CUPY_ACCELERATORS"] = ""  # or CuPy's sums would go to CUB, which is machine code
    _library("libcuda.so.1", _declared("cu[A-Z]"))
    if os.environ.get("STAND_IN_NCCL") != "0":
        unused = {f"nccl{name}" for name in nccl.UNUSED}
        _library("libnccl.so.2", _declared("nccl(?!CommInitRank)") | unused, _NCCL)


@cache
def redirect_cupy():
    """Call it before CuPy is imported. A CuPy whose files are missing is left to fail by itself."""
    spec = PathFinder.find_spec("cupy_backends")
    folders = spec.submodule_search_locations if spec else []
    for runtime in (file for one in folders for file in Path(one).glob("cuda/api/runtime.*.so")):
        listed = re.findall(r"(\w+) [tT] (\w+)\n", build.run("nm", runtime))
        symbols = {name: int(offset, 16) for offset, name in listed}
        if "cudaMalloc" in symbols:
            _write_jumps(runtime, symbols)
        else:
            _fill_tables()


def _replaced(names):
    """All of CUDA's, so that one which the stand-in lacks says so."""
    return {name for name in names if re.match("cu(da)?[A-Z]", name)} - _LEFT_ALONE


def _fill_tables():
    modules = (importlib.import_module(f"cuda.bindings.cy{one}") for one in ("runtime", "driver"))
    capsules = {name: entry for module in modules for name, entry in module.__pyx_capi__.items()}
    ours = _library("libstand-in.so", names := _replaced(capsules))
    for name in names:
        ctypes.pythonapi.PyCapsule_SetPointer(ctypes.py_object(capsules[name]), ours[name])
    runtime = importlib.import_module("cuda.bindings.runtime")
    _ask_for_a_text(lambda code: runtime.cudaGetErrorName(runtime.cudaError_t(code)))


def _write_jumps(runtime, symbols):
    if platform.machine() != "x86_64":
        raise SystemExit("stand-in: on this processor it needs CuPy 14.3 or later")
    ours = _library("libstand-in.so", names := _replaced(symbols))
    base = _address(ctypes.CDLL(str(runtime)).PyInit_runtime) - symbols["PyInit_runtime"]
    for name in names:
        jump = b"\x48\xb8" + struct.pack("<Q", _address(ours[name])) + b"\xff\xe0"  # mov, jmp rax
        start = base + symbols[name]
        page = start - start % mmap.PAGESIZE
        anything = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
        size = ctypes.c_size_t(start + len(jump) - page)
        if ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), size, anything):
            raise SystemExit("stand-in: this system forbids changing code. Use CuPy 14.3 or later.")
        ctypes.memmove(start, jump, len(jump))
    _ask_for_a_text(ctypes.CFUNCTYPE(None, ctypes.c_int)(base + symbols["cudaGetErrorName"]))


def _ask_for_a_text(error_name):
    """The real runtime looks for the driver once, at its first error. Later on that would pass for
    the start of a library such as cuBLAS."""
    refuse = (lambda: calls.Code.NOT_SUPPORTED, [])
    with patch.dict(calls.FUNCTIONS, dict.fromkeys(_declared("cuGetProcAddress"), refuse)):
        error_name(calls.Code.INVALID_VALUE)
