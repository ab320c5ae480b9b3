"""Traces, saliency and Grad-CAM, against PyTorch's autograd and examples worked by hand."""

from dataclasses import dataclass

import numpy as np
import pytest

from cnnlab import Callback, Error, Model, Trainer
from cnnlab import layers as L
from cnnlab.api.model import core_of
from cnnlab.data.images.reading import Fitting
from cnnlab.data.preprocessing import Normalization
from cnnlab.model import inspection
from tests.devices import BACKENDS, use_backend

pytestmark = pytest.mark.usefixtures("large_scores")

NESTED = [
    L.Conv(4, trainable=False),
    L.Repeat(1, [L.BatchNorm(), L.Residual([L.Conv(4), L.BatchNorm(), L.ReLU()])]),
    L.Concat([[], [L.Conv(2, name="side"), L.Tanh()]]),
    L.Conv(5, stride=2, padding=1),
    L.ReLU(name="last"),
    L.Conv(4, stride=2, padding=1),
    *(L.Flatten(), L.Dropout(), L.Dense(3), L.Softmax()),
]
X = np.random.default_rng(0).integers(256, size=(5, 8, 10, 3), dtype=np.uint8)
Y = np.array([0, 1, 2, 1, 0])
EVERY_BACKEND = pytest.mark.parametrize(
    ("backend", "fuse"), [("numpy", False), *((name, True) for name in BACKENDS)]
)


def nested(**options):
    """With running statistics that are far from any batch's."""
    model = Model(NESTED, X.shape[1:], **options)
    core_of(model).preprocessing.normalization = Normalization([0.5], [0.25])
    rng = np.random.default_rng(1)
    tensors = model.state_dict()
    moved = {name: rng.uniform(0.5, 2, 4) for name in tensors if "running" in name}
    model.load_state_dict(tensors | moved)
    model.classes = ["bird", "cat", "dog"]
    return model


def in_pytorch(torch, model):
    """The scores in eval mode, the input, and some layers' outputs by name."""
    from scripts.benchmarks.twin import Twin

    twin, maps = Twin(model).double().eval(), {}
    for name in "side", "last", "residual1":
        twin.named[name].register_forward_hook(lambda _, __, y, name=name: maps.update({name: y}))
    x = torch.from_numpy((X / 255 - 0.5) / 0.25).permute(0, 3, 1, 2).requires_grad_()
    return twin(x), x, maps


def assert_close(ours, theirs, tolerance=1e-4):
    theirs = np.asarray(theirs)
    assert theirs.any()
    np.testing.assert_allclose(ours, theirs, atol=tolerance * abs(theirs).max())


@EVERY_BACKEND
def test_a_trace_as_predict_runs_it(torch, monkeypatch, backend, fuse):
    model = nested(backend=use_backend(monkeypatch, backend), fuse=fuse)
    z, x, _ = in_pytorch(torch, model)
    loss = torch.nn.functional.cross_entropy(z, torch.from_numpy(Y))
    (dx,) = torch.autograd.grad(loss, x, retain_graph=True)
    trace = model.trace(X, Y, training=False)
    assert_close(trace["conv1"].delta, dx.permute(0, 2, 3, 1))
    assert_close(trace["softmax1"].output, model.predict(X))
    assert not np.allclose(model.trace(X, Y)["conv1"].delta, trace["conv1"].delta, atol=1e-3)

    dy = np.random.default_rng(2).standard_normal((5, 3))
    (dx,) = torch.autograd.grad(z.softmax(1), x, torch.from_numpy(dy))
    trace = model.trace(X, output_gradient=dy, training=False)
    assert_close(trace["conv1"].delta, dx.permute(0, 2, 3, 1))
    assert_close(trace["softmax1"].output_gradient, dy)


@EVERY_BACKEND
def test_saliency_and_gradcam(torch, monkeypatch, backend, fuse):
    model = nested(backend=use_backend(monkeypatch, backend), fuse=fuse)
    monkeypatch.setattr(inspection, "BATCH", 3)
    z, x, maps = in_pytorch(torch, model)
    cases = [(None, z.argmax(1), None, "last"), ("cat", 1, "side", "side")]
    for target, labels, layer, theirs in [*cases, (Y, Y, "repeat1", "residual1")]:
        score = z[range(5), labels].sum()
        dx, slope = torch.autograd.grad(score, [x, maps[theirs]], retain_graph=True)
        assert_close(model.saliency(X, target), dx.abs().amax(1))
        heat = (slope.mean((2, 3), keepdim=True) * maps[theirs]).sum(1, keepdim=True).relu()
        heat = torch.nn.functional.interpolate(heat.detach(), (8, 10), mode="bilinear")
        assert_close(model.gradcam(X, target, layer), heat[:, 0])
    assert_close(model.saliency(X / 255, 2), model.saliency(X, "dog"))


@pytest.mark.parametrize("device", ["emulator", "gpu"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_in_16_bits_a_small_gradient_survives(monkeypatch, device, precision):
    layers = [L.Scale(1e-4), L.Scale(1e-4), L.Scale(1e4), L.Scale(1e-4)]
    backend = use_backend(monkeypatch, device, precision)
    model = Model([L.Scale(1e4), *layers], [2], "mse", backend, precision)
    x = [[1.0, 2.0]]
    assert_close(model.saliency(x, 1), [[0, 1e-4]], 0.03)
    assert_close(model.trace(x, output_gradient=[[3, 1]])["scale2"].delta, [[3e-8, 1e-8]], 0.03)
    assert model.health(x, [[3.0, 4.0]])["scale2"].delta_norm == pytest.approx(5e-8, rel=0.03)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_users_own_layer(monkeypatch, backend):
    monkeypatch.setattr(L.Layer, "kinds", dict(L.Layer.kinds))

    @dataclass
    class Square(L.Layer, kind="square"):
        def forward(self, x, ctx):
            ctx.save(self, x)
            return x * x

        def backward(self, dy, ctx):
            return 2 * ctx.restore(self)[0] * dy

    model = Model(
        [Square(), L.GlobalAvgPool()], (4, 4, 2), "mse", use_backend(monkeypatch, backend)
    )
    x = np.random.default_rng(0).standard_normal((3, 4, 4, 2)) * [0, 1]
    assert_close(model.saliency(x, 1), abs(2 * x[..., 1]) / 16)
    assert_close(model.gradcam(x, 1), x[..., 1] ** 2 / 16)
    assert model.health(x, np.ones((3, 2)))["square1"].dead == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_looking_inside_does_not_disturb_training(monkeypatch, backend):
    class Looking(Callback):
        def after_step(self, trainer):
            model = trainer.model
            model.trace(X, Y)
            model.health(X, Y)
            model.gradcam(X[:1])

    results = []
    for callbacks in [], [Looking()]:
        model = nested(backend=use_backend(monkeypatch, backend))
        Trainer(model, "adam", 2, accumulate=2).fit(X, Y, callbacks=callbacks)
        results.append(model.state_dict())
    np.testing.assert_equal(*results)


def test_a_masks_class_is_scored_where_it_wins():
    """The scores are the pixels themselves, so each one that counts has a slope of 1."""
    model = Model([L.Scale(1)], (1, 4, 3), backend="numpy")
    x = np.eye(3)[[0, 0, 0, 2]].reshape(1, 1, 4, 3)
    found = [model.saliency(x, target)[0, 0].tolist() for target in (None, 0, 1)]
    assert found == [[0, 0, 0, 1], [1, 1, 1, 0], [1, 1, 1, 1]]


@pytest.mark.parametrize("size", [(9, 14), (3, 5)])
def test_a_model_of_tiles_takes_images_of_any_size(size):
    """The same scores: the map is the mask of the class that the whole image has most of."""
    model = Model([L.Scale(1)], (4, 4, 3), backend="numpy")
    core_of(model).preprocessing.images = Fitting("tiles")
    mask = np.random.default_rng(0).choice(3, size, p=[0.2, 0.2, 0.6])
    assert_close(model.saliency(np.eye(3)[mask][None])[0], mask == 2)
    assert model.gradcam(np.eye(3)[mask][None], 1).shape == (1, *size)


@pytest.mark.parametrize(
    ("task", "end", "outputs"),
    [("classes", [L.GlobalAvgPool()], 1), ("masks", [], 1)]
    + [(task, [L.GlobalAvgPool()], 2) for task in ("tags", "values")]
    + [("values", [], 2)],
)
def test_gradcam_for_every_task(task, end, outputs):
    """Channel k speaks for label k, and against the other."""
    loss = "mse" if task == "values" else "binary_cross_entropy"
    layers = [L.Scale(1), L.Conv(outputs, 1, bias=False), *end]
    model = Model(layers, (1, 2, 2), loss, "numpy", task=task)
    weights = np.array([[1.0, -1], [-1, 1]])[-outputs:]
    model.load_state_dict({"conv1.weight": weights.reshape(outputs, 1, 1, 2)})
    x = np.eye(2).reshape(1, 1, 2, 2)
    for label in 0, 1:
        heat = model.gradcam(x, label, "scale1" if end else None)[0, 0]
        assert (heat > 0).tolist() == [label == 0, label == 1]


def test_a_trace_is_a_table():
    model = Model([L.Dense(1, bias=False), L.ReLU()], [2], "quadratic", "numpy")
    model.load_state_dict({"dense1.weight": np.array([[2.0, -1]])})
    trace = model.trace([[3, 1], [0, 1]], output_gradient=[[0.5], [7]])
    assert repr(trace).splitlines() == [
        "layer   ā (signal)  a (output)  Δ (delta)",
        "dense1      [3, 1]         [5]  [1, -0.5]",
        "            [0, 1]        [-1]     [0, 0]",
        "relu1          [5]         [5]      [0.5]",
        "              [-1]         [0]        [0]",
    ]
    assert "<td>relu1</td><td>[5]</td><td>[5]</td><td>[0.5]</td>" in trace._repr_html_()
    assert "5×8×10×3: -2 to 2" in repr(nested(backend="numpy").trace(X, Y))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda m: m.trace(X), "either the targets y or an output_gradient"),
        (lambda m: m.trace(X, Y, output_gradient=np.ones((5, 3))), "either the targets"),
        (lambda m: m.trace(X, output_gradient=np.ones(3)), r"\(3,\), but .* has \(5, 3\)"),
        (lambda m: m.trace(X, output_gradient=np.full((5, 3), np.nan)), "NaN"),
        (lambda m: m.trace(X, Y, training="eval"), "true or false"),
        (lambda m: m.saliency(X[0]), r"x\[None\]"),
        (lambda m: m.saliency(X, "cats"), "Did you mean 'cat'"),
        *((lambda m, t=t: m.saliency(X, t), "from 0 to 2") for t in (3, -1, 1.5, True)),
        (lambda m: m.saliency(X, [0, 1]), "one for each of the 5 samples"),
        (lambda m: m.gradcam(X, layer="lost"), "Did you mean 'last'"),
        (lambda m: m.gradcam(X, layer="dense1"), "a vector of 3. Try 'last'"),
        (lambda m: Model([L.Dense(2)], [2]).gradcam([[0, 1]]), "use model.saliency"),
        (lambda m: Model([L.Flatten(), L.Dense(2)], (8, 10, 3)).gradcam(X), "no feature maps"),
    ],
)
def test_a_mistake_is_explained(call, words):
    with pytest.raises(Error, match=words):
        call(nested(backend="numpy"))
