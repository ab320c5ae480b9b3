"""Modules and launches. A launch is held to the real cubin, and its source or its PTX is run."""

import ctypes
import math
import re
import sys
import traceback
from pathlib import Path

import numpy as np

from tests.simulation import stand_in
from tests.simulation.emulator import CompileError
from tests.simulation.emulator.device import MAX_BLOCK, MAX_GRID
from tests.simulation.stand_in import calls, cards, memory, streams
from tests.simulation.stand_in.calls import Code, Refusal, api, behind, put, put_handle
from tests.simulation.stand_in.cubin import Cubin

_MAX_THREADS, _STATIC_SHARED, _REGISTERS, _DYNAMIC_SHARED = 0, 1, 4, 8  # attributes of a function

# What CuPy's array header expects of NVRTC, beyond what the emulator's shim has.
_FOR_CUPY = """
typedef long ptrdiff_t;
#define NULL 0
#define assert(condition)
#define __popcll __builtin_popcountll
"""


class Module:
    def __init__(self, card, limits, source, options):
        self.card, self.limits = card, limits
        names = sorted(limits, key=lambda name: source.find(f" {name}("))
        if stand_in.runs_ptx():
            self.kernels = card.emulator.compile(source, names, options)
        else:
            self.kernels = card.emulator.compile(_with_cupys_header(source), names)


class Function:
    def __init__(self, module, name):
        self.card, self.limits, self.kernel = module.card, module.limits[name], module.kernels[name]
        self.dynamic_shared = cards.SHARED_WITHOUT_ASKING - self.limits.shared

    @property
    def most_threads(self):
        """A warp gets its registers in lots of 256."""
        warp = math.ceil(32 * self.limits.registers / 256) * 256
        return min(self.limits.threads, cards.REGISTERS // warp * 32)


def _being_compiled():
    """(source, options). A cubin holds neither, but the function of CuPy's that loads it does."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "_compile_with_cache_cuda":
            return frame.f_locals["source"], frame.f_locals["options"]
    raise Refusal(Code.NOT_SUPPORTED, "the stand-in runs only what CuPy compiles from source")


def _with_cupys_header(source):
    """CuPy's own kernels, for x + y or a sum, need just its array types. g++ lacks the others."""
    bare, included = re.subn(r'#include [<"]cupy/.*', "", source)
    header = Path(sys.modules["cupy"].__file__).parent / "_core/include/cupy/carray.cuh"
    return f'{_FOR_CUPY}#include "{header}"\n{bare}' if included else source


@api("cuModuleLoadData")
def load_module(result, image):
    card, cubin = cards.in_context(), Cubin(image)
    compiler, _ = sys.modules["cupy"].cuda.nvrtc.getVersion()
    if compiler > cards.driver_version() // 1000:
        raise Refusal(Code.INVALID_IMAGE, f"the driver is too old for a cubin of CUDA {compiler}")
    if cubin.architecture != card.profile.architecture:
        raise Refusal(Code.WRONG_ARCHITECTURE, f"the cubin is for sm_{cubin.architecture}")
    try:
        put_handle(result, Module(card, cubin.kernels(), *_being_compiled()))
    except CompileError as error:
        raise Refusal(Code.NOT_SUPPORTED, f"this cannot be run:\n{error}") from error


@api("cuGetProcAddress", "cuGetProcAddress_v2")
def other_library():
    """A library with a CUDA runtime of its own starts here, and may not check for errors."""
    reason = "a library such as cuBLAS or CUB was used. The stand-in cannot run machine code."
    calls.fault(reason, Code.NOT_SUPPORTED, lasting=True)
    return Code.NOT_SUPPORTED


@api("cuModuleGetFunction")
def get_function(result, handle, text):
    module, name = behind(handle, Module), ctypes.string_at(text).decode()
    if name not in module.limits:
        raise Refusal(Code.NOT_FOUND, f"the cubin has no kernel {name}")
    function = Function(module, name)
    entry = function.kernel.entry
    if entry.sizes[: entry.count] != function.limits.parameters:
        raise Refusal(Code.INVALID_IMAGE, f"NVRTC and g++ give {name}'s parameters other sizes")
    put_handle(result, function)


@api("cuFuncGetAttribute")
def get_attribute(result, attribute: int, handle):
    function = behind(handle, Function)
    values = {
        _MAX_THREADS: function.most_threads,
        _STATIC_SHARED: function.limits.shared,
        _REGISTERS: function.limits.registers,
        _DYNAMIC_SHARED: function.dynamic_shared,
    }
    put(result, values[attribute])


@api("cuFuncSetAttribute")
def set_attribute(handle, attribute: int, value: int):
    function = behind(handle, Function)
    if attribute != _DYNAMIC_SHARED:
        raise Refusal(Code.NOT_SUPPORTED, f"the stand-in lacks attribute {attribute}")
    if value + function.limits.shared > 1024 * function.card.profile.shared_kb:
        raise Refusal(Code.INVALID_VALUE, f"the card has no {value} bytes of shared memory")
    function.dynamic_shared = value


@api("cuLaunchKernel")
def launch(
    handle, gx: int, gy: int, gz: int, bx: int, by: int, bz: int, shared: int, queue, pointers
):
    function, grid, block = behind(handle, Function), (gx, gy, gz), (bx, by, bz)
    card, stream, name = cards.in_context(), streams.stream_of(queue), function.kernel.name
    _check_sizes(function, grid, block, shared)
    arguments = _arguments(pointers, function.limits.parameters)
    blocks = blocks_named_by(arguments)
    owners = {function.card, stream.card, *(block.card for block in blocks if block.card)}
    if owners != {card}:
        raise Refusal(Code.INVALID_HANDLE, f"{name}: its code, stream or memory is another card's")

    def run(rivals):
        memory.require_alive(blocks, name)
        return card.emulator.run(function.kernel, grid, block, arguments, shared, rivals or ())

    stream.add(run)


def _check_sizes(function, grid, block, shared):
    name, sizes = function.kernel.name, zip(grid + block, MAX_GRID + MAX_BLOCK, strict=True)
    if not all(1 <= size <= limit for size, limit in sizes):
        raise Refusal(Code.INVALID_VALUE, f"{name}: no card starts {grid} blocks of {block}")
    if math.prod(block) > function.most_threads:
        reason = f"{name}: {block} is more than its {function.most_threads} threads"
        raise Refusal(Code.OUT_OF_RESOURCES, reason)
    if shared > function.dynamic_shared:
        reason = f"{name}: it asks for {shared} bytes of shared memory, and may have only"
        raise Refusal(Code.INVALID_VALUE, f"{reason} {function.dynamic_shared}")


def _arguments(pointers, sizes):
    """As in CUDA, each is copied at the launch, and the cubin alone says how many bytes."""
    addresses = (ctypes.c_uint64 * len(sizes)).from_address(pointers) if sizes else []
    pairs = zip(addresses, sizes, strict=True)
    return [np.frombuffer(ctypes.string_at(address, size), np.uint8) for address, size in pairs]


def blocks_named_by(arguments):
    """A pointer is a whole argument, or the first field of one of CuPy's arrays."""
    words = (int(value[:8].view(np.uint64)[0]) for value in arguments if len(value) >= 8)
    return [block for word in words if (block := memory.block_at(word))]
