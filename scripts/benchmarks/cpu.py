"""cnnlab on the CPU, beside PyTorch and ONNX Runtime. docs/performance.md explains the tables.

python -m scripts.benchmarks.cpu [PART]... [--only NETWORK...] [--runs N]
"""

import argparse
import statistics
from argparse import Namespace
from dataclasses import replace
from importlib.metadata import version

from cnnlab.support import machine
from scripts.benchmarks import cpu_conditions as conditions
from scripts.benchmarks.cpu_contestants import (
    matrix_product,
    onnx_runtime,
    ours,
    pytorch,
    whole_epochs,
)
from scripts.benchmarks.cpu_tables import Rows, Runs, show
from scripts.benchmarks.turns import Contestant, Result, environment, race
from scripts.benchmarks.workloads import Workload, first_step_seconds, step_seconds_on_ranks

ZOO = ("resnet50", "mobilenetv2_100", "efficientnet_b0", "convnext_atto")
BASICS = [Workload("cnn4", 128), Workload("vgg16", 128)]
WORKLOADS = [
    *BASICS,
    Workload("resnet18", 128),
    Workload("cifar10_fast", 128),
    Workload("cifar10_fast", 1024),
    Workload("vgg16_imagenet", 8),
    Workload("unet", 32),
    Workload("unet_half", 32),
    Workload("five_by_five", 128),
    Workload("odd_maps", 64),
    Workload("odd_channels", 100),
    *(Workload(network, 32) for network in ZOO),
    Workload("cnn4", 256, training=False),
    Workload("vgg16", 256, training=False),
]
PREDICTIONS = [
    Workload(network, batch, training=False)
    for network in ("cnn4", "vgg16", "resnet18_imagenet", "mobilenetv2_100")
    for batch in (1, 32)
]
PYTORCH = {
    "default": {"channels_last": False},
    "channels_last": {"channels_last": True},
    "bf16": {"channels_last": True, "precision": "bf16"},
}
FLOAT32 = ("default", "channels_last")


# ---- Beside the peers ----


def peers(options: Namespace) -> Rows:
    names = pytorch_peers(options)
    yield _headings(names)
    for workload in chosen(WORKLOADS, options):
        theirs = {name: pytorch(workload, **PYTORCH[name]) for name in names}
        yield _row(workload, ours(workload), theirs, options)


def plain(options: Namespace) -> Rows:
    """What is left where the kernels could not be built."""
    with environment(conditions.PLAIN_NUMPY):
        print(f"backend: {conditions.in_a_child(conditions.backend_note)}")
    names = pytorch_peers(options)
    yield _headings(names)
    for workload in chosen(BASICS, options):
        mine = replace(ours(workload), settings=conditions.PLAIN_NUMPY)
        theirs = {name: pytorch(workload, **PYTORCH[name]) for name in names}
        yield _row(workload, mine, theirs, options)


def compiled(options: Namespace) -> Rows:
    yield _headings(["torch.compile"])
    for workload in chosen(WORKLOADS, options):
        if workload.training:
            theirs = {"torch.compile": pytorch(workload, channels_last=True, compiled=True)}
            yield _row(workload, ours(workload), theirs, options)


def onnx(options: Namespace) -> Rows:
    yield _headings(["ONNX Runtime"])
    for workload in chosen(PREDICTIONS, options):
        theirs = {"ONNX Runtime": onnx_runtime(workload)}
        yield _row(workload, ours(workload), theirs, options)


def pytorch_peers(options: Namespace) -> list[str]:
    wanted = set(options.peers or PYTORCH)
    if "float32" in wanted:
        wanted.update(FLOAT32)
    if "bf16" in wanted and (options.avx2 or not conditions.in_a_child(conditions.has_bf16)):
        wanted.remove("bf16")
    return [name for name in PYTORCH if name in wanted]


def _rivals(names: list[str]) -> dict[str, list[str]]:
    """Whom each speed-up is over. PyTorch's two layouts count as one peer, the faster."""
    rivals: dict[str, list[str]] = {}
    for name in names:
        title = "float32" if name in FLOAT32 else name
        rivals.setdefault(title, []).append(name)
    return rivals


def _headings(names: list[str]) -> list[str]:
    return [
        "ms",
        "cnnlab",
        *names,
        *(f"speed-up over {title}" for title in _rivals(names)),
        "page faults a step, of each",
        "peak memory in MB, of each",
        "stolen",
    ]


def _row(
    workload: Workload, mine: Contestant, theirs: dict[str, Contestant], options: Namespace
) -> list[str]:
    everyone = {"cnnlab": mine, **theirs}
    runs = run(everyone, options)
    return [
        str(workload),
        *(runs.time(name) for name in everyone),
        *(runs.speed_up("cnnlab", *names) for names in _rivals(list(theirs)).values()),
        " / ".join(runs.faults(name) for name in everyone),
        " / ".join(runs.megabytes(name) for name in everyone),
        runs.stolen(),
    ]


# ---- Beside itself ----


def threads(options: Namespace) -> Rows:
    count = max(machine.thread_count(), 2)
    one = conditions.on_threads(1)
    many = conditions.on_threads(count)
    yield ["ms", "1 thread", f"{count} threads", "cnnlab's speed-up", "a matrix product's"]
    for workload in chosen(BASICS, options):
        contestants = {
            "one": replace(ours(workload), settings=one),
            "many": replace(ours(workload), settings=many),
            "product on one": replace(matrix_product(), settings=one),
            "product on many": replace(matrix_product(), settings=many),
        }
        runs = run(contestants, options)
        yield [
            str(workload),
            runs.time("one"),
            runs.time("many"),
            runs.speed_up("many", "one"),
            runs.speed_up("product on many", "product on one"),
        ]


def ranks(options: Namespace) -> Rows:
    yield ["ms, on one thread each", "1 rank", "2 ranks", "speed-up of 2 ranks"]
    runs = Runs([_race_of_ranks(options.rounds) for _ in range(options.runs)])
    yield [
        "vgg16, training at 128",
        runs.time("one"),
        runs.time("two"),
        runs.speed_up("two", "one"),
    ]


def _race_of_ranks(rounds: int) -> dict[str, Result]:
    results = {"one": Result(), "two": Result()}
    for _ in range(rounds):
        results["one"].seconds += step_seconds_on_ranks("vgg16", 1)
        results["two"].seconds += step_seconds_on_ranks("vgg16", 2)
    return results


def growth(options: Namespace) -> Rows:
    yield ["tenfold", "ms", "then ms", "ratio of the times", "MB", "then MB", "first turn's MB"]
    for workload in chosen(BASICS, options):
        larger = Workload(workload.network, 10 * workload.batch)
        title = f"{workload.network}'s batch, from {workload.batch}"
        yield [title, *_growth_cells(ours(workload), ours(larger), options)]
    # Here it is the whole epoch that grows, so its time is not divided among its steps.
    small = replace(whole_epochs(BASICS[0], steps=10), steps=1)
    large = replace(whole_epochs(BASICS[0], steps=100), steps=1)
    yield ["cnn4's data set, from 1,280", *_growth_cells(small, large, options)]


def _growth_cells(small: Contestant, large: Contestant, options: Namespace) -> list[str]:
    runs = run({"small": small, "large": large}, options)
    return [
        runs.time("small"),
        runs.time("large"),
        runs.speed_up("small", "large"),
        runs.megabytes("small"),
        runs.megabytes("large"),
        runs.megabytes("large", turn=0),
    ]


def overhead(options: Namespace) -> Rows:
    """Whether the short calls of `fit` that the other parts time stand for a real epoch."""
    yield ["cnn4", "median of the runs"]
    cnn4 = BASICS[0]
    runs = run({"short": ours(cnn4), "epoch": whole_epochs(cnn4, steps=156)}, options)
    yield ["a step of a short fit, ms", runs.time("short")]
    yield ["a step of an epoch with flips, ms", runs.time("epoch")]
    yield ["the epoch's step takes", runs.speed_up("short", "epoch")]
    starts = [first_step_seconds("cnn4", "numpy") for _ in range(options.runs * options.rounds)]
    yield ["command to first step, on CIFAR-10", f"{statistics.median(starts):.2f} s"]


# ---- The command ----

PARTS = {
    part.__name__: part for part in (peers, plain, compiled, onnx, threads, ranks, growth, overhead)
}
PACKAGES = {"peers": "torch", "plain": "torch", "compiled": "torch", "onnx": "onnxruntime"}


def run(contestants: dict[str, Contestant], options: Namespace) -> Runs:
    """Each run has fresh processes, since where its arrays happen to lie affects a process."""
    return Runs([race(contestants, options.rounds) for _ in range(options.runs)])


def chosen(workloads: list[Workload], options: Namespace) -> list[Workload]:
    if options.only:
        workloads = [one for one in workloads if one.network in options.only]
    if options.batch:
        workloads = [one for one in workloads if one.batch in options.batch]
    return workloads


def make_parser() -> argparse.ArgumentParser:
    networks = sorted({workload.network for workload in WORKLOADS + PREDICTIONS})
    several = {"action": "extend", "nargs": "+"}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[*PARTS, "all"], default="all")
    parser.add_argument("--only", **several, choices=networks, help="only these networks' rows")
    parser.add_argument("--batch", **several, type=int, help="only rows of these batch sizes")
    parser.add_argument(
        "--peers",
        **several,
        choices=[*PYTORCH, "float32", "none"],
        help="only these ways to run PyTorch; float32 is both of its layouts",
    )
    parser.add_argument("--rounds", type=int, default=3, help="each contestant's turns in a run")
    parser.add_argument("--runs", type=int, default=1, help="races of a row, in fresh processes")
    parser.add_argument("--as-installed", action="store_true", help="do not keep freed memory")
    parser.add_argument("--avx2", action="store_true", help="hold both sides to AVX2, without bf16")
    return parser


def parse(argv: list[str] | None) -> Namespace:
    parser = make_parser()
    options = parser.parse_args(argv)
    if min(options.rounds, options.runs) < 1:
        parser.error("--rounds and --runs must be at least 1")
    if "all" in options.parts:
        options.parts = [name for name in PARTS if name != "onnx" or not options.avx2]
    if options.avx2 and "onnx" in options.parts:
        parser.error("ONNX Runtime cannot be held to AVX2, so leave out onnx or --avx2")
    return options


def main(argv: list[str] | None = None) -> None:
    options = parse(argv)
    thread_count = machine.thread_count()
    with environment(conditions.shared_settings(thread_count, options.as_installed, options.avx2)):
        for line in conditions.describe(thread_count, options.as_installed, options.avx2):
            print(line)
        print(f"runs of each row: {options.runs}; rounds in each run: {options.rounds}")
        for name in options.parts:
            package = PACKAGES.get(name)
            print(f"\n{name}, with {package} {version(package)}" if package else f"\n{name}")
            show(PARTS[name](options))


if __name__ == "__main__":
    main()
