"""The two notebooks that teach run in a real kernel, at a small size."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from PIL import Image

import cnnlab
from tests.running import tinted

NOTEBOOKS = Path(__file__).parents[1] / "docs/notebooks"
SMALL = {
    "course": "IMAGES, EPOCHS = 40, 2",
    "finetune": "WEIGHTS, EPOCHS = 'base.safetensors', 2",
}


def write_photos_and_weights():
    for index, (image, label) in enumerate(zip(*tinted(30), strict=True)):
        Path(f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"photos/{label}/{index}.png")
    blocks = [{"residual": {"name": f"block{n}_1", "layers": [{"conv": 4}]}} for n in (1, 2, 3)]
    layers = [{"conv": 4}, *blocks, "global_avgpool", {"dense": {"units": 9, "name": "head"}}]
    cnnlab.Model(layers, (6, 6, 3)).save("base.safetensors")


@pytest.mark.parametrize(("name", "pictures"), [("course", 5), ("finetune", 2)])
def test_it_runs_with_a_live_bar_and_each_plot_once(name, pictures, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    next(cell for cell in notebook.cells if cell.id == "settings").source += f"\n{SMALL[name]}"
    write_photos_and_weights()
    NotebookClient(notebook, timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == pictures
    said = "".join(output.get("text", "") for output in outputs)
    assert "warning" not in said.lower() and all(one.get("name") != "stderr" for one in outputs)
    assert any("epoch 2/2:" in one.get("data", {}).get("text/plain", "") for one in outputs)
