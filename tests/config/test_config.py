import codecs
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cnnlab import Error
from cnnlab.config import load_config
from cnnlab.config.overrides import parse
from cnnlab.support.files import shipped_configs
from tests.running import TINY


def read(content, *assignments):
    Path("c.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_config("c.yaml", parse(list(assignments)))[0]


def edited(old, new):
    assert old in TINY
    return TINY.replace(old, new)


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + TINY.encode(),
        TINY.replace("\n", "\r\n"),
        TINY.encode("utf-16"),
        codecs.BOM_UTF16_BE + TINY.encode("utf-16-be"),
        f"---\n# Ένα μικρό δίκτυο\n{TINY}\n\n",
        edited("- relu", "- ReLU"),
        edited("- relu", "- relu:"),
        edited("- relu", "- relu: {}"),
        edited("maxpool", "MaxPool"),
        edited("adam", "Adam"),
        edited("numpy", "NumPy"),
        edited("flip: true", "flip: Yes"),
        edited("1e-2", "0.01"),
        edited("1e-2", "'1.0E-2'"),
        edited("conv: 4", "conv:\n        filters: 4\n        padding: SAME"),
        edited("conv: 4", "conv: {<<: [{filters: 9, kernel: 3}, {kernel: 5}], filters: 4}"),
        edited("[6, 6, 3]", "[&side 6, *side, 3]"),
    ],
)
def test_a_file_as_people_save_or_type_it_is_the_clean_one(content):
    assert read(content) == read(TINY)


def test_values_take_their_options_types():
    config = read(edited("  name: npz", "  name: npz\n  classes: [yes, no, 007]"))
    assert config.data.classes == ["yes", "no", "007"]
    assert config.optimizer.lr == 0.01
    assert read(edited("conv: 4", "conv: {filters: 4, bias: No}")).model.layers[0].bias is False


@pytest.mark.parametrize("name", shipped_configs())
def test_a_shipped_config_reloads_from_its_resolved_form(name):
    config = load_config(name)[0]
    assert config.name == name
    assert read(config.as_yaml()) == config


@given(
    lr=st.floats(0, 1e9),
    classes=st.lists(
        st.text(min_size=1) | st.sampled_from(["null", "~", "no", "1e3", "<<", "=", " a", "0x1"]),
        min_size=2,
        max_size=4,
        unique=True,
    ),
)
def test_any_values_survive_saving(tmp_path_factory, lr, classes):
    config = load_config("cnn4", {"optimizer.lr": lr, "data.classes": classes})[0]
    path = tmp_path_factory.getbasetemp() / "saved.yaml"
    path.write_text(config.as_yaml(), encoding="utf-8")
    assert load_config(path)[0] == config


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 12)
)
MERGE_BOMB = "a0: &a0 {}\n" + "".join(
    f"a{i}: &a{i} {{<<: [{', '.join([f'*a{i - 1}'] * 9)}]}}\n" for i in range(1, 12)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TINY + "schedule: linear\n", r"c\.yaml:20: 'schedule' is also on line 18"),
        (
            edited("conv: 4", "conv: {filters: 4, kernal: 3}"),
            r":10: .*kernal.*Did you mean 'kernel'",
        ),
        (edited("    - relu", "\t- relu"), r":12: there is a tab\. Use spaces"),
        (edited("1e-2", "0,001"), r":17: .*Write decimals with a point"),
        (edited("{name: adam, lr: 1e-2}", "\n  name: adam\n  lr: 0,001"), r":19: .*with a point"),
        (edited("lr: 1e-2", "lr:1e-2"), r":17: .*with the space"),
        (edited("1e-2", ".nan"), r":17: optimizer\.lr"),
        (edited("1e-2", ""), r":17: optimizer\.lr: the value is missing"),
        (edited("conv: 4", "conv: yes"), r":10: .*filters: 'yes' is not a whole number"),
        (edited("conv: 4", "conv"), r":10: .*'filters' is missing"),
        (edited("conv: 4", "conv:\n      filters: 4"), r":10: .*indent its options"),
        (edited("- relu", "- rellu"), r":12: .*Did you mean 'relu'"),
        (edited("- relu", "- relu: 3"), r":12: .*takes no value"),
        (edited("name: adam", "name: sgd, betas: [0, 0]"), r":17: optimizer\.betas: unknown"),
        (edited("name: adam, ", ""), r":17: .*'name' is missing"),
        (edited("maxpool: 2", "maxpool: 7"), r":13: .*maxpool1 gets 6×6×4.*shrinks to nothing"),
        (edited("    - flatten\n", ""), r":15: .*dense1 gets 3×3×4.*flatten"),
        (edited("- relu", "- residual:\n      - relu\n      - dense: 2"), r":14: .*dense1 gets"),
        (edited("shift: 1", "shift: 6"), r":6: .*too much for 6×6"),
        (
            edited("npz\n  path", "npz\n  normalize: {mean: [0, 0], std: [1]}\n  path"),
            ":5: .*2 val",
        ),
        (edited("name: tiny", "name: ../tiny"), r":1: name"),
        (edited("[6, 6, 3]", "[6, 6, 3"), r":9: .*began on line 8"),
        (edited("tiny\n", "!!python/object/apply:os.getcwd []\n"), r":1: the tag .* not allowed"),
        (edited("backend: ", "backend:\u00a0"), ":2: .*no-break"),
        ("", r"c\.yaml: is empty"),
        ("# nothing\n", r"c\.yaml: is empty"),
        ("- relu\n", "is not a set of"),
        ("seed: 1\n", "'model' is missing"),
        (f"# Ένα\n{TINY}".encode("cp1253"), "Save it as UTF-8"),
        (BOMB, "expand to more than 100,000"),
        (MERGE_BOMB, "expand to more than 100,000"),
        ("a: &a [*a]", "holds itself"),
        ("a: " + "[" * 5000, "deeper than 50"),
        ("#" * 300_000, "256 KiB"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_a_bad_file_is_refused_with_its_line_and_a_fix(content, message):
    with pytest.raises(Error, match=message) as caught:
        read(content)
    assert str(caught.value).startswith("c.yaml")


def test_overrides():
    config = read(
        TINY,
        "optimizer.lr=1e-3",
        "schedule.warmup=0.1",
        "loss.label_smoothing=0.2",
        "data.classes=[no, 007]",
        "data.augment=",
        "model.layers.0=conv: 9",
        "train.epochs=1",
        "train={batch_size: full}",
        "train.epochs=7",
    )
    assert (config.optimizer.lr, config.schedule.kind, config.schedule.warmup) == (
        1e-3,
        "cosine",
        0.1,
    )
    assert (config.loss.label_smoothing, config.data.classes) == (0.2, ["no", "007"])
    assert (config.model.layers[0].filters, config.data.augment.flip) == (9, False)
    assert (config.train.epochs, config.train.batch_size) == (7, "full")


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("train.epoch=3", "override train.epoch: .*Did you mean 'epochs'"),
        ("trian.epochs=3", "override trian.epochs: .*Did you mean 'train'"),
        ("optimizer.lr=0,001", "override optimizer.lr: .*with a point"),
        ("epochs", "write KEY=VALUE"),
        ("model.layers.9=relu", "pick from 0 to 6"),
        ("model.layers.0.kernel=5", r"as in model\.layers\.0\.conv\.kernel"),
        ("train.epochs.x=5", "single value"),
        ("lr=0.1", r"as optimizer\.lr"),
        ("data.classes=[a", "--set data.classes"),
    ],
)
def test_a_bad_override_is_named(assignment, message):
    with pytest.raises(Error, match=message):
        read(TINY, assignment)


def test_an_override_reaches_into_a_layers_short_form():
    layers = read(
        TINY, "model.layers.0.conv.kernel=5", "model.layers.1.batchnorm.eps=1"
    ).model.layers
    assert (layers[0].filters, layers[0].kernel, layers[1].eps) == (4, 5, 1)
    assert read(TINY, "schedule=none").schedule.kind == "constant"


def test_python_values_mean_what_their_text_would(tmp_path):
    data = load_config("cnn4", {"data": {"name": "npz", "path": Path("d.npz"), "classes": [0, 1]}})[
        0
    ].data
    assert (data.path, data.classes) == (str(tmp_path / "d.npz"), ["0", "1"])


def test_overrides_leave_the_callers_dict_alone():
    source = {"model": {"input": [2], "layers": [{"dense": {"units": 2}}]}}
    config = load_config(source, {"model.layers.0.dense.units": 5})[0]
    assert config.network.output_shape == (5,)
    assert source == {"model": {"input": [2], "layers": [{"dense": {"units": 2}}]}}


def test_a_path_is_relative_to_where_it_was_written(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/c.yaml").write_text(TINY)
    assert load_config("inner/c.yaml")[0].data.path == str(tmp_path / "inner/tiny.npz")
    typed = load_config("inner/c.yaml", parse(["data.path=my #2: [a].npz"]))[0]
    assert typed.data.path == str(tmp_path / "my #2: [a].npz")


def test_a_missing_config_suggests_a_shipped_one():
    with pytest.raises(Error, match="Did you mean 'vgg16'"):
        load_config("configs/vgg-16.yaml")
