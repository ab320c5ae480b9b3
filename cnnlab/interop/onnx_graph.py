"""An ONNX graph while it is being written: a list of operators that pass named values along."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Node(NamedTuple):
    operator: str
    inputs: tuple[str, ...]
    output: str
    attributes: dict[str, Any]


class Graph:
    """Each method returns the name of the value that it adds."""

    def __init__(self, tensors: Mapping[str, np.ndarray]) -> None:
        self.tensors = tensors  # the model's, by their cnnlab names
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}
        self.layer_outputs: dict[str, str] = {}  # by layer name

    def add(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or f"{operator}/{len(self.nodes)}"  # no layer's name has a slash
        self.nodes.append(Node(operator, inputs, output, attributes))
        return output

    def constant(self, values: ArrayLike, dtype: type = np.float32, name: str = "") -> str:
        name = name or f"constant/{len(self.constants)}"
        self.constants[name] = np.asarray(values, dtype)
        return name

    def weight(self, name: str) -> str:
        """One of the model's tensors. ONNX keeps a filter, like a map, as C×H×W."""
        tensor = self.tensors[name]
        return self.constant(
            tensor.transpose(0, 3, 1, 2) if tensor.ndim == 4 else tensor, name=name
        )

    def channels_first(self, x: str) -> str:
        return self.add("Transpose", x, perm=[0, 3, 1, 2])

    def channels_last(self, x: str) -> str:
        return self.add("Transpose", x, perm=[0, 2, 3, 1])
