"""Inputs on another scale than in training."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cnnlab
from tests.running import tinted, write_tiny

PIXELS, LABELS = tinted(24)
PIXELS[0, 0, 0], PIXELS[1, 0, 0] = 0, 255
SCALES = {
    "uint8": PIXELS,
    "0 to 1": PIXELS / 255,
    "just past 1": PIXELS / 255 * 1.0001,
    "0 to 255": PIXELS * 1.0,
    "-1 to 1": PIXELS / 127.5 - 1,
    "0 to 65535": PIXELS.astype(np.uint16) * 257,
}
UNIT = {"uint8", "0 to 1", "just past 1"}


def trained_on(x, loss="cross_entropy"):
    model = cnnlab.Model(["flatten", {"dense": 3}], x.shape[1:], loss, "numpy")
    cnnlab.Trainer(model, "adam").fit(x, LABELS)
    model.save("m.safetensors")
    return cnnlab.load("m.safetensors", "numpy")


@pytest.mark.parametrize("shape", [(24, 6, 6, 3), (24, -1)], ids=["images", "vectors"])
@pytest.mark.parametrize("scale", SCALES)
def test_only_another_scale_is_remarked_on(capsys, scale, shape):
    for given, x in SCALES.items():
        model = trained_on(SCALES[scale].reshape(shape))
        capsys.readouterr()
        same = given == scale or {given, scale} <= UNIT
        try:
            model.predict(x.reshape(shape)), model.predict(x.reshape(shape)[:1])
        except cnnlab.Error:
            is_certain = "uint8" in (scale, given) or len(shape) == 4
            assert not same and is_certain
        else:
            assert capsys.readouterr().err.count("warning:") == (0 if same else 1), given
            assert same or given != "uint8"


@pytest.mark.parametrize("scale", SCALES)
def test_files_are_put_on_the_models_scale_or_refused(scale):
    model = trained_on(SCALES[scale])
    Path("photos/0").mkdir(parents=True)
    Image.fromarray(PIXELS[0]).save("photos/0/a.png")
    if scale in ("-1 to 1", "0 to 65535"):
        for use in (cnnlab.predict_files, cnnlab.evaluate_folder):
            with pytest.raises(cnnlab.Error, match=f"from {scale[:4]}.*cannot take image files"):
                use(model, "photos")
        return
    x = SCALES[scale][:1]
    (row,) = cnnlab.predict_files(model, "photos")
    assert row["predictions"][0]["probability"] == pytest.approx(model.predict(x).max(), rel=1e-3)
    loss = cnnlab.evaluate_folder(model, "photos")["loss"]
    assert loss == pytest.approx(model.evaluate(x, [0])["loss"], rel=1e-3)


@pytest.mark.parametrize(
    ("scale", "mean", "note"),
    [
        ("uint8", 120, "Divide"),
        ("0 to 255", 0.5, "Multiply"),
        ("uint8", 0.5, ""),
        ("0 to 255", 120, ""),
    ],
)
def test_a_mean_and_std_for_another_scale(tmp_path, capsys, scale, mean, note):
    x = SCALES[scale]
    config = write_tiny(
        tmp_path, x_train=x[:20], y_train=LABELS[:20], x_test=x[20:], y_test=LABELS[20:]
    )
    normalize = {"mean": [mean], "std": [mean / 2]}
    cnnlab.fit(config, {"data.normalize": normalize, "train.epochs": 1}, quiet=True)
    err = capsys.readouterr().err
    assert f"{note} the mean and the std by 255" in err if note else err == ""


def test_uint8_targets_of_an_autoencoder():
    x = PIXELS.reshape(24, -1)
    trainer = cnnlab.Trainer(cnnlab.Model([{"dense": 108}], 108, "quadratic"), "adam")
    trainer.fit(x, x / 255)
    with pytest.raises(cnnlab.Error, match="only inputs are divided by 255"):
        trainer.fit(x, x)


def test_a_table_with_a_column_of_bools():
    """pandas hands over such a DataFrame as an array of objects."""
    model = cnnlab.Model([{"dense": 2}], 3)
    mixed = np.array([[0.5, True, 3], [1.5, np.False_, 4]], object)
    np.testing.assert_array_equal(model.predict(mixed), model.predict([[0.5, 1, 3], [1.5, 0, 4]]))
    mixed[0, 0] = "0.5"
    with pytest.raises(cnnlab.Error, match="not real numbers"):
        model.predict(mixed)
