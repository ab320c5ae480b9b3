"""The tuner, on an emulator whose clock gives planted timings (planted.py)."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest

import cnnlab
from cnnlab.backends import cuda
from cnnlab.backends.cuda.conv import tuning
from cnnlab.backends.cuda.conv.problem import DIRECTIONS, Problem
from cnnlab.backends.cuda.runtime.verification import KernelMismatch
from cnnlab.formats import model_file
from tests.backends.cuda.conv import planted
from tests.backends.cuda.conv.reference import random_trial
from tests.backends.cuda.conv.test_tensor_cores import window
from tests.devices import open_backend
from tests.running import assert_same_bits
from tests.simulation.emulator import EmulatedDevice


class Card(EmulatedDevice):
    timed = 0

    def seconds(self, graph):
        self.timed += 1
        return super().seconds(graph)


@pytest.fixture
def train(monkeypatch, tmp_path):
    """train(tune, the planted winner) → (weights, {direction: plan}, how often it timed)"""
    planted.hurry(monkeypatch.setattr)
    config = planted.write()

    def train(tune, *winner, device=None, folder=None, **settings):
        device = device or Card(capability=(7, 5))
        planted.plant(device, *winner or ["none"])
        monkeypatch.setattr(cuda, "open_gpu", partial(cuda.CudaBackend, device))
        settings = {f"train.{key}": value for key, value in settings.items()} | {"tune": tune}
        run = cnnlab.fit(config, settings, folder, resume=bool(folder))
        plans = model_file.read(run.folder / "last.safetensors").training["plans"]
        return run.model.state_dict(), {k.split()[1]: v for k, v in plans.items()}, device.timed

    return train


def cache():
    (file,) = Path(os.environ["CNNLAB_PLANS"]).iterdir()
    return file


def test_it_picks_the_winner_and_then_uses_its_cache(train, capsys):
    weights, plans, timed = train(True, "128x128", 2)
    assert plans == {"forward": "128x128 /2", "dw": "128x128 /2"} and timed > 0
    assert "tuning: timing the plans of 2 products" in capsys.readouterr().err
    again, same_plans, timed = train(True, "64x64")
    assert (same_plans, timed) == (plans, 0) and "tuning" not in capsys.readouterr().err
    assert_same_bits(again, weights)


def test_without_a_clear_winner_the_rule_stands(train):
    assert_same_bits(train(True)[0], train(False)[0])


def test_a_wrong_kernel_cannot_win(train):
    class OneWrongTile(Card):
        def compile(self, source, names):
            if "mma_dw" in names and "TILE_ROWS 128\n#define TILE_COLUMNS 128" in source:
                source = source.replace("pair[0], pair[1]", "pair[1], pair[0]")
            return super().compile(source, names)

    with pytest.warns(KernelMismatch, match="dw 128x128"):
        _, plans, _ = train(
            True, "128x128", device=OneWrongTile(capability=(7, 5), safety_net=True)
        )
    assert plans["forward"].startswith("128x128") and not plans["dw"].startswith("128x128")


def test_auto_times_only_a_long_run_and_never_changes_a_bit(train, monkeypatch):
    by_rule, plans, timed = train(False, "128x128")
    assert (plans, timed) == ({}, 0)
    assert train("auto", "128x128")[1:] == ({}, 0)
    with monkeypatch.context() as patch:
        patch.setattr(tuning, "LONG_RUN", 0)
        weights, plans, timed = train("auto", "128x128")
    assert plans["dw"].startswith("128x128") and timed > 0
    assert_same_bits(weights, by_rule)
    assert train("auto", "64x64")[1:] == (plans, 0)  # even a short run takes what is cached


def test_auto_takes_no_cached_plan_that_would_change_the_bits(train):
    by_rule = train(False)[0]
    fastest = train(True, "128x128", 2)[0]
    assert any((fastest[name] != by_rule[name]).any() for name in by_rule)
    cache().write_text(
        json.dumps({f"{k} auto": v for k, v in json.loads(cache().read_text()).items()})
    )
    assert_same_bits(train("auto")[0], by_rule)


def test_a_resumed_run_keeps_its_plans_and_its_bits(train):
    whole, plans, _ = train(True, "128x128", 2)
    train(True, folder="parts", epochs=1)
    shutil.rmtree(cache().parent)
    resumed, same_plans, timed = train(True, "64x64", 1, folder="parts")
    assert (same_plans, timed) == (plans, 0)
    assert_same_bits(resumed, whole)
    train(False, folder="parts", epochs=3)  # `tune` may change on resuming


@pytest.mark.parametrize(
    "damage", ["", "{", "[1]", "null", "[" * 10**5, "stale", "odd"], ids=lambda t: t[:5]
)
def test_a_damaged_or_stale_cache_costs_only_time(train, damage):
    _, plans, _ = train(True, "128x128", 2, epochs=1)
    kept = json.loads(cache().read_text())
    others = {"stale": dict.fromkeys(kept, "512x512 /3"), "odd": {key: [{}] for key in kept}}
    cache().write_text(json.dumps(others[damage]) if damage in others else damage)
    _, again, timed = train(True, "128x128", 2, epochs=1)
    assert again == plans and timed > 0 and json.loads(cache().read_text()) == kept


def test_a_cache_that_cannot_be_written_costs_only_time(train, capsys):
    Path(os.environ["CNNLAB_PLANS"]).write_text("a file is in the way")
    assert train(True, "128x128", 2, epochs=1)[1]["dw"] == "128x128 /2"
    assert "cannot be kept" in capsys.readouterr().err


def test_another_card_has_a_cache_of_its_own(train):
    train(True, "128x128", 2, epochs=1)
    other = Card(capability=(7, 5))
    other.name = "another"
    assert train(True, "64x64", device=other, epochs=1)[1]["dw"].startswith("64x64")


@pytest.mark.parametrize(("epochs", "is_timed"), [(2, False), (3, True)])
def test_a_run_is_judged_by_its_multiply_adds(train, monkeypatch, epochs, is_timed):
    an_epoch = 32 * 3 * (3 * 3 * 8) * (3 * 3 * 24)  # samples, directions, outputs, taps
    peak = 4 * 512 * 1.7e9  # four multiprocessors of a T4
    monkeypatch.setattr(tuning, "LONG_RUN", 2.5 * an_epoch / peak)
    assert (train("auto", epochs=epochs)[2] > 0) == is_timed


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("device", ["emulator", "gpu"])
def test_plans_that_add_in_the_same_order_give_the_same_bits(device, precision, direction):
    gpu, compared = open_backend(device, precision), 0
    for g in window(2, 40, 24, 3, samples=70), window(9, 16, 72, 3, 2, samples=12):
        problem = Problem(direction, g, sums=direction == "forward" or g.stride_h > 1)
        problem = problem._replace(sums=problem.sums and direction != "dx")
        trial = random_trial(gpu.gpu, g)._replace(has_db=problem.sums)
        rule, *others = gpu.tuner.candidates(problem, same_bits=True)
        expected = trial.run(gpu.tuner.kernels, direction, rule)
        for plan in others:
            found, compared = trial.run(gpu.tuner.kernels, direction, plan), compared + 1
            assert [a.tobytes() for a in found] == [a.tobytes() for a in expected], plan.name
    assert compared > 0 or direction == "forward"  # its statistics may leave only the rule's plan


@pytest.mark.parametrize("device", ["gpu"])
def test_with_the_cards_own_clock(device, monkeypatch):
    open_backend(device)
    planted.hurry(monkeypatch.setattr)
    monkeypatch.setattr(tuning, "LONG_RUN", 0)
    tuned, by_rule = (cnnlab.fit(planted.write(), {"tune": tune}) for tune in ("auto", False))
    assert_same_bits(tuned.model.state_dict(), by_rule.model.state_dict())
    assert len(json.loads(cache().read_text())) == 2
