"""A config's whole run in PyTorch, with the data and its augmentation on the device.

It starts from cnnlab's weights and draws cnnlab's batches, so only rounding sets the two apart.
"""

import time
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from cnnlab import Model
from cnnlab.api.model import core_of
from cnnlab.config import Config
from cnnlab.data.dataset import Split
from cnnlab.losses import CrossEntropy
from cnnlab.support.errors import InputError
from cnnlab.support.randomness import permutation, random_bits, stream_key
from cnnlab.training import whitening
from scripts.benchmarks.autocast import Autocast
from scripts.benchmarks.twin import Twin
from scripts.benchmarks.twin_muon import TwinMuon, newton_schulz


class Accuracy(NamedTuple):
    augmented: float  # with the config's test_augment
    plain: float


class TwinRun:
    """`model` is the config's, untrained. Images are (N, H, W, C) until they reach the twin."""

    def __init__(
        self, config: Config, model: Model, device: str, precision: str, compiled: bool = False
    ) -> None:
        _require_supported(config)
        self.config, self.device, self.autocast = config, device, Autocast(device, precision)
        self.preprocessing = core_of(model).preprocessing
        self.twin = Twin(model).to(device, memory_format=torch.channels_last)
        self.compiled = compiled
        self.network = torch.compile(self.twin, dynamic=False) if compiled else self.twin

    def whiten(self, split: Split) -> None:
        """Fits a first layer with `init: whitening`, as cnnlab/training/whitening.py does."""
        first = self.config.network.layers[0]
        if getattr(first, "init", None) != "whitening":
            return
        count, (high, wide) = min(whitening.IMAGES, len(split.x)), first.geometry.kernel
        images, _ = self._upload(split.take(np.arange(count) * len(split.x) // count))
        weights = self.twin.tensor(f"{first.name}.weight")
        windows = images.to(weights.dtype).unfold(1, high, 1).unfold(2, wide, 1).movedim(3, 5)
        patches = windows.reshape(-1, weights[0].numel())
        values, vectors = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = (vectors / (values.clamp(min=0) + whitening.FLOOR).sqrt()).T.flip(0)
        weights.copy_(torch.cat([filters, -filters])[: len(weights)].view(weights.shape))

    def train(self, split: Split) -> float:
        """Returns the seconds of the epochs, as cnnlab's train_seconds counts them."""
        config, (images, labels) = self.config, self._upload(split)
        size, epochs = config.train.batch_size, config.train.epochs
        starts = range(0, len(images) - (size - 1 if config.train.drop_last else 0), size)
        optimizer = self.twin.optimizer(config.optimizer, fused=True)
        self.autocast.prepare(optimizer)
        if self.compiled and isinstance(optimizer, TwinMuon):
            optimizer.newton_schulz = torch.compile(newton_schulz, dynamic=False)
        rates = [group["lr"] for group in optimizer.param_groups]
        self.twin.train()
        began = self.time_when_idle()
        for epoch in range(epochs):
            order = permutation(stream_key(config.seed, f"shuffle {epoch}"), len(images))
            x, y = self._shuffled(images, order, epoch), labels[self._tensor(order)]
            for done, start in enumerate(starts, epoch * len(starts)):
                factor = config.schedule.at(done, len(starts), epochs)
                for group, rate in zip(optimizer.param_groups, rates, strict=True):
                    group["lr"] = rate * factor
                self._step(optimizer, x[start : start + size], y[start : start + size])
        return self.time_when_idle() - began

    def accuracy(self, split: Split) -> Accuracy:
        scores, labels = self.scores(split), self._tensor(split.y)
        return Accuracy(*((z.argmax(1) == labels).double().mean().item() for z in scores))

    @torch.inference_mode()
    def scores(self, split: Split) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits with test-time augmentation, and without."""
        self.twin.eval()
        images, _ = self._upload(split)
        views, found = self.config.test_augment.plan(images.shape[1:]), []
        for view in views:
            seen = images[:, self._tensor(view.rows)][:, :, self._tensor(view.columns)]
            batches = seen.split(self.config.train.batch_size)
            found.append(torch.cat([self._logits(batch) for batch in batches]))
        return sum(view.weight * z for view, z in zip(views, found, strict=True)), found[0]

    def _step(self, optimizer: torch.optim.Optimizer, x: torch.Tensor, y: torch.Tensor) -> None:
        optimizer.zero_grad()
        smoothing = self.config.loss.label_smoothing
        self.autocast.learn(cross_entropy(self._logits(x), y, label_smoothing=smoothing), optimizer)

    def _logits(self, images: torch.Tensor) -> torch.Tensor:
        with self.autocast():
            z = self.network(images.permute(0, 3, 1, 2))  # which is channels_last
        return z.float() if self.autocast.is_on else z

    def _shuffled(self, images: torch.Tensor, order: np.ndarray, epoch: int) -> torch.Tensor:
        """The whole epoch in one gather, which costs PyTorch less than one for each batch."""
        _, height, width, channels = images.shape
        flipped, down, across = map(self._tensor, _draws(self.config, order, epoch))
        rows, columns = self._reflected(height, down), self._reflected(width, across)
        columns = torch.where(flipped[:, None] == 1, width - 1 - columns, columns)
        lines = self._tensor(order)[:, None] * height + rows
        return images.view(-1, channels)[lines[:, :, None] * width + columns[:, None, :]]

    def _reflected(self, size: int, moves: torch.Tensor) -> torch.Tensor:
        """(images, size): where each place looks after its image's move. −1 shows 1."""
        places = (torch.arange(size, device=self.device) + moves[:, None]).abs()
        return torch.minimum(places, 2 * (size - 1) - places)

    def _upload(self, split: Split) -> tuple[torch.Tensor, torch.Tensor]:
        """The normalised images, and the labels."""
        dtype, settings = next(self.twin.parameters()).dtype, self.preprocessing
        scale, offset = (
            torch.tensor(values, dtype=dtype, device=self.device)
            for values in settings.scale_and_offset(split.x)
        )
        images = (torch.tensor(split.x, device=self.device) * scale + offset).contiguous()
        stored = self.autocast.dtype if self.autocast.is_on else dtype
        return images.to(stored), self._tensor(split.y)

    def _tensor(self, integers: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(integers.astype(np.int64)).to(self.device)

    def time_when_idle(self) -> float:
        torch.zeros(1, device=self.device).item()  # it comes after all that is queued
        return time.perf_counter()


def _draws(config: Config, order: np.ndarray, epoch: int) -> np.ndarray:
    """(3, images): whether each is mirrored, and its move down and across. See Augment."""
    a, key = config.data.augment, stream_key(config.seed, "augment")

    def draw(i: int, epoch: int) -> np.ndarray:
        return random_bits(random_bits(random_bits(key, epoch), order), i).astype(np.int64)

    coin = draw(0, 0) + epoch if a.flip == "alternate" else draw(0, epoch)
    moves = [draw(i, epoch) % (2 * a.shift + 1) - a.shift for i in (1, 2)]
    return np.stack([coin % 2 * bool(a.flip), *moves])


def _require_supported(config: Config) -> None:
    """Leaving an option out would race another recipe."""
    augment, train, loss = config.data.augment, config.train, config.loss
    used = {
        "this loss": not isinstance(loss, CrossEntropy) or loss.class_weights is not None,
        "cutout or crop": augment.cutout or augment.crop,
        "fill: zero": augment.shift and augment.fill != "reflect",
        "accumulate or clip_norm": train.accumulate > 1 or train.clip_norm is not None,
        "stopping early": train.tolerance is not None or train.patience is not None,
    }
    if lacking := [name for name, is_used in used.items() if is_used]:
        raise InputError(f"the PyTorch run cannot do {', '.join(lacking)}.")
