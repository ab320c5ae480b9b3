"""Every statement of inline assembly runs, from NVRTC's real PTX, and gives NumPy's answers."""

import re
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

from cnnlab.backends.cuda.conv import tensor_cores
from cnnlab.backends.cuda.conv.problem import DIRECTIONS, Plan
from cnnlab.backends.cuda.conv.verification import window_for
from cnnlab.backends.cuda.runtime import source
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.precision import BF16, FP16
from tests.backends.cuda.conv.reference import check, random_trial
from tests.simulation.emulator import KernelFault, build
from tests.simulation.ptx import PtxDevice

HEADER = source.files()["ptx.cuh"].read_text(encoding="utf-8").replace("#pragma once", "")

# ---- The checks. Each takes a device. ----


def convolve(direction, precision, device):
    """The product spans several tiles, and is deep enough to use each stage more than once."""
    cores = tensor_cores.TensorCores(Gpu(device, precision))
    tile = next(one for one in cores.tiles(direction) if (one.rows, one.columns) == (64, 64))
    trial = random_trial(cores.gpu, window_for(direction, tile))
    check(trial, cores, Plan(tile, 1), directions=[direction])


def run(device, body, threads, x, y):
    """y, after each thread t of a block has run `body`. Both arrays are seen as 32-bit words."""
    kernel = f"""extern "C" __global__ void kernel(const unsigned* x, unsigned* y) {{
        int t = threadIdx.x;
        {body}
    }}"""
    gpu, compiled = Gpu(device), device.compile(HEADER + kernel, ["kernel"])["kernel"]
    arrays = [gpu.upload(array.view(np.int32)) for array in (x, y)]
    device.launch(compiled, (1, 1, 1), (threads, 1, 1), [np.uint64(one.address) for one in arrays])
    return gpu.download(arrays[1]).view(y.dtype)


def pack(real, device):
    ties = 1 + np.arange(8) * real.epsilon / 2
    edges = [0.0, 65504, 65519, 65520, 3.4e38, np.inf, 2.0**-24, 2.0**-25, 3 * 2.0**-25, np.nan]
    some = np.concatenate([ties, edges, np.random.default_rng(0).standard_normal(110)])
    x = np.concatenate([some, -some]).astype(np.float32)
    body = f"y[t] = pack_{real.name}(__uint_as_float(x[2 * t]), __uint_as_float(x[2 * t + 1]));"
    found = run(device, body, len(x) // 2, x, np.zeros(len(x), real.dtype))
    np.testing.assert_array_equal(real.decode(found), real.decode(real.encode(x)))


def widen(device):
    every_fp16 = np.arange(2**16, dtype=np.uint32)
    body = "for (; t < 65536; t += 1024) y[t] = __float_as_uint(widen_fp16(x[t]));"
    found = run(device, body, 1024, every_fp16, np.zeros(2**16, np.float32))
    np.testing.assert_array_equal(found, every_fp16.astype(np.uint16).view(np.float16))


def multiply_at_depth_8(device):
    """The convolutions use it only on sm_75, but later cards have it too."""
    rng = np.random.default_rng(0)
    a, b, sums = (rng.integers(-99, 100, shape) for shape in [(16, 8), (8, 8), (16, 8)])
    body = """float* pairs = (float*)y + 2 * t;
        float sums[4] = {pairs[0], pairs[1], pairs[64], pairs[65]};
        mma_fp16_depth_8(sums, x[t], x[32 + t], x[64 + t]);
        pairs[0] = sums[0], pairs[1] = sums[1], pairs[64] = sums[2], pairs[65] = sums[3];"""
    found = run(device, body, 32, np.vstack([a, b]).astype(np.float16), sums.astype(np.float32))
    np.testing.assert_array_equal(found, sums + a @ b.T)


IN_FP16 = {f"{one}-fp16": partial(convolve, one, "fp16") for one in DIRECTIONS}
IN_FP16 |= {"pack-fp16": partial(pack, FP16), "widen": widen, "depth-8": multiply_at_depth_8}
IN_BF16 = {f"{one}-bf16": partial(convolve, one, "bf16") for one in DIRECTIONS}
IN_BF16 |= {"pack-bf16": partial(pack, BF16)}
CHECKS = {75: IN_FP16, 90: IN_FP16 | IN_BF16}


@cache
def passed(architecture, name):
    """The statements that ran in a check."""
    device = PtxDevice(capability=divmod(architecture, 10))
    CHECKS[architecture][name](device)
    return frozenset(device.assembly)


@pytest.mark.parametrize(
    ("architecture", "name"), [(number, name) for number in CHECKS for name in CHECKS[number]]
)
def test_it_agrees_with_numpy(architecture, name):
    assert passed(architecture, name)


# ---- No statement is left out ----

ASM = r"\b(?:asm|__asm|__asm__)\b"
TEMPLATE = rf'{ASM}[\w\s]*\(\s*((?:"[^"]*"\s*)+)'  # the strings that follow it
FROM_SM_80 = r"cp\.async|bf16|m16n8k16"  # sm_75 has no such instruction


def without_comments(text):
    return re.sub(r"//[^\n]*|/\*.*?\*/", "", text, flags=re.DOTALL)


def templates(text):
    """Of each statement of assembly, as "cvt.f32.f16 %0, %1;"."""
    found = re.findall(TEMPLATE, text)
    assert len(found) == len(re.findall(ASM, text)), "a statement does not start with a string"
    return ["".join(re.findall(r'"([^"]*)"', strings)).strip() for strings in found]


def statements_for(architecture, header=HEADER):
    """Those that it can compile. The preprocessor makes one of each use of a macro."""
    Path("header.h").write_text(header, encoding="utf-8")
    found = templates(build.run("g++", "-E", "-P", f"-D__CUDA_ARCH__={architecture}0", "header.h"))
    assert len(set(found)) == len(found), "two statements cannot be told apart"
    return [one for one in found if architecture >= 80 or not re.search(FROM_SM_80, one)]


def never_run(architecture, header=HEADER):
    ran = set().union(*(passed(architecture, name) for name in CHECKS[architecture]))

    def has_run(template):
        pattern = r"[%\w]+".join(map(re.escape, re.split(r"%\d+", template)))
        return any(re.fullmatch(pattern, statement) for statement in ran)

    return [one for one in statements_for(architecture, header) if not has_run(one)]


@pytest.mark.parametrize("architecture", CHECKS)
def test_every_statement_has_run(architecture):
    assert never_run(architecture) == []


def test_a_new_statement_would_be_missed():
    new = 'void f(int x) { asm volatile("popc.b32 %0, " "%0;" : "+r"(x)); }'
    assert never_run(75, HEADER + new) == ["popc.b32 %0, %0;"]


def test_no_statement_is_in_another_file_or_for_another_architecture():
    texts = {name: path.read_text(encoding="utf-8") for name, path in source.files().items()}
    assert [name for name in texts if re.search(ASM, without_comments(texts[name]))] == ["ptx.cuh"]
    compiled = [statement for number in CHECKS for statement in statements_for(number)]
    for start in templates(without_comments(HEADER)):  # in a macro, only the start is a string
        assert any(statement.startswith(start) for statement in compiled), start


# ---- The checks bite ----


class Saboteur(PtxDevice):
    """Changes a piece of ptx.cuh wherever that is included."""

    def __init__(self, right, wrong, **options):
        super().__init__(**options)
        assert HEADER.count(right) == 1, "the assembly has changed: plant this fault anew"
        self.right, self.wrong = right, wrong

    def compile(self, text, names):
        return super().compile(text.replace(self.right, self.wrong), names)


FAULTS = {
    "halves swapped": (75, "pack-fp16", "%0, {a, b};", "%0, {b, a};"),
    "rounded toward zero": (90, "pack-bf16", "cvt.rn.bf16x2", "cvt.rz.bf16x2"),
    "rows of A swapped": (75, "forward-fp16", "{%4, %5}, {%6}", "{%5, %4}, {%6}"),
    "depths of B swapped": (90, "forward-fp16", "{%8, %9}", "{%9, %8}"),
    "the other format": (90, "forward-bf16", '(mma_bf16, "bf16")', '(mma_bf16, "f16")'),
    "not transposed": (75, "dw-fp16", ".x4.trans.", ".x4."),
    "no wait": (90, "forward-bf16", "cp.async.wait_group %0;", ""),
    "a wait for too few": (90, "forward-bf16", '"n"(PENDING)', '"n"(PENDING + 1)'),
    "no group": (90, "forward-bf16", "cp.async.commit_group;", ""),
    "padding is read": (90, "forward-bf16", "16, %2;", "16;"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_a_check(fault):
    architecture, name, right, wrong = FAULTS[fault]
    device = Saboteur(right, wrong, capability=divmod(architecture, 10))
    with pytest.raises((AssertionError, KernelFault), match=r"(?i)not equal|out of bounds"):
        CHECKS[architecture][name](device)
