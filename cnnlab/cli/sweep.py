"""cnnlab sweep"""

import sys
from argparse import Namespace
from pathlib import Path

from cnnlab.cli.arguments import config_of, overrides
from cnnlab.report import comparison_page, saving
from cnnlab.report.comparison import compare
from cnnlab.run.grid import combinations
from cnnlab.run.sweep import Sweep
from cnnlab.support.cluster import joined
from cnnlab.support.errors import InputError, RunError
from cnnlab.support.files import as_path

PAGE = "comparison.html"


def run(arguments: Namespace) -> None:
    with joined() as cluster:
        with cluster.all_or_none():
            sweep = _prepare(arguments)
        failures = sweep.train(cluster, arguments.quiet)
        with cluster.all_or_none():
            if cluster.rank == 0:
                _conclude(sweep, failures)


def _prepare(arguments: Namespace) -> Sweep:
    config = config_of(arguments)
    if not arguments.vary:
        raise InputError("--vary is missing. Try --vary optimizer.lr=0.01,0.001.")
    if arguments.output is None:
        raise InputError("--output is missing. Name a folder for the runs, such as runs/sweep.")
    folder = as_path(arguments.output)
    sweep = Sweep(config, combinations(overrides(arguments), arguments.vary), folder)
    if folder.is_dir():
        saving.require_room(folder / PAGE, comparison_page.TITLE)
    elif folder.exists():
        raise InputError(f"{folder}: is a file. Name a folder for the runs.")
    return sweep


def _conclude(sweep: Sweep, failures: dict[str, str]) -> None:
    done: list[Path] = [sweep.folder / name for name in sweep.configs if name not in failures]
    if done:
        comparison = compare(done)
        print(comparison, flush=True)
        comparison_page.write_comparison(comparison, sweep.folder / PAGE)
        print(f"the curves are in {sweep.folder / PAGE}", file=sys.stderr)
    if failures:
        reasons = "".join(f"\n{name}: {problem}" for name, problem in failures.items())
        raise RunError(f"{len(failures):,} of the {len(sweep.runs):,} runs failed.{reasons}")
