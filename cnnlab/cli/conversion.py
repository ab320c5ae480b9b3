"""The verbs that convert a model: import from PyTorch, and export to ONNX or for timm."""

import os
import sys
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from cnnlab.cli.arguments import config_of, overrides, set_test_augment
from cnnlab.config import Config, load_config
from cnnlab.data.images.reading import Fitting
from cnnlab.data.preprocessing import Normalization, Preprocessing
from cnnlab.data.sources import DataSource
from cnnlab.formats import hub, model_file, pytorch, run_folder, sources
from cnnlab.formats.model_file import BEST, LAST
from cnnlab.interop import export, int8, onnx_model, timm_folder
from cnnlab.model.core import ModelCore
from cnnlab.support.errors import InputError, OptionError, RunError, under
from cnnlab.support.files import as_path, write_atomically
from cnnlab.tasks.scores import TITLES

# ---- cnnlab import ----


def run_import(arguments: Namespace) -> None:
    if arguments.weights is None:
        raise InputError("--weights is missing. Give a .safetensors file, or hf:OWNER/NAME.")
    output = export.choose_output(arguments.output, ".safetensors")
    run_folder.protect(output, (BEST, LAST))
    if arguments.config is not None or not hub.is_source(arguments.weights):
        file, content = _weights_in_config(arguments)
    elif arguments.set:
        raise InputError(
            "--set changes a config, and there is none. Leave it out, or add --config."
        )
    else:  # a model that names its architecture brings all that it needs
        file, content = sources.read(arguments.weights)
    export.protect_inputs(output, file, Path(arguments.config or file))
    _require_room(output)
    content.description.imported = True
    model_file.write(output, content)
    normalization = _show(content.description.preprocessing.normalization)
    print(f"{output}: {len(content.tensors)} tensors; normalisation: {normalization}")


def _require_room(output: Path) -> None:
    """An earlier import can be made again. Any other weights may be the only copy there is."""
    if not os.path.lexists(output):
        return
    with suppress(InputError):
        if output.is_file() and model_file.read(output).description.imported:
            return
    raise InputError(
        f"{output}: is there already, and only an earlier import is ever replaced. "
        "Move it away, or choose another --output."
    )


def _weights_in_config(arguments: Namespace) -> tuple[Path, model_file.ModelFile]:
    config, places = load_config(config_of(arguments), overrides(arguments))
    network = config.network
    classes = (config.data and config.data.classes) or None
    with places.blame():
        config.check_task()
        with under("data", "classes"):
            network.check_names(classes)
    weights = pytorch.read(arguments.weights, network)
    with places.blame(), under("data", "classes"):
        _check_order(classes, weights.classes)
    normalization = _normalization(config, weights.normalization)
    pixels: Literal["0-1"] | None = "0-1" if len(network.input_shape) == 3 else None
    preprocessing = Preprocessing(normalization, pixels, config.test_augment)
    preprocessing.images = _fitting(config.data, weights.fitting, normalization)
    preprocessing.value_names = weights.value_names
    description = model_file.Description(
        network.architecture,
        config.loss,
        config.precision,
        config.seed,
        classes or weights.classes,
        preprocessing,
        config.data and config.data.plain(),
        config.task,
        config.task != "auto",
    )
    return weights.file, model_file.ModelFile(description, weights.tensors)


def _fitting(
    data: DataSource | None, theirs: Fitting | None, normalization: Normalization | None
) -> Fitting:
    """The weights' own, but for the keys that the config states."""
    fitting = (theirs or Fitting()).with_mean(normalization.mean if normalization else [0])
    if data is None:
        return fitting
    fit = theirs.fit if theirs and data.fit_is_open else data.fitting.fit
    return replace(fitting, fit=fit, white_level=data.white_level)


def _check_order(ours: list[str] | None, theirs: list[str] | None) -> None:
    """The config may rename the outputs, but not give one the name of another."""
    for label, name in enumerate(ours or []):
        if theirs and name in theirs and theirs[label : label + 1] != [name]:
            raise OptionError(
                f"the weights have '{name}' as output {theirs.index(name)}, and not {label}. "
                "List the classes in their order, or leave them out."
            )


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


def run_export(arguments: Namespace) -> None:
    if arguments.format == "timm":
        _export_for_timm(arguments)
    else:
        _export_onnx(arguments)


def _export_for_timm(arguments: Namespace) -> None:
    if not arguments.output:
        raise InputError("--output is missing. Name a folder, as in --output my-model.")
    for option in ("int8", "accept_loss", "set", "test_augment"):
        if getattr(arguments, option):
            raise InputError(f"--{option.replace('_', '-')} is for ONNX. Leave it out for timm.")
    file, content = sources.read(arguments.model)
    output = as_path(arguments.output)
    export.protect_inputs(output / hub.WEIGHTS, file)
    print(f"{output}: {timm_folder.write(output, content)}")


def _export_onnx(arguments: Namespace) -> None:
    file, content = sources.read(arguments.model)
    output = export.choose_output(arguments.output, ".onnx")
    export.protect_inputs(output, file)
    export.protect_others(output)
    if arguments.set and not arguments.int8:
        raise InputError("--set names the data for --int8. Add that, or leave --set out.")
    if arguments.accept_loss and not arguments.int8:
        raise InputError("--accept-loss is for --int8. Add that, or leave --accept-loss out.")

    core = export.exportable(file, content)
    set_test_augment(core, arguments)
    data = int8.data_for(arguments.model, overrides(arguments)) if arguments.int8 else None

    written, difference = export.as_onnx(core)
    outcome = f"ONNX Runtime differs from predict by {difference:.1e}"
    if data:
        floats = written
        written = int8.quantize(written, core, data.calibration)
        outcome = _judge(floats, written, core, data, arguments.accept_loss)
    write_atomically(output, written)
    shape = "×".join(map(str, ["N", *core.network.input_shape]))
    print(f"{output}: takes {onnx_model.input_type(core)} {shape}; {outcome}")


def _judge(floats: bytes, small: bytes, core: ModelCore, data: int8.Data, accepted: bool) -> str:
    """What the 8-bit file gains and loses, in words. It raises a RunError if it loses too much."""
    scores = int8.compare(floats, small, core, data)
    samples = f"{len(data.x):,} {data.split} samples"
    lines = [f"float32 {len(floats) / 1e6:.2f} MB, int8 {len(small) / 1e6:.2f} MB"]
    if scores:
        truth = "the targets" if scores.by_targets else "float32's own answers"
        title = TITLES[scores.name]
        lines.append(f"scored against {truth} for {samples}")
        lines.append(f"{title}: float32 {scores.floats:.2%}, int8 {scores.int8:.2%}")
        problem = f"would lose more than {100 * int8.TOLERABLE_LOSS:g} points of its {title}"
    else:
        lines.append(f"no score can be worked out from the {samples}")
        problem = "cannot be checked"
    if accepted or (scores and scores.loss_is_tolerable):
        return "\n".join(lines)
    verdict = f"the 8-bit file {problem}, so nothing was written."
    advice = "Leave out --int8, or add --accept-loss to write it anyway."
    raise RunError("\n".join([verdict, *lines, advice]))
