"""Every verb's flags."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from cnnlab import __version__
from cnnlab.support.errors import InputError

if TYPE_CHECKING:
    from cnnlab.model.core import ModelCore

SHORTHANDS = {
    "epochs": "train.epochs",
    "batch_size": "train.batch_size",
    "lr": "optimizer.lr",
    "seed": "seed",
    "backend": "backend",
    "precision": "precision",
}

FLAGS: dict[str, dict[str, Any]] = {
    "model": {"metavar": "MODEL", "help": "a .safetensors file, a run's folder, or hf:timm/NAME"},
    "images": {"metavar": "IMAGE_OR_FOLDER", "nargs": "+"},
    "image": {"metavar": "IMAGE"},
    "run": {"metavar": "RUN", "help": "a run's folder"},
    "runs": {"metavar": "RUN", "nargs": "+", "help": "a run's folder, or a folder of runs"},
    "name": {"metavar": "NAME", "nargs": "?", "help": "the config to print"},
    "--config": {"metavar": "FILE_OR_NAME", "help": "a YAML file, or a shipped name such as cnn4"},
    "--set": {
        "metavar": "KEY=VALUE",
        "action": "append",
        "default": [],
        "help": "change a key of the config, as in data.limit=1000; may be repeated",
    },
    "--vary": {
        "metavar": "KEY=A,B",
        "action": "append",
        "default": [],
        "help": "try each of these values, as in optimizer.lr=0.1,0.01; may be repeated. "
        "A comma in brackets or quotes belongs to its value",
    },
    "--split": {
        "choices": ["train", "validation", "test"],
        "default": "test",
        "help": "the samples to score (default: test)",
    },
    "--epochs": {"metavar": "N", "help": "sets train.epochs"},
    "--batch-size": {"metavar": "N", "help": "sets train.batch_size"},
    "--lr": {"metavar": "X", "help": "sets optimizer.lr"},
    "--seed": {"metavar": "N", "help": "sets seed"},
    "--backend": {"metavar": "auto|numpy|cuda", "help": "where to compute"},
    "--precision": {"metavar": "P", "help": "fp32, mixed, bf16, fp16 or fp64"},
    "--data-dir": {"metavar": "DIR", "help": "where data sets are kept (default: $CNNLAB_DATA)"},
    "--output": {"metavar": "PATH", "help": "where to write (for train, runs/NAME by default)"},
    "--resume": {
        "metavar": "RUN",
        "nargs": "?",
        "const": True,
        "help": "continue that run; alone, continue the one in --output if there is one",
    },
    "--import": {
        "metavar": "MODULE_OR_FILE",
        "dest": "imports",
        "action": "append",
        "default": [],
        "help": "run this Python code first, for its layers and losses; may be repeated",
    },
    "--weights": {"metavar": "FILE", "help": "PyTorch weights as .safetensors, or hf:OWNER/NAME"},
    "--print-config": {"action": "store_true", "help": "print the resolved config and stop"},
    "--quiet": {"action": "store_true", "help": "show no progress"},
    "--overlay": {"action": "store_true", "help": "also lay each mask over its photo"},
    "--top": {"metavar": "K", "default": "1", "help": "show the K likeliest classes"},
    "--threshold": {
        "metavar": "P",
        "help": "give each tag whose probability is above P, in place of the model's thresholds",
    },
    "--test-augment": {
        "metavar": "OPTIONS",
        "help": "replace the model's test-time augmentation: '{flip: true, shift: 1}', or false",
    },
    "--format": {
        "choices": ["onnx", "timm"],
        "default": "onnx",
        "help": "an .onnx file (the default), or a folder that timm opens and the hub takes",
    },
    "--int8": {"action": "store_true", "help": "store 8-bit weights, calibrated on the run's data"},
    "--accept-loss": {
        "action": "store_true",
        "help": "write the 8-bit file even if it loses over 2 points of the main score",
    },
    "--json": {"action": "store_true", "help": "print JSON"},
    "--csv": {"action": "store_true", "help": "print CSV"},
    "--debug": {"action": "store_true", "help": "show the traceback of an error"},
}

VERBS = {
    "train": (
        "train the network of a config",
        "--config --set --epochs --batch-size --lr --seed --backend --precision --data-dir "
        "--output --resume --import --print-config --quiet",
    ),
    "sweep": (
        "train a run for each combination of some values, and compare them",
        "--config --vary --output --set --epochs --batch-size --lr --seed --backend --precision "
        "--data-dir --import --quiet",
    ),
    "compare": ("show how runs differ in their settings and results", "runs --json --output"),
    "profile": (
        "time each block of a network, forward and backward",
        "--config --set --batch-size --backend --precision --import --json",
    ),
    "summary": ("show each layer's shape and counts", "--config --set --import --json"),
    "evaluate": (
        "score a model on a split, or list its samples by their loss",
        "model --split --set --backend --precision --data-dir --test-augment --import --json --csv",
    ),
    "predict": (
        "classify images, or write their masks",
        "model images --top --threshold --output --overlay --backend --precision --test-augment "
        "--import --json --csv",
    ),
    "gradcheck": ("compare backpropagation with finite differences", "--config --set --import"),
    "report": ("write a run's report.html again", "run --data-dir --import"),
    "visualize": (
        "draw an image's feature maps and where the model looks",
        "model image --output --import",
    ),
    "import": ("turn PyTorch weights into a model", "--config --set --weights --output"),
    "export": (
        "write a model as ONNX or for timm, with its preprocessing",
        "model --output --format --int8 --accept-loss --set --data-dir --test-augment --import",
    ),
    "schema": ("print the JSON Schema of a config, for an editor", "--import"),
    "configs": ("list the shipped configs, or print one", "name --set --import"),
    "doctor": ("show versions, threads and the GPU, and test the backends", ""),
}


def parser() -> ArgumentParser:
    # Without abbreviations, so that a new flag can never break a command that worked.
    top = ArgumentParser("cnnlab", description="Trains and runs CNNs.", allow_abbrev=False)
    top.add_argument("--version", action="version", version=f"cnnlab {__version__}")
    verbs = top.add_subparsers(dest="verb", required=True, metavar="VERB")
    for name, (purpose, flags) in VERBS.items():
        verb = verbs.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        formats = verb.add_mutually_exclusive_group() if "--csv" in flags else verb
        for flag in [*flags.split(), "--debug"]:
            (formats if flag in ("--json", "--csv") else verb).add_argument(flag, **FLAGS[flag])
    return top


def config_of(arguments: Namespace) -> str:
    if arguments.config is None:
        raise InputError("--config is missing. Try --config shapes; `cnnlab configs` lists others.")
    return arguments.config


def set_test_augment(core: "ModelCore", arguments: Namespace) -> None:
    from cnnlab.config.reader import read_value

    if arguments.test_augment is not None:
        core.set_test_augment(read_value(arguments.test_augment, "--test-augment"))


def overrides(arguments: Namespace) -> dict[str, Any]:
    """What `--set` and its shorthands change. The shorthands come last, so they win."""
    from cnnlab.config.overrides import parse

    given = {key: getattr(arguments, flag, None) for flag, key in SHORTHANDS.items()}
    shorthands = [f"{key}={value}" for key, value in given.items() if value is not None]
    return parse([*getattr(arguments, "set", []), *shorthands])
