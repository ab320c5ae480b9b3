"""Fixtures for all tests. Those that need something large skip without it, saying why."""

import importlib
import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.needs import missing

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

REAL_DATA = os.environ.get("CNNLAB_DATA")

# --quick leaves out what compiles kernels, starts processes, draws, or needs PyTorch or real data.
SLOW_PATHS = [
    *("backends/cuda", "simulation_checks", "scripts", "interop", "cli", "report"),
    *("training/test_cluster.py", "training/test_interruption.py", "training/test_recorder.py"),
    *("run/test_advice.py", "run/test_sweep.py", "config/test_reading_back.py"),
    *(
        "formats/test_sources.py",
        "backends/cpu/test_library.py",
        "test_docs.py",
        "test_limits.py",
        "test_mutations.py",
    ),
    "support/test_in_a_kernel.py",
    *("test_notebook.py", "test_teaching_notebooks.py", "test_packaging.py", "test_remedies.py"),
]
SLOW_FIXTURES = {"torch", "real_cifar10", "reports"}
SLOW_PARAMETERS = {"emulator", "gpu"}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the fast tests of the NumPy side")


def pytest_ignore_collect(collection_path, config):
    is_slow = collection_path in [Path(__file__).parent / path for path in SLOW_PATHS]
    return True if config.getoption("quick") and is_slow else None


def pytest_collection_modifyitems(config, items):
    def is_slow(item):
        values = item.callspec.params.values() if hasattr(item, "callspec") else []
        words = {value for value in values if isinstance(value, str)}
        return SLOW_FIXTURES & set(item.fixturenames) or SLOW_PARAMETERS & words

    if config.getoption("quick"):
        items[:] = [item for item in items if not is_slow(item)]


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    """No test downloads, sees the user's data, or leaves a run in the tree."""
    monkeypatch.setenv("CNNLAB_OFFLINE", "1")
    monkeypatch.setenv("CNNLAB_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("CNNLAB_PLANS", str(tmp_path / "plans"))
    monkeypatch.delenv("CNNLAB_MIRROR", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent.parent), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def torch():
    try:
        module = importlib.import_module("torch")
    except ImportError:
        missing("PyTorch is not installed (pip install torch)")
    module.set_num_threads(1)
    return module


@pytest.fixture(scope="session")
def real_cifar10():
    """The folder that holds the real CIFAR-10."""
    if not REAL_DATA or not any(Path(REAL_DATA).glob("cifar-10-*")):
        missing("CNNLAB_DATA does not name a folder that holds the real CIFAR-10")
    return Path(REAL_DATA)


@pytest.fixture
def large_scores(monkeypatch):
    """With a small last layer, a few steps would move the others too little to show a fault."""
    monkeypatch.setattr("cnnlab.layers.network._start_scores_small", lambda layers: None)


@pytest.fixture
def reports():
    """Ask for this, and runs write their report.html as they do for a user."""


@pytest.fixture(autouse=True)
def _without_reports(request, monkeypatch):
    """Drawing takes far longer than training a tiny model, so other tests' runs skip it."""
    if "reports" not in request.fixturenames:
        monkeypatch.setattr("cnnlab.run.running._write_report", lambda record: None)
