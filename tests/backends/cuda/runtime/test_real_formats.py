"""The host and the kernels round to 16 bits alike, and as PyTorch does."""

import numpy as np
import pytest

from cnnlab.backends.cuda.runtime.device import Grid
from cnnlab.backends.cuda.runtime.gpu import BLOCK
from cnnlab.backends.cuda.runtime.precision import BF16, FP16

each_format = pytest.mark.parametrize("real", [BF16, FP16], ids=["bf16", "fp16"])


def awkward_values(real):
    """Numbers of the format, the ties between them, the floats beside those, and the extremes."""
    numbers = real.decode(np.arange(0, 2**16, dtype=np.uint16).view(real.dtype))
    numbers = np.sort(numbers[np.isfinite(numbers)]).astype(np.float64)
    ties = ((numbers[:-1] + numbers[1:]) / 2).astype(np.float32)[::7]
    beside = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
    extremes = [np.nan, np.inf, -np.inf, 65519.0, 65520.0, 3.4e38, -3.4e38]
    values = np.concatenate([numbers[::7], ties, *beside, extremes]).astype(np.float32)
    return values[~(np.abs(values) < 2.0**-126)]  # the GPU flushes float32's denormals to zero


@each_format
def test_the_host_rounds_as_pytorch_does(torch, real):
    values = awkward_values(real)
    kind = {BF16: torch.bfloat16, FP16: torch.float16}[real]
    expected = torch.from_numpy(values).to(kind).float().numpy()
    np.testing.assert_array_equal(real.decode(real.encode(values)), expected)


@each_format
def test_a_kernel_rounds_as_the_host_does(gpu, real):
    if real == BF16 and gpu.device.capability < (8, 0):
        pytest.skip("this card has no bf16")
    values = awkward_values(real)
    y = gpu.gpu.empty(values.shape, real.dtype)
    arguments = (gpu.upload(values), None, None, None, False, y, None, 1, 1, y.size)
    grid = Grid((y.size // 64 + 1, 1, 1), (BLOCK, 1, 1))
    gpu.gpu.launch("conv_finish.finish", grid, *arguments, constants=real.constants)
    expected = real.decode(real.encode(values))
    np.testing.assert_array_equal(real.decode(gpu.download(y)), expected)
