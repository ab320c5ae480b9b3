"""Muon's op against the oracle, which works on the singular values."""

import numpy as np
import pytest

from cnnlab.backends.cuda import CudaBackend
from cnnlab.backends.cuda.ops import update
from cnnlab.backends.cuda.runtime.verification import TOLERANCE, KernelMismatch
from cnnlab.backends.types import Matrix, MuonOptions, Tick
from tests import oracle
from tests.backends.bench import Bench
from tests.devices import open_backend
from tests.simulation.emulator import EmulatedDevice
from tests.simulation.emulator.saboteur import Saboteur

# Wide, tall, square, a single row, and one of several tiles. What lies between them is frozen.
SHAPES = [(6, 27), (24, 12), (16, 16), (1, 9), (70, 150)]
OPTIONS = [MuonOptions(0.6, True, 3, True), MuonOptions(0.95, False, 5, False)]


def follow(bench, options, steps=3, shapes=SHAPES, spread=1.0):
    """Yields the weights on the backend and the oracle's after each step."""
    starts = np.cumsum([64, *(64 * (rows * columns // 64 + 2) for rows, columns in shapes)])
    matrices = [Matrix(int(starts[i]), *shape, 1 + i / 4, i / 10) for i, shape in enumerate(shapes)]
    backend, expected, states = bench.backend, 0.1 * bench.normal(starts[-1]), [{} for _ in shapes]
    weights, velocity = bench.state(expected), bench.state(np.zeros_like(expected))
    for step in range(1, steps + 1):
        lr, gradients = 0.2 / step, bench.normal(len(expected), spread=spread)
        for (start, *shape, factor, decay), state in zip(matrices, states, strict=True):
            w, g = (flat[start:][: np.prod(shape)].reshape(shape) for flat in (expected, gradients))
            oracle.muon(w, g, state, lr * factor, decay, *options)
        clock = backend.clock(Tick(step=step, lr=lr))
        backend.muon(weights, bench.input(gradients), velocity, matrices, clock, options)
        yield weights, expected


@pytest.mark.parametrize("options", OPTIONS)
def test_it_follows_the_oracle(bench, options):
    for weights, expected in follow(bench, options):
        bench.check(weights, expected, slack=3)


@pytest.mark.parametrize("spread", [0.0, 1e30])
def test_the_size_of_the_gradient_does_not_matter(bench, spread):
    for weights, expected in follow(bench, OPTIONS[0], 1, SHAPES[:2], spread):
        bench.check(weights, expected, slack=3)


def check_16_bits(gpu):
    """Each rounding is off by ε/2, and each of three steps may triple the error of those before."""
    for weights, expected in follow(Bench(gpu, np.random.default_rng(0)), OPTIONS[0], 2):
        gpu.gpu.as_real(weights)  # from now on the update must keep its mirror
        found = gpu.download(weights)
        np.testing.assert_allclose(found, expected, rtol=0, atol=gpu.real.epsilon)
    mirror = gpu.download(gpu.gpu.mirror_of(weights))
    np.testing.assert_array_equal(mirror, gpu.real.decode(gpu.real.encode(found)))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("device", ["emulator", "gpu"])
def test_in_16_bits(device, precision):
    check_16_bits(gpu := open_backend(device, precision))
    assert update.newton_schulz_difference(gpu.gpu) <= TOLERANCE / 20


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "fp16"), ((9, 0), "fp32")])
def test_no_bank_conflicts_in_its_products(capability, precision):
    device = EmulatedDevice(capability=capability, count_conflicts=True, reverse=True)
    gpu = CudaBackend(device, precision).gpu
    batch = update.Matrices(gpu, [Matrix(0, 72, 80, 1, 0)])
    batch.newton_schulz(gpu.zeros((batch.x_size,), gpu.real.dtype), (1, 1, 1), precision != "fp32")
    assert device.bank_conflicts == 0


def test_a_wrong_kernel_warns_and_the_plain_one_takes_over():
    class OnlyTheTunedOne(Saboteur):
        def compile(self, source, names):
            is_plain = "muon_start" in source
            return (EmulatedDevice if is_plain else Saboteur).compile(self, source, names)

    device = OnlyTheTunedOne("times_x", "keep * kept[j]", "keep * kept[0]", safety_net=True)
    with pytest.warns(KernelMismatch, match="Newton-Schulz"):
        check_16_bits(CudaBackend(device, "fp16"))


@pytest.mark.parametrize("device", ["emulator", "gpu"])
def test_a_step_that_overflowed_moves_nothing(device):
    gpu = open_backend(device, "fp16")
    w, v, g = (gpu.upload(np.full(64, value, np.float32)) for value in (1, 2, np.inf))
    gpu.adjust_loss_scale(scale := gpu.new_loss_scale(), g)
    gpu.muon(w, g, v, [Matrix(0, 8, 8, 1, 0.1)], gpu.clock(Tick(lr=1)), OPTIONS[0], scale)
    assert (gpu.download(w) == 1).all() and (gpu.download(v) == 2).all()
