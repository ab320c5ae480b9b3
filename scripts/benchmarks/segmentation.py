"""Fine-tunes a U-Net on CamVid with cnnlab, and then with segmentation_models.pytorch.

python -m scripts.benchmarks.segmentation CAMVID [--peer-python PYTHON] [--threads N]

CAMVID holds train, val and test, with their masks in trainannot, valannot and testannot. Each side
is a process of its own, timed from its start to its end: importing, reading, training and testing.
cnnlab also validates after each epoch, saves checkpoints and writes its report, which the peer is
spared. Both are scored by one function here, at the masks' own size.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

SIDES = ("cnnlab", "peer", "peer-bf16")
HEIGHT = 160
WIDTH = 224
CLASSES = 11
IGNORE = 11
PEER_BATCH = 8


def mean_iou(predicted: Path, true: Path) -> float:
    """Of two folders of masks, over all their labelled pixels together."""
    confusion = np.zeros((CLASSES, CLASSES), np.int64)
    for file in sorted(true.glob("*.png")):
        labels = np.asarray(Image.open(file))
        guesses = np.asarray(Image.open(predicted / file.name))
        labelled = labels != IGNORE
        np.add.at(confusion, (labels[labelled], guesses[labelled]), 1)
    right = np.diag(confusion)
    either = confusion.sum(axis=0) + confusion.sum(axis=1) - right
    return float(np.mean(right[either > 0] / either[either > 0]))


# ---- cnnlab: the shipped config, and nothing more ----


def train_cnnlab(arguments: argparse.Namespace) -> None:
    import cnnlab

    changes = {
        "data.name": "masks",
        "data.path": arguments.camvid,
        "loss.ignore": IGNORE,
        "model.input": [HEIGHT, WIDTH, 3],
        "train.epochs": arguments.epochs,
        "data.limit": arguments.limit,
        "seed": arguments.seed,
        "backend": "numpy",
    }
    cnnlab.fit("finetune", changes, arguments.work / "run")


def predict_cnnlab(arguments: argparse.Namespace) -> None:
    """Its run has scored the test set already, so this second pass is not timed."""
    import cnnlab

    model = cnnlab.load(arguments.work / "run", backend="numpy")
    list(cnnlab.predict_files(model, arguments.camvid / "test", output=arguments.work / "masks"))


# ---- The peer: its U-Net on timm's ResNet-18, with flips, AdamW, one cycle, and CE plus Dice ----


def train_peer(arguments: argparse.Namespace) -> None:
    import segmentation_models_pytorch as smp
    import torch
    from torch.nn import functional

    torch.manual_seed(arguments.seed)
    torch.set_num_threads(arguments.threads)
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=arguments.side == "peer-bf16")
    model = smp.Unet("tu-resnet18.a1_in1k", encoder_weights=True, classes=CLASSES)
    model = model.to(memory_format=torch.channels_last)

    files = sorted((arguments.camvid / "train").iterdir())[: arguments.limit]
    x = _as_inputs(files)
    masks = [arguments.camvid / "trainannot" / f"{file.stem}.png" for file in files]
    y = torch.from_numpy(_resized(masks, Image.Resampling.NEAREST)).long()
    steps = arguments.epochs * -(-len(x) // PEER_BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps)
    dice = smp.losses.DiceLoss("multiclass", ignore_index=IGNORE)
    for _ in range(arguments.epochs):
        for rows in torch.randperm(len(x)).split(PEER_BATCH):
            images = x[rows]
            labels = y[rows]
            flipped = torch.rand(len(rows)) < 0.5
            images[flipped] = images[flipped].flip(-1)
            labels[flipped] = labels[flipped].flip(-1)
            with autocast:
                scores = model(images.contiguous(memory_format=torch.channels_last))
            scores = scores.float().contiguous()
            loss = functional.cross_entropy(scores, labels, ignore_index=IGNORE)
            optimizer.zero_grad()
            (loss + dice(scores, labels)).backward()
            optimizer.step()
            schedule.step()
    with torch.inference_mode(), autocast:
        _predict_peer(model.eval(), arguments)


def _predict_peer(model: Any, arguments: argparse.Namespace) -> None:
    from torch.nn import functional

    folder = arguments.work / "masks"
    folder.mkdir()
    files = sorted((arguments.camvid / "test").iterdir())
    for first in range(0, len(files), PEER_BATCH):
        some = files[first : first + PEER_BATCH]
        for file, scores in zip(some, model(_as_inputs(some)).float(), strict=True):
            size = Image.open(file).size[::-1]
            mask = functional.interpolate(scores[None], size, mode="bilinear")[0].argmax(0)
            Image.fromarray(mask.byte().numpy()).save(folder / f"{file.stem}.png")


def _resized(files: list[Path], method: Image.Resampling) -> np.ndarray:
    return np.stack([np.asarray(Image.open(f).resize((WIDTH, HEIGHT), method)) for f in files])


def _as_inputs(files: list[Path]) -> Any:
    """N×3×H×W with the channels last in memory, normalised as ImageNet was."""
    import torch

    x = torch.from_numpy(_resized(files, Image.Resampling.BILINEAR)) / 255
    x = (x - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    return x.permute(0, 3, 1, 2)


# ---- One after the other ----


def race(side: str, arguments: argparse.Namespace) -> str:
    """A row of the table. Each side starts with an empty folder, so no image is cached."""
    python = sys.executable if side == "cnnlab" else arguments.peer_python
    threads = dict.fromkeys(("CNNLAB_THREADS", "OMP_NUM_THREADS"), str(arguments.threads))
    with tempfile.TemporaryDirectory() as folder:
        arguments.work = Path(folder)
        command = [python, "-m", __spec__.name, *sys.argv[1:], "--side", side, "--work", folder]
        before = os.times()
        began = time.perf_counter()
        subprocess.run(command, check=True, env=os.environ | threads | {"CNNLAB_DATA": folder})
        seconds = time.perf_counter() - began
        after = os.times()
        if side == "cnnlab":
            predict_cnnlab(arguments)
        score = mean_iou(arguments.work / "masks", arguments.camvid / "testannot")
    busy = sum(after[2:4]) - sum(before[2:4])  # the children's, in their own code and the system's
    return f"| {side} | {seconds:.0f} | {busy:.0f} | {score:.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("camvid", type=Path)
    parser.add_argument("--peer-python", default=sys.executable, help="one that has the peer")
    parser.add_argument("--only", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--limit", type=int, help="train on so few images, to try this script")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        (train_cnnlab if arguments.side == "cnnlab" else train_peer)(arguments)
        return
    rows = [race(side, arguments) for side in arguments.only]
    print(f"{arguments.epochs} epochs, {arguments.threads} threads, seed {arguments.seed}")
    print("| | seconds | CPU seconds | test mean IoU |", "|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
