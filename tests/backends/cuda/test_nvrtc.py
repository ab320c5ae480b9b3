"""NVRTC compiles every kernel for real. That takes no GPU and no driver."""

import re
import struct

import pytest

from cnnlab import resources
from cnnlab.backends.cuda import grids, source, tiles
from cnnlab.backends.cuda.parameters import Enum
from tests.needs import missing

ARCHITECTURES = [75, 80, 86, 89, 90, 100, 120]
CUPY_ADDS = ["-ftz=true", "--device-as-default-execution-space"]
FILES = sorted(path.stem for path in resources.folder("kernels").glob("*.cu"))
VARIANTS = [
    pytest.param(file, constants, id="-".join([file, *(str(value) for _, value in constants)]))
    for file in FILES
    for constants in ([t.constants for t in tiles.TILES] if "TILE_" in source.text(file) else [()])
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
        return nvrtc.getCUBIN(program), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program), pytrace=False)
    finally:
        nvrtc.destroyProgram(program)


def parameter_sizes(cubin, kernel):
    """The bytes of each parameter, as the driver will read them from the cubin, an ELF file."""
    cubin += b"\0"  # CuPy's wrapper drops the last byte
    (table,) = struct.unpack_from("<Q", cubin, 0x28)
    stride, count, names = struct.unpack_from("<HHH", cubin, 0x3A)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + i * stride) for i in range(count)]
    wanted = f".nv.info.{kernel}\0".encode()
    [(position, size)] = [
        (offset, size)
        for name, offset, size in sections
        if cubin.startswith(wanted, sections[names][1] + name)
    ]
    sizes, end = {}, position + size
    while position < end:
        form, attribute, length = struct.unpack_from("<BBH", cubin, position)
        if attribute == 0x17:  # EIATTR_KPARAM_INFO
            ordinal, flags = struct.unpack_from("<4xH2xI", cubin, position + 4)
            sizes[ordinal] = flags >> 18
        position += 4 + (length if form == 4 else 0)
    return [sizes[ordinal] for ordinal in sorted(sizes)]


def agreements(file):
    """C++ that compiles only if Python's idea of the file's types and constants is right."""
    text = source.text(file)
    claims = [f"BLOCK == {grids.BLOCK}", f"WARP == {grids.WARP}"]
    if "TILE_" in text:
        claims += [f"STEP == {tiles.STEP}", f"THREAD_ROWS == {tiles.THREAD_ROWS}"]
    declarations = " ".join(re.findall(r"__global__[^{]*", text))
    used = {"Divisor", "Tick", *re.findall(r"\w+", declarations)}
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


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("file", "constants"), VARIANTS)
def test_compiles_without_spills_to_the_launchers_signatures(nvrtc, file, constants, architecture):
    cubin, log = build(nvrtc, source.text(file, constants) + agreements(file), architecture)
    assert "warning" not in log
    assert set(local_bytes(log)) == {0}, log
    signatures = source.signatures(file)
    assert set(re.findall(r"Compiling entry function '(\w+)'", log)) == set(signatures)
    for kernel, signature in signatures.items():
        expected = [kind.dtype.itemsize for kind in signature.values()]
        assert parameter_sizes(cubin, kernel) == expected


def test_a_spill_would_be_noticed(nvrtc):
    cramped = tiles.SMALL._replace(resident=12)
    _, log = build(nvrtc, source.text("conv_dw", cramped.constants), 90)
    assert max(local_bytes(log)) > 0
