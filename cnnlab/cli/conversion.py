"""The verbs that convert a model: import from PyTorch, and export to ONNX."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Literal

from cnnlab.cli.arguments import config_of, overrides, set_test_augment
from cnnlab.config import Config, load_config
from cnnlab.data.preprocessing import Normalization, Preprocessing
from cnnlab.formats import hub, model_file, pytorch, sources
from cnnlab.interop import export, int8, onnx_model
from cnnlab.model.core import ModelCore
from cnnlab.support.errors import InputError, under
from cnnlab.support.files import write_atomically
from cnnlab.support.log import warn

# ---- cnnlab import ----


def run_import(arguments: Namespace) -> None:
    if arguments.weights is None:
        raise InputError("--weights is missing. Give a .safetensors file, or hf:OWNER/NAME.")
    output = export.choose_output(arguments.output, ".safetensors")
    if arguments.config is not None or not hub.is_source(arguments.weights):
        file, content = _weights_in_config(arguments)
    elif arguments.set:
        raise InputError(
            "--set changes a config, and there is none. Leave it out, or add --config."
        )
    else:  # a model that names its architecture brings all that it needs
        file, content = sources.read(arguments.weights)
    export.protect_inputs(output, file, Path(arguments.config or file))
    model_file.write(output, content)
    normalization = _show(content.description.preprocessing.normalization)
    print(f"{output}: {len(content.tensors)} tensors; normalisation: {normalization}")


def _weights_in_config(arguments: Namespace) -> tuple[Path, model_file.ModelFile]:
    config, places = load_config(config_of(arguments), overrides(arguments))
    network = config.network
    classes = (config.data and config.data.classes) or None
    with places.blame():
        config.check_task()
        with under("data", "classes"):
            network.check_names(classes)
    weights = pytorch.read(arguments.weights, network)
    normalization = _normalization(config, weights.normalization)
    pixels: Literal["0-1"] | None = "0-1" if len(network.input_shape) == 3 else None
    description = model_file.Description(
        network.architecture,
        config.loss,
        config.precision,
        config.seed,
        classes or weights.classes,
        Preprocessing(normalization, pixels, config.test_augment),
        config.data and config.data.plain(),
        config.task,
        config.task != "auto",
    )
    return weights.file, model_file.ModelFile(description, weights.tensors)


def _normalization(config: Config, from_hub: Normalization | None) -> Normalization | None:
    """Weights are only right on inputs like those of their training, so this is never guessed."""
    stated = True if config.data is None else config.data.normalize
    if stated is not True:  # true means "measure it", and the training set is not here
        own = stated or None
        if from_hub is not None and own != from_hub:
            print(f"note: the config overrides the hub's {_show(from_hub)}", file=sys.stderr)
        return own
    if from_hub is not None:
        return from_hub
    section = "--set data.name=folder " if config.data is None else ""
    raise InputError(
        "The weights do not say how their inputs were normalised. State it in the config, or with\n"
        # In double quotes, the only ones that Windows's cmd.exe knows.
        f'  {section}--set "data.normalize={{mean: [0.485, 0.456, 0.406], '
        'std: [0.229, 0.224, 0.225]}"\n'
        "Those are ImageNet's values, for pixels from 0 to 1. data.normalize=false means none."
    )


def _show(normalization: Normalization | None) -> str:
    return f"mean {normalization.mean}, std {normalization.std}" if normalization else "none"


# ---- cnnlab export ----


TOLERABLE_LOSS = 0.03  # of the accuracy, or of the range of the values
LOSES_MUCH = "note: this network loses much in 8 bits. Consider float32, or another network"


def run_export(arguments: Namespace) -> None:
    file, content = sources.read(arguments.model)
    output = export.choose_output(arguments.output, ".onnx")
    export.protect_inputs(output, file)
    if arguments.set and not arguments.int8:
        raise InputError("--set names the data for --int8. Add that, or leave --set out.")

    core = export.exportable(file, content)
    set_test_augment(core, arguments)
    data = int8.data_for(arguments.model, overrides(arguments)) if arguments.int8 else None

    written, difference = export.as_onnx(core)
    outcome = f"ONNX Runtime differs from predict by {difference:.1e}"
    if data:
        floats = written
        written = int8.quantize(written, core, data.calibration)
        outcome = _compare(floats, written, core, data)
    write_atomically(output, written)
    shape = "×".join(map(str, ["N", *core.network.input_shape]))
    print(f"{output}: takes {onnx_model.input_type(core)} {shape}; {outcome}")


def _compare(floats: bytes, small: bytes, core: ModelCore, data: int8.Data) -> str:
    before, after = (int8.outputs(content, core, data.x) for content in (floats, small))
    lines = [f"float32 {len(floats) / 1e6:.2f} MB, int8 {len(small) / 1e6:.2f} MB"]
    lost, words = core.task.drift(before, after)
    lines.append(f"{words}{len(before):,} {data.split} samples")
    was = None if data.y is None else core.task_for(data.y).accuracy(data.y, before)
    if data.y is not None and was is not None:
        now = core.task_for(data.y).accuracy(data.y, after) or 0
        lines.append(f"accuracy: float32 {was:.2%}, int8 {now:.2%}")
        lost = was - now
    if lost > TOLERABLE_LOSS:
        warn(LOSES_MUCH)
    return "\n".join(lines)
