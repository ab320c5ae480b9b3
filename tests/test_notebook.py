"""docs/notebooks/gpu.ipynb runs in a real kernel, on a stand-in for the T4 of a free notebook."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from tests.simulation.stand_in import ROOT, child

SMALL = """
TRAINING_FLAGS = "--epochs 1 --set data.limit=16 --set train.batch_size=4"
PARTS_TO_CHECK = "kernels --output check"
"""


def run_notebook():
    """What each cell showed, by its id. Those that download are left out."""
    notebook = nbformat.read(ROOT / "docs/notebooks/gpu.ipynb", as_version=4)
    nbformat.validate(notebook)
    next(cell for cell in notebook.cells if cell.id == "settings").source += SMALL
    client = NotebookClient(notebook, timeout=600, skip_cells_with_tag="download")
    client.execute(env=child.environment("t4"))
    return {
        cell.id: "".join(one.get("text") or one.data["text/html"] for one in cell.outputs)
        for cell in notebook.cells
        if cell.cell_type == "code"
    }


def test_from_a_clone_to_a_trained_network_and_the_check(real_cifar10, monkeypatch):
    monkeypatch.setenv("CNNLAB_DATA", str(real_cifar10))
    Path("cnnlab-clone").symlink_to(ROOT)
    shown = run_notebook()
    assert "cuda in fp16 (Stand-in for a T4)" in shown["train"] and "saved in" in shown["train"]
    assert shown["report"].startswith('<iframe srcdoc="&lt;!DOCTYPE html')
    block = shown["check"].split("```")
    assert "kernels ok cuda in fp16" in " ".join(block[1].split()) and not block[2].strip()


def test_it_asks_for_the_repository():
    with pytest.raises(CellExecutionError, match="Fill in REPOSITORY"):
        run_notebook()
