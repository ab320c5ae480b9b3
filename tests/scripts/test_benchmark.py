"""The GPU benchmark, with the emulator for our GPU and the CPU for PyTorch's."""

import re
import subprocess
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from cnnlab.backends import cuda
from cnnlab.backends.geometry import Window
from scripts.benchmarks import gpu, gpu_kernels, gpu_start, gpu_timing, launches, workloads
from scripts.benchmarks.gpu_timing import Timed, by_turns, microseconds
from scripts.benchmarks.turns import Result
from scripts.benchmarks.workloads import Workload
from tests.scripts.tiny_benchmark import TINY, move_pytorch_to_the_cpu, shrink
from tests.simulation.emulator import EmulatedDevice
from tests.simulation.stand_in import child


@pytest.fixture
def tiny(monkeypatch):
    shrink(monkeypatch)


@pytest.fixture
def device(monkeypatch, tiny):
    device = EmulatedDevice()
    device.xp = Mock(["get_default_memory_pool"])
    monkeypatch.setattr(cuda, "open_gpu", partial(cuda.CudaBackend, device))
    return device


@pytest.fixture
def torch_cuda(monkeypatch, torch, device):
    """Its calls are listed in `mock_calls`."""
    fake = move_pytorch_to_the_cpu(monkeypatch)
    fake.mem_get_info.side_effect = lambda: (10**12 - 1000 * device.allocated, 10**12)
    return fake


def printed(capsys, part):
    gpu.main([part, "--rounds", "2"])
    return [re.split(r"\s{2,}", line) for line in capsys.readouterr().out.splitlines()]


def number(text):
    return float(re.match(r"[\d.]+", text.replace(",", ""))[0])


def test_turns_alternate_and_wait_for_the_queue(monkeypatch):
    now, queue, order = [0.0], [], []
    monkeypatch.setattr(gpu_timing, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    def wait():
        now[0] += sum(queue)
        order.extend(queue)
        queue.clear()

    slow, fast = Timed(partial(queue.append, 4), wait), Timed(partial(queue.append, 2), wait, 10)
    results = by_turns({"slow": slow, "fast": fast}, rounds=2, turn=4)
    assert (results["slow"].seconds, results["fast"].seconds) == ([4, 4], [0.2, 0.2])
    assert order[-6:] == [4, 2, 2, 4, 2, 2]
    assert microseconds(Result([90e-6, 100e-6, 110e-6])) == "100.0 ±5%"


def test_steps(capsys, torch, torch_cuda, device):
    lines = printed(capsys, "steps")
    assert [line[0] for line in lines[3:6]] == ["cnnlab", "PyTorch eager", "PyTorch graphed"]
    ours, eager, _ = lines[3:6]
    assert number(eager[3]) == pytest.approx(number(eager[1]) / number(ours[1]), abs=0.011)
    assert number(ours[-1]) > 0 == number(eager[-1])  # only the emulator's memory is metered
    assert re.fullmatch(
        r"speed-up over eager/graphed: adam.yaml at 2 \S+×/\S+×, sgd.yaml at 3 \S+×/\S+×",
        lines[-1][0],
    )
    assert device.replays > 0 and torch_cuda.CUDAGraph().replay.called
    assert torch.backends.cudnn.benchmark


def test_zoo(capsys, torch_cuda):
    verdict = printed(capsys, "zoo")[-1][0]
    assert re.fullmatch(r"speed-up over eager/graphed: sgd.yaml at 2 \S+×/\S+×", verdict)


def test_a_graph_is_warmed_up_on_its_own_stream_before_capture(torch_cuda, monkeypatch):
    from scripts.benchmarks import gpu_peer

    torch_cuda.train = Mock()
    monkeypatch.setattr(workloads, "pytorch", made := Mock(return_value=torch_cuda.train))
    gpu_peer.step(Workload("adam.yaml", 2), "bf16", graph=True)
    assert [name for name, _, _ in torch_cuda.mock_calls] == [
        *("synchronize", "stream", "train", "train", "train"),
        *("synchronize", "CUDAGraph", "graph", "train"),
    ]
    assert torch_cuda.graph.call_args.kwargs["stream"] is torch_cuda.stream.call_args.args[0]
    assert made.call_args.kwargs.items() >= {"capturable": True, "fused": True}.items()


def test_compiled(capsys, torch, torch_cuda, monkeypatch):
    traced = []

    def backend(graph, inputs):  # the real one takes minutes
        traced.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr(gpu, "LARGE", [])
    assert printed(capsys, "compiled")[4][0] == "PyTorch compiled"
    assert traced


@pytest.mark.parametrize(
    ("part", "peer"), [("accuracy", "eager"), ("accuracy-compiled", "compiled")]
)
def test_accuracy(capsys, torch, torch_cuda, device, monkeypatch, part, peer):
    from scripts.benchmarks.twin_run import Accuracy, TwinRun

    # Class 1 is the brighter, which two epochs are enough to learn.
    y = np.arange(12) % 2
    x = np.random.default_rng(0).integers(64, size=(12, 4, 4, 3)) + 128 * y[:, None, None, None]
    x = x.astype(np.uint8)
    np.savez("data.npz", x_train=x[:8], y_train=y[:8], x_test=x[8:], y_test=[0, 1, 0, 0])
    recipe = TINY.format(optimizer="{name: sgd, lr: 0.1}").replace(
        "cifar10, classes: [cat, dog]", "npz, path: data.npz, augment: {flip: alternate}"
    )
    more = "train: {epochs: 2, batch_size: 4}\ntest_augment: {flip: true}"
    Path("fast.yaml").write_text(recipe + more)
    monkeypatch.setattr(gpu, "RECIPE", "fast.yaml")
    epochs, train, accuracy = [], TwinRun.train, TwinRun.accuracy

    def slow_train(run, split):
        epochs.append(run.config.train.epochs)
        return 0 * train(run, split) + 1000

    monkeypatch.setattr(TwinRun, "train", slow_train)
    monkeypatch.setattr(TwinRun, "accuracy", lambda *a: Accuracy(accuracy(*a).augmented, 0.125))
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda module, **_: compiled.append(module) or module)
    header, ours, theirs, [verdict] = printed(capsys, part)[2:]
    assert epochs == [1, 2] and device.replays > 0 and bool(compiled) == (peer == "compiled")
    assert header[:3] == ["fast.yaml", "as records count it, s", "training alone, s"]
    assert (ours[0], ours[3:]) == ("cnnlab", ["75.00%", "75.00%"])
    assert [theirs[0], *theirs[2:]] == [f"PyTorch {peer}", "1000.00", "75.00%", "12.50%"]
    assert number(ours[1]) >= number(ours[2]) and number(theirs[1]) >= 1000
    start = f"fast.yaml: 75.00% in {ours[1]} s; PyTorch {peer} 75.00% in {theirs[1]} s; speed-up "
    assert verdict.startswith(start)
    ratio = number(verdict.removeprefix(start))
    assert number(theirs[1]) / ratio == pytest.approx(number(ours[1]), abs=0.01)


def test_tuning(capsys, device):
    *_, tuned, by_rule, [verdict] = printed(capsys, "tuning")
    assert (tuned[0], by_rule[0]) == ("tune: true", "tune: false")
    assert "to compile, tune and take a step" in verdict and device.clock > 0


def test_convolutions(capsys, torch_cuda, device):
    lines = printed(capsys, "convolutions")
    assert [line[0] for line in lines[3:-1]] == [
        *("4×4, 3→8, forward", "4×4, 3→8, dw"),
        *("2×2, 8→8, forward", "2×2, 8→8, dx", "2×2, 8→8, dw"),
    ]
    assert lines[-1][0].startswith("speed-up over cuDNN") and device.replays > 0


def test_the_figures_of_a_convolution(torch):
    from scripts.benchmarks.gpu_convolutions import Seconds, _row, products_of

    products = products_of(Workload("vgg16", 128))
    assert (len(products), products.total()) == (9 * 3 - 1, 13 * 3 - 1)
    direction, g = list(products)[2]
    row = _row(direction, g, 1, Seconds(1e-4, 5e-5, 2e-4), "a plan", "another")
    assert row[:6] == ["32×32, 64→64, forward", "1", "100.0", "96.6", "48.3", "2.00×"]
    assert row[-1] == "193.3"


def test_pytorchs_products_have_our_shapes_and_layout(torch_cuda):
    from scripts.benchmarks.gpu_peer import product

    g = Window(N=2, H=7, W=5, C=8, R=3, S=3, P=4, Q=5, K=16, stride_h=2, stride_w=1, top=1, left=1)
    for direction, shape in {"forward": g.y_shape, "dx": g.x_shape, "dw": g.w_shape}.items():
        result = product(direction, g, "bf16")().permute(0, 2, 3, 1)
        assert result.shape == shape and result.is_contiguous()


def test_kernels(capsys, device, monkeypatch):
    monkeypatch.setattr(gpu_kernels, "TURN_SECONDS", 0)
    rows = {row[0]: row[1:] for row in printed(capsys, "kernels")[2:-1]}
    assert rows["mma_forward.mma_forward"][0] == "2" and rows["update.adam"][0] == "1"
    assert sum(number(row[2]) for row in rows.values()) == pytest.approx(100, abs=len(rows) / 2)


def test_start(capsys, device, monkeypatch):
    caches = []

    def on_numpy(config, backend, *flags, **environment):
        caches.append(environment["CUPY_CACHE_DIR"])
        return 2 if caches[1:] else workloads.first_step_seconds(config, "numpy", *flags)

    monkeypatch.setattr(gpu_start, "first_step_seconds", on_numpy)
    assert re.search(r"adam.yaml [\d.]+ s cold, 2.0 s warm$", printed(capsys, "start")[-1][0])
    assert caches[0] == caches[1] and not Path(caches[0]).exists()


def test_a_stand_in_is_not_timed():
    done = child.python("t4", "-m", "scripts.benchmarks.gpu", "kernels")
    assert (done.returncode, done.stdout) == (1, "")
    assert "the Stand-in for a T4 is not hardware" in done.stderr


def test_in_fp16_pytorch_scales_its_loss_and_survives_an_overflow_at_once(torch):
    from scripts.benchmarks.autocast import Autocast

    autocast, w = Autocast("cpu", "fp16"), torch.zeros(1, 1, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=1, momentum=0.9, fused=True)
    autocast.prepare(optimizer)
    for gradient in 4, 2.0**-30:  # once scaled, the first overflows; unscaled, the second is 0
        optimizer.zero_grad()
        with autocast():
            loss = (torch.ones(1, 1) @ w).float().sum() * gradient
        autocast.learn(loss, optimizer)
    assert w.item() == -(2.0**-30)


def test_a_command_that_fails_is_not_timed(tiny):
    with pytest.raises(subprocess.CalledProcessError):
        workloads.first_step_seconds("shapes", "numpy", CNNLAB_THREADS="none")


def test_bytes_are_counted_by_the_rule(device):
    workload = Workload("adam.yaml", 2)
    found = launches.launches_of(workload, workload.model("cuda", "bf16"))
    assert [launch.kernel.split(".")[1] for launch in found] == device.launches[-len(found) :]
    first = next(launch for launch in found if launch.kernel.startswith("stem_forward"))
    x, w, y = (np.prod(shape) for shape in [(2, 4, 4, 3), (8, 3, 3, 3), (2, 4, 4, 8)])
    assert first.bytes_moved == 2 * (x + w + y) + 4 * 8


def test_the_docs_show_the_counts(capsys):
    launches.main()
    page = Path(__file__).parents[2] / "docs/architecture.md"
    assert f"\n\n{capsys.readouterr().out}\n" in page.read_text(encoding="utf-8")
