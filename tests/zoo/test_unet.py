"""`model.decoder`: a classifier as the encoder of a U-Net, and `finetune` on masks."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import cnnlab
from cnnlab import Error, Model
from cnnlab.api.model import core_of
from cnnlab.config import load_config
from cnnlab.layers.base import walk
from cnnlab.layers.network import is_skip, named_by
from tests.devices import BACKENDS, use_backend
from tests.running import assert_same_bits, command

FAMILIES = {  # and the strides of their skips
    "timm/resnet18": [2, 4, 8, 16],
    "resnext50_32x4d": [2, 4, 8, 16],
    "vgg11_bn": [1, 2, 4, 8, 16],
    "densenet121": [2, 4, 8, 16],
    "mobilenetv2_035": [2, 4, 8, 16],
    "mobilenetv3_small_050": [2, 4, 8, 16],
    "efficientnet_b0": [2, 4, 8, 16],
    "convnext_atto": [1, 4, 8, 16],
}

# It halves as each family does: by a padded stride, which rounds up, and by a pool, which does not.
CLASSIFIER = yaml.safe_load("""
- conv: {filters: 4, stride: 2, padding: 1}
- relu
- repeat: {name: block1_1, times: 1, layers: [maxpool, conv: 6, batchnorm, relu]}
- residual: {name: block2_1, layers: [conv: 6]}
- global_avgpool
- dense: {units: 3, name: head}
- softmax
""")


def network(name, size, **changes):
    return load_config(name, {"model.decoder": "unet", "model.input": size, **changes})[0].network


def tensors(layers):
    return [(one.name, one.shape) for layer in layers for one in layer.parameters]


def small_unet(size, **changes):
    model = {"input": size, "layers": CLASSIFIER, "decoder": "unet"}
    return Model.from_config({"model": model, "backend": "numpy", **changes})


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_gets_a_skip_at_each_stride_and_keeps_its_names(name):
    classifier = load_config(name)[0].network
    unet = network(name, [180, 100, 3])
    assert unet.output_shape == (180, 100, 1000)
    skips = [layer.name for layer in walk(unet.layers) if is_skip(layer)]
    assert skips == [f"skip{stride}" for stride in FAMILIES[name]]
    for pattern in ("stem", "block1_*", "block2_*", "block3_*", "block4_*"):
        assert tensors(named_by(unet, pattern)) == tensors(named_by(classifier, pattern))
    new = tensors(named_by(unet, "decoder"))
    old = [one for one in tensors(walk(unet.layers)) if one not in new]
    assert old == tensors(walk(classifier.layers))[: len(old)]


@pytest.mark.parametrize("name", ["timm/resnet18", "vgg11", "convnext_atto"])
def test_any_size_works_or_is_told_which_do(name):
    for size in ([33, 47, 1], [63, 32, 3], [100, 100, 3]):
        assert network(name, size).output_shape[:2] == tuple(size[:2])
    if name != "timm/resnet18":
        with pytest.raises(Error, match=r"model.input: .* 20×64 to nothing.* from 32×32 up"):
            network(name, [20, 64, 3])


def test_an_odd_side_comes_back_where_it_was():
    """A stride of 2 picks cells 0, 2 and 4 of five, and the way back puts them there again."""
    unet = network("timm/resnet18", [10, 10, 3])
    (up,) = (layer for layer in walk(unet.layers) if layer.name == "decoder2_up")
    enlarge = Model(up.layers[3:], (3, 3, 1), "quadratic", "numpy")
    ramp = np.tile(np.array([0.0, 2, 4]), (3, 1))[None, :, :, None]
    np.testing.assert_allclose(enlarge.predict(ramp)[0, :, 1:-1, 0], np.tile([1, 2, 3], (5, 1)))


def test_a_users_own_layers_get_a_decoder_too():
    block = [{"conv": {"filters": 4, "padding": "valid"}}, "relu", "maxpool"]
    layers = [{"repeat": {"times": 2, "layers": block}}, "flatten", {"dense": 5}]
    unet = network({"model": {"layers": layers}}, [28, 28, 1])
    assert unet.output_shape == (28, 28, 5)
    assert [layer.name for layer in walk(unet.layers) if is_skip(layer)] == ["skip1", "skip2"]
    with pytest.raises(Error, match=r"model.decoder: the layers make no map"):
        network("mlp", [28, 28, 1])


def test_a_model_that_gives_a_map_is_left_alone():
    assert network("unet", [32, 32, 3]).layers == load_config("unet")[0].network.layers


def test_its_gradients_are_right(capsys):
    config = {"model": {"input": [11, 14, 2], "layers": CLASSIFIER, "decoder": "unet"}}
    Path("c.yaml").write_text(json.dumps(config))
    assert command(capsys, "gradcheck", "--config", "c.yaml").status == 0


@pytest.mark.parametrize("device", BACKENDS)
def test_each_backend_fused_agrees_with_plain_numpy(monkeypatch, device):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 11, 14, 3))
    y = rng.integers(3, size=x.shape[:3])
    expected = small_unet([11, 14, 3], precision="fp64").gradients(x, y)[1]
    found = small_unet([11, 14, 3], backend=use_backend(monkeypatch, device)).gradients(x, y)[1]
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=2e-5, err_msg=name)


def test_profile_looks_inside_the_skips(capsys):
    config = {"model": {"input": [12, 12, 3], "layers": CLASSIFIER, "decoder": "unet"}}
    Path("c.yaml").write_text(json.dumps(config))
    found = json.loads(command(capsys, "profile", "--config", "c.yaml", "--json").out)
    rows = {block["layers"][0]: block for block in found["blocks"]}
    assert rows["skip2"]["forward"]["flops"] == 0 and rows["block2_1"]["backward"]["seconds"] > 0
    macs = sum(layer.macs() for layer in walk(load_config("c.yaml")[0].network.layers))
    assert found["total"]["forward"]["flops"] == 2 * 128 * macs


# ---- Fine-tuning ----


def squares(count, size, classes, seed=0):
    """Noise with a square for each class but the first, in a colour of its own."""
    rng = np.random.default_rng(seed)
    y = np.zeros((count, *size), np.uint8)
    for mask in y:
        for label in range(1, classes):
            top, left = rng.integers(np.subtract(size, 8))
            mask[top : top + 8, left : left + 8] = label
    x = rng.integers(60, size=(*y.shape, 3)) + 190 * np.eye(4)[y][..., 1:]
    return x.astype(np.uint8), y


def write_masks(folder, classes, size=(18, 22)):
    for seed, (split, count) in enumerate({"train": 16, "val": 4, "test": 4}.items()):
        for kind, pictures in zip(
            ("images", "masks"), squares(count, size, classes, seed), strict=True
        ):
            Path(folder, split, kind).mkdir(parents=True)
            for index, pixels in enumerate(pictures):
                Image.fromarray(pixels).save(Path(folder, split, kind, f"{index}.png"))


@pytest.fixture
def base(monkeypatch):
    """A classifier in base.safetensors, and masks of two classes."""
    monkeypatch.setattr("cnnlab.run.running._write_report", lambda record: None)
    write_masks("two", 2)
    model = Model.from_config({"model": {"input": [8, 8, 3], "layers": CLASSIFIER}, "seed": 5})
    model.save("base.safetensors")
    return model.state_dict()


MASKS = {
    "data.name": "masks",
    "data.path": "two",
    "model.weights": "base.safetensors",
    "model.input": [18, 22, 3],
    "backend": "numpy",
}


def finetune(output="run", config="finetune", resume=False, **changes):
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return cnnlab.fit(config, MASKS | changes, output, resume=resume, quiet=True)


def test_finetune_learns_masks_on_the_classifiers_weights(base):
    run = finetune()
    assert run.result["test_mean_iou"] > 0.8
    after = run.model.state_dict()
    frozen = [name for name in base if name.startswith(("conv1", "conv2", "batchnorm1"))]
    assert_same_bits({name: after[name] for name in frozen}, {name: base[name] for name in frozen})
    assert 0 < np.abs(after["conv3.weight"] - base["conv3.weight"]).max() < 0.1
    again = cnnlab.fit("run/config.yaml", quiet=True)
    assert_same_bits(again.model.state_dict(), after)


def test_it_resumes_to_the_same_bits(base):
    steady = {"schedule": "constant", "train__epochs": 2}
    whole = finetune("whole", **steady)
    finetune(**steady | {"train__epochs": 1})
    assert_same_bits(finetune(resume=True, **steady).model.state_dict(), whole.model.state_dict())


def test_it_exports(base):
    runtime = pytest.importorskip("onnxruntime")
    model = finetune(train__epochs=1, model__input=[17, 22, 3]).model
    model.export("m.onnx")
    session = runtime.InferenceSession("m.onnx")
    x = squares(2, (17, 22), 2)[0]
    (exported,) = session.run(None, {session.get_inputs()[0].name: x})
    np.testing.assert_allclose(exported, model.predict(x), atol=1e-4)


def test_a_grey_input_gives_what_its_three_copies_would(base):
    grey = finetune(model__input=[18, 22, 1], train__epochs=1).model
    x = squares(1, (18, 22), 2)[0][..., :1]
    colour = cnnlab.load("base.safetensors").state_dict()
    three = small_unet([18, 22, 3])
    three.load_state_dict(
        three.state_dict() | {n: colour[n] for n in ("conv1.weight", "conv1.bias")}
    )
    expected = three.activations(x.repeat(3, axis=-1))["conv1"]
    np.testing.assert_allclose(grey.activations(x)["conv1"], expected, atol=1e-5)


def test_a_colour_segmenter_goes_on_in_grey(base):
    colour = finetune("first", train__epochs=1).model.state_dict()["conv1.weight"]
    grey = finetune(model__weights="first", model__input=[18, 22, 1], train__epochs=1).model
    np.testing.assert_array_equal(grey.state_dict()["conv1.weight"][..., 0], colour.sum(axis=-1))


@pytest.mark.parametrize("size", [[18, 22, 3], [21, 16, 3]])
def test_a_new_head_keeps_the_decoder_at_any_size(base, size):
    before = finetune("first", train__epochs=1).model.state_dict()
    write_masks("four", 4)
    changes = {"data__path": "four", "model__weights": "first", "model__input": size}
    model = finetune(
        **changes, train__epochs=1, model__freeze=["stem", "block*", "decoder?*"]
    ).model
    assert core_of(model).network.output_shape == (*size[:2], 4)
    after = model.state_dict()
    kept = [name for name in before if not name.startswith("head.")]
    assert_same_bits({name: after[name] for name in kept}, {name: before[name] for name in kept})


def test_finetune_leaves_a_segmenter_of_the_users_own_as_it_is(base):
    layers = [{"conv": 8}, "relu", {"conv": 5}, "softmax"]
    Model.from_config({"model": {"input": [8, 8, 3], "layers": layers}}).save("own.safetensors")
    model = finetune(model__weights="own.safetensors", model__freeze=[], train__epochs=1).model
    assert [one.shape for one in model.state_dict().values()][2:] == [(2, 3, 3, 8), (2,)]


def test_a_printed_unet_trains_as_the_built_one_does(base, capsys):
    sets = [word for key, value in MASKS.items() for word in ("--set", f"{key}={value}")]
    text = command(capsys, "configs", "finetune", *sets, "--set", "train.epochs=1").out
    assert "decoder: none" in text and "name: skip2" in text
    Path("mine.yaml").write_text(text, encoding="utf-8")
    printed = cnnlab.fit("mine.yaml", quiet=True).model.state_dict()
    assert_same_bits(printed, finetune(train__epochs=1).model.state_dict())


def test_masks_in_an_npz_get_the_same_recipe(base):
    x, y = squares(12, (18, 22), 3)
    np.savez("m.npz", x_train=x[:9], y_train=y[:9], x_test=x[9:], y_test=y[9:])
    for resume in (False, True):
        run = finetune(data__name="npz", data__path="m.npz", train__epochs=1, resume=resume)
    assert run.model.predict(x).shape == (*y.shape, 3)
    assert load_config("run/config.yaml")[0].train.batch_size == 4


def test_when_sets_keys_for_its_task_and_the_user_has_the_last_word():
    def settings(changes):
        config = load_config("finetune", changes)[0]
        return config.train.batch_size, config.model.decoder

    assert settings({"data.name": "masks"}) == settings({"task": "masks"}) == (4, "unet")
    assert settings({"train.batch_size": 7, "data": {"name": "masks"}}) == (7, "unet")
    assert settings({"task": "values"}) == (32, "none")
    assert load_config("finetune", {"task": "masks"})[0].network.output_shape == (224, 224, 2)


@pytest.mark.parametrize(
    ("when", "message"),
    [
        ("{mask: {seed: 1}}", r"c.yaml:3: when.mask: .*Did you mean 'masks'"),
        ("{masks: 1}", "c.yaml:3: when: give a task and its keys"),
        ("{masks: {train.epoch: 1}}", r"c.yaml:3: train.epoch: .*Did you mean 'epochs'"),
    ],
)
def test_a_wrong_when_is_refused(when, message):
    Path("c.yaml").write_text(
        f"task: masks\nmodel: {{input: [4], layers: [dense: 2]}}\nwhen: {when}"
    )
    with pytest.raises(Error, match=message):
        load_config("c.yaml")
