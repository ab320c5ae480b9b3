"""The wheel holds all of the product, and works away from the clone."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = {"cnnlab": "cnnlab", "configs": "cnnlab/configs", "kernels": "cnnlab/kernels"}


def test_the_wheel(tmp_path):
    source, expected = tmp_path / "source", set()
    for folder, inside in FOLDERS.items():
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__py*", ".*")
        )
        files = (file for file in (source / folder).rglob("*") if file.is_file())
        expected |= {f"{inside}/{file.relative_to(source / folder).as_posix()}" for file in files}
    for file in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall("installed")

    def run(*arguments):
        installed = os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
        return subprocess.check_output([sys.executable, *arguments], env=installed, text=True)

    found = run("-c", "from cnnlab.support import resources; print(resources.folder('kernels'))")
    assert Path(found.strip()) == tmp_path / "installed/cnnlab/kernels"
    short = ["--epochs", "1", "--set", "data.limit=64"]
    assert "accuracy" in run("-m", "cnnlab.train", "--config", "shapes", *short)


@pytest.mark.skipif(not shutil.which("bash"), reason="the scripts need bash")
@pytest.mark.parametrize(
    ("nvidia_smi", "extra"),
    [
        ("echo '580.65.06, 9.0'; echo '580.65.06, 9.0'", "cuda13"),
        ("echo '590.1, 12.0'", "cuda13"),
        ("echo '550.54.15, 7.5'", "cuda12"),
        ("echo '580.65.06, 6.1'", "cuda12"),
        ("echo 'NVIDIA-SMI has failed'; return 9", ""),
    ],
)
def test_the_scripts_pick_the_extra_for_the_driver(nvidia_smi, extra):
    script = f'set -eu; nvidia-smi() {{ {nvidia_smi}; }}; source "$0"; cuda_extra'
    found = subprocess.check_output(
        ["bash", "-c", script, ROOT / "scripts/environment.sh"], text=True
    )
    assert found.strip() == extra
