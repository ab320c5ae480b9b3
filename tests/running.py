"""Small configs and data, and the command line, for tests of the whole product."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from cnnlab.cli.main import main
from cnnlab.config import load_config
from cnnlab.formats import model_file
from cnnlab.training import checkpoint

TINY = """\
name: tiny
backend: numpy
data:
  name: npz
  path: tiny.npz
  augment: {flip: true, shift: 1}
model:
  input: [6, 6, 3]
  layers:
    - conv: 4
    - batchnorm
    - relu
    - maxpool: 2
    - flatten
    - dropout: 0.1
    - dense: 3
optimizer: {name: adam, lr: 1e-2}
schedule: cosine
train: {epochs: 3, batch_size: 16}
"""


def tinted(count, seed=0):
    """6×6 noise in which the channel of the image's class is brighter."""
    generator = np.random.default_rng(seed)
    y = np.arange(count) % 3
    x = generator.integers(0, 150, (count, 6, 6, 3)) + 100 * np.eye(3)[y][:, None, None, :]
    return x.astype(np.uint8), y


def write_tiny(folder, text=TINY, **arrays):
    """Writes tiny.yaml and tiny.npz, in which `arrays` replace the usual ones."""
    (x_train, y_train), (x_test, y_test) = tinted(90), tinted(31, seed=1)
    usual = {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test}
    np.savez(folder / "tiny.npz", **usual | arrays)
    (folder / "tiny.yaml").write_text(text, encoding="utf-8")
    return folder / "tiny.yaml"


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def command(capsys, *arguments):
    status = main([str(argument) for argument in arguments])
    return Outcome(status, *capsys.readouterr())


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)


def scores(rows):
    """The rows of a history, or results, without their timings."""
    return [{key: value for key, value in row.items() if "second" not in key} for row in rows]


def hand_over(trainer, other, path="last.safetensors"):
    """Puts the `other` trainer where the first stands, through a checkpoint."""
    config = load_config("shapes")[0]
    model_file.write(Path(path), checkpoint.Snapshot(trainer._loop).checkpoint(config))
    checkpoint.restore(model_file.read(Path(path)), other._loop, config)
    return other
