"""Gradient clipping, and twenty steps of each optimizer beside the oracle's."""

import numpy as np
import pytest

from cnnlab import optim
from cnnlab.backends.types import Segment, Tick
from tests import oracle

STEPS = 20

# (size of the buffer, its segments). What lies in no segment is frozen.
LAYOUTS = {
    "one": (301, [Segment(0, 301, 1.0, 0.0)]),
    "groups": (
        1500,
        [
            Segment(64, 65, 1.0, 0.1),
            Segment(128, 192, 0.5, 0.0),
            Segment(192, 1219, 2.0, 0.01),
            Segment(1344, 1411, 0.0, 0.1),
        ],
    ),
}
LONG = (140_003, [Segment(0, 70_001, 1.0, 0.1), Segment(70_016, 140_003, 0.5, 0.0)])
MANY = (64 * 150, [Segment(64 * i, 64 * i + 1 + i % 64, 1 + i / 99, i / 999) for i in range(150)])

SGD_OPTIONS = {
    "plain": {"momentum": 0.0, "nesterov": False},
    "momentum": {"momentum": 0.9, "nesterov": False},
    "nesterov": {"momentum": 0.8, "nesterov": True},
}
RMSPROP_OPTIONS = {
    "defaults": {"alpha": 0.99, "eps": 1e-8, "momentum": 0.0},
    "momentum": {"alpha": 0.8, "eps": 0.1, "momentum": 0.9},
}
ADAM_OPTIONS = {
    "defaults": {"betas": (0.9, 0.999), "eps": 1e-8},
    "large_eps": {"betas": (0.5, 0.9), "eps": 0.1},
    "no_memory": {"betas": (0.0, 0.0), "eps": 1e-3},
}


def follow(bench, layout, reference, options, update, steps=STEPS):
    """Feeds the same gradients to `update` and the oracle, and compares the weights each step."""
    size, segments = layout
    expected, states = bench.normal(size), [{} for _ in segments]
    weights = bench.state(expected)
    for step in range(1, steps + 1):
        lr, gradients = 0.1 / step**0.5, bench.normal(size, mean=0.3)
        gradients[::7] = 0
        for (start, stop, factor, decay), state in zip(segments, states, strict=True):
            w, g = expected[start:stop], gradients[start:stop]
            reference(w, g, state, lr * factor, decay, **options)
        update(weights, bench.input(gradients), bench.backend.clock(Tick(step=step, lr=lr)))
        bench.check(weights, expected)


def follow_sgd(backend, bench, layout, options, steps=STEPS):
    size, segments = layout
    velocity = bench.state(np.zeros(size)) if options["momentum"] else None

    def update(weights, gradients, clock):
        backend.sgd(weights, gradients, velocity, segments, clock, **options)

    follow(bench, layout, oracle.sgd, options, update, steps)


def follow_adam(backend, bench, layout, options, decoupled, steps=STEPS):
    size, segments = layout
    state = bench.state(np.zeros(size)), bench.state(np.zeros(size))

    def update(weights, gradients, clock):
        backend.adam(weights, gradients, *state, segments, clock, **options, decoupled=decoupled)

    follow(bench, layout, oracle.adam, options | {"decoupled": decoupled}, update, steps)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("options", SGD_OPTIONS)
def test_sgd_follows_the_oracle(backend, bench, options, layout):
    follow_sgd(backend, bench, LAYOUTS[layout], SGD_OPTIONS[options])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("options", ADAM_OPTIONS)
@pytest.mark.parametrize("decoupled", [False, True], ids=["adam", "adamw"])
def test_adam_follows_the_oracle(backend, bench, decoupled, options, layout):
    follow_adam(backend, bench, LAYOUTS[layout], ADAM_OPTIONS[options], decoupled)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", RMSPROP_OPTIONS)
def test_rmsprop_follows_the_oracle(backend, bench, name, layout):
    (size, segments), options = LAYOUTS[layout], RMSPROP_OPTIONS[name]
    square = bench.state(np.zeros(size))
    velocity = bench.state(np.zeros(size)) if options["momentum"] else None

    def update(weights, gradients, clock):
        backend.rmsprop(weights, gradients, square, velocity, segments, clock, **options)

    follow(bench, LAYOUTS[layout], oracle.rmsprop, options, update)


@pytest.mark.parametrize("options", [{}, RMSPROP_OPTIONS["momentum"] | {"weight_decay": 0.3}])
def test_the_oracles_rmsprop_and_the_defaults_are_pytorchs(torch, options):
    w, *gradients = np.random.default_rng(0).standard_normal((11, 30))
    theirs, state, ours = torch.tensor(w), {}, optim.RMSprop(**options)
    optimizer = torch.optim.RMSprop([theirs], **options)
    for g in gradients:
        theirs.grad = torch.tensor(g)
        optimizer.step()
        oracle.rmsprop(w, g, state, ours.lr, ours.weight_decay, ours.alpha, ours.eps, ours.momentum)
    np.testing.assert_allclose(w, theirs.numpy(), rtol=1e-12)


@pytest.mark.parametrize("layout", [LONG, MANY], ids=["long", "many"])
def test_long_segments_and_many_segments(backend, bench, layout):
    follow_sgd(backend, bench, layout, SGD_OPTIONS["nesterov"], steps=2)
    follow_adam(backend, bench, layout, ADAM_OPTIONS["large_eps"], True, steps=2)


@pytest.mark.parametrize("step", [1, 1000, 3_000_000])
def test_adam_takes_its_step_number_from_the_clock(backend, bench, step):
    g, m, v = bench.normal(50), bench.normal(50), bench.normal(50) ** 2
    weights, mean, square = bench.state(np.zeros(50)), bench.state(m), bench.state(v)
    clock, segments = backend.clock(Tick(step=step, lr=0.5)), [Segment(0, 50, 1.0, 0.0)]
    backend.adam(weights, bench.input(g), mean, square, segments, clock, (0.9, 0.999), 1e-8, False)
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
    bench.check(mean, m)
    bench.check(square, v)
    bench.check(weights, -0.5 * m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8))


def test_with_no_segments_nothing_moves(backend, bench):
    weights, gradients, mean, square = (bench.input(bench.normal(9) ** 2) for _ in range(4))
    before, clock = backend.download(weights), backend.clock(Tick(lr=1.0))
    backend.sgd(weights, gradients, mean, [], clock, 0.9, False)
    backend.adam(weights, gradients, mean, square, [], clock, (0.9, 0.999), 1e-8, True)
    bench.check_exactly(weights, before)


@pytest.mark.parametrize("size", [1, 63, 1000, 140_003])
def test_clip_shortens_a_long_gradient(backend, bench, size):
    values = bench.normal(size, mean=3)
    gradients = bench.state(values)
    backend.clip(gradients, 0.25)
    bench.check(gradients, oracle.clip(values, 0.25))


@pytest.mark.parametrize("spread", [0, 1])
def test_clip_leaves_a_short_gradient_alone(backend, bench, spread):
    values = bench.normal(100, spread=spread)
    gradients = bench.state(values)
    backend.clip(gradients, 50.0)
    bench.check_exactly(gradients, values)


def test_nan_travels_through_the_update(backend, bench):
    gradients, weights = bench.state([1, np.nan, 2]), bench.state(np.zeros(3))
    backend.clip(gradients, 100.0)
    backend.sgd(
        weights, gradients, None, [Segment(0, 3, 1, 0)], backend.clock(Tick(lr=1)), 0, False
    )
    assert np.isnan(backend.download(weights)[1])
