"""`gradcheck`, as users call it. The work is done in checks/."""

from collections.abc import Sequence

from cnnlab.api.model import Model, core_of
from cnnlab.checks.gradcheck import GradientCheck, check
from cnnlab.layers.base import Layer
from cnnlab.support.errors import InputError


def gradcheck(layer: Layer | Model, shape: Sequence[int] | None = None) -> GradientCheck:
    """Checks dx and every parameter's gradient against finite differences.

    print(cnnlab.gradcheck(MyConv(4), (6, 6, 2)))  # a layer, and the shape of one input
    assert cnnlab.gradcheck(model).ok              # each of its layers, and its loss

    The result shows as a table, and its `wrong` names the layers at fault. It works on a copy, on
    NumPy in float64.
    """
    if isinstance(layer, Model):
        if shape is not None:
            raise InputError("a model knows its input's shape. Call gradcheck(model) without one.")
        return check(core_of(layer))
    if shape is None:
        raise InputError(
            "gradcheck takes a model, or a layer and the shape of one input, as in "
            "gradcheck(layer, (6, 6, 2))."
        )
    alone = Model([layer], shape, backend="numpy", precision="fp64")
    return check(core_of(alone), with_loss=False)
