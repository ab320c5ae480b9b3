"""Each reason for "no GPU", and its fix. Most come from the real CuPy, on a stand-in card."""

import json
import sys
from pathlib import Path

import pytest

from cnnlab.backends.cuda import NoGpu, diagnostics
from cnnlab.backends.cuda.runtime import installation
from tests.simulation.stand_in import child

PROBE = """
import json
from cnnlab.backends.cuda import NoGpu, open_gpu
try:
    print(json.dumps([open_gpu("mixed").precision, ""]))
except NoGpu as error:
    print(json.dumps([str(error), error.fix]))
"""


def probed(profile="t4", first="", **settings):
    """(the precision that `mixed` takes, ""), or (the reason, the fix)."""
    found, fix = json.loads(child.printed(profile, first + PROBE, **settings))
    assert "\n" not in found
    return found, fix


def changing_the_test_kernel(right, wrong):
    return f"""
from cnnlab.backends.cuda.runtime import source
text = source.text
assert {right!r} in text("probe")
source.text = lambda *what: text(*what).replace({right!r}, {wrong!r})
"""


@pytest.mark.parametrize(("profile", "precision"), [("t4", "fp16"), ("rtx4090", "bf16")])
def test_a_card_that_works(profile, precision):
    assert probed(profile) == (precision, "")


def test_a_driver_that_is_too_old():
    reason, fix = probed(driver="11.8")
    assert reason == "the NVIDIA driver is too old for this CuPy"
    assert "525 or later" in fix


def test_a_card_that_is_hidden(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    reason, fix = probed()
    assert reason == "the NVIDIA driver finds no device"
    assert "CUDA_VISIBLE_DEVICES" in fix


def test_a_card_that_another_process_has_to_itself():
    reason, fix = probed(taken=0)
    assert reason.startswith("CUDA does not start (cudaErrorDevicesUnavailable")
    assert "nvidia-smi" in fix


def test_a_kernel_that_does_not_compile():
    reason, fix = probed(first=changing_the_test_kernel("i * i", "i * undeclared"))
    assert reason == "CuPy cannot compile for the Stand-in for a T4 (sm_75)"
    assert 'pip install ".[cuda13]"' in fix and "undeclared" in fix


def test_a_kernel_that_does_not_run():
    reason, _ = probed(first=changing_the_test_kernel("[i]", "[i + 1000000]"))
    assert reason.startswith("a test kernel does not run on the Stand-in for a T4 (cudaErrorIll")


def test_a_kernel_that_is_wrong():
    reason, _ = probed(first=changing_the_test_kernel("i * i", "i + i"))
    assert reason == "a test kernel gives wrong answers on the Stand-in for a T4"


def test_a_cupy_that_is_broken():
    Path("cupy").mkdir()
    Path("cupy/__init__.py").write_text("raise OSError('a library is missing')")
    reason, fix = probed()
    assert reason == "CuPy cannot be imported"
    assert "pip uninstall -y cupy-cuda" in fix and fix.endswith("a library is missing")


# ---- What is installed. scripts/follow_advice.py tries the commands with the real pip. ----


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets up a driver, a card, and what pip lists. No file of CuPy's is there."""

    def set_up(cuda=13, capability=(7, 5), packages=()):
        monkeypatch.setattr(installation, "has_driver", lambda: bool(cuda))
        monkeypatch.setattr(installation, "newest_cuda", lambda: (cuda, 0))
        monkeypatch.setattr(installation, "card_capability", lambda: capability)
        for package in packages:
            name, _, version = package.partition("==")
            folder = tmp_path / f"{name.replace('-', '_')}-{version or 14}.dist-info"
            folder.mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version or 14}\n")
        monkeypatch.setattr(sys, "path", [str(tmp_path)])
        for name in ("cupy", "cnnlab.backends.cuda.runtime.cupy_device"):
            monkeypatch.delitem(sys.modules, name, raising=False)

    return set_up


def refusal():
    with pytest.raises(NoGpu) as caught:
        diagnostics._open_device()
    return str(caught.value), caught.value.fix


def commands(advice):
    return [line.strip() for line in advice.splitlines() if line.startswith("    ")]


@pytest.mark.parametrize(
    ("cuda", "capability", "extra"),
    [
        (13, (7, 5), "cuda13"),
        (14, (9, 0), "cuda13"),
        (12, (9, 0), "cuda12"),
        (13, (7, 0), "cuda12"),
    ],
)
def test_without_cupy_it_names_the_extra_for_this_machine(machine, cuda, capability, extra):
    machine(cuda, capability)
    reason, fix = refusal()
    assert (reason, commands(fix)) == ("CuPy is not installed", [f'pip install ".[{extra}]"'])


def test_with_neither_cupy_nor_a_driver_the_driver_comes_first(machine):
    machine(cuda=None)
    assert refusal()[1].startswith(installation.GET_A_DRIVER)


def test_no_driver_is_found_without_the_slow_import(machine):
    Path("cupy.py").write_text("raise SystemExit")
    machine(cuda=None)
    assert refusal() == ("no NVIDIA driver is installed", installation.GET_A_DRIVER)


@pytest.mark.parametrize("leaves_a_folder", [False, True])
def test_removing_one_of_two_cupys_is_recognised(machine, leaves_a_folder):
    if leaves_a_folder:
        Path("cupy/__pycache__").mkdir(parents=True)
    machine(packages=["cupy-cuda12x"])
    reason, fix = refusal()
    assert reason == "CuPy's files are gone, though pip lists cupy-cuda12x"
    assert commands(fix) == ["pip uninstall -y cupy-cuda12x", 'pip install ".[cuda13]"']


def test_going_back_to_cuda_12_removes_all_of_13(machine):
    of_13 = ["nvidia-cuda-nvrtc", "nvidia-nccl-cu13"]
    machine(13, (6, 0), ["cupy-cuda12x", "cupy_cuda13x", "nvidia-cuda-nvrtc-cu12", "cupyd", *of_13])
    assert commands(installation.advice()) == [
        f"pip uninstall -y cupy-cuda12x cupy-cuda13x {' '.join(of_13)}",
        'pip install ".[cuda12]"',
    ]


def test_nccl_is_replaced_whole(machine):
    machine(packages=["nvidia-nccl-cu13"])
    expected = ["pip uninstall -y nvidia-nccl-cu13", 'pip install ".[nccl12]"']
    assert commands(installation.nccl_advice(12)) == expected


@pytest.mark.parametrize(
    ("version", "command"),
    [("14.2.0", 'pip install "cuda-toolkit[cublas]==12.*"'), ("13.6.0", 'pip install ".[cuda12]"')],
)
def test_a_missing_library(machine, version, command):
    machine(12, packages=[f"cupy-cuda12x=={version}"])
    assert commands(installation.library_advice("cublas", 12))[-1] == command
