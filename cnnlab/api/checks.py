"""`gradcheck`, as users call it. The work is done in checks/."""

from collections.abc import Sequence

from cnnlab.api.model import Model, core_of
from cnnlab.checks.gradcheck import GradientCheck, check, check_loss
from cnnlab.layers import Layer, Scale
from cnnlab.losses import Loss
from cnnlab.support.errors import InputError


def gradcheck(layer: Layer | Loss | Model, shape: Sequence[int] | None = None) -> GradientCheck:
    """Checks dx and every parameter's gradient against finite differences.

    print(cnnlab.gradcheck(MyConv(4), (6, 6, 2)))  # a layer, and the shape of one input
    print(cnnlab.gradcheck(MyLoss(), (10,)))       # a loss, and the shape of one output
    assert cnnlab.gradcheck(model).ok              # each of its layers, and its loss

    The result shows as a table, and its `wrong` names the layers at fault. It says what each
    mistake looks like. It works on a copy, on NumPy in float64.
    """
    if isinstance(layer, Model):
        if shape is not None:
            raise InputError("a model knows its input's shape. Call gradcheck(model) without one.")
        return check(core_of(layer))
    if isinstance(layer, type):
        raise InputError(f"{layer.__name__} is a class. Call it: {layer.__name__}(...).")
    if shape is None or not isinstance(layer, Layer | Loss | str | dict):
        raise InputError(
            "gradcheck takes a model, or a layer and the shape of one input, as in "
            "gradcheck(layer, (6, 6, 2)), or a loss and the shape of one output."
        )
    if isinstance(layer, Loss):
        return check_loss(core_of(Model([Scale(1.0)], shape, layer, "numpy", "fp64")))
    alone = Model([layer], shape, backend="numpy", precision="fp64")
    return check(core_of(alone), with_loss=False)
