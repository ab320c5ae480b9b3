"""A config's `model` section: an architecture, and how to start it from another model."""

from dataclasses import dataclass, field

from cnnlab.layers import Dense
from cnnlab.layers.base import Layer, head_index
from cnnlab.layers.network import Architecture, Network
from cnnlab.layers.patterns import named_by
from cnnlab.support.errors import OptionError, suggest, under
from cnnlab.support.options import Flag, Text


@dataclass
class ModelSection(Architecture):
    weights: Text | None = None  # a model to start from
    new_head: Flag = False  # fit the last dense layer to the data's classes, and train it anew
    freeze: list[Text] = field(default_factory=list)

    def check(self) -> None:
        super().check()
        if self.new_head and head_of(self.layers) is None:
            raise OptionError("the last layer with weights must be a dense one.", "new_head")

    def network(self) -> Network:
        """With the layers that `freeze` names, and all those inside them, not trainable."""
        network = Network(Architecture(self.input, self.layers))
        for index, pattern in enumerate(self.freeze):
            with under("freeze", index):
                for layer in _matching(network, pattern):
                    if not hasattr(layer, "trainable"):
                        raise OptionError(
                            f"{layer.name} has no option 'trainable' to freeze it by."
                        )
                    layer.trainable = False
        return Network(network.architecture) if self.freeze else network


def head_of(layers: list[Layer]) -> Dense | None:
    """The dense layer that gives the outputs, if only activations and the like follow it."""
    last = layers[head_index(layers)]
    return last if isinstance(last, Dense) else None


def _matching(network: Network, pattern: str) -> list[Layer]:
    found = named_by(network, pattern)
    if found:
        return found
    names = [str(layer.name) for layer in network.layers if layer.parameters or layer.inside()]
    raise OptionError(f"'{pattern}' names no layer with parameters. {suggest(pattern, names)}")
