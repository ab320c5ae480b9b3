from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cnnlab
from cnnlab import layers as L
from cnnlab.api.model import core_of
from cnnlab.report.visualize import visualize
from tests.running import command, tinted, write_tiny


@pytest.mark.parametrize(("bias", "answer", "hot"), [(5, "1", (0, 1)), (-5, "0", (3, 2))])
def test_one_logistic_output_is_explained_for_either_class(bias, answer, hot):
    """The score is mean(red) − mean(green) + bias: red speaks for class 1 and green for class 0."""
    layers = [L.Scale(1), L.GlobalAvgPool(), L.Dense(1)]
    model = cnnlab.Model(layers, (4, 4, 3), "binary_cross_entropy", backend="numpy")
    weights = {"dense1.weight": np.array([[1.0, -1, 0]]), "dense1.bias": np.array([float(bias)])}
    model.load_state_dict(weights)
    image, expected = np.zeros((4, 4, 3), np.uint8), np.zeros((4, 4))
    image[0, 1, 0] = image[3, 2, 1] = 255
    expected[hot] = 1 / 16
    Image.fromarray(image).save("image.png")
    done = visualize(core_of(model), Path("image.png"), Path("out"))
    assert done.answer == f"{answer} (99.33%)"
    np.testing.assert_allclose(done.heat, expected, atol=1e-7)


def test_the_command(tmp_path, capsys):
    run = cnnlab.fit(write_tiny(tmp_path), {"data.classes": ["red", "green", "blue"]})
    Image.fromarray(tinted(3)[0][2]).save("blue.png")
    status, out, _ = command(capsys, "visualize", run.folder, "blue.png", "--output", "maps")
    answer, *files = out.splitlines()
    assert status == 0 and answer.startswith("blue (")
    names = ["00_input", "01_conv1", "02_batchnorm1", "03_relu1", "04_maxpool1", "gradcam"]
    assert [Path(file).stem for file in files] == names
    assert sorted(Path("maps").iterdir()) == [Path(file) for file in files]


@pytest.mark.parametrize(
    ("shape", "layers", "flags", "message"),
    [
        ((4, 4, 3), [L.Conv(1), L.Flatten()], [], "--output is missing"),
        ((4, 4, 3), [L.Conv(1), L.Flatten()], ["--output", "a.png/x"], "cannot be a folder"),
        ((4, 4, 3), [L.Flatten()], ["--output", "out"], "no feature maps"),
        ((4,), [], ["--output", "out"], "a vector of 4, not images"),
    ],
)
def test_what_cannot_be_drawn(capsys, shape, layers, flags, message):
    cnnlab.Model([*layers, L.Dense(2)], shape, backend="numpy").save("model.safetensors")
    Image.new("RGB", (4, 4)).save("a.png")
    status, _, err = command(capsys, "visualize", "model.safetensors", "a.png", *flags)
    assert status != 0 and message in err


def test_earlier_pictures_are_replaced_but_not_a_users_own():
    model = cnnlab.Model([L.Conv(1), L.Flatten(), L.Dense(2)], (4, 4, 3), backend="numpy")
    Image.new("RGB", (4, 4)).save("gradcam.png")
    mine = Path("gradcam.png").read_bytes()
    for _ in range(2):
        visualize(core_of(model), Path("gradcam.png"), Path("out"))
    with pytest.raises(cnnlab.Error, match=r"gradcam\.png: is there already"):
        visualize(core_of(model), Path("gradcam.png"), Path())
    assert [file.read_bytes() for file in Path().glob("*.png")] == [mine]
