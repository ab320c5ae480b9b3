"""Counts the memory that training takes on a hollow stand-in card, beside the estimate.

STAND_IN_HOLLOW=1 scripts/stand-in t4 -m scripts.benchmarks.memory

The count is the most that was ever allocated from the driver, so it includes what pools waste.
Both columns include the samples. A real driver also takes memory for the kernels' code, and rounds
allocations up.
"""

import gc
from typing import Any, NamedTuple

import numpy as np

import cnnlab
from cnnlab.api.model import core_of
from cnnlab.api.trainer import loop_of
from cnnlab.backends.augmentation import Augment

AUGMENT = Augment(flip=True, crop=0.5)
FAMILIES = ("timm/vgg16", "timm/resnet18", "resnext50_32x4d", "densenet121", "mobilenetv2_100")
FAMILIES += ("mobilenetv3_large_100", "efficientnet_b0")
FINETUNE = {"model.freeze": ["stem", "block1_*", "block2_*"]}  # as in configs/finetune.yaml
UNET = {"model.input": [256, 256, 3]}


class Count(NamedTuple):
    estimate: float  # GiB, with the samples
    peak: float
    replays: int  # of graphs


def count(network: str, batch: int, overrides: dict[str, Any] | None = None) -> Count:
    """Two epochs of AdamW, each with two full batches, a short one, and validation."""
    from tests.simulation.stand_in import graphs, hollow

    settings = {"backend": "cuda", "precision": "mixed", **(overrides or {})}
    gc.collect()
    model = cnnlab.Model.from_config(network, settings)
    core = core_of(model)
    core.ops.device.give_back()
    card = hollow.counts()
    card.peak = card.allocated
    replays = graphs.replays
    x = np.zeros((2 * batch + 3, *model.input_shape), np.uint8)
    y = np.zeros((len(x), *core.network.output_shape[:-1]), np.uint8)
    trainer = cnnlab.Trainer(model, "adamw", batch, augment=AUGMENT)
    trainer.fit(x, y, epochs=2, validation=(x[:batch], y[:batch]))
    estimate = loop_of(trainer).step.needed_bytes(core.checked_samples(x, y), AUGMENT, batch)
    estimate += x.nbytes + y.nbytes
    return Count(estimate / 2**30, card.peak / 2**30, graphs.replays - replays)


def main() -> None:
    rows = [
        ("`resnet50`", "resnet50", 256, {}),
        ("`resnet50`", "resnet50", 128, {}),
        ("`resnet50` with `finetune`'s freeze", "resnet50", 128, FINETUNE),
        ("`convnext_tiny`", "convnext_tiny", 256, {}),
        *((f"`{name}`", name, 64, {}) for name in FAMILIES),
        ("`unet` at 256×256", "unet", 64, UNET),
    ]
    print("| Network | Batch | Estimate | Peak |\n|---|---|---|---|")
    for title, network, batch, overrides in rows:
        estimate, peak, _ = count(network, batch, overrides)
        print(f"| {title} | {batch} | {estimate:.2f} GiB | {peak:.2f} GiB |", flush=True)


if __name__ == "__main__":
    main()
