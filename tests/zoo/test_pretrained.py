"""Two small models from the real hub, against the logits that timm gives."""

import os

import numpy as np
import pytest

import cnnlab
from scripts import check_zoo
from tests.needs import missing


@pytest.mark.parametrize("name", ["mobilenetv3_small_100.lamb_in1k", "convnext_atto.d2_in1k"])
def test_logits_and_their_export(name, real_cifar10, monkeypatch):
    if not (file := os.environ.get("CNNLAB_TEST_LOGITS")):
        missing("CNNLAB_TEST_LOGITS names no file of timm's logits (see scripts/check_zoo.py)")
    monkeypatch.delenv("CNNLAB_OFFLINE")
    model, x = cnnlab.load(f"hf:timm/{name}", "numpy"), check_zoo.reference_images(real_cifar10)
    for run in (check_zoo.logits, check_zoo.exported_logits):
        assert check_zoo.gap(run(model, x), np.load(file)[name]) < 1e-4
    assert model.classes[134] == "crane" and model.classes[517] == "crane 517"
