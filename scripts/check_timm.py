"""Takes each family of the zoo from timm to cnnlab and back. It needs timm and torchvision.

    python -m scripts.check_timm             one architecture of each family
    python -m scripts.check_timm NAME...     those architectures, or with `all` every one

timm saves a model with random weights, and cnnlab opens it. Then cnnlab fine-tunes it for a few
steps and exports it, and timm opens that. Each side reads the same photos with its own transform.
The crop modes take turns, and so do square and oblong inputs.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image

import cnnlab
from cnnlab import zoo
from cnnlab.api.model import Model, core_of
from cnnlab.data.images import decoding, reading
from scripts.check_zoo import TOLERANCE, gap, logits

FAMILIES = [
    "vgg11_bn",
    "resnet18",
    "resnext50_32x4d",
    "densenet121",
    "mobilenetv2_050",
    "mobilenetv3_small_100",
    "efficientnet_b0",
    "convnext_atto",
    "convnext_tiny",  # from this size on, timm stores a block's weights in other shapes
]
CLASSES = ["cat", "dog", "emu"]
SIZES = [(97, 71), (60, 83), (131, 90), (64, 64), (75, 100), (250, 173)]


def write_photos(folder: Path) -> list[Path]:
    generator = np.random.default_rng(0)
    for number, size in enumerate(SIZES):
        file = folder / CLASSES[number % 3] / f"{number}.{'jpg' if number % 2 else 'png'}"
        file.parent.mkdir(parents=True, exist_ok=True)
        patches = generator.integers(256, size=(12, 12, 3), dtype=np.uint8)
        Image.fromarray(patches).resize(size).save(file)
    return sorted(folder.glob("*/*"))


def data_config(name: str, turn: int) -> dict[str, Any]:
    size = (224, 224) if name.startswith("vgg") else (64, 96 if turn % 2 else 64)
    return {
        "input_size": (3, *size),
        "crop_mode": reading.TIMM_FITS[turn % 3],
        "crop_pct": 0.9,
        "interpolation": "bilinear" if turn % 4 > 1 else "bicubic",
    }


def transformed(photos: list[Path], settings: dict[str, Any]) -> torch.Tensor:
    transform = timm.data.create_transform(**settings)
    return torch.stack([transform(Image.open(photo).convert("RGB")) for photo in photos])


def save_from_timm(name: str, settings: dict[str, Any], photos: list[Path], folder: Path) -> None:
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=2)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # many start at 0, which would hide their whole branch
            parameter.uniform_(0.2, 1)
    for module in model.modules():
        module.momentum = 1.0  # so that one pass gives batch norm true statistics
    model(transformed(photos, settings))
    labels = {"label_names": ["no", "yes"]}
    timm.models.save_for_hf(model, folder, labels, safe_serialization=True, data_config=settings)


def compare(ours: Model, folder: Path, photos: list[Path]) -> float:
    """The gap between its logits and those of timm's model from that folder."""
    theirs = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    if theirs.pretrained_cfg["label_names"] != ours.classes:
        sys.exit(f"{folder}: the class names differ.")
    expected = theirs(transformed(photos, timm.data.resolve_model_data_config(theirs))).numpy()
    fitting = core_of(ours).preprocessing.images
    with decoding.session():
        x = np.stack([reading.read(photo, ours.input_shape, fitting)[0] for photo in photos])
    return gap(logits(ours, x), expected)


def there_and_back(name: str, settings: dict[str, Any], work: Path) -> tuple[float, float]:
    photos = write_photos(work / "photos")
    save_from_timm(name, settings, photos, work / "saved")
    opened = compare(cnnlab.load(work / "saved", "numpy"), work / "saved", photos[:3])
    keys = {"data.path": str(work / "photos"), "model.weights": str(work / "saved")}
    keys |= {"data.validation": 0, "train.epochs": 1, "train.batch_size": 2, "backend": "numpy"}
    keys |= {"optimizer": {"name": "sgd", "lr": 0.01, "momentum": 0}, "schedule": "constant"}
    cnnlab.fit("finetune", keys, work / "run", quiet=True)
    tuned = cnnlab.load(work / "run", "numpy")
    tuned.export(work / "exported", format="timm")
    return opened, compare(tuned, work / "exported", photos[:3])


def main(names: list[str]) -> int:
    names = list(zoo.BUILDERS) if names == ["all"] else names or FAMILIES
    if not all(name in zoo.BUILDERS for name in names):
        sys.exit(__doc__)
    print(f"timm {timm.__version__}; each gap is a share of the largest logit")
    gaps: list[float] = []
    for turn, name in enumerate(names):
        settings = data_config(name, turn)
        with torch.no_grad(), tempfile.TemporaryDirectory() as work:
            opened, exported = there_and_back(name, settings, Path(work))
        mode = settings["crop_mode"]
        print(f"{name:22} {mode:7} from timm {opened:.1e}   to timm {exported:.1e}", flush=True)
        gaps += [opened, exported]
    return int(not np.max(gaps) <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
