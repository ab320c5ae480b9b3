"""The pool of threads. scripts/check_kernels.py also runs this under the thread sanitizer."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cnnlab import Model, Trainer
from cnnlab import layers as L
from cnnlab.backends.cpu import library
from cnnlab.backends.cpu.runtime import Pool

pytestmark = pytest.mark.skipif(not library.available(), reason="there are no compiled kernels")

BLOCK = [L.Conv(32, bias=False), L.BatchNorm(), L.ReLU()]
LAYERS = [
    *(*BLOCK, L.Residual([*BLOCK, L.Conv(32, groups="depthwise"), L.BatchNorm()]), L.MaxPool(3, 2)),
    L.Gate([L.GlobalAvgPool(), L.Dense(32), L.Sigmoid()]),
    *(L.Conv(192, stride=2), L.LayerNorm(), L.Conv(192), L.ReLU(), L.MaxPool(2)),
    *(L.Dropout(0.1), L.Flatten(), L.Dense(3)),
]
X = np.random.default_rng(0).integers(256, size=(12, 20, 20, 3), dtype=np.uint8)
Y = np.arange(12) % 3


def new_model():
    return Model(LAYERS, X.shape[1:], backend="numpy")


def trained():
    model = new_model()
    Trainer(model, "adam", 6, augment={"shift": 1}, clip_norm=1).fit(X, Y)
    return np.concatenate([values.ravel() for values in model.state_dict().values()])


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_the_bits_do_not_depend_on_who_takes_which_share(monkeypatch, threads):
    monkeypatch.setenv("CNNLAB_THREADS", str(threads))
    first = trained()
    with ThreadPoolExecutor(3) as runs:  # only one of these has the helpers at a time
        for other in [runs.submit(trained) for _ in range(3)]:
            np.testing.assert_array_equal(other.result(), first)
    monkeypatch.setattr(Pool, "wake", lambda pool, threads: None)
    time.sleep(0.1)  # for them to fall asleep
    np.testing.assert_array_equal(trained(), first)


def test_many_threads_predict_with_one_model(monkeypatch):
    monkeypatch.setenv("CNNLAB_THREADS", "3")
    batches = [X[:1], X[1:3], X] * 8
    expected = [new_model().predict(batch) for batch in batches[:3]] * 8
    with ThreadPoolExecutor(4) as threads:  # they also race to prepare its filters
        for found, right in zip(threads.map(new_model().predict, batches), expected, strict=True):
            np.testing.assert_array_equal(found, right)


def test_helpers_are_shared_by_all_models_and_go_to_sleep(monkeypatch):
    monkeypatch.setenv("CNNLAB_THREADS", "3")
    model = new_model()
    model.predict(X)
    count = threading.active_count()
    new_model().predict(X)
    assert threading.active_count() == count >= 3
    alarms, deadline = model._core.ops.cpu._pool._alarms, time.monotonic() + 60
    while any(alarm.is_set() for alarm in alarms):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.skipif(
    "tsan" in os.environ.get("LD_PRELOAD", ""), reason="it forbids threads in a fork"
)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_in_the_middle_of_a_kernel_gets_helpers_of_its_own(monkeypatch):
    monkeypatch.setenv("CNNLAB_THREADS", "2")
    model, done = new_model(), threading.Event()
    expected = model.predict(X)

    def serve():
        while not done.is_set():
            model.predict(X)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(serve)
        try:
            for _ in range(10):
                child = os.fork()
                if child == 0:
                    is_right = False
                    try:
                        signal.signal(signal.SIGALRM, signal.SIG_DFL)
                        signal.alarm(30)
                        is_right = np.array_equal(model.predict(X), expected)
                    finally:
                        os._exit(0 if is_right and threading.active_count() == 2 else 1)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            done.set()


def test_work_goes_on_after_ctrl_c_at_any_point(monkeypatch):
    """Python raises it between two kernels, or within `run` before the helpers are called."""
    monkeypatch.setenv("CNNLAB_THREADS", "3")
    model = new_model()
    expected = model.predict(X)
    for calls in range(8):
        left = iter(range(calls))

        def wake(pool, threads, wake=Pool.wake, left=left):
            wake(pool, threads)
            if next(left, None) is None:
                signal.default_int_handler(signal.SIGINT, None)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Pool, "wake", wake)
            model.predict(X)
        np.testing.assert_array_equal(model.predict(X), expected)
