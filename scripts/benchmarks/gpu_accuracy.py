"""A config's whole run on the real data: its seconds and its accuracy, ours beside PyTorch's.

Each side runs once, with the config's seed. As the published records do, the first figure counts
whitening and the augmented test, and leaves out loading the data. cnnlab fits the whitening and
cuts the test's views on the host.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

from cnnlab.api.model import front_of
from cnnlab.api.runs import new_trainer
from cnnlab.config import Config, load_config
from cnnlab.data.dataset import Dataset
from cnnlab.data.preprocessing import Normalization, Preprocessing
from cnnlab.run.preparation import Begun, prepare
from cnnlab.support.cluster import Cluster
from cnnlab.support.text import table
from cnnlab.training.loop import Loop
from cnnlab.training.whitening import whiten
from scripts.benchmarks import gpu_peer
from scripts.benchmarks.twin_run import Accuracy, TwinRun

WARM_UP = {"train.epochs": 1}
"""A run that is thrown away, in which both sides compile and try their algorithms."""

HEADER = ["as records count it, s", "training alone, s", "accuracy", "without test_augment"]


class Finish(NamedTuple):
    seconds: float  # as the published records count: whitening, training and the augmented test
    training: float
    accuracy: Accuracy

    def cells(self) -> list[str]:
        return [f"{self.seconds:.2f}", f"{self.training:.2f}", *(f"{a:.2%}" for a in self.accuracy)]


def report(name: str, precision: str, compiled: bool = False) -> Iterator[str]:
    yield gpu_peer.start(precision)
    settings = {"backend": "cuda", "precision": precision, "tune": True}
    for changes in WARM_UP, {}:
        config, _ = load_config(name, settings | changes)
        ours, theirs = _race(config, compiled)
    peer = f"PyTorch {'compiled' if compiled else 'eager'}"
    yield table([name, *HEADER], [["cnnlab", *ours.cells()], [peer, *theirs.cells()]])
    yield (
        f"{name}: {ours.accuracy.augmented:.2%} in {ours.seconds:.2f} s; "
        f"{peer} {theirs.accuracy.augmented:.2%} in {theirs.seconds:.2f} s; "
        f"speed-up {theirs.seconds / ours.seconds:.2f}×"
    )


def _race(config: Config, compiled: bool) -> tuple[Finish, Finish]:
    """(ours, PyTorch's), from the same first weights."""
    how = Preprocessing(images=config.data.fitting)
    begun = Begun("content", config.seed, how, None)  # as if resumed: no whitening
    _, _, loop, data = prepare(config, begun, Cluster(), new_trainer)
    if config.data.normalize is True:  # the records use constants, so this is not timed
        loop.core.preprocessing.normalization = Normalization.measure(data.train.x)
    peer = TwinRun(config, front_of(loop.core), gpu_peer.DEVICE, config.precision, compiled)
    return _ours(loop, data, config.train.epochs), _theirs(peer, data)


def _ours(loop: Loop, data: Dataset, epochs: int) -> Finish:
    began = time.perf_counter()
    whiten(loop.core, data.train.x)
    whitening = time.perf_counter() - began
    loop.run(data.train, epochs, None)
    training, began = sum(row["seconds"] for row in loop.history), time.perf_counter()
    scores = front_of(loop.core).evaluate(*data.test)
    seconds = whitening + training + time.perf_counter() - began
    return Finish(seconds, training, Accuracy(scores["accuracy"], scores["plain_accuracy"]))


def _theirs(peer: TwinRun, data: Dataset) -> Finish:
    began = peer.time_when_idle()
    peer.whiten(data.train)
    whitening = peer.time_when_idle() - began
    training, began = peer.train(data.train), peer.time_when_idle()
    accuracy = peer.accuracy(data.test)
    return Finish(whitening + training + peer.time_when_idle() - began, training, accuracy)
