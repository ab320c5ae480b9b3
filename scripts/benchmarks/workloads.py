"""One training step or one batch of inference, as a function to call again and again."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import cnnlab
from cnnlab.api.model import core_of
from cnnlab.api.trainer import loop_of
from cnnlab.backends.types import Tick
from cnnlab.config import load_config
from cnnlab.data.batches import Samples
from cnnlab.formats.run_folder import read_history

LR = 1e-4  # small, so that the weights stay ordinary however long the same batch is repeated
NETWORKS = Path(__file__).parent / "networks"  # those that only the benchmarks use


class Workload(NamedTuple):
    network: str
    batch: int
    training: bool = True

    def __str__(self) -> str:
        return f"{self.network}, {'training' if self.training else 'inference'} at {self.batch}"

    @property
    def config(self) -> str:
        """A file of NETWORKS, or else whatever cnnlab knows by that name."""
        path = NETWORKS / f"{self.network}.yaml"
        return str(path) if path.exists() else self.network

    def model(self, backend: str = "numpy", precision: str = "fp32") -> cnnlab.Model:
        overrides = {"backend": backend, "precision": precision}
        return cnnlab.Model.from_config(self.config, overrides)

    def optimizer(self):
        optimizer = load_config(self.config, {"optimizer.lr": LR})[0].optimizer
        if isinstance(optimizer, cnnlab.optim.Muon):
            optimizer.rest.lr = LR
        return optimizer

    def data(self, model: cnnlab.Model, batches: int = 1) -> tuple[np.ndarray, np.ndarray]:
        count = batches * self.batch
        generator = np.random.default_rng(0)
        x = generator.integers(256, size=(count, *model.input_shape), dtype=np.uint8)
        *pixels, classes = core_of(model).network.output_shape
        y = generator.integers(classes, size=(count, *pixels), dtype=np.int32)
        return x, y.astype(np.uint8) if pixels else y


def ours(workload: Workload, model: cnnlab.Model, replays: bool = True) -> Callable[[], object]:
    """What the Trainer and `predict` run, from uint8 pixels. Call it inside `working()`."""
    x, y = workload.data(model)
    if not workload.training:
        return lambda: model.predict(x)
    step = loop_of(cnnlab.Trainer(model, workload.optimizer(), workload.batch)).step
    if not replays:
        step.replays = False
    samples = Samples(core_of(model).ops, x, y, core_of(model).preprocessing)
    steps = iter(range(1, 2**31))
    return lambda: step.run(samples, Tick(next(steps), lr=LR), workload.batch, workload.batch)


def pytorch(
    workload: Workload,
    channels_last: bool,
    precision: str = "fp32",
    device: str = "cpu",
    compiled: bool = False,
    **options,
) -> Callable[[], object]:
    """The same in PyTorch, whose batch is ready as floats. `options` go to its optimizer."""
    import torch

    from scripts.benchmarks.autocast import Autocast
    from scripts.benchmarks.twin import Twin

    model = workload.model()
    layout = torch.channels_last if channels_last else torch.contiguous_format
    twin = Twin(model).to(device, memory_format=layout).train(workload.training)
    pixels, labels = map(torch.from_numpy, workload.data(model))
    x = (pixels.permute(0, 3, 1, 2) / 255).to(device).contiguous(memory_format=layout)
    y = labels.long().to(device)
    autocast, optimizer = Autocast(device, precision), None
    if workload.training:
        optimizer = twin.optimizer(workload.optimizer(), **options)
        autocast.prepare(optimizer)
    if compiled:  # without `fullgraph`, whatever it cannot compile would quietly run eagerly
        twin = torch.compile(twin, fullgraph=True, dynamic=False)

    def infer() -> object:
        with torch.inference_mode(), autocast():
            return twin(x).softmax(1)

    def train() -> object:
        optimizer.zero_grad()
        with autocast():
            loss = torch.nn.functional.cross_entropy(twin(x), y)
        autocast.learn(loss, optimizer)
        return loss

    return train if workload.training else infer


def first_step_seconds(config: str, backend: str, *flags: str, **environment: str) -> float:
    """From starting `cnnlab train` until its first step has finished."""
    program = (
        "import os, sys; from cnnlab.cli.main import main; from cnnlab.training.step import Step\n"
        "run = Step.run\n"
        "Step.run = lambda step, *a: (run(step, *a), step.meter.read(), os._exit(0))\n"
        "sys.exit(main() or 1)"
    )
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, "-c", program, "train", "--config", config, "--quiet"]
        command += ["--backend", backend, "--output", output, *flags]
        began = time.perf_counter()
        subprocess.run(command, check=True, env=os.environ | environment)
        return time.perf_counter() - began


def step_seconds_on_ranks(config: str, ranks: int, steps: int = 4) -> list[float]:
    """A step's time in each epoch but the first of a short run under mpiexec, on CIFAR-10."""
    program = (
        "import sys, cnnlab.run.running as e; e._write_report = lambda record: None\n"
        "from cnnlab.cli.main import main; sys.exit(main())"
    )
    with tempfile.TemporaryDirectory() as output:
        command = ["mpiexec", "-n", str(ranks), sys.executable, "-c", program, "train", "--quiet"]
        command += ["--config", config, "--backend", "numpy", "--output", output, "--epochs", "3"]
        command += ["--lr", str(LR), "--set", f"data.limit={128 * steps}"]
        environment = os.environ | {"CNNLAB_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        subprocess.run(command, check=True, env=environment, stdout=subprocess.DEVNULL)
        return [row["seconds"] / steps for row in read_history(Path(output))[1:]]
