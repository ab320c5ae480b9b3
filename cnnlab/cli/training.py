"""The verbs that train: train and sweep."""

import sys
from argparse import Namespace
from pathlib import Path

from cnnlab.api.runs import fit
from cnnlab.cli.arguments import config_of, overrides
from cnnlab.config import load_config
from cnnlab.formats.model_file import LAST
from cnnlab.formats.run_folder import CONFIG, require_run
from cnnlab.report import markup
from cnnlab.report.comparison import TITLE, compare, write_comparison
from cnnlab.run.grid import combinations
from cnnlab.run.sweep import Sweep
from cnnlab.support import machine
from cnnlab.support.cluster import joined, launched
from cnnlab.support.errors import InputError, Interrupted, RunError, as_command
from cnnlab.support.files import as_path
from cnnlab.training.progress import show_result

# ---- cnnlab train ----


def run_train(arguments: Namespace) -> None:
    config, output = _config_and_output(arguments)
    if arguments.print_config:
        sys.stdout.flush()
        sys.stdout.buffer.write(load_config(config, overrides(arguments))[0].as_yaml().encode())
        return
    resume = bool(arguments.resume)
    try:
        done = fit(config, overrides(arguments), output, resume=resume, quiet=arguments.quiet)
    except Interrupted as stop:
        how = "under the same launcher with" if launched() > 1 else "with"
        stop.args = (f"{stop} {how}:\n{_resume_command(stop.folder, arguments)}",)
        raise
    if machine.place.rank:
        return
    seconds = done.result["train_seconds"]
    print(f"{show_result(done.result)}; trained for {seconds:.1f} s; saved in {done.folder}")


def _resume_command(folder: Path, arguments: Namespace) -> str:
    """The run's config.yaml has the rest."""
    flags = ["--data-dir", arguments.data_dir] if arguments.data_dir else []
    flags += [word for name in arguments.imports for word in ("--import", name)]
    return as_command("python", "-m", "cnnlab.train", "--resume", folder, *flags)


def _config_and_output(arguments: Namespace) -> tuple[str | Path, Path | None]:
    output = None if arguments.output is None else Path(arguments.output)
    if isinstance(arguments.resume, str):
        folder = Path(arguments.resume)
        if folder.name == LAST:
            folder = folder.parent
        require_run(folder)
        if output is not None and output.resolve() != folder.resolve():
            raise InputError("a resumed run stays in its own folder, so leave out --output.")
        output = folder
    if arguments.config is None and arguments.resume and output and (output / CONFIG).is_file():
        return output / CONFIG, output
    return config_of(arguments), output


# ---- cnnlab sweep ----


PAGE = "comparison.html"


def run_sweep(arguments: Namespace) -> None:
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
    sweep = Sweep(config, combinations(overrides(arguments), arguments.vary), folder, fit)
    if folder.is_dir():
        markup.require_room(folder / PAGE, TITLE)
    elif folder.exists():
        raise InputError(f"{folder}: is a file. Name a folder for the runs.")
    return sweep


def _conclude(sweep: Sweep, failures: dict[str, str]) -> None:
    done: list[Path] = [sweep.folder / name for name in sweep.configs if name not in failures]
    if done:
        comparison = compare(done)
        print(comparison, flush=True)
        write_comparison(comparison, sweep.folder / PAGE)
        print(f"the curves are in {sweep.folder / PAGE}", file=sys.stderr)
    if failures:
        reasons = "".join(f"\n{name}: {problem}" for name, problem in failures.items())
        raise RunError(f"{len(failures):,} of the {len(sweep.runs):,} runs failed.{reasons}")
