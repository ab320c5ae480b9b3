"""Times each convolution's plans on the card at hand, and keeps the fastest.

The rule in cuda_cores.py and tensor_cores.py only guesses. But a timing differs from run to run,
and a plan decides in which order a sum is rounded. So `tune: auto` times only the plans that add in
the same order as the rule's. Whichever of them wins, the run gives the same bits.

Only the full batches of training are tuned, and neither a stem nor a depthwise layer is. A
checkpoint holds its run's plans, and with several ranks, rank 0 tunes for all.
"""

import hashlib
import json
import os
from collections.abc import Callable
from functools import partial
from math import prod
from pathlib import Path

from cnnlab.backends.cuda.conv.implicit_gemm import ImplicitGemm
from cnnlab.backends.cuda.conv.problem import Epilogue, Plan, Problem
from cnnlab.backends.cuda.conv.split_k import Gradients
from cnnlab.backends.cuda.conv.verification import Trial
from cnnlab.backends.cuda.runtime import source
from cnnlab.backends.cuda.runtime.device import Device, Graph
from cnnlab.backends.cuda.runtime.replay import no_garbage_collection
from cnnlab.backends.types import Tuning
from cnnlab.support.errors import Error
from cnnlab.support.files import write_atomically
from cnnlab.support.log import warn
from cnnlab.support.notebook import without_red

LONG_RUN = 120
"""Seconds that a run's convolutions would take at the card's peak, which they never reach.
From here on, a gain of a few percent repays compiling and timing the other plans."""

ROUNDS = 3
TURN_SECONDS = 2e-4  # a turn repeats a short kernel, so that it can be timed
MOST_REPEATS = 8
MARGIN = 0.98  # a plan must take less than this share of the rule's time, or noise would choose


class Tuner:
    def __init__(self, kernels: ImplicitGemm) -> None:
        self.kernels = kernels
        self.gpu = kernels.gpu

    def tune(self, work: Callable[[], None], tuning: Tuning) -> dict[str, str]:
        """See Backend.tune. A plan comes from `known`, or the cache, or else from a race."""
        self.kernels.tuned.clear()
        if tuning.mode is False:
            return {}
        is_long = tuning.multiply_adds >= LONG_RUN * self.kernels.products_a_second
        path = cache_path(self.gpu.device)
        cached = {} if tuning.follows else read_cache(path)
        may_race = not tuning.follows and (tuning.mode is True or is_long)
        if not (may_race or cached or tuning.known):
            return {}

        same_bits = tuning.mode == "auto"
        undecided = {}
        for problem in self._problems_of(work):
            plans = self.candidates(problem, same_bits)
            key = self._key(problem, same_bits)
            names = [plans_by_key.get(key) for plans_by_key in (tuning.known, cached)]
            found = [plan for name in names for plan in plans if plan.name == name]
            if found:
                self.kernels.tuned[problem] = found[0]
            elif may_race:
                undecided[problem] = plans
        self._race_all(undecided, tuning.progress)

        chosen = {self._key(one, same_bits): plan.name for one, plan in self.kernels.tuned.items()}
        if undecided:
            write_cache(path, cached | chosen)
        return chosen

    def candidates(self, problem: Problem, same_bits: bool) -> list[Plan]:
        """The rule's plan comes first."""
        plans = self.kernels.plans(problem)
        if not same_bits:
            return list(plans)
        order = partial(self.kernels.order_of_sums, problem)
        alike = dict.fromkeys(Plan(plan.tile, plans[0].splits) for plan in plans)
        return [plan for plan in alike if order(plan) == order(plans[0])]

    def _problems_of(self, work: Callable[[], None]) -> list[Problem]:
        """A race's arrays are aligned, so it cannot speak for a problem whose arrays are not."""
        self.kernels.met.clear()
        self.gpu.run_dry(work)
        return [problem for problem in self.kernels.met if problem.aligned]

    def _key(self, problem: Problem, same_bits: bool) -> str:
        """Checkpoints keep their plans under these keys, so a change needs a migration."""
        direction, g, sums, _ = problem
        words = [self.gpu.precision, direction, *map(str, g)]
        if sums:
            words.append("sums")
        if same_bits:
            words.append("auto")
        return " ".join(words)

    def _race_all(
        self, problems: dict[Problem, list[Plan]], progress: Callable[[int, int], None]
    ) -> None:
        if not problems:
            return
        progress(0, len(problems))
        self.gpu.launch.compile_for(partial(self._want_kernels, problems))
        for done, (problem, plans) in enumerate(problems.items(), start=1):
            self.kernels.tuned[problem] = self._race(problem, plans)
            progress(done, len(problems))

    def _want_kernels(self, problems: dict[Problem, list[Plan]]) -> None:
        for problem, plans in problems.items():
            run = self.runner(problem)
            for plan in plans:
                run(plan)

    def _race(self, problem: Problem, plans: list[Plan]) -> Plan:
        """The plans take turns, so that the card's heat and clock touch all alike."""
        rule = plans[0]
        device = self.gpu.device
        plans = [plan for plan in plans if self.kernels.trusts(problem, plan.tile)]
        if len(plans) < 2:
            return plans[0] if plans else rule
        run = self.runner(problem)
        graphs: dict[Plan, Graph] = {}
        seconds = (
            prod(problem.g.y_shape) * prod(problem.g.w_shape[1:]) / self.kernels.products_a_second
        )
        repeats = min(int(TURN_SECONDS / seconds) + 1, MOST_REPEATS)
        for plan in plans:
            run(plan)  # whatever it has yet to compile cannot be recorded
            with no_garbage_collection():
                sharing = next(iter(graphs.values()), None)
                graphs[plan] = device.capture(partial(_repeat, run, plan, repeats), sharing)
        turns = [{plan: device.seconds(graphs[plan]) for plan in plans} for _ in range(ROUNDS)]
        best = {plan: min(turn[plan] for turn in turns) for plan in plans}
        return min(plans, key=lambda plan: best[plan] * (MARGIN if plan == rule else 1))

    def runner(self, problem: Problem) -> Callable[[Plan], None]:
        """A function that computes the problem by a plan, on arrays of its own.

        Their values are random, as a GPU draws less power on zeros and so runs faster.
        """
        gpu = self.gpu
        kernels = self.kernels
        direction, g, sums, _ = problem
        x, w, dy = (gpu.empty_real(shape) for shape in (g.x_shape, g.w_shape, g.y_shape))
        if not gpu.launch.dry_run:
            trial = Trial.random(gpu, g)
            x, w, dy = trial.x, trial.w, trial.dy
        dw = gpu.empty(g.w_shape)
        db = gpu.empty((g.K,)) if sums else None

        def run(plan: Plan) -> None:
            later = Gradients()
            match direction:
                case "forward":
                    kernels.forward(x, w, g, Epilogue(statistics=sums), plan)
                case "dx":
                    kernels.dx(dy, w, g, later, None, plan)
                case "dw":
                    kernels.dw(dy, x, dw, db, g, later, plan)
            later.finish(gpu)

        return run


def _repeat(run: Callable[[Plan], None], plan: Plan, times: int) -> None:
    for _ in range(times):
        run(plan)


# ---- The cache ----
#
# It keeps the winners between runs. Losing them costs only the time to find them again.

MAX_CACHE_BYTES = 1 << 24  # room for over 100,000 plans


def cache_path(device: Device) -> Path:
    """Another card, compiler or kernel would give other times, so each has a file of its own."""
    with without_red():
        import pooch

    kernels = [file.read_bytes() for file in source.files().values()]
    machine = repr((device.name, device.multiprocessors, device.versions())).encode()
    name = hashlib.sha256(b"".join([machine, *kernels])).hexdigest()[:16]
    return Path(
        os.environ.get("CNNLAB_PLANS") or pooch.os_cache("cnnlab") / "plans", f"{name}.json"
    )


def read_cache(path: Path) -> dict[str, str]:
    """The name of each problem's plan. The tuner takes one only if it is among its candidates."""
    try:
        with path.open("rb") as file:
            return {**json.loads(file.read(MAX_CACHE_BYTES))}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError, RecursionError):
        warn(f"note: the tuned plans in {path} cannot be read, so they are left aside.")
        return {}


def write_cache(path: Path, plans: dict[str, str]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(plans, indent=0).encode())
    except (OSError, Error):
        warn(f"note: the tuned plans cannot be kept in {path.parent}. CNNLAB_PLANS names a folder.")
