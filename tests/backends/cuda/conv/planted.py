"""A tiny run, and timings that the emulator's clock makes up for it."""

import re
from pathlib import Path

import numpy as np

from cnnlab.backends.cuda.conv import tuning

CONFIG = """
backend: cuda
precision: mixed
data: {name: npz, path: planted.npz}
model:
  input: [5, 5, 24]
  layers: [conv: {filters: 8, bias: false, padding: valid}, batchnorm, relu, global_avgpool]
optimizer: {name: sgd, lr: 0.1, momentum: 0.9}
train: {epochs: 2, batch_size: 16}
"""

TILES_RUN = set()  # on any card with planted timings


def write():
    generator = np.random.default_rng(0)
    x = generator.standard_normal((32, 5, 5, 24)).astype(np.float32)
    np.savez("planted.npz", x_train=x, y_train=(y := np.arange(32) % 8), x_test=x[:8], y_test=y[:8])
    Path("planted.yaml").write_text(CONFIG)
    return "planted.yaml"


def tile_of(kernel):
    found = re.search(r"TILE_ROWS (\d+)\n#define TILE_COLUMNS (\d+)", kernel.source)
    return found and f"{found[1]}x{found[2]}"


def plant(emulator, tile, splits=None):
    """That tile takes a tenth of the time of any other, at least with that many splits."""

    def pace(kernel, grid):
        if not tile_of(kernel):
            return 0.0
        TILES_RUN.add(tile_of(kernel))
        return 1e-5 if tile_of(kernel) == tile and splits in (None, grid[2]) else 1e-4

    emulator.pace = pace


def hurry(set_attribute=setattr):
    """The made-up clock has no noise, so one turn of one launch is enough."""
    set_attribute(tuning, "ROUNDS", 1)
    set_attribute(tuning, "MOST_REPEATS", 1)
