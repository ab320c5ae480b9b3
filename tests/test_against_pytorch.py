"""Whole models and whole training runs against PyTorch."""

import numpy as np
import pytest

from cnnlab import Model, Trainer, optim
from cnnlab import layers as L
from tests.devices import BACKENDS, use_backend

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
