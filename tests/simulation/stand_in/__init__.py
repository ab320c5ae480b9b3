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

docs/stand-in.md says what it proves, and how to set it up.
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
