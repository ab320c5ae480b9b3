"""What the planner offers a backend, and what it promises, whichever blocks that one takes."""

import numpy as np
import pytest

from cnnlab import Model
from cnnlab import layers as L
from cnnlab.api.model import core_of
from cnnlab.backends.layer_ops import PlainBlock
from cnnlab.backends.numpy import NumpyBackend
from cnnlab.model import fusion

SHAPE = (6, 6, 4)


def name_of(block):
    return " ".join(type(stage).__name__ for stage in block.stages)


class NotingBlock(PlainBlock):
    """It notes whom it feeds."""

    following = end = None

    def feeds(self, following, end=None):
        self.following, self.end = following, end


class Offers:
    """Stands for a backend that takes the blocks that `takes` says."""

    def __init__(self, takes):
        self.takes = takes
        self.names = []
        self.taken = []

    def fuse(self, block, training):
        self.names.append(name_of(block))
        if not self.takes:
            return None
        self.taken.append(NotingBlock(None, block))
        return self.taken[-1]


def offers_for(layers, takes=False, training=True):
    offers = Offers(takes)
    model = Model(layers, SHAPE, backend="numpy")
    fusion.plan(core_of(model).network.layers, offers, training)
    return offers


def conv():
    return L.Conv(4, bias=False)


def test_the_longest_run_comes_first_and_none_starts_with_an_activation():
    assert offers_for([conv(), L.BatchNorm(), L.ReLU(), L.MaxPool(2)]).names == [
        "Affine Norm Activation MaxPool",
        "Affine Norm Activation",
        "Affine Norm",
        "Affine",
        "Norm Activation MaxPool",
        "Norm Activation",
        "Norm",
        "MaxPool",
    ]


def test_a_pool_may_come_before_the_norm():
    offers = offers_for([conv(), L.MaxPool(2), L.BatchNorm(), L.ReLU()], takes=True)
    assert offers.names == ["Affine MaxPool Norm Activation"]


@pytest.mark.parametrize(
    ("branch", "end"),
    [([conv(), L.BatchNorm()], "Affine Norm"), ([conv()], "Affine"), ([L.BatchNorm()], "Norm")],
)
def test_a_residual_end_is_offered_with_its_activation_and_then_without(branch, end):
    names = offers_for([L.Residual(branch), L.ReLU()]).names
    assert names[:2] == [f"{end} Shortcut Activation", f"{end} Shortcut"]


@pytest.mark.parametrize("training", [True, False])
def test_a_residual_that_drops_its_branch_is_fused_only_for_inference(training):
    names = offers_for([L.Residual([conv()], drop=0.5)], training=training).names
    assert ("Affine Shortcut" in names) != training


def test_a_block_feeds_only_a_neighbour_that_alone_sees_its_output():
    residual = L.Residual([conv(), L.ReLU(), conv()], [L.BatchNorm()])
    layers = [conv(), L.MaxPool(2), conv(), residual, conv(), L.BatchNorm(), L.AvgPool(1), conv()]
    blocks = offers_for(layers, takes=True).taken
    links = [(name_of(one.block), name_of(one.following.block)) for one in blocks if one.following]
    assert links == [
        ("Affine MaxPool", "Affine"),
        ("Affine Shortcut", "Affine Norm"),
        ("Affine Activation", "Affine Shortcut"),
    ]


def test_a_block_feeds_a_residual_only_if_its_shortcut_is_the_identity():
    first, *others = offers_for([conv(), bottleneck()], takes=True).taken
    assert [first.end, first.following] == others
    assert offers_for([conv(), bottleneck([conv()])], takes=True).taken[0].following is None


def bottleneck(shortcut=()):
    return L.Residual([conv(), L.BatchNorm(), L.ReLU6(), conv(), L.BatchNorm()], list(shortcut))


NETWORKS = {
    "lone_layers": [L.MaxPool(2), L.BatchNorm(), conv(), conv()],
    "no_activation": [bottleneck(), bottleneck()],
    "any_activation": [bottleneck(), L.GELU()],
    "gate_with_a_factor_for_each_value": [
        L.Gate([L.GlobalAvgPool(), L.Dense(144), L.Sigmoid(), L.Reshape(list(SHAPE))])
    ],
    "projection": [bottleneck([conv()])],
    "no_norm": [L.Residual([conv(), L.ReLU(), conv()]), L.Tanh()],
    # The outer layer hands one dy to both branches, so the inner one must not add into it.
    "nested": [L.Residual([bottleneck()])],
    "nested_in_the_shortcut": [L.Residual([conv(), L.ReLU()], [bottleneck()])],
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_plan_of_every_block_on_offer_equals_its_layers(monkeypatch, name):
    monkeypatch.setattr(NumpyBackend, "fuse", lambda ops, block, training: NotingBlock(ops, block))
    layers = [conv(), *NETWORKS[name], L.Flatten(), L.Dense(3)]
    x = np.random.default_rng(0).standard_normal((3, *SHAPE))
    results = []
    for fuse in True, False:
        model = Model(layers, SHAPE, backend="numpy", precision="fp64", seed=0, fuse=fuse)
        results.append(model.gradients(x, np.arange(3))[1] | {"outputs": model.forward(x)})
    fused, plain = results
    assert fused.keys() == plain.keys()
    for key, expected in plain.items():
        np.testing.assert_allclose(fused[key], expected, rtol=1e-9, atol=1e-12, err_msg=key)
