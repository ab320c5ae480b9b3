"""cnnlab export"""

from argparse import Namespace

import numpy as np

from cnnlab.cli.arguments import overrides, set_test_augment
from cnnlab.formats import sources
from cnnlab.interop import destination, export, int8, onnx_model
from cnnlab.model import Model, core_of
from cnnlab.model.evaluation import by_class, predicts_tags, predicts_values
from cnnlab.model.segmentation import as_masks
from cnnlab.support.errors import InputError
from cnnlab.support.files import write_atomically
from cnnlab.support.log import warn

TOLERABLE_LOSS = 0.03  # of the accuracy, or of the range of the values
LOSES_MUCH = "note: this network loses much in 8 bits. Consider float32, or another network"


def run(arguments: Namespace) -> None:
    file, content = sources.read(arguments.model)
    output = destination.choose(arguments.output, ".onnx")
    destination.protect(output, file)
    if arguments.set and not arguments.int8:
        raise InputError("--set names the data for --int8. Add that, or leave --set out.")

    model = export.exportable(file, content)
    set_test_augment(model, arguments)
    data = int8.data_for(arguments.model, overrides(arguments)) if arguments.int8 else None

    written, difference = export.as_onnx(model)
    outcome = f"ONNX Runtime differs from predict by {difference:.1e}"
    if data:
        floats = written
        written = int8.quantize(written, model, data.calibration)
        outcome = _compare(floats, written, model, data)
    write_atomically(output, written)
    shape = "×".join(map(str, ["N", *model.input_shape]))
    print(f"{output}: takes {onnx_model.input_type(model)} {shape}; {outcome}")


def _compare(floats: bytes, small: bytes, model: Model, data: int8.Data) -> str:
    before, after = (int8.outputs(content, model, data.x) for content in (floats, small))
    lines = [f"float32 {len(floats) / 1e6:.2f} MB, int8 {len(small) / 1e6:.2f} MB"]
    samples = f"{len(before):,} {data.split} samples"
    if predicts_values(model):
        gap = np.abs(before - after).max()
        if np.abs(before - after).mean() > TOLERABLE_LOSS * np.ptp(before):
            warn(LOSES_MUCH)
        return f"{lines[0]}\nthe outputs differ by up to {gap:.3g} on {samples}"
    if core_of(model).segments:
        guesses = [as_masks(p, 0.5) for p in (before, after)]
        samples = f"the pixels of {samples}"
    elif predicts_tags(model):
        guesses = [p > 0.5 for p in (before, after)]
        samples = f"the tags of {samples}"
    else:
        guesses = [by_class(outputs).argmax(axis=1) for outputs in (before, after)]
    kept = (guesses[0] == guesses[1]).mean()
    lines.append(f"the two give the same class for {kept:.2%} of {samples}")
    lost = 1 - kept
    if data.labels is not None:
        was, now = ((some == data.labels).mean() for some in guesses)
        lines.append(f"accuracy: float32 {was:.2%}, int8 {now:.2%}")
        lost = was - now
    if lost > TOLERABLE_LOSS:
        warn(LOSES_MUCH)
    return "\n".join(lines)
