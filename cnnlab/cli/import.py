"""cnnlab import"""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Literal

from cnnlab.cli.arguments import config_of, overrides
from cnnlab.config import Config, load_config
from cnnlab.data.preprocessing import Normalization, Preprocessing
from cnnlab.formats import hub, model_file, pytorch, sources
from cnnlab.interop import destination
from cnnlab.model.targets import check_outputs
from cnnlab.support.errors import InputError, under


def run(arguments: Namespace) -> None:
    if arguments.weights is None:
        raise InputError("--weights is missing. Give a .safetensors file, or hf:OWNER/NAME.")
    if arguments.config is None and hub.is_source(arguments.weights):
        _import_whole(arguments)
    else:
        _import_into_config(arguments)


def _import_whole(arguments: Namespace) -> None:
    """A model that names its architecture brings all that it needs."""
    if arguments.set:
        raise InputError(
            "--set changes a config, and there is none. Leave it out, or add --config."
        )
    output = destination.choose(arguments.output, ".safetensors")
    file, content = sources.read(arguments.weights)
    destination.protect(output, file)
    _write(output, content)


def _import_into_config(arguments: Namespace) -> None:
    config, places = load_config(config_of(arguments), overrides(arguments))
    output = destination.choose(arguments.output, ".safetensors")
    network = config.network
    with places.blame():
        check_outputs(network, config.loss)
        classes = _own_classes(config)
    weights = pytorch.read(arguments.weights, network)
    destination.protect(output, weights.file, Path(arguments.config))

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
    )
    _write(output, model_file.ModelFile(description, weights.tensors))


def _write(output: Path, content: model_file.ModelFile) -> None:
    model_file.write(output, content)
    normalization = _show(content.description.preprocessing.normalization)
    print(f"{output}: {len(content.tensors)} tensors; normalisation: {normalization}")


def _own_classes(config: Config) -> list[str] | None:
    classes = (config.data and config.data.classes) or None
    with under("data", "classes"):
        config.network.check_names(classes)
    return classes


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
