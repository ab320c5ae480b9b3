"""A model that was trained with a user's own loss."""

import numpy as np
import onnxruntime

from cnnlab.losses import Loss
from tests.model.test_own_losses import X, define, model_of
from tests.running import command


def test_onnx_gives_the_last_layers_outputs(capsys, monkeypatch):
    monkeypatch.setattr(Loss, "kinds", dict(Loss.kinds))
    model = model_of(define()(), precision="fp32")
    model.save("m.safetensors")
    assert command(capsys, "export", "m.safetensors", "--output", "m.onnx").status == 0
    session = onnxruntime.InferenceSession("m.onnx")
    (outputs,) = session.run(None, {session.get_inputs()[0].name: X.astype(np.float32)})
    np.testing.assert_allclose(outputs, model.forward(X), atol=1e-5)
