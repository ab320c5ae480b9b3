"""The docs' examples run and learn, their links lead somewhere, and the reference is complete."""

import doctest
import re
import shlex
import sys
import types
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cnnlab.api.model import core_of
from cnnlab.api.trainer import Trainer
from cnnlab.backends.augmentation import Augment
from cnnlab.cli.arguments import VERBS, parser
from cnnlab.cli.main import main
from cnnlab.config import Config, load_config
from cnnlab.config.schema import ModelSection, Training
from cnnlab.data.sources import DataSource
from cnnlab.data.views import Views
from cnnlab.layers import Layer
from cnnlab.losses import Loss
from cnnlab.model.evaluation import examine
from cnnlab.optim import Group, Optimizer
from cnnlab.optim.schedules import Schedule
from cnnlab.training.loop import Loop

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# A block that is marked quote="FILE" cannot run by itself. test_course.py compares it with FILE.
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)

# For each task, a score that no constant answer comes near, however unequal the classes.
LEARNED = {
    "classes": ("balanced_accuracy", 0.75),
    "tags": ("auc", 0.75),
    "masks": ("mean_iou", 0.6),
    "values": ("r2", 0.5),
}


def text(page):
    return PAGES[page].read_text(encoding="utf-8")


def run_command(line):
    """Runs a cnnlab command if it is a quick one. The long ones have their arguments checked."""
    line = line.replace("python -m cnnlab.", "cnnlab ").replace("python -m cnnlab", "cnnlab")
    words = shlex.split(line.partition(" > ")[0], comments=True)
    if words[:1] != ["cnnlab"]:
        return
    arguments = parser().parse_args(words[1:])
    if "runs/try" in line or arguments.verb in ("summary", "configs", "schema", "gradcheck"):
        assert main(words[1:]) == 0, line
    elif arguments.verb == "train" and arguments.config:
        assert main([*words[1:], "--print-config"]) == 0, line


@pytest.fixture
def trained(monkeypatch):
    """Each model that a command, `fit` or `step` has trained, with its latest training samples."""
    samples = {}
    run = Loop.run
    step = Trainer.step

    def watched_run(loop, train, *others):
        samples[loop.core] = train
        run(loop, train, *others)

    def watched_step(trainer, x, y, **options):
        core = core_of(trainer.model)
        samples[core] = core.checked_samples(x, y)
        return step(trainer, x, y, **options)

    monkeypatch.setattr(Loop, "run", watched_run)
    monkeypatch.setattr(Trainer, "step", watched_step)
    return samples


def shortfall(core, samples):
    """How far the model's score on those samples falls short of showing that it has learned."""
    name, least = LEARNED[core.task.name]
    return least - examine(core, samples, only_scores=True).scores[name]


@pytest.mark.parametrize("page", PAGES)
def test_examples(page, monkeypatch, trained):
    for family in Layer, Loss, Optimizer:
        monkeypatch.setattr(family, "kinds", dict(family.kinds))
    monkeypatch.setattr(sys, "path", list(sys.path))
    Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype="u1")).save(
        "photo.png"
    )
    names = types.ModuleType("example").__dict__
    for language, title, code in BLOCK.findall(text(page)):
        if title:
            Path(title).write_text(code, encoding="utf-8")
        elif language == "python":
            exec(code, names)
        elif language == "pycon":
            test = doctest.DocTestParser().get_doctest(code, names, page, page, 0)
            assert not doctest.DocTestRunner().run(test, clear_globs=False).failed
            names = test.globs
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                run_command(line)
        elif language == "yaml":
            model = "" if "model:" in code else "model: {input: [32, 32, 3], layers: [flatten]}"
            Path("example.yaml").write_text(code + model, encoding="utf-8")
            load_config("example.yaml")
        # A model may fail beside one that learns. If all fail, the example must say so.
        least = min((shortfall(*pair) for pair in trained.items()), default=0)
        assert (least > 0) == ("# meant to fail" in code), f"it falls short by {least}:\n{code}"
        trained.clear()


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", BLOCK.sub("", text(page))):
        name, _, anchor = target.partition("#")
        file = PAGES[page].parent / name if name else PAGES[page]
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES)
def test_the_source_files_that_a_page_names_exist(page):
    folders = "cnnlab", "kernels", "scripts", "tests"
    files = [file.as_posix() for folder in folders for file in (ROOT / folder).rglob("*.*")]
    for name in re.findall(r"`(?:\.\./)?([\w/]+\.(?:py|cu|cuh|cc|cpp|h))`", text(page)):
        assert f'title="{name}"' in text(page) or any(f.endswith(f"/{name}") for f in files), name


def test_the_pages_that_the_source_names_exist():
    for pattern in "cnnlab/**/*.py", "kernels/**/*.*", "configs/*.yaml", "scripts/**/*.py":
        for file in ROOT.glob(pattern):
            assert set(re.findall(r"docs/([\w-]+\.md)", file.read_text("utf-8"))) <= set(PAGES), (
                file
            )


def keys_of(sections):
    return {field.name for section in sections for field in fields(section)}


def unnamed(names, page):
    return sorted(name for name in names if not re.search(rf"([`.]|## ){name}\b", page))


def test_the_reference_names_every_option_kind_verb_and_page():
    families = [family.kinds for family in (Layer, Loss, Optimizer, Schedule)]
    kinds = {
        kind: cls
        for family in families
        for kind, cls in family.items()
        if not kind.startswith("own.")
    }
    sections = [Config, ModelSection, DataSource, Augment, Training, Group, Views, *kinds.values()]
    shared = {*kinds, *keys_of(sections)} - {"fit", "white_level"}
    assert unnamed(shared, text("config.md")) == []
    own = {*DataSource.kinds, *keys_of(DataSource.kinds.values())} - shared
    assert unnamed(own, text("data.md") + text("masks.md")) == []
    assert [verb for verb in VERBS if f"`{verb}" not in text("runs.md")] == []
    assert {"README.md", *re.findall(r"\(docs/([\w-]+\.md)", text("README.md"))} == set(PAGES)
