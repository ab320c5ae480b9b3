"""CupyDevice through the real CuPy: on a GPU, or on a stand-in card (scripts/stand-in)."""

import gc
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest

from cnnlab.backends.cuda import open_gpu
from cnnlab.model import memory
from tests.backends.cuda.small_run import calls_of, images, outcome, trainer
from tests.devices import open_backend
from tests.simulation import stand_in

MB = 1 << 20
FLOATS = MB // 4  # in a megabyte
IDLE = 'extern "C" __global__ void idle() {}'


@pytest.fixture(params=["gpu"])
def gpu(request):
    return open_backend(request.param)


@pytest.fixture
def cupy(gpu):
    return gpu.xp


@pytest.fixture
def card(gpu, cupy, monkeypatch):
    """With 10 MB free. Filling a real card would take minutes, and starve the other tests."""
    if not stand_in.is_active():
        pytest.skip("it needs a stand-in card")
    from tests.simulation.stand_in import cards

    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    card = cards.visible()[0]
    monkeypatch.setattr(card, "capacity", card.emulator.allocated + 10 * MB)
    return card


def test_a_kernel_is_allowed_all_the_shared_memory_that_the_card_has(gpu):
    device = gpu.device
    kernel = device.compile(IDLE, ["idle"])["idle"]
    device.launch(kernel, (1, 1, 1), (1, 1, 1), [], shared=device.shared_limit)
    device.synchronize()
    assert kernel.max_dynamic_shared_size_bytes == device.shared_limit


def test_a_kernels_own_arrays_count_towards_the_48_kb(gpu):
    own = "__shared__ volatile int own[4096]; own[threadIdx.x] = 1;"  # 16 KB
    device = gpu.device
    kernel = device.compile(f'extern "C" __global__ void idle() {{ {own} }}', ["idle"])["idle"]
    device.launch(kernel, (1, 1, 1), (1, 1, 1), [], shared=40 * 1024)
    device.synchronize()
    assert (kernel.shared_size_bytes, kernel.max_dynamic_shared_size_bytes) == (16384, 40 * 1024)


def test_a_streamed_and_replayed_run_equals_an_eager_one(gpu, cupy, monkeypatch):
    monkeypatch.setattr("cnnlab.training.loop.REPORT_SECONDS", np.inf)  # the host runs ahead
    eager, replayed = trainer("cuda", "mixed", replays=False), trainer("cuda", "mixed")
    eager.fit(*images(38), epochs=2)
    monkeypatch.setattr(memory, "SAFE_SHARE", 0)
    copies = calls_of(monkeypatch, gpu.device, "copy_in_beside")
    in_python = calls_of(monkeypatch, replayed._loop.step, "_find_gradient")
    replayed.fit(*images(38), epochs=2)
    assert outcome(replayed) == outcome(eager)
    assert (len(copies), len(in_python)) == (2 * 20, 2 + 7)
    assert cupy.cuda.get_current_stream().ptr == 0


def test_a_spoilt_capture_gives_its_own_error_and_leaves_the_device_usable(gpu):
    x = gpu.zeros((4,))
    with pytest.raises(RuntimeError, match=r"(?i)captur") as caught:
        gpu.device.capture(lambda: gpu.download(x))
    assert "Invalidated" not in str(caught.value)
    gpu.device.capture(lambda: gpu.zeros((4,))).launch()
    assert not gpu.download(x).any()


def test_a_users_layer_shares_our_memory_and_our_stream(gpu, cupy):
    x = gpu.upload(np.arange(6, dtype=np.float32).reshape(2, 3))
    with gpu.working():
        assert cupy.cuda.get_current_stream().ptr != 0
        gpu.to_xp(x[1:])[...] = 7
        y = gpu.from_xp(gpu.to_xp(x).T)
    assert gpu.download(y).tolist() == [[0, 7], [1, 7], [2, 7]]


def test_the_users_current_stream_is_left_alone(gpu, cupy):
    theirs = cupy.cuda.Stream()
    theirs.use()
    try:
        gpu.zeros((4,))
        assert cupy.cuda.get_current_stream() is theirs
    finally:
        cupy.cuda.Stream.null.use()


def test_backends_share_the_device(gpu):
    other = open_gpu()
    assert other is not gpu and other.device is gpu.device


def test_out_of_memory_stays_a_memory_error(gpu):
    with pytest.raises(MemoryError):
        gpu.gpu.empty((1 << 40,))


def test_what_the_pools_keep_counts_as_available(gpu, card):
    limit = gpu.memory_limit()
    gpu.zeros((FLOATS,))
    assert gpu.memory_limit() == limit >= 10 * MB
    graph = gpu.device.capture(lambda: gpu.zeros((2 * FLOATS,)))
    assert gpu.memory_limit() == limit
    graph.launch()


def test_graphs_share_a_pool_that_replaces_the_cached_blocks_and_ends_with_them(gpu, card):
    before, work = card.emulator.allocated, partial(gpu.zeros, (FLOATS,))
    work()
    first = gpu.device.capture(work)
    second = gpu.device.capture(work, sharing=first)
    del first
    assert card.emulator.allocated == before + MB
    second.launch()
    del second
    assert card.emulator.allocated == before


def test_a_capture_does_not_make_room_by_freeing_what_its_kernels_use(gpu, card):
    first = gpu.device.capture(lambda: gpu.zeros((4 * FLOATS,)))
    with pytest.raises(MemoryError, match="8,388,608 more bytes"):
        gpu.device.capture(lambda: gpu.zeros((8 * FLOATS,)), sharing=first)
    first.launch()
    gpu.device.synchronize()


def test_a_graph_keeps_the_blocks_that_its_pool_lets_go_of(gpu):
    total, one = gpu.zeros((1000,)), gpu.upload(np.ones(1000, np.float32))
    gpu.blend(total, 1, gpu.scale(one, 2.0), 1)
    graph = gpu.device.capture(lambda: gpu.blend(total, 1, gpu.scale(one, 2.0), 1))
    graph.pool.blocks.free_all_blocks()  # as CuPy does on reaching CUPY_GPU_MEMORY_LIMIT
    graph.launch()
    assert set(gpu.download(total)) == {4}


def failing_with(cupy, status):
    return Mock(side_effect=cupy.cuda.runtime.CUDARuntimeError(status))


def test_other_errors_in_a_capture_are_not_called_out_of_memory(gpu, cupy, monkeypatch):
    monkeypatch.setattr(cupy.cuda, "Memory", failing_with(cupy, 700))
    with pytest.raises(RuntimeError, match="cudaErrorIllegalAddress"):
        gpu.device.capture(lambda: gpu.zeros((4,)))


def test_a_fit_whose_capture_runs_out_of_memory_says_so_and_goes_on(cupy, monkeypatch, capsys):
    eager, training = trainer("cuda", "mixed", replays=False), trainer("cuda", "mixed")
    eager.fit(*images(8), epochs=2)
    monkeypatch.setattr(cupy.cuda, "Memory", failing_with(cupy, 2))
    training.fit(*images(8), epochs=2)
    assert capsys.readouterr().err.count("too little free memory to record") == 1
    assert outcome(training) == outcome(eager)


def test_idle_graphs_make_room_and_are_recorded_again(gpu, card, monkeypatch):
    total, one, replay = gpu.zeros((1,)), gpu.upload(np.ones(1, np.float32)), gpu.replayer()
    captures = calls_of(monkeypatch, gpu.device, "capture")

    def step():
        gpu.gpu.empty((6 * FLOATS,))  # more than half of the card
        gpu.blend(total, 1, one, 1)

    replay("key", step), replay("key", step)
    gpu.gpu.empty((100,))
    replay("key", step)
    assert len(captures) == 1
    gpu.gpu.empty((6 * FLOATS,))
    replay("key", step)
    assert len(captures) == 2 and gpu.download(total) == 4
    with pytest.raises(MemoryError):
        gpu.gpu.empty((12 * FLOATS,))


def test_a_capture_that_runs_out_of_memory_tries_again_without_other_models_graphs(gpu, card):
    def step(ops):
        ops.zeros((6 * FLOATS,))  # more than half of the card

    other = open_gpu()
    ours, theirs = gpu.replayer(), other.replayer()
    for _ in range(2):
        ours("key", partial(step, gpu)), theirs("key", partial(step, other))
    assert (list(ours.graphs), list(theirs.graphs)) == ([], ["key"])


def test_another_models_thread_stays_out_of_a_capture(gpu):
    other, threads = open_gpu(), ThreadPoolExecutor(1)
    total, one = other.zeros((1,)), other.upload(np.ones(1, np.float32))
    other.blend(total, 1, one, 1), gpu.zeros((4,))
    begun = []

    def work():
        begun.append(threads.submit(other.blend, total, 1, one, 1))
        wait(begun, timeout=0.2)
        gpu.zeros((4,))

    graph = gpu.device.capture(work)
    begun[0].result()
    graph.launch(), graph.launch()
    assert other.download(total) == 2
