"""Drawing works inside Jupyter's environment, and leaves the user's matplotlib as it was."""

import subprocess
import sys
import threading
from pathlib import Path

import matplotlib
import pytest

from cnnlab.report import charts
from tests.running import write_tiny


def test_a_backend_that_this_python_lacks(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "jupyters_own")
    words = ["--config", write_tiny(tmp_path), "--output", "out", "--epochs", "1", "--quiet"]
    done = subprocess.run([sys.executable, "-m", "cnnlab.train", *words], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert Path("out/report.html").exists()


@pytest.mark.parametrize(("backend", "kept"), [("svg", True), ("jupyters_own", False)])
def test_the_environment_and_a_backend_that_exists_are_kept(monkeypatch, backend, kept):
    monkeypatch.setenv("MPLBACKEND", backend)
    program = f"""
import os, numpy
from cnnlab.report import visualize
visualize.pictures.colour(numpy.zeros(1), "viridis")
import matplotlib
assert os.environ["MPLBACKEND"] == {backend!r}
assert not {kept} or matplotlib.get_backend() == {backend!r}
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_threads_that_draw_at_once_leave_the_settings_as_they_were():
    second_is_in, first_is_out = threading.Event(), threading.Event()

    def draw():
        with charts.drawing():
            second_is_in.set()
            first_is_out.wait()

    with matplotlib.rc_context({"font.size": 23}):
        with charts.drawing():
            (second := threading.Thread(target=draw)).start()
            second_is_in.wait(0.3)  # it has to wait its turn, so this runs out
        first_is_out.set()
        second.join()
        assert matplotlib.rcParams["font.size"] == 23
