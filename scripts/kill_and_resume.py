"""Kills training with SIGKILL at random moments, and checks that each run resumes to the same bits.

python -m scripts.kill_and_resume [--kills N] [--seed N]

Every other kill waits for a save to begin. The runs save far more often than users' do.
"""

import argparse
import csv
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

CONFIG = """\
backend: numpy
data: {name: shapes, limit: 240, validation: 0.2, augment: {flip: alternate, shift: 2, cutout: 4}}
model:
  input: [32, 32, 3]
  layers: [conv: 8, batchnorm, relu, maxpool: 2, flatten, dropout: 0.2, dense: 64, relu, dense: 4]
schedule: {name: cosine, warmup: 0.2}
train: {epochs: 3, batch_size: 20, patience: 2}
"""
PROGRAM = """\
import sys
from cnnlab import run
from cnnlab.formats import run_folder
from cnnlab.run import recorder, running
from cnnlab.cli.main import main
recorder.SAVE_SECONDS = 0.01
running._write_report = lambda record: None
sys.exit(main())
"""


def start(run: Path) -> subprocess.Popen:
    """The command of a job script, which starts the run or continues it."""
    flags = ["--config", run.parent / "run.yaml", "--output", run, "--resume", "--quiet"]
    return subprocess.Popen(
        [sys.executable, "-c", PROGRAM, "train", *flags], stdout=subprocess.DEVNULL
    )


def wait_for(process: subprocess.Popen, run: Path, pattern: str) -> None:
    while process.poll() is None and not any(run.glob(pattern)):
        time.sleep(0.0002)


def outcome(run: Path) -> dict[str, object]:
    """All that a run leaves, apart from its timings."""
    rows = csv.DictReader((run / "metrics.csv").read_text().splitlines())
    scores = [{key: value for key, value in row.items() if "second" not in key} for row in rows]
    result = [
        line for line in (run / "result.json").read_text().split("\n") if "second" not in line
    ]
    tensors = {name: load_file(run / f"{name}.safetensors") for name in ("last", "best")}
    return {"metrics": scores, "result": result, **tensors}


def kill_one(run: Path, delay: float, in_a_save: bool) -> bool:
    """Whether the kill came before the run's end."""
    process = start(run)
    wait_for(process, run, "config.yaml")
    time.sleep(delay)
    if in_a_save:
        wait_for(process, run, ".*.safetensors.*.partial")
    process.kill()
    process.wait()
    return not (run / "result.json").exists()


def check(kills: int, seed: int, folder: Path) -> int:
    """Raises if a resumed run fails or differs. Returns how many kills cut a save short."""
    (folder / "run.yaml").write_text(CONFIG)
    process = start(unbroken := folder / "unbroken")
    wait_for(process, unbroken, "config.yaml")
    began = time.perf_counter()
    wait_for(process, unbroken, "result.json")
    seconds, generator = time.perf_counter() - began, random.Random(seed)
    process.wait()
    expected, killed, tries, cut_saves = outcome(unbroken), 0, 0, 0
    while killed < kills:
        run, tries = folder / str(tries), tries + 1
        if not kill_one(run, generator.uniform(0, seconds), in_a_save=killed % 2 == 0):
            seconds *= 0.95  # the machine has become quicker
            continue
        killed += 1
        cut_saves += any(run.glob(".*.partial"))
        if status := start(run).wait():
            raise AssertionError(f"after kill {killed}, resuming ended with status {status}")
        np.testing.assert_equal(outcome(run), expected, err_msg=f"after kill {killed}")
    return cut_saves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cut_saves = check(arguments.kills, arguments.seed, Path(folder))
    print(f"{arguments.kills} kills, {cut_saves} of them in a save: all resumed to the same bits")


if __name__ == "__main__":
    main()
