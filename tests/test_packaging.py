"""The sdist holds the tests and all they read. The wheel built from it holds the product."""

import email
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from cnnlab.backends.cpu.build import instruction_sets, library_file, suffix

ROOT = Path(__file__).parent.parent
FOLDERS = {"cnnlab": "cnnlab", "configs": "cnnlab/configs", "kernels": "cnnlab/kernels"}
FILES = [
    "setup.cfg",
    "setup.py",
    "pyproject.toml",
    "README.md",
    "CHANGELOG.md",
    "MANIFEST.in",
    ".gitattributes",
]
BUILT = "cnnlab/backends/cpu/built"


def files_in(folder):
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}


def build(kind, source, output):
    program = f"from setuptools import build_meta; build_meta.build_{kind}({str(output)!r})"
    subprocess.run([sys.executable, "-c", program], cwd=source, check=True, capture_output=True)
    return next(output.iterdir())


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    """The unpacked sdist, and the names of the files that it was built from."""
    folder = tmp_path_factory.mktemp("sdist")
    source = folder / "source"
    ignored = shutil.ignore_patterns("__py*", ".*", "built")
    for name in [*FOLDERS, "docs", "scripts", "tests"]:
        shutil.copytree(ROOT / name, source / name, ignore=ignored)
    for name in FILES:
        shutil.copy(ROOT / name, source)
    names = files_in(source)
    (source / BUILT).mkdir()
    (source / BUILT / "avx2-0123456789ab.so").touch()
    with tarfile.open(build("sdist", source, folder / "dist")) as archive:
        archive.extractall(folder / "unpacked", filter="data")
    return next((folder / "unpacked").iterdir()), names


def test_the_sdist_has_every_file_and_its_tests_run(sdist):
    folder, names = sdist
    assert names - files_in(folder) == set()
    assert not (folder / BUILT).exists()
    assert os.access(folder / "scripts/test", os.X_OK)
    some = [sys.executable, "-m", "pytest", "tests/test_docs.py", "-k", "links and README"]
    subprocess.run(some, cwd=folder, env=os.environ | {"PYTHONPATH": str(folder)}, check=True)


def test_the_description_has_no_link_that_only_a_clone_can_follow(sdist):
    metadata = email.message_from_string((sdist[0] / "PKG-INFO").read_text(encoding="utf-8"))
    assert "cnnlab train" in metadata.get_payload()
    assert not re.search(r'(\]\(|src="|href=")(?!https://)', metadata.get_payload())
    oldest = metadata["Requires-Python"].lstrip(">=")
    assert f"Programming Language :: Python :: {oldest}" in metadata.get_all("Classifier")


def test_the_wheel(tmp_path, sdist, monkeypatch):
    monkeypatch.delenv("CNNLAB_KERNELS", raising=False)
    source, names = sdist
    parts = [name.partition("/") for name in names]
    expected = {f"{FOLDERS[top]}/{rest}" for top, _, rest in parts if top in FOLDERS}
    for name in instruction_sets():
        library = library_file(Path(BUILT), name, source / "kernels/cpu", suffix())
        expected.add(library.as_posix())
    file = build("wheel", source, tmp_path / "dist")
    assert re.search(r"-py3-none-(?!any)\w+\.whl$", file.name)
    with zipfile.ZipFile(file) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall("installed")

    def run(*arguments):
        installed = os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
        return subprocess.check_output([sys.executable, *arguments], env=installed, text=True)

    found = run("-c", "from cnnlab.support import files; print(files.shipped_folder('kernels'))")
    assert Path(found.strip()) == tmp_path / "installed/cnnlab/kernels"
    found = run("-c", "from cnnlab.backends.cpu import library; print(library.load().functions)")
    assert "installed" in found
    short = ["--epochs", "1", "--set", "data.limit=64"]
    assert "accuracy" in run("-m", "cnnlab.train", "--config", "shapes", *short)
