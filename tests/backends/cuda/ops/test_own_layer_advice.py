"""A user's layer that a GPU refuses works there once it is changed as the error says."""

import numpy as np
import pytest

from cnnlab.support.errors import InputError
from tests.backends.cuda.ops.test_own_layers_on_gpu import gain, trainer  # noqa: F401
from tests.backends.cuda.small_run import images
from tests.devices import use_backend


@pytest.mark.parametrize("device", ["gpu"])
def test_the_advice_works(monkeypatch, gain, device):  # noqa: F811
    def train():
        trainer(gain(), backend, "mixed").fit(*images(12))

    backend, ones = use_backend(monkeypatch, device), np.ones(8, np.float32)
    gain.capturable, gain.backward = True, lambda self, dy, ctx: dy
    gain.forward = lambda self, x, ctx: x * ones
    with pytest.raises(InputError, match=r"`ctx\.xp\.asarray` on an array of NumPy's"):
        train()
    gain.forward = lambda self, x, ctx: x * ctx.xp.asarray(ones)
    with pytest.raises(InputError, match="Remove `capturable = True`"):
        train()
    del gain.capturable
    train()
