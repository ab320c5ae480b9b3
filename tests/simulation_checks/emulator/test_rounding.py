"""The emulator rounds as a GPU does: fused multiply-add, flushed denormals and truncated sums."""

import math
from fractions import Fraction

import numpy as np
import pytest

from cnnlab.backends.cuda.conv.problem import Plan, Problem
from cnnlab.backends.cuda.runtime.precision import BF16, FP16
from tests.backends.cuda.conv import reference
from tests.backends.cuda.conv.test_tensor_cores import open_cores, window
from tests.simulation.emulator import EmulatedDevice

# Every row of A is `a` and every column of B is `b`, so each of the sums is c + a · b.
SOURCE = """
#define KERNEL extern "C" __global__ void
#define DOT(name, call)                                                   \\
    KERNEL name(const unsigned* a, const unsigned* b, float* c) {         \\
        int near = threadIdx.x % 4, far = near + 4;                       \\
        float sums[4] = {*c, *c, *c, *c};                                 \\
        call;                                                             \\
        __syncwarp();                                                     \\
        if (threadIdx.x == 0) *c = sums[0];                               \\
    }
DOT(bf16, mma_bf16(sums, a[near], a[near], a[far], a[far], b[near], b[far]))
DOT(fp16, mma_fp16(sums, a[near], a[near], a[far], a[far], b[near], b[far]))
DOT(turing, mma_fp16_depth_8(sums, a[near], a[near], b[near]);
            mma_fp16_depth_8(sums, a[far], a[far], b[far]))

KERNEL multiply_add(const float* a, const float* b, float* c) {
    if (threadIdx.x == 0) *c = *a * *b + *c;
}
"""
CARDS = {  # the kernel, its format, the card, the products in a group, and the bits that they keep
    "T4": ("turing", FP16, (7, 5), 8, 24),
    "RTX 4090": ("bf16", BF16, (8, 9), 8, 24),
    "H100 in fp16": ("fp16", FP16, (9, 0), 16, 25),
    "H100 in bf16": ("bf16", BF16, (9, 0), 16, 25),
}


def run(name, a, b, c, capability=(9, 0)):
    device, arrays = EmulatedDevice(capability=capability), (a, b, np.float32([c]))
    memories = [device.allocate(array.nbytes) for array in arrays]
    for memory, array in zip(memories, arrays, strict=True):
        device.copy_in(memory.ptr, array)
    kernel = device.compile(SOURCE, ["bf16", "fp16", "turing", "multiply_add"])[name]
    device.launch(kernel, (1, 1, 1), (32, 1, 1), [np.uint64(memory.ptr) for memory in memories])
    device.copy_out(arrays[-1], memories[-1].ptr)
    return float(arrays[-1][0])


def dot(card, a, b, c):
    name, real, capability, _, _ = CARDS[card]
    a, b = (real.encode(np.pad(values, (0, 16 - len(values)))) for values in (a, b))
    return run(name, a, b, c, capability)


def multiply_add(a, b, c):
    return run("multiply_add", np.float32([a]), np.float32([b]), c)


def test_a_product_and_a_sum_round_once():
    # (1 + 2⁻¹³)² is 1 + 2⁻¹² + 2⁻²⁶, and a rounded product would lose the last term.
    assert multiply_add(1 + 2.0**-13, 1 + 2.0**-13, -1) == 2.0**-12 + 2.0**-26


def test_denormals_are_flushed_in_a_kernel_and_only_there():
    assert multiply_add(2.0**-100, 2.0**-26, 0) == 2.0**-126
    assert multiply_add(2.0**-100, 2.0**-27, 0) == 0
    assert multiply_add(2.0**-127, 2.0**100, 0) == 0
    assert np.float32(2.0**-100) * np.float32(2.0**-27) > 0


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_tensor_core_rounds_toward_zero(card, sign):
    # Three quarters of the last place of 2 would round up to a whole one.
    assert dot(card, [sign * 3 * 2.0**-12], [2.0**-12], sign * 2) == sign * 2


@pytest.mark.parametrize(("card", "gain"), [("T4", 0), ("RTX 4090", 0), ("H100 in fp16", 2.0**-22)])
def test_an_h100_keeps_one_more_bit_of_each_term(card, gain):
    assert dot(card, [2.0**-12] * 8, [2.0**-13] * 8, 1) == 1 + gain
    assert dot(card, [2.0**-12] * 8, [2.0**-12] * 8, 1) == 1 + 2.0**-21


@pytest.mark.parametrize("card", CARDS)
def test_nan_and_infinity_travel(card):
    assert dot(card, [np.inf, 1], [-1, 1], 1) == dot(card, [1], [1], -np.inf) == -np.inf
    for a, b, c in [([np.inf], [0], 1), ([np.inf], [1], -np.inf), ([1], [1], np.nan)]:
        assert math.isnan(dot(card, a, b, c))


def by_fractions(a, b, c, real, group, kept_bits):
    """The three steps at the top of mma.cc, in exact arithmetic."""

    def exponent(value, lowest=-126):
        return max(math.frexp(value)[1] - 1, lowest)

    def cut(value, place):
        return math.trunc(Fraction(value) / Fraction(2) ** place) * Fraction(2) ** place

    lowest = -14 if real == FP16 else -126
    for first in range(0, 16, group):
        pairs = [(x, y) for x, y in list(zip(a, b, strict=True))[first : first + group] if x * y]
        exponents = [exponent(x, lowest) + exponent(y, lowest) for x, y in pairs]
        top = max([*exponents, exponent(c) if c else -126])
        total = sum(cut(term, top - kept_bits) for term in [c, *(x * y for x, y in pairs)])
        c = float(cut(total, exponent(total) - 23))
    return c


@pytest.mark.parametrize("card", CARDS)
def test_random_sums_against_exact_arithmetic(card):
    rng, (_, real, _, group, kept_bits) = np.random.default_rng(0), CARDS[card]
    for _ in range(100):
        sizes = 2.0 ** rng.integers(-20, 8) * 2.0 ** rng.integers(-4, 4, (2, 16))
        values = rng.standard_normal((2, 16)) * sizes * (rng.random((2, 16)) < 0.9)
        a, b = real.decode(real.encode(values)).tolist()
        c = float(np.float32(rng.standard_normal() * sizes.mean() ** 2 * rng.choice([0, 1, 300])))
        assert dot(card, a, b, c) == by_fractions(a, b, c, real, group, kept_bits)


def test_a_deep_sum_drifts_toward_zero_within_the_tolerance_for_its_depth():
    """A T4's weight gradient over two 56×56 maps, whose drift is more than float32's 10⁻⁵."""
    cores, g = open_cores("sm_75-fp16"), window(56, 32, 32, samples=2)
    trial = reference.random_trial(cores.gpu, g)
    found, _ = trial.run(cores, "dw", Plan(cores.plans(Problem("dw", g))[0].tile, splits=1))
    expected = reference.by_numpy(trial)[2]
    toward_zero = (expected - found) * np.sign(expected) / np.abs(expected).max()
    assert np.mean(toward_zero > 0) > 0.75
    assert 1e-5 < toward_zero.max() < reference.truncation(FP16, 2 * 56 * 56) / 2
