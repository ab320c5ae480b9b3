"""A stand-in card beneath the real CuPy, for a machine with no GPU. `scripts/stand-in` starts it.

CuPy and NVRTC run unchanged. What is replaced is CUDA itself, and the emulator runs the kernels.

profiles.py  the cards that it can be
site/        makes every Python that is started on it, children too, call wiring.py
wiring.py    puts our functions where CuPy looks for CUDA's and NCCL's
calls.py     how such a function is declared and called, and how it fails
cards.py     which card a thread is on, and what a card says of itself
streams.py   queues that run as late as CUDA allows, and events
graphs.py    capture and replay
memory.py    allocations and copies
cubin.py     what NVRTC's output says of each kernel
kernels.py   modules and launches
hollow.py    a card of full size, on which no kernel runs
nccl.py      the sum over the ranks, done by MPI

When a rule is broken, the call fails as it would on a card, and a line that begins with "stand-in:"
says why. These are the rules:

- A cubin must suit the card's architecture and the driver's version.
- A launch must fit its kernel's parameters, launch bounds, registers and shared memory. Its code,
  stream and memory must belong to one card.
- Two streams may not touch the same bytes with no wait between them, and pinned memory may not
  change before its copy has run.
- A capture may neither wait nor copy ordinary host memory, and a replay may not use freed memory.
- cuBLAS, cuRAND, CUB and PyTorch's CUDA build are machine code, so using one is an error. CuPy's
  own arithmetic and sums do run.

A card has the real one's memory, but at most half of the host's. By its made-up clock every launch
takes a microsecond, so the benchmarks refuse to time it. These variables describe the machine:

STAND_IN_CARDS=2      It has two cards, as for `mpiexec -n 2 scripts/stand-in t4 ...`.
STAND_IN_TAKEN=0      Another process has card 0 to itself, so opening that card fails.
STAND_IN_DRIVER=12.4  The driver runs CUDA up to that version. The default is 13.0.
STAND_IN_HOLLOW=1     The card has its full size, and runs no kernel.
STAND_IN_NCCL=0       NCCL is not installed.
"""

import os
from pathlib import Path

ROOT = Path(__file__).parents[3]


def is_active():
    return bool(os.environ.get("STAND_IN"))


def runs_ptx():
    """Whether the interpreter of PTX takes the emulator's place."""
    return os.environ.get("STAND_IN_PTX") == "1"


def environment(profile, **settings):
    """For a child process on that card. `cards=2` stands for STAND_IN_CARDS=2."""
    paths = [str(ROOT / "tests/simulation/stand_in/site"), str(ROOT), os.environ.get("PYTHONPATH")]
    ours = {f"STAND_IN_{name.upper()}": str(value) for name, value in settings.items()}
    ours |= {"STAND_IN": profile, "CNNLAB_TEST_GPU": "1"}
    return os.environ | ours | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
