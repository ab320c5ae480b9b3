"""Convolution as three matrix products (problem.py), by tuned kernels under a safety net.

cuda_cores.py computes them in float32, and tensor_cores.py in 16 bits. Each variant must match
the plain kernel before its first use on a device (verification.py).
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import partial
from math import prod

from cnnlab.backends.cuda.conv.problem import (
    BARE,
    Direction,
    Epilogue,
    Plan,
    Problem,
    Tiling,
    banded_dx_weights,
    banded_forward_weights,
    empty_banded_dw,
    is_a_product,
    suits,
    unband_dw,
)
from cnnlab.backends.cuda.conv.split_k import Gradients
from cnnlab.backends.cuda.conv.verification import (
    TRIAL_KERNELS,
    Forward,
    Plain,
    Trial,
    general_window_for,
    window_for,
)
from cnnlab.backends.cuda.runtime import verification
from cnnlab.backends.cuda.runtime.device import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.verification import largest_difference
from cnnlab.backends.geometry import Window
from cnnlab.backends.types import Shape

CYCLES_A_SECOND = 1.7e9  # about, on all recent cards


class ImplicitGemm(ABC):
    """x, w, y and their like are `real`; b, dw and db are float32.

    A problem takes the plan that `tuned` has for it, or else the rule's. The tuner, the tests and
    the benchmarks can also dictate a `plan`.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.real = gpu.real
        self.plain = Plain(gpu)
        self.tuned: dict[Problem, Plan] = {}
        self.met: dict[Problem, None] = {}  # in dry runs; a dict is a set that keeps its order
        self._on_trial = False

    def forward(
        self,
        x: DeviceArray,
        w: DeviceArray,
        g: Window,
        epilogue: Epilogue = BARE,
        plan: Plan | None = None,
    ) -> Forward:
        expect((x, g.x_shape), (w, g.w_shape), *epilogue.shapes(g))
        aligned = self._aligned(x, w, epilogue.shortcut)
        plan = self._trusted(Problem("forward", g, epilogue.statistics, aligned), plan)
        if plan:
            return self._forward(x, banded_forward_weights(self.gpu, w, g), g, epilogue, plan)
        return self.plain.forward(x, w, g, epilogue)

    def dx(
        self,
        dy: DeviceArray,
        w: DeviceArray,
        g: Window,
        later: Gradients,
        plus: DeviceArray | None = None,
        plan: Plan | None = None,
    ) -> DeviceArray:
        """dx + `plus`. It is complete only after `later.finish`."""
        expect((dy, g.y_shape), (w, g.w_shape), (plus, g.x_shape))
        plan = self._trusted(Problem("dx", g, False, self._aligned(dy, w)), plan)
        if plan:
            return self._dx(dy, banded_dx_weights(self.gpu, w, g), g, later, plus, plan)
        return self.plain.dx(dy, w, g, later, plus)

    def dw(
        self,
        dy: DeviceArray,
        x: DeviceArray,
        dw: DeviceArray,
        db: DeviceArray | None,
        g: Window,
        later: Gradients,
        plan: Plan | None = None,
    ) -> None:
        """Overwrites dw, and db if it is given. They are complete only after `later.finish`."""
        expect((dy, g.y_shape), (x, g.x_shape), (dw, g.w_shape), (db, (g.K,)))
        plan = self._trusted(Problem("dw", g, db is not None, self._aligned(dy, x, dw)), plan)
        if plan is None:
            self.plain.dw(dy, x, dw, db, g, later)
        elif g.groups == 1:
            self._dw(dy, x, dw, db, g, later, plan)
        else:
            banded = empty_banded_dw(self.gpu, g)
            now = Gradients()
            self._dw(dy, x, banded, db, g, now, plan)
            now.finish(self.gpu)
            unband_dw(self.gpu, banded, dw, g)

    def _aligned(self, *arrays: DeviceArray | None) -> bool:
        reals = (a for a in arrays if a is not None and a.dtype == self.real.dtype)
        return all(array.address % 16 == 0 for array in reals)

    def _trusted(self, problem: Problem, plan: Plan | None) -> Plan | None:
        """The plan to use, or None if there is none or its kernel gives wrong answers."""
        if not is_a_product(problem.direction, problem.g):
            return None
        if self.gpu.launch.dry_run:
            self.met[problem] = None
        plan = plan or self.tuned.get(problem) or self.plans(problem)[0]
        if not suits(plan.tile, problem.direction, problem.g):
            raise ValueError(f"the plan {plan.name} does not suit {problem.g}")
        return plan if self._on_trial or self.trusts(problem, plan.tile) else None

    # ---- The safety net ----

    def trusts(self, problem: Problem, tile: Tiling) -> bool:
        """A dilation or groups call for a second trial, which other layers are spared."""
        trials = [False] if problem.g.is_plain else [False, True]
        return all(self._passes(problem.direction, tile, general) for general in trials)

    def _passes(self, direction: Direction, tile: Tiling, general: bool) -> bool:
        variant = f"tuned convolution kernel ({self.name(direction, tile, general)})"
        difference = partial(self.difference, direction, tile, general)
        return verification.passes(self.gpu, variant, difference, TRIAL_KERNELS[direction])

    def name(self, direction: Direction, tile: Tiling, general: bool) -> str:
        name = f"{self.real.name} {direction} {tile.name}"
        return f"{name} with dilation or groups" if general else name

    def difference(self, direction: Direction, tile: Tiling, general: bool = False) -> float:
        """The largest relative difference between a variant, split or not, and the plain kernel."""
        g = general_window_for(direction, tile) if general else window_for(direction, tile)
        trial = Trial.random(self.gpu, g)
        trial = trial._replace(has_db=not tile.skipping)
        self._on_trial = True
        try:
            runs = [trial.run(self, direction, Plan(tile, splits)) for splits in (1, 2)]
        finally:
            self._on_trial = False
        return largest_difference(runs, trial.run(self.plain, direction))

    # ---- What each kind of core supplies ----

    @property
    @abstractmethod
    def products_a_second(self) -> float:
        """The card's peak, roughly."""

    @abstractmethod
    def tiles(self, direction: Direction) -> tuple[Tiling, ...]:
        """Every variant of that direction's kernel on this device."""

    @abstractmethod
    def plans(self, problem: Problem) -> tuple[Plan, ...]:
        """Those worth timing. The first is the rule's choice."""

    def order_of_sums(self, problem: Problem, plan: Plan) -> Hashable:
        """Plans for which this is equal add in the same order, and so give the same bits.

        Whatever its tile, a block goes through its part of the depth from first to last.
        """
        return plan.splits, plan.tile.skipping

    @abstractmethod
    def _forward(
        self,
        x: DeviceArray,
        w: DeviceArray,
        g: Window,
        epilogue: Epilogue,
        plan: Plan,
    ) -> Forward: ...

    @abstractmethod
    def _dx(
        self,
        dy: DeviceArray,
        w: DeviceArray,
        g: Window,
        later: Gradients,
        plus: DeviceArray | None,
        plan: Plan,
    ) -> DeviceArray: ...

    @abstractmethod
    def _dw(
        self,
        dy: DeviceArray,
        x: DeviceArray,
        dw: DeviceArray,
        db: DeviceArray | None,
        g: Window,
        later: Gradients,
        plan: Plan,
    ) -> None: ...


def expect(*pairs: tuple[DeviceArray | None, Shape]) -> None:
    """A kernel trusts the Window, and would run off the end of an array that is too small."""
    for array, shape in pairs:
        if array is not None and array.size != prod(shape):
            raise ValueError(f"expected an array of shape {shape}, got {array.shape}")
