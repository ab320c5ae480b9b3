"""NVRTC compiles every kernel for real. That takes no GPU and no driver."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from cnnlab.backends.cuda.conv import cuda_cores, specialized, tensor_cores
from cnnlab.backends.cuda.conv.problem import BAND_LINES, BAND_MULTIPLE, DIRECTIONS
from cnnlab.backends.cuda.conv.tensor_cores import Card
from cnnlab.backends.cuda.ops import batch, update
from cnnlab.backends.cuda.runtime import source
from cnnlab.backends.cuda.runtime.gpu import BLOCK, WARP
from cnnlab.backends.cuda.runtime.precision import BF16, FP16, FP32
from cnnlab.backends.cuda.runtime.source import Enum
from scripts.benchmarks.compiling import CUPY_ADDS
from tests.needs import missing
from tests.simulation.emulator.device import SHARED_LIMITS
from tests.simulation.ptx.parser import parse
from tests.simulation.stand_in.cubin import Cubin

ARCHITECTURES = [75, 80, 86, 89, 90, 100, 120]
FILES = sorted(path.stem for path in source.files().values() if path.suffix == ".cu")
TILED = [f"conv_{direction}" for direction in DIRECTIONS]
MMA = [f"mma_{direction}" for direction in DIRECTIONS]

# activation.cu compiles these. In the fused kernels exact_gelu, which has more to do, stands in.
LIGHT_FUNCTIONS = ("relu6", "silu", "hardswish", "hardsigmoid")


def usual_real(architecture):
    """sm_75 has only fp16. sm_89 stands for the later cards in fp16, as sm_86 is much like it."""
    return FP16 if architecture in (75, 89) else BF16


def switches(file):
    """The other settings of each constant that has a default: an enum's members, or on and off."""
    text = source.text(file)
    for name, default in re.findall(r"#ifndef (\w+)\n#define \1 (\d+)\n", text):
        cast = re.search(rf"= \((\w+)\){name};", text)
        meanings = source.type_named(file, cast[1]).names if cast else ["off", "on"]
        for value, meaning in enumerate(meanings):
            if value != int(default) and (meaning not in LIGHT_FUNCTIONS or file == "activation"):
                yield ((name, value),)


def variants(file, architecture):
    """The constants to compile with. sm_75 and sm_90 get the most, as there is no time for all."""
    thorough, real = architecture in (75, 90), usual_real(architecture)
    if file in TILED:
        return [
            FP32.constants + tile.constants for tile in cuda_cores.TILES[: None if thorough else 1]
        ]
    capability = divmod(architecture, 10)
    card = Card(capability, 132, SHARED_LIMITS[capability])
    if file in MMA:  # these are close to the limit on registers, so every tile counts
        found = tensor_cores.tiles_for(file.removeprefix("mma_"), card)
        return [real.constants + tile.constants for tile in found]
    if file == "mma_muon":
        return [real.constants + tensor_cores.fitted(tensor_cores.SMALL, card).constants]
    if file == "depthwise":  # the first, 7×7 at stride 1, needs the most registers
        sizes = sorted(specialized.SIZES, reverse=True)
        shapes = [
            specialized.depthwise_constants(size, step)
            for size in sizes
            for step in specialized.STRIDES
        ]
        found = [real.constants + shape for shape in shapes[: None if architecture == 90 else 1]]
        return found + [FP32.constants + shapes[0]] * thorough
    usual = real.constants if source.uses_real(file) else ()
    if not thorough:
        return [usual]
    float32 = [FP32.constants] if usual and not file.startswith("stem") else []
    return [usual, *float32, *(usual + switch for switch in switches(file) if architecture == 90)]


def has_its_turn(file, number, architecture):
    """To save minutes, the four architectures that are nearest to another share their variants."""
    sharing = [80, 86, 100, 120]
    if os.environ.get("CNNLAB_TEST_EVERY_VARIANT") or architecture not in sharing:
        return True
    return sharing[(FILES.index(file) + number) % len(sharing)] == architecture


VARIANTS = [
    pytest.param(
        file,
        constants,
        architecture,
        id="-".join([file, *(str(value) for _, value in constants), f"sm_{architecture}"]),
    )
    for file in FILES
    for architecture in ARCHITECTURES
    for number, constants in enumerate(variants(file, architecture))
    if has_its_turn(file, number, architecture)
]


@pytest.fixture(scope="module")
def nvrtc():
    try:
        from cupy.cuda import nvrtc

        nvrtc.getVersion()
    except (ImportError, RuntimeError):
        missing('NVRTC is not installed (pip install ".[cuda13]")')
    return nvrtc


def build(nvrtc, text, architecture):
    """(cubin, the compiler's log)"""
    if architecture not in nvrtc.getSupportedArchs():
        missing(f"NVRTC {nvrtc.getVersion()} does not know sm_{architecture}")
    options = [*source.OPTIONS, *CUPY_ADDS, f"-arch=sm_{architecture}", "--ptxas-options=-v"]
    if nvrtc.getVersion() >= (13, 0):
        options.append("--no-cache")  # a result from the driver's cache may come without its log
    program = nvrtc.createProgram(text, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, options)
        if architecture in (75, 90):  # `scripts/stand-in --ptx` must know every instruction
            parse(nvrtc.getPTX(program).decode())
        return nvrtc.getCUBIN(program), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program), pytrace=False)
    finally:
        nvrtc.destroyProgram(program)


def limits_of(cubin):
    """Of each kernel, as the driver will read them."""
    buffer = ctypes.create_string_buffer(cubin)  # with the last byte, which CuPy's wrapper drops
    return Cubin(ctypes.addressof(buffer)).kernels()


def tool(name):
    wheels = (file for folder in sys.path for file in Path(folder).glob(f"nvidia/*/bin/{name}"))
    found = next(wheels, None) or shutil.which(name)
    return found or missing(f"{name} is not installed (pip install nvidia-cuda-{name})")


def agreements(file):
    """C++ that compiles only if Python's idea of the file's types and constants is right."""
    text = source.text(file)
    claims = [f"BLOCK == {BLOCK}", f"WARP == {WARP}"]
    if file in MMA:
        claims += [f"STEP == {tensor_cores.STEP}", f"CHUNK == {tensor_cores.CHUNK}"]
    if file in TILED:
        claims += [f"STEP == {cuda_cores.STEP}", f"THREAD_ROWS == {cuda_cores.THREAD_ROWS}"]
    if file.startswith("stem"):
        claims += [f"STEM_THREADS == {specialized.THREADS}", f"FILTERS == {specialized.FILTERS}"]
        claims += [
            f"TAPS == {specialized.TAPS}"
            if "dw" in file
            else f"sizeof(Slice) == {specialized.SLICE_BYTES}"
        ]
    if file == "depthwise":
        claims += [f"WIDTH == {specialized.WIDTH}", f"CELLS == {specialized.CELLS}"]
    if file == "banded":
        claims += [
            f"BAND_LINES == {BAND_LINES}",
            f"BAND_MULTIPLE == {BAND_MULTIPLE}",
        ]
    if file == "augment":
        claims += [f"TILE == {batch.TILE}"]
    if file == "muon":
        claims += [f"SIDE == {update.SIDE}"]
    declarations = " ".join(re.findall(r"__global__[^{]*", text))
    used = {"Divisor", "Tick", *re.findall(r"\w+", declarations)} - {"real"}
    for name in used & set(re.findall(r"(?:struct|enum) (\w+)", text)):
        kind = source.type_named(file, name)
        claims.append(f"sizeof({name}) == {kind.dtype.itemsize}")
        if isinstance(kind, Enum):
            claims += [f"{member.upper()} == {kind.pack(member)}" for member in kind.names]
        for field, (dtype, _) in (kind.dtype.fields or {}).items():
            claims.append(f"sizeof({name}::{field}) == {dtype.itemsize}")
    return "".join(f'static_assert({claim}, "{claim}");\n' for claim in claims)


def local_bytes(log):
    """Registers that were spilled, and arrays that did not fit in them."""
    return [int(size) for size in re.findall(r"(\d+) bytes (?:stack frame|spill)", log)]


def machine_code(cubin):
    Path("kernel.cubin").write_bytes(cubin + b"\0")
    return subprocess.check_output(
        [tool("nvdisasm"), "--print-code", "--no-dataflow", "kernel.cubin"], text=True
    )


def main_loop(cubin):
    """How often each instruction stands in the loop that multiplies."""
    code = machine_code(cubin)
    # A loop reaches from a label to the last jump back to it.
    labels = re.finditer(r"^(\.L_x_\d+):", code, re.MULTILINE)
    loops = [code[label.end() : max(code.rfind(f"`({label[1]})"), 0)] for label in labels]
    loop = min((loop for loop in loops if "HMMA" in loop), key=len)
    return Counter(re.findall(r"\*/\s+(?:@!?U?P\w+ )?\s*([A-Z]\w+)", loop))


def check_main_loop(cubin, constants, architecture):
    tile, loop = dict(constants), main_loop(cubin)
    rows = tile["TILE_ROWS"] // tile["WARPS_DOWN"]
    columns = tile["TILE_COLUMNS"] // tile["WARPS_ACROSS"]
    threads = WARP * tile["WARPS_DOWN"] * tile["WARPS_ACROSS"]
    wide = tile["TILE_ROWS"] * (1 - tile["NARROW_A"]) + tile["TILE_COLUMNS"] * (
        1 - tile["NARROW_B"]
    )
    assert loop["HMMA"] >= rows * columns * tensor_cores.STEP // (16 * 8 * 16)
    assert loop["LDSM"] == (rows + columns) * tensor_cores.STEP // (16 * 16)
    assert loop["LDGSTS"] == (wide * 8 // threads if architecture >= 80 else 0)
    assert loop["BAR"] == 1
    assert loop["MUFU"] == 0  # a division would start from a reciprocal


@pytest.mark.parametrize(("file", "constants", "architecture"), VARIANTS)
def test_compiles_without_spills_to_the_launchers_signatures(nvrtc, file, constants, architecture):
    cubin, log = build(nvrtc, source.text(file, constants) + agreements(file), architecture)
    assert "warning" not in log
    assert set(local_bytes(log)) == {0}, log
    signatures, limits = source.signatures(file), limits_of(cubin)
    assert set(re.findall(r"Compiling entry function '(\w+)'", log)) == set(signatures)
    for kernel, signature in signatures.items():
        expected = [kind.dtype.itemsize for kind in signature.values()]
        assert limits[kernel].parameters == expected
    if file in MMA:
        check_main_loop(cubin, constants, architecture)


def test_only_the_kernel_that_is_asked_for_is_compiled(nvrtc):
    text = source.only("distance_sums", source.text("fused_norm", FP16.constants))
    cubin, log = build(nvrtc, text, 75)
    assert list(limits_of(cubin)) == ["distance_sums"] and "warning" not in log


def test_augmenting_takes_float64_only_for_a_rotation(nvrtc):
    def doubles(*constants):
        text = source.only("first_pass_of_bytes", source.text("augment", constants))
        return re.findall(
            r"\b(?:DADD|DMUL|DFMA|\w+\.F64)\b", machine_code(build(nvrtc, text, 75)[0])
        )

    assert doubles(("ROTATING", 1)) and not doubles()


def test_a_spill_would_be_noticed(nvrtc):
    cramped = cuda_cores.SMALL._replace(resident=12)
    _, log = build(nvrtc, source.text("conv_dw", cramped.constants), 90)
    assert max(local_bytes(log)) > 0


@pytest.mark.parametrize("architecture", [75, 89, 90])
def test_the_stand_in_reads_a_cubin_as_cuobjdump_does(nvrtc, architecture):
    cubin, _ = build(nvrtc, source.text("fused_norm", FP16.constants), architecture)
    Path("kernel.cubin").write_bytes(cubin + b"\0")
    usage = subprocess.check_output([tool("cuobjdump"), "-res-usage", "kernel.cubin"], text=True)
    rows = re.findall(r"Function (\w+):\s+REG:(\d+) STACK:\d+ SHARED:(\d+)", usage)
    reserved, limits = 1024 * (architecture >= 90), limits_of(cubin)
    expected = {name: (int(count), max(int(size) - reserved, 0)) for name, count, size in rows}
    assert {name: (one.registers, one.shared) for name, one in limits.items()} == expected
    assert limits["norm_forward"].threads == BLOCK and limits["norm_forward"].shared > 0
    cubin, _ = build(nvrtc, source.text("probe"), architecture)
    assert limits_of(cubin)["squares"].threads == 1024  # it has no launch bounds
