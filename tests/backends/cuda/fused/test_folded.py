"""A batch norm that no gradient passes through is part of its convolution's epilogue."""

from functools import partial

import numpy as np
import pytest

from cnnlab import Model
from cnnlab import layers as L
from cnnlab.api.model import core_of
from cnnlab.backends import cuda
from scripts.benchmarks.launches import Recorder, launches_of
from scripts.benchmarks.workloads import Workload
from tests.backends.cuda.fused.block_reference import Case, compare
from tests.devices import open_backend, use_backend


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("device", ["emulator", "gpu"])
def test_the_result_is_rounded_only_once(device, precision):
    gpu, usual = open_backend(device, precision), Case((3, 9, 7, 72), training=False)
    for case in [
        usual._replace(function=None, gamma=False),
        usual._replace(residual=True, bias=True),
        usual._replace(residual=True, shape=(2, 5, 5, 11)),
        usual._replace(residual=True, shape=(9, 40), nan=True),
    ]:
        compare(gpu, case)
    if device == "emulator":
        assert gpu.device.launches.count("fold_norm") == 4


def unit(filters, kernel, **options):
    conv = L.Conv(filters, kernel, padding="same", trainable=False, **options)
    return [conv, L.BatchNorm(trainable=False)]


def frozen_network():
    """A stem, a bottleneck with a projection, and a mobile block, whose sum no ReLU follows."""
    bottleneck = [*unit(8, 1), L.ReLU(), *unit(8, 3, groups=2), L.ReLU(), *unit(16, 1, bias=False)]
    mobile = [*unit(16, 3, groups=16), L.ReLU(), *unit(16, 1)]
    body = [L.Residual(bottleneck, unit(16, 1)), L.ReLU(), L.Residual(mobile)]
    return [*unit(8, 3), L.ReLU(), *body, L.GlobalAvgPool(), L.Dense(3)]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 4e-3)])
@pytest.mark.parametrize("device", ["emulator", "gpu"])
def test_frozen_stages_and_inference_equal_the_layers(monkeypatch, device, precision, tolerance):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((3, 7, 5, 3)), np.arange(3)
    backend = use_backend(monkeypatch, device)
    folded = Model(frozen_network(), x.shape[1:], backend=backend, precision=precision)
    plain = Model(frozen_network(), x.shape[1:], backend="numpy", precision="fp64", fuse=False)
    for _ in range(2):  # nothing may be left over from the first weights
        state = {k: rng.standard_normal(v.shape) for k, v in plain.state_dict().items()}
        state = {k: 0.5 + abs(v) if "running_var" in k else v / 2 for k, v in state.items()}
        results = []
        for model in folded, plain:
            model.load_state_dict(state)
            results.append(model.gradients(x, y)[1] | {"outputs": model.predict(x)})
        for key, expected in results[1].items():
            atol = tolerance * np.abs(expected).max()
            np.testing.assert_allclose(results[0][key], expected, rtol=0, atol=atol, err_msg=key)
    if device == "emulator":
        launches = core_of(folded).ops.device.launches
        assert "fold_norm" in launches and not any(name.startswith("norm") for name in launches)


def test_resnet50_moves_under_8_gb_in_inference(monkeypatch):
    monkeypatch.setattr(cuda, "open_gpu", partial(cuda.CudaBackend, Recorder()))
    workload = Workload("resnet50", 128, training=False)
    launches = launches_of(workload, workload.model("cuda", "bf16"))
    assert sum(launch.bytes_moved for launch in launches) < 8e9
