"""Whole models and whole training runs against PyTorch."""

import numpy as np
import pytest

from cnnlab import Model, Trainer, optim
from cnnlab import layers as L
from tests.devices import BACKENDS, use_backend

pytestmark = pytest.mark.usefixtures("large_scores")

SMALL = [
    *(L.Conv(6), L.ReLU(), L.MaxPool(2)),
    *(L.Conv(5, bias=False), L.BatchNorm(), L.ReLU(), L.AvgPool(2)),
    *(L.Flatten(), L.Dense(7), L.Tanh(), L.Dense(3), L.Softmax()),
]
OPTIMIZERS = [
    optim.SGD(0.05),
    optim.SGD(0.05, 0.9, nesterov=True, weight_decay=5e-3),
    optim.Adam(1e-2, weight_decay=1e-2),
    optim.AdamW(1e-2),
    optim.Muon(0.02, weight_decay=0.1, groups=[optim.Group("conv2.*", 2, 0.5)]),
    optim.Muon(0.1, 0.6, False, 3, True, optim.SGD(0.05, 0.85, groups=[optim.Group("*.bias", 4)])),
]


@pytest.fixture
def Twin(torch):
    from scripts.benchmarks.twin import Twin

    return Twin


def samples(count, shape, classes):
    generator = np.random.default_rng(0)
    return generator.standard_normal((count, *shape)), generator.integers(classes, size=count)


def torch_loss(torch, twin, x, y, **options):
    logits = twin(torch.from_numpy(x).permute(0, 3, 1, 2))
    return torch.nn.functional.cross_entropy(logits, torch.from_numpy(y), **options)


def assert_same_weights(model, twin, tolerance):
    for name, value in model.state_dict().items():
        np.testing.assert_allclose(value, twin.tensor(name), atol=tolerance, rtol=0, err_msg=name)


@pytest.mark.parametrize(
    "optimizer", OPTIMIZERS, ids=["sgd", "nesterov", "adam", "adamw", "muon", "muon_sgd"]
)
@pytest.mark.parametrize(
    ("backend", "precision", "tolerance"),
    [("numpy", "fp64", 1e-10), *((name, "fp32", 1e-4) for name in BACKENDS)],
)
def test_twenty_steps_follow_pytorch(
    torch, Twin, monkeypatch, optimizer, backend, precision, tolerance
):
    model = Model(SMALL, (8, 8, 3), backend=use_backend(monkeypatch, backend), precision=precision)
    twin, (x, y) = Twin(model).double(), samples(18, (8, 8, 3), 3)
    theirs = twin.optimizer(optimizer)
    for _ in range(4):
        for start in range(0, 18, 4):  # five steps, the last one short
            theirs.zero_grad()
            torch_loss(torch, twin, x[start : start + 4], y[start : start + 4]).backward()
            theirs.step()
    Trainer(model, optimizer, batch_size=4, shuffle=False).fit(x, y, epochs=4)
    assert_same_weights(model, twin, tolerance)


def test_schedule_groups_clipping_smoothing_and_accumulation_follow_pytorch(torch, Twin):
    loss = {"name": "cross_entropy", "label_smoothing": 0.1}
    model = Model(SMALL, (8, 8, 3), loss, backend="numpy", precision="fp64")
    twin, (x, y) = Twin(model), samples(16, (8, 8, 3), 3)
    special = list(twin.named["batchnorm1"].parameters())
    others = [p for p in twin.parameters() if not any(p is q for q in special)]
    groups = [{"params": special, "lr": 0.4, "weight_decay": 0}, {"params": others}]
    theirs = torch.optim.SGD(groups, lr=0.1, momentum=0.9, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(theirs, 6)
    for _ in range(3):
        for batches, count in (([slice(0, 5), slice(5, 10)], 10), ([slice(10, 15), [15]], 6)):
            theirs.zero_grad()
            for some in batches:
                total = torch_loss(
                    torch, twin, x[some], y[some], label_smoothing=0.1, reduction="sum"
                )
                (total / count).backward()
            assert torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.3) > 0.3
            theirs.step()
            schedule.step()

    groups = [{"match": "batchnorm*", "lr_factor": 4, "decay_factor": 0}]
    ours = optim.SGD(0.1, 0.9, weight_decay=0.01, groups=groups)
    Trainer(model, ours, 5, False, schedule="cosine", accumulate=2, clip_norm=0.3).fit(x, y, 3)
    assert_same_weights(model, twin, 1e-10)


@pytest.mark.parametrize("network", ["cnn4", "vgg16", "resnet18", "cifar10_fast"])
def test_a_real_network_has_pytorchs_outputs_and_gradients(torch, Twin, network):
    overrides = {"backend": "numpy", "precision": "fp64", "loss": "cross_entropy"}
    model = Model.from_config(network, overrides | {"test_augment": False})
    twin, (x, y) = Twin(model), samples(17 if network in ("cnn4", "vgg16") else 4, (32, 32, 3), 4)
    theirs = twin.eval()(torch.from_numpy(x).permute(0, 3, 1, 2)).softmax(1).detach()
    np.testing.assert_allclose(model.predict(x), theirs, atol=1e-10)

    loss, gradients = model.gradients(x, y)
    their_loss = torch_loss(torch, twin.train(), x, y)
    their_loss.backward()
    assert loss == pytest.approx(their_loss.item(), rel=1e-10)
    for name, gradient in gradients.items():
        np.testing.assert_allclose(gradient, twin.tensor(name, grad=True), atol=1e-9, err_msg=name)


def random_layers(name, rng, channels):
    """The layers of that name, with random options. `channels` is a multiple of 6."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    kernel, stride, apart = pick(1, 3, 5, 7), pick(1, 2), pick(2, 3)
    window, squeeze = (kernel, stride, kernel // 2), [L.GlobalAvgPool(), L.Dense(channels)]
    depthwise = L.Conv(channels, *window, groups="depthwise")
    return {
        "grouped": [L.Conv(6 * pick(1, 2, 3), *window, groups=pick(2, 3, 6))],
        "depthwise": [depthwise],
        "dilated": [L.Conv(6, 3, stride, apart, dilation=apart, groups=pick(1, 2))],
        "activations": [L.Concat([[L.SiLU()], [L.GELU(exact=True)], [L.Scale(3), L.ReLU6()]])],
        "hard": [L.Scale(2), L.Concat([[L.HardSwish()], [L.HardSigmoid()]])],
        "layernorm": [L.LayerNorm(pick(1e-6, 0.1))],
        "groupnorm": [L.GroupNorm(pick(1, 2, 3), pick(1e-5, 0.1))],
        "channel_scale": [L.ChannelScale(0.3)],
        "concat": [L.Concat([[L.Conv(pick(1, 5, 8))], [], [L.Tanh()]])],
        "gate": [L.Gate([*squeeze, L.Sigmoid()]), L.Gate([L.Conv(channels, 1), L.Tanh()])],
        "repeat": [L.Repeat(pick(2, 3), [L.Residual([L.Conv(channels, 1), L.Tanh()])])],
        "transposed": [
            L.ConvTranspose(pick(1, 3, 8), (kernel + 1, 3), (apart, stride), pick(0, 1), (1, 0))
        ],
        "upsample": [L.Upsample(apart, pick("nearest", "bilinear")), L.Upsample(2, "bilinear")],
        "mobile": [depthwise, L.BatchNorm(), pick(L.ReLU6(), L.SiLU(), L.HardSwish())],
    }[name]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "name",
    [
        *("grouped", "depthwise", "dilated", "activations", "hard", "layernorm", "groupnorm"),
        *("channel_scale", "concat", "gate", "repeat", "mobile", "transposed", "upsample"),
    ],
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_layer_has_pytorchs_gradients_on_random_shapes(
    torch, Twin, monkeypatch, backend, name, seed
):
    rng = np.random.default_rng([seed, *name.encode()])
    count, height, width, sixes = rng.integers([2, 3, 3, 1], [6, 12, 12, 5]).tolist()
    # The first convolution's gradient passes through the layers under test, so it checks their dx.
    layers = [L.Conv(6 * sixes), *random_layers(name, rng, 6 * sixes), L.Flatten(), L.Dense(3)]
    model = Model(layers, (height, width, 2), backend=use_backend(monkeypatch, backend))
    state = model.state_dict()
    model.load_state_dict(
        {k: v + 0.1 * rng.random(v.shape) * (v.ndim == 1) for k, v in state.items()}
    )
    twin, (x, y) = Twin(model).double(), samples(count, model.input_shape, 3)

    loss, gradients = model.gradients(x, y)
    their_loss = torch_loss(torch, twin, x, y)
    their_loss.backward()
    assert loss == pytest.approx(their_loss.item(), rel=1e-4)
    size = max(np.abs(gradient).max() for gradient in gradients.values())
    for key, gradient in gradients.items():
        np.testing.assert_allclose(gradient, twin.tensor(key, True), 0, 2e-5 * size, err_msg=key)
