"""A card can be made hollow only before CuPy is loaded, so these tests have a process apart."""

from pathlib import Path

from tests.simulation.stand_in import child


def test_memory_at_real_sizes():
    tests = Path(__file__).with_name("real_sizes.py")
    done = child.python("t4", "-m", "pytest", "-q", "-p", "no:cacheprovider", tests, hollow=1)
    assert done.returncode == 0, done.stdout + done.stderr
