"""The NumPy backend beside PyTorch and ONNX Runtime. docs/performance.md explains the tables.

python -m scripts.benchmarks.cpu [PART]... [--only NETWORK]...
"""

import os

# Some machines force an old BLAS kernel. OpenBLAS reads these as NumPy loads it.
if __name__ == "__main__":  # a program that imports this must keep the same kernel as its children
    for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(_name, None)

import argparse
import multiprocessing
import statistics
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.metadata import version

import numpy as np
from threadpoolctl import threadpool_limits

import cnnlab
from cnnlab.backends.numpy.blas import describe_blas
from cnnlab.backends.numpy.threads import describe_mode
from cnnlab.config import load_config
from cnnlab.layers.base import walk
from cnnlab.model import core_of
from cnnlab.support import machine
from scripts.benchmarks import workloads
from scripts.benchmarks.turns import Contestant, Result, race, stolen_share
from scripts.benchmarks.workloads import Workload, first_step_seconds, step_seconds_on_ranks

ZOO = ("resnet50", "mobilenetv2_100", "efficientnet_b0", "convnext_atto")
WORKLOADS = [
    Workload("cnn4", 128),
    Workload("vgg16", 128),
    Workload("resnet18", 128),
    Workload("cifar10_fast", 128),
    Workload("cifar10_fast", 1024),
    Workload("vgg16_imagenet", 8),
    Workload("unet", 32),
    *(Workload(network, 32) for network in ZOO),
    Workload("cnn4", 256, training=False),
    Workload("vgg16", 256, training=False),
]
PREDICTIONS = [
    Workload(network, batch, training=False)
    for network in ("cnn4", "vgg16", "resnet18_imagenet")
    for batch in (1, 32, 256)
]
MATRIX = 2048
THREADS = machine.thread_count()


# ---- The contestants ----


@contextmanager
def ours(workload: Workload, threads: int = THREADS):
    os.environ["CNNLAB_THREADS"] = str(threads)
    model = workload.model()
    with core_of(model).working() if workload.training else nullcontext():  # as a user calls it
        yield workloads.ours(workload, model)


@contextmanager
def pytorch(workload: Workload, **options):
    import torch

    torch.set_num_threads(THREADS)
    yield workloads.pytorch(workload, **options)


def pytorch_bf16(workload: Workload):
    return pytorch(workload, channels_last=True, precision="bf16")


@contextmanager
def onnx_runtime(workload: Workload):
    """On cnnlab's own export, from the same uint8 pixels."""
    from cnnlab.interop import onnx_check, onnx_model

    model = workload.model()
    session = onnx_check.session(onnx_model.serialize(onnx_model.translate(model), model))
    yield partial(session.run, None, {onnx_model.INPUT: workload.data(model)[0]})


def has_bf16() -> bool:
    """Whether oneDNN takes bf16. PyTorch's own fallback is too slow to be worth timing."""
    import torch

    return torch.ops.mkldnn._is_mkldnn_bf16_supported()  # noqa: SLF001


@contextmanager
def matrix_product(threads: int = THREADS):
    a = np.random.default_rng(0).random((MATRIX, MATRIX), np.float32)
    with threadpool_limits(threads):
        yield partial(np.matmul, a, a, out=np.empty_like(a))


@contextmanager
def epochs(samples: int):
    """Whole epochs of cnn4 through the Trainer: shuffled, normalised, flipped and scored."""
    config, workload = load_config("cnn4")[0], Workload("cnn4", samples)
    model = workload.model()
    options = {"schedule": config.schedule, "augment": config.data.augment, "total_epochs": 1000}
    yield partial(cnnlab.Trainer(model, workload.optimizer(), **options).fit, *workload.data(model))


@contextmanager
def bare_steps(count: int):
    with ours(Workload("cnn4", 128)) as step:
        yield lambda: [step() for _ in range(count)]


# ---- The tables ----


def peers(chosen: list[Workload], rounds: int) -> Iterator[list[str]]:
    yield [
        *("ms", "cnnlab", "PyTorch", "channels_last", "bf16", "speed-up", "of matmul"),
        *("cnnlab MB", "PyTorch MB", "stolen"),
    ]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        with_bf16 = pool.apply(has_bf16)  # a child's peak memory starts at ours, so no torch here
    for workload in chosen:
        theirs, imports = (
            partial(pytorch, workload),
            ("cnnlab.training.trainer", "torch", "torch._dynamo"),
        )
        contestants = {
            "cnnlab": Contestant(partial(ours, workload)),
            "default": Contestant(partial(theirs, channels_last=False), imports),
            "channels_last": Contestant(partial(theirs, channels_last=True), imports),
            "matmul": Contestant(matrix_product),
        }
        if with_bf16:
            contestants["bf16"] = Contestant(partial(pytorch_bf16, workload), imports)
        mine, default, channels_last, matmul, *bf16 = results = race(contestants, rounds).values()
        share = (multiply_adds(workload) / mine.median) / (MATRIX**3 / matmul.median)
        yield [
            *map(str, (workload, mine, default, channels_last, *(bf16 or ["none"]))),
            f"{min(default.median, channels_last.median) / mine.median:.2f}×",
            f"{share:.0%}",
            megabytes(mine),
            megabytes(min(default, channels_last, key=lambda result: result.peak_bytes[-1])),
            stolen_share(results),
        ]


def compiled(chosen: list[Workload], rounds: int) -> Iterator[list[str]]:
    yield ["ms", "cnnlab", "torch.compile", "speed-up", "stolen"]
    for workload in (one for one in chosen if one.training):
        theirs = partial(pytorch, workload, channels_last=True, compiled=True)
        yield _duel(workload, theirs, rounds)


def onnx(chosen: list[Workload], rounds: int) -> Iterator[list[str]]:
    yield ["ms", "cnnlab", "ONNX Runtime", "speed-up", "stolen"]
    for workload in chosen:
        yield _duel(workload, partial(onnx_runtime, workload), rounds)


def _duel(workload: Workload, theirs, rounds: int) -> list[str]:
    contestants = {"cnnlab": Contestant(partial(ours, workload)), "peer": Contestant(theirs)}
    mine, peer = results = race(contestants, rounds).values()
    ratio = f"{peer.median / mine.median:.2f}×"
    return [*map(str, (workload, mine, peer)), ratio, stolen_share(results)]


def threads(chosen: list[Workload], rounds: int) -> Iterator[list[str]]:
    yield ["ms", "1 thread", f"{THREADS} threads", "speed-up", "matmul's speed-up"]
    for workload in (w for w in chosen if w.training and w.network in ("cnn4", "vgg16")):
        contestants = {
            f"{index} on {count}": Contestant(partial(work, count))
            for index, work in enumerate((partial(ours, workload), matrix_product))
            for count in (1, max(THREADS, 2))
        }
        one, many, matmul_one, matmul_many = race(contestants, rounds).values()
        ratios = one.median / many.median, matmul_one.median / matmul_many.median
        yield [*map(str, (workload, one, many)), *(f"{ratio:.2f}×" for ratio in ratios)]


def ranks(chosen: list[Workload], rounds: int) -> Iterator[list[str]]:
    yield ["ms, on one thread each", "1 rank", "2 ranks", "speed-up"]
    one, two = Result(), Result()
    for _ in range(rounds):
        one.seconds += step_seconds_on_ranks("vgg16", 1)
        two.seconds += step_seconds_on_ranks("vgg16", 2)
    yield ["vgg16, training at 128", str(one), str(two), f"{one.median / two.median:.2f}×"]


def growth(chosen: list[Workload], rounds: int) -> Iterator[list[str]]:
    yield ["tenfold", "ms", "then ms", "time", "MB", "then MB", "first turn's MB"]
    cases = {
        f"{name}'s batch, from 128": lambda size, name=name: partial(ours, Workload(name, size))
        for name in dict.fromkeys(workload.network for workload in chosen)
        if name in ("cnn4", "vgg16")
    }
    cases["cnn4's data set, from 1,280"] = lambda size: partial(epochs, 10 * size)
    for name, case in cases.items():
        small, large = race({n: Contestant(case(n)) for n in (128, 1280)}, rounds).values()
        times = *map(str, (small, large)), f"{large.median / small.median:.1f}×"
        yield [name, *times, megabytes(small), megabytes(large), megabytes(large, turn=0)]


def overhead(chosen: list[Workload], rounds: int) -> Iterator[list[str]]:
    yield ["cnn4", "measured"]
    steps = 156
    contestants = {"epoch": partial(epochs, 128 * steps), "bare": partial(bare_steps, steps)}
    epoch, bare = race({k: Contestant(v) for k, v in contestants.items()}, rounds).values()
    yield ["an epoch, ms", str(epoch)]
    yield ["its bare steps, ms", str(bare)]
    yield ["the epoch takes", f"{epoch.median / bare.median - 1:+.1%}"]
    seconds = statistics.median(first_step_seconds("cnn4", "numpy") for _ in range(rounds))
    yield ["command to first step, on CIFAR-10", f"{seconds:.2f} s"]


def multiply_adds(workload: Workload) -> int:
    """Those of direct convolution: forward, and the gradients that something needs."""
    total, needs_dx = 0, False
    for layer in walk(load_config(workload.network)[0].network.layers):
        total += layer.macs() * (1 + workload.training * (needs_dx + layer.learns()))
        needs_dx = needs_dx or layer.learns()
    return total * workload.batch


def megabytes(result: Result, turn: int = -1) -> str:
    return f"{result.peak_bytes[turn] / 1e6:,.0f}"


def show(rows: Iterator[list[str]]) -> None:
    """Each row as soon as it is known, so the columns' widths cannot wait for the others."""
    print()
    for name, *cells in rows:
        print(f"{name:<37}", *(f"{cell:>13}" for cell in cells), flush=True)


def main(argv: list[str] | None = None) -> None:
    every = peers, compiled, onnx, threads, ranks, growth, overhead
    parts, networks = {part.__name__: part for part in every}, {*WORKLOADS, *PREDICTIONS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[*parts, "all"], default="all")
    parser.add_argument("--only", action="append", choices=sorted({w.network for w in networks}))
    parser.add_argument("--batch", action="append", type=int, help="only rows of this batch size")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args(argv)
    print(f"Python {sys.version.split('(')[0]}with NumPy {np.__version__} ({describe_blas()})")
    print(f"threads: {describe_mode()}")
    for name in parts if "all" in arguments.parts else arguments.parts:
        if name in ("peers", "compiled", "onnx"):
            peer = "onnxruntime" if name == "onnx" else "torch"
            print(f"\n{peer} {version(peer)}", end="")
        chosen = PREDICTIONS if name == "onnx" else WORKLOADS
        chosen = [one for one in chosen if one.network in (arguments.only or [one.network])]
        chosen = [one for one in chosen if one.batch in (arguments.batch or [one.batch])]
        show(parts[name](chosen, max(arguments.rounds, 2)))


if __name__ == "__main__":
    main()
