"""Networks with a pool before a norm, or a residual layer: their plans, and what those compute."""

from functools import partial

import numpy as np
import pytest

from cnnlab import Model
from cnnlab import layers as L
from cnnlab.api.model import core_of
from cnnlab.backends import cuda
from scripts.benchmarks.launches import Recorder, launches_of
from scripts.benchmarks.workloads import Workload
from tests.devices import use_backend


def conv(kernel=3, stride=1, **options):
    return L.Conv(8, kernel, stride, kernel // 2, bias=False, **options)


def branch(stride=1, **options):
    first = [conv(3, stride, **options), L.BatchNorm(**options), L.ReLU()]
    return [*first, conv(**options), L.BatchNorm(**options)]


def projection():
    return [conv(1, 2), L.BatchNorm()]


ADD, POOL = "norm_add_forward", "pool_and_sum"
NETWORKS = {  # each with the kernel that it should use, if either
    "identity": ([conv(), L.Residual(branch()), L.ReLU()], ADD),
    "projection": ([conv(), L.Residual(branch(2), projection()), L.ReLU()], ADD),
    "frozen_branch": ([conv(), L.Residual(branch(trainable=False)), L.ReLU()], ADD),
    "only_a_norm": ([conv(), L.Residual([L.BatchNorm()]), L.ReLU()], ADD),
    "first_to_learn": ([L.Residual(branch(2), projection()), L.ReLU()], ADD),
    "only_its_end_learns": ([L.Residual([L.ReLU(), conv(), L.BatchNorm()]), L.ReLU()], ADD),
    "only_its_shortcut_learns": (
        [L.Residual(branch(2, trainable=False), projection()), L.ReLU()],
        ADD,
    ),
    "nested": ([L.Residual([L.Residual(branch()), L.ReLU(), L.BatchNorm()]), L.ReLU()], ADD),
    "another_activation": ([L.Residual(branch()), L.GELU()], None),
    "no_activation": ([L.Residual(branch())], None),
    "no_last_norm": ([L.Residual([conv()]), L.ReLU()], None),
    "pool_first": ([conv(), L.MaxPool(2), L.BatchNorm(scale=False), L.ReLU(), L.MaxPool(2)], POOL),
    "overlapping_pool_first": ([conv(), L.MaxPool(3, 2), L.BatchNorm(), L.ReLU()], None),
}


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("device", ["emulator", "gpu"])
def test_a_plan_equals_its_layers(monkeypatch, device, name):
    layers, kernel = NETWORKS[name]
    layers, generator = [*layers, L.Flatten(), L.Dense(3)], np.random.default_rng(0)
    x, y = generator.standard_normal((3, 7, 5, 8)), np.arange(3)
    fused = Model(layers, x.shape[1:], backend=use_backend(monkeypatch, device))
    plain = Model(layers, x.shape[1:], backend="numpy", precision="fp64", fuse=False)

    # Scales of both signs, and running statistics that are not the initial ones.
    state = {k: generator.standard_normal(v.shape) for k, v in plain.state_dict().items()}
    state = {k: 0.5 + abs(v) if "running_var" in k else v / 4 for k, v in state.items()}
    results = []
    for model in (fused, plain):
        model.load_state_dict(state)
        results.append(model.gradients(x, y)[1] | {"outputs": model.forward(x)})
    assert results[0].keys() == results[1].keys()
    for key, expected in results[1].items():
        np.testing.assert_allclose(results[0][key], expected, rtol=1e-4, atol=1e-5, err_msg=key)
    if device == "emulator":
        assert {ADD, POOL} & set(core_of(fused).ops.device.launches) == {kernel} - {None}


@pytest.mark.parametrize(
    ("config", "plain_ops"),
    [
        ("cifar10_fast", {"scale": 2}),  # the head
        ("resnet18", {"avg_pool": 1, "avg_pool_backward": 1}),
        ("resnet18_imagenet", {"avg_pool": 1, "avg_pool_backward": 1}),
    ],
)
def test_what_the_shipped_networks_leave_to_plain_ops(monkeypatch, config, plain_ops):
    monkeypatch.setattr(cuda, "open_gpu", partial(cuda.CudaBackend, Recorder()))
    workload = Workload(config, 2)
    kernels = [
        one.kernel.split(".") for one in launches_of(workload, workload.model("cuda", "bf16"))
    ]
    names = [
        name for file, name in kernels if file in ("activation", "elementwise", "norm", "pool")
    ]
    assert {name: names.count(name) for name in names} == plain_ops
    assert ["fused_norm", "distance_sums"] not in kernels
