"""A config's whole run on the real data: its seconds and its accuracy, ours beside PyTorch's."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from cnnlab.config import load_config
from cnnlab.experiment.preparation import prepare
from cnnlab.model import front_of
from cnnlab.support.cluster import Cluster
from cnnlab.support.tables import table
from scripts.benchmarks import gpu_peer
from scripts.benchmarks.twin_run import Accuracy, TwinRun
from scripts.benchmarks.workloads import LR

WARM_UP = {"train.epochs": 1, "optimizer.lr": LR}
"""A run that is thrown away, in which our kernels compile and cuDNN tries its algorithms."""


class Finish(NamedTuple):
    seconds: float  # of training
    accuracy: Accuracy

    def cells(self) -> list[str]:
        return [f"{self.seconds:.2f}", *(f"{share:.2%}" for share in self.accuracy)]


def report(config: str, precision: str) -> Iterator[str]:
    yield gpu_peer.start(precision)
    _race(config, precision, WARM_UP)
    ours, theirs = _race(config, precision, {})
    header = [config, "training, s", "accuracy", "without test_augment"]
    yield table(header, [["cnnlab", *ours.cells()], ["PyTorch eager", *theirs.cells()]])
    yield (
        f"{config}: {ours.accuracy.augmented:.2%} in {ours.seconds:.2f} s; "
        f"PyTorch eager {theirs.accuracy.augmented:.2%} in {theirs.seconds:.2f} s; "
        f"speed-up {theirs.seconds / ours.seconds:.2f}×"
    )


def _race(name: str, precision: str, overrides: Mapping[str, Any]) -> tuple[Finish, Finish]:
    """(ours, PyTorch's), from the same first weights."""
    config, _ = load_config(name, {"backend": "cuda", "precision": precision, **overrides})
    loop, data = prepare(config, from_checkpoint=False, cluster=Cluster())
    model = front_of(loop.core)
    peer = TwinRun(config, model, gpu_peer.DEVICE, precision)

    loop.run(data.train, config.train.epochs, None)
    scores = model.evaluate(*data.test)
    accuracy = Accuracy(scores["accuracy"], scores["plain_accuracy"])
    ours = Finish(sum(row["seconds"] for row in loop.history), accuracy)
    return ours, Finish(peer.train(data.train), peer.accuracy(data.test))
