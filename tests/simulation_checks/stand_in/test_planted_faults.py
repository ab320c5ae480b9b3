"""A fault is planted in a copy of cnnlab, and a GPU test must then fail on the stand-in."""

import shutil
from pathlib import Path

import pytest

from tests.simulation.stand_in import ROOT, child

TEST = "tests/backends/cuda/runtime/test_cupy_device.py"
FAULTS = {
    "no leave to use much shared memory": (
        *("runtime/cupy_device.py", "kernel.max_dynamic_shared_size_bytes = shared", "pass"),
        "bytes of shared memory, and may have only",
    ),
    "a pinned buffer is refilled too soon": (
        *("ops/batch.py", "self._arrived[half].synchronize()", "pass"),
        "pinned memory changed",
    ),
    "compute does not wait for the copy": (
        *("runtime/cupy_device.py", "self._stream.wait_event(arrived)", "pass"),
        "race between streams",
    ),
    "the copy does not wait for compute": (
        *("runtime/cupy_device.py", "stream.wait_event(after)", "pass"),
        "race between streams",
    ),
    "a capture on the default pool": (
        *("runtime/cupy_device.py", ", cupy.cuda.using_allocator(pool.blocks.malloc):", ":"),
        "its memory was freed after the capture",
    ),
}


def run_with(file, right, wrong):
    for folder in "cnnlab", "configs", "kernels", "tests":
        shutil.copytree(ROOT / folder, folder)
    shutil.copy(ROOT / "pyproject.toml", ".")
    path = Path("cnnlab/backends/cuda", file)
    text = path.read_text(encoding="utf-8")
    assert text.count(right) == 1, "the code has changed: plant this fault anew"
    path.write_text(text.replace(right, wrong), encoding="utf-8")
    return child.python("h100", "-m", "pytest", "--tb=line", "-s", TEST, "-k", "streamed")


def test_with_no_fault_the_copy_passes():
    done = run_with("ops/batch.py", "class Streamed", "class Streamed")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "stand-in:" not in done.stderr


@pytest.mark.parametrize("fault", FAULTS)
def test_it_is_caught(fault):
    *change, complaint = FAULTS[fault]
    done = run_with(*change)
    assert "1 failed" in done.stdout
    assert complaint in done.stderr.partition("stand-in: ")[2].splitlines()[0]
