"""A small training run with everything in it that changes from step to step."""

import numpy as np

from cnnlab import Model, Trainer
from cnnlab import layers as L

AUGMENT = {"flip": True, "shift": 1, "cutout": 2}


def images(count, seed=0):
    rng = np.random.default_rng(seed)
    return rng.integers(0, 256, (count, 3, 3, 8), np.uint8), rng.integers(0, 8, count)


def trainer(backend, precision="fp32", replays=True, **options):
    """Batches of 4."""
    layers = [L.Conv(8, bias=False), L.BatchNorm(), L.ReLU(), L.MaxPool(2)]
    layers += [L.Flatten(), L.Dropout(0.25), L.Dense(8), L.Softmax()]
    model = Model(layers, (3, 3, 8), backend=backend, precision=precision)
    training = Trainer(model, "adam", 4, schedule="cosine", augment=AUGMENT, **options)
    training._loop.step.replays = replays
    return training


def outcome(training):
    """All that a run leaves behind, but for its timings, in a form that `==` compares exactly."""
    model, timings = training.model, ("seconds", "images_per_second")
    arrays = model.state_dict() | training._loop.step.state()
    history = [{key: row[key] for key in row if key not in timings} for row in training.history]
    return history, {name: array.tobytes() for name, array in arrays.items()}


def calls_of(monkeypatch, target, name):
    """A list that gains an entry at each call of that method."""
    calls, method = [], getattr(target, name)
    monkeypatch.setattr(target, name, lambda *a, **k: calls.append(name) or method(*a, **k))
    return calls
