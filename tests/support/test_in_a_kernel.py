"""What a notebook shows and saves. One real kernel runs all the cells."""

import os
import re
from base64 import b64decode
from pathlib import Path
from xml.etree import ElementTree

import nbformat
import pytest
from nbclient import NotebookClient
from PIL import Image

from tests.formats.loopback_hub import COMMIT, hub_serving
from tests.running import tinted

CELLS = {
    "start": """
import hashlib, logging.handlers, os, signal
import cnnlab
from cnnlab import Model, Trainer, layers as L
from cnnlab.data import download
from cnnlab.formats import hub
from cnnlab.run import running
from cnnlab.support import log, notebook

notebook.PATIENCE_SECONDS = 0
running._write_report = lambda record: None
x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
xor = lambda: Trainer(Model([L.Dense(4), L.Tanh(), L.Dense(2)], [2]), "adam")
config = {"data": {"name": "folder", "path": "photos", "validation": 0.2}, "train": {"epochs": 3}}
config["model"] = {"input": [6, 6, 3], "layers": ["flatten", {"dense": 3}]}
""",
    "epochs": "trainer = xor()\ntrainer.fit(x, y, 300)",
    "again": "for _ in range(5): trainer.fit(x, y)",
    "handler": """
records = logging.handlers.BufferingHandler(99)
logging.getLogger("cnnlab").addHandler(records)
xor().fit(x, y, 7)
len(records.buffer)
""",
    "run": "cnnlab.fit(config, output='run')",
    "interrupted": "stop = lambda *_: signal.raise_signal(signal.SIGINT)\n"
    "cnnlab.fit(config, output='cut', quiet=True, callbacks=[stop])",
    "download": "download.fetch('model.safetensors', hashlib.sha256(b'1' * 99).hexdigest(), "
    f"[os.environ['HF_ENDPOINT'] + '/a/b/resolve/{COMMIT}']);",
    "hub": "hub.fetch('hf:a/b');",
    "said": "log.tell_notes(['<b>fine</b>']); log.warn('warning: not fine')",
    "error": "Model([L.Conv(8), L.Dense(4)], (8, 8, 3))",
    "slip": """class Mine(L.Layer, kind="mine"):
    def forward(self, x, ctx):
        return x
    def backward(self, dy, ctx):
        return dy * ctx.restore(self)[0]
cnnlab.gradcheck(Mine(), (3,))""",
    "other": "Mine.forward = lambda self, x, ctx: 1 / 0\ncnnlab.gradcheck(Mine(), (3,))",
    "verbose": "%xmode Verbose\nModel([L.Conv(8), L.Dense(4)], (8, 8, 3))",
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    for index, (image, label) in enumerate(zip(*tinted(30), strict=True)):
        (folder / f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"photos/{label}/{index}.png")
    cells = [nbformat.v4.new_code_cell(source) for source in CELLS.values()]
    client = NotebookClient(nbformat.v4.new_notebook(cells=cells), allow_errors=True)
    with hub_serving({"model.safetensors": b"1" * 99, "config.json": b"{}"}) as environment:
        environment.pop("CNNLAB_MIRROR", None)
        environment |= {"CNNLAB_OFFLINE": "0", "CNNLAB_DATA": str(folder / "data")}
        paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        environment["HF_HOME"] = str(folder / "hub")
        client.execute(cwd=str(folder), env=environment)
    return {name: cell.outputs for name, cell in zip(CELLS, client.nb.cells, strict=True)}


def shown(outputs):
    return [one.data["text/plain"] for one in outputs if "data" in one]


def traceback_of(outputs):
    return re.sub("\x1b.*?m", "", "\n".join(outputs[-1].traceback))


@pytest.mark.parametrize("name", ["start", "epochs", "again", "run", "download", "hub"])
def test_nothing_healthy_is_red(outputs, name):
    for one in outputs[name]:
        assert one.output_type != "error" and one.get("name") != "stderr", one


def test_a_note_is_not_red_but_a_warning_is(outputs):
    said = {one.name: one.text for one in outputs["said"]}
    assert said == {"stdout": "note: <b>fine</b>\n", "stderr": "warning: not fine\n"}


def test_many_epochs_leave_one_line_a_curve_and_a_short_table(outputs):
    display, history = outputs["epochs"]
    assert re.fullmatch("epoch 300/300: loss .*", display.data["text/plain"])
    svg = ElementTree.fromstring(b64decode(re.search('base64,(.*)"', display.data["text/html"])[1]))
    points = svg.find("{*}polyline").get("points").split()
    assert points[0] == "50.0,10.0" and points[-1].startswith("350.0,")  # the first is the highest
    assert len(history.data["text/plain"].splitlines()) == 12
    assert history.data["text/html"].count("<tr>") == 12


def test_a_loop_of_fits_shares_one_display_in_its_own_cell(outputs):
    (line,) = shown(outputs["again"])
    assert line.startswith("epoch 305/305")


def test_a_programs_own_handler_still_gets_every_line(outputs):
    assert shown(outputs["handler"])[-1] == "7"


def test_a_run_and_its_bars_end_as_a_line_each(outputs):
    *bars, last, run = shown(outputs["run"])
    assert bars and all(re.fullmatch(r"decoding: 30 images in .* s", bar) for bar in bars)
    assert last.startswith("epoch 3/3")
    assert re.fullmatch(r"<Run of 3 epochs in run: validation loss .*; no test split>", run)
    assert shown(outputs["download"])[0].startswith("downloading: 0 MB in")


def test_an_error_is_the_users_lines_and_the_message(outputs):
    place, line, message = traceback_of(outputs["error"]).splitlines()
    assert re.fullmatch(r"Cell In\[\d+\], line 1", place) and line.strip() == CELLS["error"]
    assert "Put flatten" in message
    slip = traceback_of(outputs["slip"])
    assert "in backward\n    return dy * ctx.restore(self)[0]" in slip and slip.count("\n") == 4
    stop = traceback_of(outputs["interrupted"])
    assert stop.count("\n") == 2 and "output='cut' and resume=True" in stop


@pytest.mark.parametrize("name", ["other", "verbose"])
def test_other_exceptions_and_the_verbose_mode_show_every_frame(outputs, name):
    assert "chain.py" in traceback_of(outputs[name])
