"""The drawing of a network, and the plot of its health."""

from pathlib import Path

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.patches import Circle

from cnnlab import Model
from cnnlab import layers as L
from cnnlab.config import load_config
from cnnlab.layers.network import Architecture, Network
from cnnlab.report.diagram import draw_network, fold

pytestmark = pytest.mark.filterwarnings("error")  # such as for a letter that the font lacks


def network_of(name):
    return load_config(name)[0].network


def test_resnet50_folds_into_its_four_stages():
    stages = [step for step in fold(network_of("resnet50")) if step.title == "residual"]
    assert [step.times for step in stages] == [3, 4, 6, 3]
    assert [step.shape[0] for step in stages] == [56, 28, 14, 7]


def test_a_unets_skips_start_before_its_pools():
    skips = [(step.skip.names, step.names) for step in fold(network_of("unet")) if step.skip]
    assert skips == [(["conv2"], ["concat2"]), (["conv1"], ["concat1"])]


def test_a_decoders_skips_join_maps_of_one_size():
    network = load_config("resnet50", {"model.decoder": "unet"})[0].network
    sides = [(step.skip.shape[0], step.shape[0]) for step in fold(network) if step.skip]
    assert sides == [(14, 14), (28, 28), (56, 56), (112, 112)]


def test_xors_network_has_every_neuron_and_every_weight():
    figure = Model([L.Dense(2), L.Sigmoid(), L.Dense(1), L.Sigmoid()], [2], "quadratic").draw()
    (axes,) = figure.axes
    assert (sum(isinstance(one, Circle) for one in axes.patches), len(axes.lines)) == (5, 6)
    assert figure._repr_png_().startswith(b"\x89PNG")
    figure.savefig("xor.pdf")
    assert Path("xor.pdf").read_bytes().startswith(b"%PDF")


LONG = [L.Dense(2 + number % 2, name=f"层{number}" + "g" * 50) for number in range(100)]


@pytest.mark.parametrize("name", ["cnn4", "unet", "resnet50", "mobilenetv3_small_100", None])
def test_no_text_is_cut_off_or_hides_another(name):
    figure = draw_network(network_of(name) if name else Network(Architecture([2], LONG)))
    renderer = FigureCanvasAgg(figure).get_renderer()
    boxes = [text.get_window_extent(renderer) for text in figure.axes[0].texts if text.get_text()]
    for index, box in enumerate(boxes):
        assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max)
        assert not box.count_overlaps(boxes[:index])


@pytest.mark.parametrize("init", ["auto", "zero", 1000.0])
def test_the_plot_of_health_has_its_numbers(init):
    model = Model([L.Repeat(14, [L.Dense(8, init=init), L.ReLU()])], [8], "mse", "numpy")
    x = np.random.default_rng(0).standard_normal((8, 8))
    health = model.health(x, x)
    figure = health.plot()
    assert figure._repr_png_().startswith(b"\x89PNG")
    outputs, dead, _ = figure.axes
    assert dead.patches[1].get_width() == health["relu1"].dead / 8
    if init != "zero":
        assert 10 ** outputs.lines[0].get_xdata()[0] == pytest.approx(health["dense1"].deviation)
