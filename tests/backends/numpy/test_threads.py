import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

from cnnlab import Model, Trainer
from cnnlab.backends.numpy import blas, scratch, threads, workers
from tests.running import assert_same_bits


def blas_threads():
    return [blas["num_threads"] for blas in threadpool_info() if blas["user_api"] == "blas"]


def trained(_=None):
    model = Model.from_config("cnn4", {"backend": "numpy"})
    x = np.random.default_rng(0).integers(256, size=(70, 32, 32, 3), dtype=np.uint8)
    Trainer(model, "adam", 48).fit(x, np.arange(70) % 4)
    return model.state_dict()


@given(count=st.integers(1, 200), size=st.integers(1, 50), cores=st.integers(1, 16))
def test_chunks_cover_everything_once(count, size, cores):
    with threads.working(cores):
        visits = threads.sum_chunks(lambda some: np.eye(count)[some].sum(axis=0), count, size)
    assert (visits == 1).all()


def test_all_threads_work_at_once_and_inner_loops_stay_on_their_own():
    everyone, found = threading.Barrier(4, timeout=60), []

    def work(_):
        everyone.wait()
        threads.each_share(lambda _: found.append(threading.get_ident()), 100, least=1)

    with threads.working(4):
        threads.each_chunk(work, 4, 1)
    assert len(found) == len(set(found)) == 4


def test_a_sum_keeps_its_order_whichever_chunk_finishes_first():
    last_is_done = threading.Event()

    def work(chunk):
        if chunk.start == 0:
            assert last_is_done.wait(60)
        if chunk.start == 3:
            last_is_done.set()
        return np.float32([[1e8, 1, -1e8, 1][chunk.start]])

    with threads.working(2):
        assert threads.sum_chunks(work, 4, 1) == 1  # in float32, 1e8 + 1 is 1e8


def test_a_helper_that_comes_too_late_does_nothing():
    done = []
    (offer := workers.Offer(lambda: done.append(1))).take()
    offer.withdraw()
    offer.take()
    assert done == [1]


def test_an_error_on_another_thread_reaches_the_caller():
    both = threading.Barrier(2, timeout=60)

    def work(_):
        both.wait()
        return 1 / (threading.current_thread() is caller)

    caller = threading.current_thread()
    with threads.working(2), pytest.raises(ZeroDivisionError):
        threads.each_chunk(work, 2, 1)


def test_a_run_repeats_bit_for_bit_even_beside_another_and_restores_blas(monkeypatch):
    monkeypatch.setenv("CNNLAB_THREADS", "3")
    with threadpool_limits(2, "blas"):
        before, alone = blas_threads(), trained()
        with ThreadPoolExecutor(2) as callers:
            for together in callers.map(trained, range(2)):
                assert_same_bits(together, alone)
        assert blas_threads() == before


def test_scratch_memory_is_reused_only_once_every_view_has_gone(monkeypatch):
    monkeypatch.setattr(scratch, "FEW", 300_000)  # so that these are too many to keep
    scratch._blocks.clear()
    with scratch.recycling():
        first = scratch.empty((1000, 100), np.float32)
        address, view = first.ctypes.data, first[3:5].T
        del first
        second = scratch.empty((1000, 100), np.float32)
        assert second.ctypes.data != address
        del view
        assert scratch.empty((100, 1000), np.float32).ctypes.data == address
    assert not scratch._blocks


@pytest.mark.parametrize("network", ["cnn4", "vgg16"])
@pytest.mark.parametrize("small_kernel", [False, True])
def test_most_of_a_step_of_32_comes_in_16_pieces(monkeypatch, network, small_kernel):
    """By the arithmetic: each matrix product counts under the pieces of the work around it."""
    pieces, work_in, matmul, run = [], Counter(), np.matmul, threads._run

    def counted(a, b, **options):
        result = matmul(a, b, **options)
        work_in[min(max(pieces, default=1), 16)] += result.size * a.shape[-1]
        return result

    def one_by_one(work, chunks):
        shared = threads.thread_count() > 1
        pieces.append(len(chunks) if shared else 1)
        with threads.working(1 if len(chunks) > 1 else threads.thread_count()):
            run(work, chunks)
        pieces.pop()

    monkeypatch.setenv("CNNLAB_THREADS", "16")
    monkeypatch.setattr(blas, "has_small_kernel", lambda: small_kernel)
    model = Model.from_config(network, {"backend": "numpy"})
    monkeypatch.setattr(threads, "_run", one_by_one)
    monkeypatch.setattr(np, "matmul", counted)
    model.gradients(np.ones((32, 32, 32, 3)), np.zeros(32, int))
    assert work_in[16] > 0.8 * work_in.total()


class Libraries:
    """Stands for a threadpoolctl controller, and notes which threads it is told to limit."""

    def __init__(self, *found):
        self.found, self.limited = list(found), set()

    def info(self):
        return self.found

    def limit(self, limits):
        self.limited.add(threading.get_ident())
        return MagicMock()


def pretend(monkeypatch, blas_libraries, openmp):
    monkeypatch.delenv("CNNLAB_THREADS", raising=False)
    monkeypatch.setattr(threads.machine, "thread_count", lambda: 2)
    monkeypatch.setattr(blas, "_blas", lambda: blas_libraries)
    monkeypatch.setattr(blas, "_openmp", lambda: openmp)
    for name in "can_be_held", "_is_on_openmp":
        monkeypatch.setattr(blas, name, getattr(blas, name).__wrapped__)


def test_on_openmp_each_of_our_threads_sets_its_own_limit(monkeypatch):
    pretend(monkeypatch, Libraries({"threading_layer": "openmp"}), openmp := Libraries({}))
    both = threading.Barrier(2, timeout=60)
    with threads.working(threads.own_threads()):
        threads.each_chunk(lambda _: both.wait(), 2, 1)
    assert len(openmp.limited) == 2 and "held to one" in threads.describe_mode()


@pytest.mark.parametrize("found", [[], [{"threading_layer": "openmp"}]], ids=["Accelerate", "omp"])
def test_a_blas_that_cannot_be_held_gets_the_cores_to_itself(monkeypatch, found):
    pretend(monkeypatch, Libraries(*found), Libraries())
    assert threads.describe_mode() == "1, and BLAS's own, which cannot be limited"
    assert Model.from_config("cnn4", {"backend": "numpy"})._core.ops.threads == 1
