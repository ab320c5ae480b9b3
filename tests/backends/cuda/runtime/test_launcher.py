"""The launcher passes exactly the bytes that a kernel declares, and refuses anything else."""

from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import pytest

from cnnlab.backends.augmentation import Augment
from cnnlab.backends.cuda import CudaBackend
from cnnlab.backends.cuda.conv.cuda_cores import LARGE, CudaCores
from cnnlab.backends.cuda.conv.problem import Plan
from cnnlab.backends.cuda.runtime import source
from cnnlab.backends.cuda.runtime.device import Device, Grid
from cnnlab.backends.cuda.runtime.gpu import per_value
from cnnlab.backends.cuda.runtime.launcher import Launcher
from cnnlab.backends.cuda.runtime.precision import FP32, REALS
from cnnlab.backends.cuda.runtime.source import MAX_VALUES, Divisor
from cnnlab.backends.geometry import Geometry, Window
from cnnlab.backends.types import LossOptions, Segment, Tally, Tick
from cnnlab.support.errors import InputError
from cnnlab.support.files import shipped_folder

GRID = per_value(8)
POINTWISE = Geometry.of((1, 1), (1, 1), (1, 1), "valid")


@pytest.fixture
def idle():
    """A backend whose device records what it is asked to do, and does nothing."""
    device = create_autospec(Device, instance=True)
    device.multiprocessors, device.capability, device.shared_limit = 132, (9, 0), 227 * 1024
    device.safety_net = False
    device.allocate.return_value = SimpleNamespace(ptr=4096)
    device.compile.side_effect = lambda text, names: {name: name for name in names}
    return CudaBackend(device)


def test_arguments_take_the_declared_types(idle):
    x = idle.gpu.empty((8,))
    idle.gpu.launch("activation.activate", GRID, x, x[4:], 1, np.int64(8))
    kernel, blocks, threads, arguments = idle.device.launch.call_args.args
    assert (kernel, blocks, threads) == ("activate", (1, 1, 1), (256, 1, 1))
    assert arguments == [4096, 4112, 1.0, 8]
    assert [value.dtype.str[1:] for value in arguments] == ["u8", "u8", "f4", "i4"]


def test_an_enum_goes_by_the_name_of_a_member():
    kind = source.type_named("activation", "Function")
    assert (kind.pack("gelu"), kind.pack("gelu").dtype) == (2, np.int32)
    with pytest.raises(TypeError, match="expected one of relu, leaky_relu, gelu"):
        kind.pack("swish")


@pytest.mark.parametrize(
    ("position", "wrong", "message"),
    [
        (0, lambda x: None, "x: expected a DeviceArray, got NoneType"),
        (0, lambda x: np.zeros(8, np.float32), "x: expected a DeviceArray, got ndarray"),
        (1, lambda x: type(x)(4096, (8,), np.dtype("f8"), x.owner), "y: .* float32, got float64"),
        (1, lambda x: type(x)(4098, (8,), x.dtype, x.owner), "y: the array is not aligned to 4"),
        (2, lambda x: "0.1", "slope: expected a number"),
        (3, lambda x: 8.0, "count: 'float' object"),
        (3, lambda x: 2**31, "count: .* out of bounds"),
    ],
)
def test_a_wrong_argument_is_named(idle, position, wrong, message):
    x = idle.gpu.empty((8,))
    arguments = [x, x, 0.0, 8]
    arguments[position] = wrong(x)
    with pytest.raises(TypeError, match=f"activation.activate, argument {message}"):
        idle.gpu.launch("activation.activate", GRID, *arguments)
    idle.device.launch.assert_not_called()


@pytest.mark.parametrize("real", REALS, ids=lambda real: real.name)
def test_a_real_pointer_takes_only_the_selected_format(idle, real):
    launch, db = Launcher(idle.device, real), idle.gpu.empty((8,), np.float32)
    launch("conv_plain.plain_db", GRID, idle.gpu.empty((8,), real.dtype), db, 1, 8)
    assert idle.device.compile.call_args.args[0].startswith(f"#define REAL {real.number}\n")
    for dtype in {np.dtype(np.uint16), *(other.dtype for other in REALS)} - {real.dtype}:
        with pytest.raises(TypeError, match="dy: expected an array of"):
            launch("conv_plain.plain_db", GRID, idle.gpu.empty((8,), dtype), db, 1, 8)
    launch("conv_plain.plain_db", GRID, db, db, 1, 8, constants=FP32.constants)


def test_a_missing_argument_is_refused(idle):
    with pytest.raises(TypeError, match=r"takes 2 arguments \(out, count\), not 1"):
        idle.gpu.launch("probe.squares", GRID, idle.gpu.empty((8,), np.int32))


def test_a_flag_must_be_a_bool(idle):
    w = idle.gpu.empty((8,))
    with pytest.raises(TypeError, match="nesterov: expected True or False"):
        idle.sgd(w, w, None, [Segment(0, 8, 1.0, 0.0)], idle.clock(Tick()), 0.0, 0.9)


def test_a_struct_must_have_the_declared_fields(idle):
    x, g = idle.gpu.empty((8,)), Window.of(POINTWISE, 8, 1, 1)
    with pytest.raises(TypeError, match="expected the fields N, H, W, C"):
        idle.gpu.launch("pool.avg_pool", GRID, x, x, tuple(g))
    with pytest.raises(TypeError, match="a divisor of at least 1"):
        idle.gpu.launch("pool.avg_pool", GRID, x, x, g._replace(stride_h=0))


def test_a_vector_kernel_refuses_an_array_between_boundaries(idle):
    x, w = idle.gpu.empty((5,))[1:], idle.gpu.empty((4, 4))
    with pytest.raises(TypeError, match="x: the array is not aligned to 16"):
        CudaCores(idle.gpu).forward(x, w, Window.of(POINTWISE, 1, 4, 4), plan=Plan(LARGE, 1))


def test_weights_of_the_wrong_shape_are_refused(idle):
    with pytest.raises(ValueError, match="expected an array of shape"):
        idle.dense(idle.gpu.empty((2, 5)), idle.gpu.empty((3, 4)), None)


def test_a_tensor_past_the_index_range_is_the_users_error(idle):
    idle.scale(idle.gpu.empty((MAX_VALUES,)), 2.0)
    with pytest.raises(InputError, match=r"2,130,706,433 values.*smaller batch"):
        idle.scale(idle.gpu.empty((MAX_VALUES + 1,)), 2.0)


def test_a_data_set_may_be_past_the_index_range(idle):
    images, three = idle.gpu.empty((20_000, 224, 224, 3), np.uint8), idle.gpu.empty((3,))
    order, clock = idle.gpu.empty((20_000,), np.int32), idle.clock(Tick())
    idle.gather_inputs(images, order, 4, clock, three, three, Augment(), 2**32 - 1)
    assert idle.device.launch.call_args.args[0] == "gather_bytes"


def test_a_grid_that_no_gpu_can_start_is_refused(idle):
    with pytest.raises(InputError, match="more than a GPU can start"):
        idle.gpu.launch(
            "probe.squares", Grid((1, 65536, 1), (1, 1, 1)), idle.gpu.empty((8,), np.int32), 8
        )


def test_an_empty_launch_is_skipped(idle):
    assert idle.scale(idle.gpu.empty((0, 3)), 2.0).shape == (0, 3)
    idle.device.launch.assert_not_called()


def test_backends_on_a_device_compile_a_kernel_once_and_only_when_needed(idle):
    idle.device.compile.assert_not_called()
    x, other = idle.gpu.empty((8,)), CudaBackend(idle.device)
    idle.scale(x, 2.0)
    other.scale(x, 3.0)
    idle.device.compile.assert_called_once()
    text, names = idle.device.compile.call_args.args
    assert source.kernel_names(text) == names == ["scale"]


def test_ops_never_wait_for_the_device(idle):
    x, w, four = idle.zeros((2, 1, 1, 4)), idle.zeros((4, 1, 1, 4)), idle.zeros((4,))
    clock, totals = idle.clock(Tick()), idle.zeros((4,), np.float64)
    y = idle.normalize(idle.conv(x, w, four, POINTWISE), *idle.moments(x), four, four, 1e-5)
    labels = idle.zeros((2,), np.int32)
    dy = idle.loss(LossOptions("cross_entropy"), y.reshape(2, 4), labels, 0.5, Tally(totals, clock))
    idle.conv_backward(dy, x, w, POINTWISE, w, four, need_dx=True)
    idle.clip(four, 1.0)
    assert {call[0] for call in idle.device.method_calls} == {"allocate", "compile", "launch"}
    for _ in range(2):  # only the first uploads the table of segments
        idle.device.reset_mock()
        idle.adam(four, four, four, four, [Segment(0, 4, 1, 0)], clock, (0.9, 0.99), 1e-8, False)
    assert {call[0] for call in idle.device.method_calls} == {"launch"}


def test_a_divisor_gives_exact_quotients():
    rng = np.random.default_rng(0)
    powers = [2**bits + nudge for bits in range(2, 31) for nudge in (-1, 0, 1)]
    for d in [*range(1, 300), *powers, 2**31 - 1]:
        _, multiplier, shift = Divisor().pack(d).item()
        multiples = rng.integers(1, (2**31 - 1) // d + 1, 100) * d
        n = np.concatenate([[0, 2**31 - 1], multiples, multiples - 1])
        assert np.array_equal(((n * multiplier >> 32) + n) >> shift, n // d)


def test_every_kernel_file_is_found_by_its_name_alone():
    everything = list((shipped_folder("kernels") / "cuda").rglob("*.cu*"))
    assert sorted(everything) == list(source.files().values()) and len(everything) > 40


@pytest.mark.parametrize("file", [p.stem for p in source.files().values() if p.suffix == ".cu"])
def test_a_source_stands_alone_and_all_its_kernels_are_found(file):
    text = source.text(file)
    assert text.isascii()
    assert "#include" not in text
    assert len(source.signatures(file)) == text.count("__global__") > 0
