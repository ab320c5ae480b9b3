"""Users' classes in other forms than the manual's. Only what would go wrong is refused."""

import functools
from dataclasses import dataclass, field

import numpy as np
import pytest

import cnnlab
from cnnlab import Error, Model, Trainer, optim
from cnnlab import layers as L
from cnnlab.losses import Loss

X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
Y = np.arange(8) % 2


@pytest.fixture(autouse=True)
def _forget(monkeypatch):
    for family in L.Layer, Loss, optim.Optimizer:
        monkeypatch.setattr(family, "kinds", dict(family.kinds))


class Times:
    def forward(self, x, ctx):
        return self.k * x

    def backward(self, dy, ctx):
        return self.k * dy


class Squares:
    def forward(self, output, target, xp):
        return self.k * ((output - target) ** 2).sum(axis=1)

    def backward(self, output, target, xp):
        return 2 * self.k * (output - target)


class Descends:
    def apply(self, w, grad, state, lr, xp):
        w -= lr * grad


def trained(layer=None, loss="cross_entropy", optimizer="sgd"):
    model = Model([layer or L.Scale(3), L.Dense(2, init="he")], [3], loss, backend="numpy")
    Trainer(model, optimizer).fit(X, Y, epochs=3)
    return model


def assert_alike_once_saved(model, reference):
    model.save("model.safetensors")
    loss = cnnlab.load("model.safetensors").evaluate(X, Y)["loss"]
    assert loss == pytest.approx(reference.evaluate(X, Y)["loss"], rel=1e-6)


def without_ctx(method):
    return functools.wraps(method)(lambda self, x, ctx: method(self, x))


def test_layers_that_triple_as_the_built_in_does():
    class PassesOn(Times, L.Layer, kind="passes_on"):
        def __init__(self, k=3, **options):
            super().__init__(**options)
            self.k = k

    @dataclass
    class TakesItsFields(Times, L.Layer, kind="takes"):
        k: float

        def __init__(self, k, name=None):
            self.k = k
            super().__init__(name=name)

    class Constant(Times, L.Layer, kind="constant"):
        k: float = 3
        capturable: bool = True
        set_later: list

    @dataclass
    class Divides(Times, L.Layer, kind="divides"):
        k: float = 3
        methods: str = "a name that the base has too"

        def build(self, shape):
            return (shape[0] / 1,)

    class Decorated(L.Layer, kind="decorated"):
        forward = backward = without_ctx(lambda self, x: 3 * x)

    for layer in PassesOn(), PassesOn(3), TakesItsFields(3), Constant(), Divides(), Decorated():
        assert_alike_once_saved(trained(layer), trained())


def test_a_parameter_that_is_left_alone_gets_one_warning(capsys):
    class Fixed(Times, L.Layer, kind="fixed"):
        k = property(lambda self: self.p.value)

        def build(self, shape):
            self.p = self.declare("p", (1,), 3)
            return shape

    assert_alike_once_saved(trained(Fixed()), trained())
    assert capsys.readouterr().err.count("fixed1.p is used, but backward never sets") == 1


def test_a_layer_whose_copy_would_differ_or_fail_is_refused():
    class Forgets(Times, L.Layer, kind="forgets"):
        def __init__(self, k=1, name=None):
            super().__init__(name=name)
            self.k = k

    class Nameless(Times, L.Layer, kind="nameless"):
        def __init__(self):
            super().__init__()

    for layer in Forgets(3), Forgets(k=3), Nameless():
        with pytest.raises(Error, match="has an __init__"):
            Model([layer], [3])


def test_a_missing_decorator_is_named_where_it_matters():
    class Constant(Times, L.Layer, kind="constant"):
        k: float = 3

    class Unread(Times, L.Layer, kind="unread"):
        k: float = field(default=3)

    class Overruled(Descends, optim.Optimizer, kind="overruled"):
        lr: float = 0.5

    for make in (
        Unread,
        Overruled,
        lambda: Constant(2),
        lambda: L.Layer.parse({"constant": {"k": 2}}),
    ):
        with pytest.raises(Error, match="put @dataclass above"):
            make()


def test_a_loss_with_an_init_trains_and_is_saved_only_if_it_would_come_back():
    @dataclass
    class Usual(Squares, Loss, kind="usual"):
        k: float

    @dataclass
    class TakesItsFields(Squares, Loss, kind="takes"):
        k: float

        def __init__(self, k, reduction="mean"):
            self.k = k
            super().__init__(reduction=reduction)

    class Forgets(Squares, Loss, kind="forgets"):
        def __init__(self, k=1, **options):
            super().__init__(**options)
            self.k = k

    reference = trained(loss=Usual(3))
    assert_alike_once_saved(trained(loss=TakesItsFields(3)), reference)
    model = trained(loss=Forgets(3))
    assert model.evaluate(X, Y) == reference.evaluate(X, Y)
    with pytest.raises(Error, match="has an __init__"):
        model.save("forgets.safetensors")


@pytest.mark.parametrize("kind", ["", "brisk"])
def test_a_built_in_optimizer_with_other_defaults(kind):
    @dataclass
    class Brisk(optim.Adam, kind=kind):
        lr: float = 0.05

    assert_alike_once_saved(trained(optimizer=Brisk()), trained(optimizer=optim.Adam(0.05)))
    with pytest.raises(Error, match="must derive from Optimizer"):  # Adam's kernel would run

        class Mixed(Descends, optim.Adam, kind=kind):
            pass


def test_an_optimizer_with_an_init():
    class Proper(Descends, optim.Optimizer, kind="proper"):
        def __init__(self, rate):
            super().__init__(rate)

    class Hasty(Descends, optim.Optimizer, kind="hasty"):
        def __init__(self, lr):
            self.lr = lr

    assert_alike_once_saved(trained(optimizer=Proper(0.1)), trained(optimizer=optim.SGD(0.1)))
    with pytest.raises(Error, match=r"must call super\(\).__init__"):
        trained(optimizer=Hasty(0.1))


@pytest.mark.parametrize("thing", [optim.SGD(), [L.ReLU(), L.Tanh()]])
def test_gradcheck_says_what_it_takes(thing):
    with pytest.raises(Error, match="gradcheck takes a model, or a layer"):
        cnnlab.gradcheck(thing, [3])
