"""An ONNX file with 8-bit weights, a quarter of the size, made by ONNX Runtime's quantiser.

Each filter's weights become whole numbers from −64 to 64, with a float to scale them by. The
maps that enter those layers need such scales too, which are found by running some training images.

A map gets one scale for all its channels. In a MobileNet their ranges differ so much that rounding
every map would cost a third of the accuracy. So a map is rounded only where it must be.
"""

import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cnnlab.data import windows
from cnnlab.data.dataset import Split
from cnnlab.data.holdout import Seen, with_fair_test
from cnnlab.interop import onnx_check, onnx_model
from cnnlab.model.core import ModelCore
from cnnlab.model.saved_data import load_with_source, with_models_labels
from cnnlab.support.errors import InputError, RunError, require, under
from cnnlab.tasks import Task

CALIBRATION_SAMPLES = 200
BATCH = 8
TOLERABLE_LOSS = 0.02  # of the task's main score


class Data(NamedTuple):
    calibration: np.ndarray  # training samples
    split: str  # the one on which the two files are compared: held out, if there is such a one
    x: np.ndarray
    y: np.ndarray | None  # None unless the targets are the model's


class Scores(NamedTuple):
    """The task's main score, for both files."""

    name: str
    floats: float
    int8: float
    by_targets: bool  # or else by the float32 file's answers

    @property
    def loss_is_tolerable(self) -> bool:
        return round(self.floats - self.int8, 9) <= TOLERABLE_LOSS  # and so not if it is NaN


def data_for(path: str, overrides: Mapping[str, Any]) -> Data:
    """The data of the run that made the model, or those that `overrides` name."""
    core, source, places = load_with_source(path, {**overrides, "backend": "numpy"})
    with places.blame(), under("data"):
        dataset = source.read_test(
            core.network.input_shape, core.preprocessing.images, core.task.names
        )
        if not dataset.has_splits:
            dataset = replace(dataset, test=None)
        dataset = source.divide(dataset, core.split_seed, core.task.has_labels, core.split_rule)
    dataset = with_fair_test(dataset, core.seen or Seen.of(dataset))
    splits = {"test": dataset.test, "validation": dataset.validation, "training": dataset.train}
    name, split = next((name, split) for name, split in splits.items() if split)
    y = None
    with suppress(InputError):  # any photos can calibrate a model, even of classes that it lacks
        split = with_models_labels(split, dataset.classes, core)
        x, y = core.checked_samples(core.as_trained(split), split.y)
    return Data(_inputs(core, dataset.train), name, _inputs(core, split) if y is None else x, y)


def _inputs(core: ModelCore, samples: Split) -> np.ndarray:
    """Those that the file is given."""
    x = core.as_trained(samples)
    if not core.preprocessing.images.is_tiled:
        return core.checked_inputs(x)
    return windows.tiles_of(core.as_whole_images(x), core.network.input_shape)


def quantize(content: bytes, core: ModelCore, x: np.ndarray) -> bytes:
    """`content` is the model's float32 file, and `x` are samples as `predict` takes them."""
    onnx = require("onnx", "onnx")
    tools = require("onnxruntime.quantization", "onnx")
    rows = np.unique(np.linspace(0, len(x) - 1, CALIBRATION_SAMPLES).astype(int))
    batches = _batches(core, x[rows])

    class Reader:
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(batches, None)

    with _temporary_folder(room=2 * len(content)) as folder:
        folded = folder / "folded.onnx"
        small = folder / "int8.onnx"
        # This folds each batch norm into its convolution, whose output is then rounded only once.
        onnx_check.session(content, optimized=folded)
        logging.disable(logging.WARNING)  # it advises the root logger to do what was just done
        try:
            tools.quantize_static(
                folded,
                small,
                Reader(),
                op_types_to_quantize=["Conv", "Gemm"],
                per_channel=True,
                activation_type=tools.QuantType.QUInt8,
                # With unsigned weights, it loses the bias of a filter whose weights are all tiny.
                weight_type=tools.QuantType.QInt8,
                reduce_range=True,  # AVX2 adds two products in 16 bits, which ±127 would overflow
                nodes_to_exclude=_delicate(onnx.load(folded).graph),
                extra_options={"OpTypesToExcludeOutputQuantization": ["Conv", "Gemm"]},
            )
        except OSError:
            raise
        except Exception as error:  # its errors have no base class of their own
            raise RunError(f"ONNX Runtime cannot quantise the model: {error}") from error
        finally:
            logging.disable(logging.NOTSET)
        return _with_used_opsets(onnx.load(small)).SerializeToString()


@contextmanager
def _temporary_folder(room: int) -> Iterator[Path]:
    """For the quantiser's files, which take about that many bytes. It names a full disk."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            try:
                yield Path(folder)
            except RunError:
                # When ONNX Runtime cannot write a file, it does not say why. Python does.
                Path(folder, "trial").write_bytes(bytes(room))
                raise
    except OSError as error:
        raise RunError(
            f"the quantiser's temporary files cannot be written: {error.strerror or error}. Make "
            "room, or set the environment variable TMPDIR to a folder on another disk."
        ) from error


def _with_used_opsets(model: Any) -> Any:
    """ONNX Runtime declares all the opsets that it knows, and an older one refuses those."""
    used = {node.domain for node in model.graph.node}
    for opset in [one for one in model.opset_import if one.domain not in used]:
        model.opset_import.remove(opset)
    return model


def _delicate(graph: Any) -> list[str]:
    """The first convolution, and the depthwise ones. They have few weights, and stay float32."""
    channels = {tensor.name: tensor.dims[1:2] for tensor in graph.initializer}
    convs = [node for node in graph.node if node.op_type == "Conv"]
    return [one.name for one in convs if one is convs[0] or channels.get(one.input[1]) == [1]]


def compare(floats: bytes, small: bytes, core: ModelCore, data: Data) -> Scores | None:
    """None if neither the targets nor the float32 file's answers can be scored."""
    if data.y is not None:
        task = core.task_for(data.y)
        samples = Split(data.x, data.y)
        was, now = (_by_targets(content, core, task, samples) for content in (floats, small))
        if was is not None and now is not None:
            return Scores(task.score_names[0], was, now, by_targets=True)
    task = core.task
    cards = task.scorecard(), task.scorecard()
    for both in zip(outputs(floats, core, data.x), outputs(small, core, data.x), strict=True):
        for card, predictions in zip(cards, both, strict=True):
            card.add(task.as_targets(both[0]), predictions)
    was, now = (card.scores()[task.score_names[0]] for card in cards)
    return None if was is None or now is None else Scores(task.score_names[0], was, now, False)


def _by_targets(content: bytes, core: ModelCore, task: Task, samples: Split) -> float | None:
    """As `evaluate` scores the model: masks at their own size, and over all their tiles."""
    card = task.scorecard()
    mark = task.marker(samples, card)
    x, y = windows.for_scoring(samples, core.preprocessing.images)
    for start, predictions in zip(range(0, len(y), BATCH), outputs(content, core, x), strict=True):
        mark(y[start : start + BATCH], predictions)
    return card.scores()[task.score_names[0]]


def outputs(content: bytes, core: ModelCore, x: np.ndarray) -> Iterator[np.ndarray]:
    """A batch at a time, as all the maps of a set of masks may not fit in memory."""
    session = onnx_check.session(content)
    return (session.run(None, batch)[0] for batch in _batches(core, x))


def _batches(core: ModelCore, x: np.ndarray) -> Iterator[dict[str, Any]]:
    """In the type that the file takes, which is uint8 even if the run had floats from 0 to 1."""
    taken = onnx_model.input_type(core)
    for start in range(0, len(x), BATCH):
        some = x[start : start + BATCH]
        if taken == np.uint8 != some.dtype:
            some = np.rint(some * 255).clip(0, 255)
        elif some.dtype == np.uint8 != taken:
            some = some / 255
        yield {onnx_model.INPUT: some.astype(taken)}
