"""Where an error prints a command or some code, a test takes it from the message and follows it.

Others are followed where their errors are tested:
- advice to install something, with the real pip, in scripts/follow_advice.py;
- a download by hand, in data/test_cifar.py, and the hub's cache, in weights/test_hub.py;
- converting a checkpoint, and stating a normalisation, in interop/test_import.py;
- the command that resumes, in training/test_interruption.py;
- CNNLAB_MPI=0, in training/test_cluster.py;
- changes to a layer of one's own, in backends/cuda/ops/test_own_layer_advice.py.
"""

import ast
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import cnnlab
from cnnlab import layers as L
from tests.running import command, tinted, write_tiny

TRAIN = "train --config tiny.yaml --epochs 1"
SUMMARY = "summary --config tiny.yaml"
FOLDER = f"{TRAIN} --set data.name=folder --set data.path=photos"


@pytest.fixture(autouse=True)
def _tiny(tmp_path):
    write_tiny(tmp_path)


@pytest.fixture
def works(capsys):
    """Runs a command line that must succeed, and gives its output."""

    def run(line):
        outcome = command(capsys, *shlex.split(line))
        assert outcome.status == 0, outcome.err
        return outcome.out

    return run


@pytest.fixture
def advice(capsys):
    """Runs a command line that must fail, and gives the group of `pattern` in its error."""

    def run(line, pattern):
        outcome = command(capsys, *shlex.split(line))
        assert outcome.status != 0
        return found(pattern, outcome.err)

    return run


def found(pattern, text):
    match = re.search(pattern, text)
    assert match, text
    return match[1]


def raised(function, pattern):
    with pytest.raises(cnnlab.Error) as caught:
        function()
    return found(pattern, str(caught.value))


def write_photos():
    for number, (image, label) in enumerate(zip(*tinted(18), strict=True)):
        folder = Path("photos", "abc"[label])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")


def small_model():
    return cnnlab.Model([L.Flatten(), L.Dense(3)], (6, 6, 3), backend="numpy")


# ---- Flags that are missing ----


def test_a_config_is_missing(works, advice):
    works("summary " + advice("summary", r"Try (--config \w+)"))
    assert "shapes" in works(advice("summary", r"`cnnlab (configs)`"))


def test_an_output_is_missing(works, advice):
    small_model().save("ours.safetensors")
    Image.fromarray(tinted(1)[0][0]).save("photo.png")
    works(f"{TRAIN} --output run")
    for line in ("export ours.safetensors", "visualize run photo.png"):
        flag = advice(line, r"(--output \S+)\.\n")
        works(f"{line} {flag}")
        assert Path(flag.split()[1]).exists()


def test_the_import_of_weights(works, advice):
    weights = {"0.weight": np.ones((2, 3, 3, 3), "f4"), "0.bias": np.ones(2, "f4")}
    save_file(weights, "theirs.safetensors")

    def write_config(options):
        layers = f"[conv: {{filters: 2, stride: 2, {options}}}, global_avgpool]"
        data = "{name: folder, normalize: false}"
        Path("net.yaml").write_text(f"data: {data}\nmodel: {{input: [6, 6, 3], layers: {layers}}}")

    write_config("padding: same")
    line = "import --config net.yaml --weights theirs.safetensors"
    line += " " + advice(line, r"Try (--output \S+)\.\n")
    write_config(advice(line, r"most likely `(.+)`"))
    works(line)


def test_a_layer_of_ones_own(works, advice, monkeypatch):
    monkeypatch.setattr(L.Layer, "kinds", dict(L.Layer.kinds))
    monkeypatch.syspath_prepend(".")
    Path("same.py").write_text(
        "import dataclasses, cnnlab\n"
        "@dataclasses.dataclass\n"
        "class Same(cnnlab.layers.Layer, kind='same'):\n"
        "    def forward(self, x, ctx): return x\n"
        "    def backward(self, dy, ctx): return dy\n"
    )
    line = f"{SUMMARY} --set model.layers.2=same"
    works(f"{line} {advice(line, r'(--import) the file')} same.py")


# ---- Configs ----


def test_an_empty_config(works, advice):
    Path("mine.yaml").touch()
    text = works(advice("summary --config mine.yaml", r"`cnnlab (.+)`"))
    Path("mine.yaml").write_text(text, encoding="utf-8")
    works("summary --config mine.yaml")


def test_a_config_without_data(works, advice):
    model = "model: {input: [32, 32, 3], layers: [flatten, dense: 4]}\n"
    Path("mine.yaml").write_text(model)
    line = "train --config mine.yaml --epochs 1 --backend numpy"
    Path("mine.yaml").write_text(model + advice(line, r"Try (data: .+)\.\n"))
    works(f"{line} --set data.limit=16")


@pytest.mark.parametrize(
    ("mistake", "pattern", "remedy"),
    [
        ("epochs", r"as in (\S+)\.\n", "{}"),
        ("model.layers.0.filters=8", r"as in (\S+)\.\n", "{}=8"),
        ("test_augment=true", r"as in (.+)\.\n", "test_augment={}"),
        ("data.classes=a", r"Write (\[.+\])", "data.classes={}"),
        ("model.layers.0.conv.init=whitening", r"Set filters to (\d+)", None),
        ("model.layers.0.conv.init=whitening", r"or to (\d+)", None),
    ],
)
def test_an_override_that_is_wrong(works, advice, mistake, pattern, remedy):
    text = advice(f"{SUMMARY} --set {mistake}", pattern)
    settings = [remedy.format(text)] if remedy else [mistake, f"model.layers.0.conv.filters={text}"]
    works(SUMMARY + "".join(f" --set {shlex.quote(setting)}" for setting in settings))


def test_an_option_that_needs_another(works, advice):
    line = f"{SUMMARY} --set optimizer=sgd --set optimizer.nesterov=true"
    works(f"{line} --set optimizer.momentum=" + advice(line, r"such as (\S+)\.\n"))
    line = f"{SUMMARY} --set schedule=linear --set schedule.start=0.1"
    works(f"{line} --set schedule.{advice(line, r'so set (.+) too')}=0.1")


def test_a_precision_that_needs_a_gpu(works, advice):
    for pattern in (r"Use (\w+), or", r"Use \w+, or (\w+)"):
        works(f"{TRAIN} --precision " + advice(f"{TRAIN} --precision bf16", pattern))


# ---- Data ----


def test_a_data_set_without_a_path(works, advice):
    line = f"{TRAIN} --set data=npz"
    works(f"{line} {advice(line, r'pass (--set .+=)PATH')}tiny.npz")


def test_an_npz_with_other_names(works, advice):
    np.savez("tiny.npz", *tinted(12))
    code = advice(TRAIN, r"Save it with (.+)\.\n")
    x, y = tinted(12)
    code = re.sub(r"([xy])(_\w+)=\.\.\.", r"\1\2=\1", code)
    exec(code, {"np": np, "path": "tiny.npz", "x": x, "y": y})
    works(TRAIN)


@pytest.mark.parametrize(("key", "pattern"), [("x", r"with (\S+) or"), ("y", r"names, (\S+)\.\n")])
def test_an_npz_of_python_objects(works, advice, tmp_path, key, pattern):
    x, y = tinted(12)
    values = {"x": (x / 255).astype(object), "y": np.array(["a", "b", "c"], object)[y]}[key]

    def save(values):
        arrays = {"x": x, "y": y, key: values}
        np.savez("tiny.npz", **{f"{k}_{s}": arrays[k] for k in "xy" for s in ("train", "test")})

    save(values)
    save(eval("values" + advice(TRAIN, pattern)))
    works(TRAIN)


def test_an_unreadable_image(works, advice):
    write_photos()
    Path("photos/a/bad.png").write_text("not a picture")
    works(f"{FOLDER} " + advice(FOLDER, r"run with (--set \S+)\.\n"))


@pytest.mark.parametrize("data_folder", ["tiny.npz", "photos/a"], ids=["a file", "among images"])
def test_a_data_folder_that_cannot_be_used(works, advice, monkeypatch, data_folder):
    write_photos()
    monkeypatch.setenv("CNNLAB_DATA", data_folder)
    variable = advice(FOLDER, r"--data-dir or (\w+)")
    works(f"{FOLDER} {advice(FOLDER, r'with (--data-dir) or')} one")
    monkeypatch.setenv(variable, "another")
    works(FOLDER)
    assert Path("one").is_dir() and Path("another").is_dir()


# ---- Runs and models ----


def test_a_folder_that_holds_a_run(works, advice):
    works(f"{TRAIN} --output run")
    line = f"{TRAIN} --output run"
    works(f"{line} " + advice(line, r"that run with (--resume)"))
    changed = f"{line} --resume --set optimizer.lr=1"
    works("train " + advice(changed, r"give (--resume) RUN alone") + " run")
    works(f"{TRAIN} {advice(f'{TRAIN} --resume', r'give (--resume) RUN')} run")


def test_a_run_whose_best_model_is_gone(works, advice):
    # With no learning, the first epoch stays the best.
    settings = "--set data.validation=0.2 --set optimizer.lr=0 --set model.layers.1=relu"
    works(f"{TRAIN} {settings} --epochs 2 --output run")
    Path("run/best.safetensors").unlink()
    line = "train --resume run --epochs 3"
    shutil.copy(Path("run", advice(line, r"copy (\S+) to that name")), "run/best.safetensors")
    works(line)


def test_a_report_that_could_not_be_written(works, capsys, monkeypatch, reports):
    with monkeypatch.context() as patches:
        patches.setattr("cnnlab.report.page.write_report", lambda record: 1 / 0)
        said = command(capsys, *TRAIN.split(), "--output", "run").err
    monkeypatch.setattr("cnnlab.report.page._parts", lambda *_: [])  # drawing takes seconds
    works(found(r"To try again: python -m cnnlab (.+)", said))
    assert Path("run/report.html").exists()


def test_evaluating_a_model_that_has_no_data(works, advice):
    small_model().save("ours.safetensors")
    line = "evaluate ours.safetensors"
    line += f" {advice(line, r'Add (--set .+=)F')}tiny.npz"
    works(line)
    works(f"{line} " + advice(f"{line} --set test_augment.flip=true", r"of its own: (.+)\.\n"))


def test_evaluating_a_run_that_has_no_test_split(works, advice):
    write_photos()
    works(f"{FOLDER} --output run")
    shutil.copytree("photos", "more")
    words = advice("evaluate run", r"with (--set .+=)FOLDER")
    works("evaluate run " + advice(f"evaluate run {words}more", r"own with (--split \w+)"))
    Image.new("RGB", (6, 6)).save("more/a/new.png")
    works(f"evaluate run {words}more")


def test_going_on_from_a_model_of_other_classes(works, advice):
    write_photos()
    works(f"{FOLDER} --output run")
    line = f"{FOLDER} --set model.weights=run --set data.classes=[a,b] --set model.layers.6.dense=2"
    works(f"{line} --set {advice(line, r'set (model.+) to true')}=true")


def test_going_on_from_a_model_with_its_classes_in_another_order(works, advice):
    write_photos()
    works(f"{FOLDER} --output run --set data.classes=[c,a,b]")
    line = f"{FOLDER} --set model.weights=run --set data.classes=[b,c,a]"
    classes = advice(line, r"Set data.classes to (\[.+\])")
    works(f"{line} --set {shlex.quote(f'data.classes={classes}')} --output next")
    assert cnnlab.load("next", "numpy").classes == ["c", "a", "b"]


# ---- Python ----


def test_inputs_of_another_shape():
    model, batch = small_model(), tinted(2)[0]
    for x, pattern in (batch[0], r"pass (.+)\.$"), (batch.transpose(0, 3, 1, 2), r"use (.+)\.$"):
        mended = eval(raised(lambda x=x: model.predict(x), pattern), {"x": x})
        np.testing.assert_allclose(model.predict(mended)[0], model.predict(batch)[0], rtol=1e-5)


def test_overrides_that_are_no_dict():
    example = raised(lambda: cnnlab.fit("tiny.yaml", ["train.epochs=3"]), r"such as (\{.+?\})")
    assert cnnlab.fit("tiny.yaml", ast.literal_eval(example)).folder.is_dir()


def test_a_class_in_place_of_a_layer():
    def model(dense):
        return cnnlab.Model([dense], (2,), backend="numpy")

    call = raised(lambda: model(L.Dense), r"Call it: (.+)\.$")
    assert model(eval(call.replace("...", "3"), vars(L))).predict(np.ones((1, 2))).shape == (1, 3)
