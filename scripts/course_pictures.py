"""Draws the pictures of docs/course.md: python scripts/course_pictures.py [FOLDER]

It runs the page's own examples and draws their models, so a picture shows what a reader gets.
Every picture has a white ground of its own, which keeps it legible on a dark page.
"""

import doctest
import io
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

import cnnlab
from cnnlab import layers as L
from cnnlab.functional import convolve2d, correlate2d

DOCS = Path(__file__).parents[1] / "docs"
BLUE = "#0072b2"
ORANGE = "#d55e00"
GREEN = "#009e73"
Page = SimpleNamespace  # the variables that the page's examples leave behind


def run_examples() -> Page:
    text = (DOCS / "course.md").read_text(encoding="utf-8")
    names: dict[str, object] = {}
    for block in re.findall(r"^```pycon\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        for example in doctest.DocTestParser().get_examples(block):
            exec(example.source, names)
    return Page(**names)


def panels(rows: int, columns: int, width: float, height: float) -> tuple[Figure, np.ndarray]:
    figure = Figure((width, height), layout="constrained")
    return figure, figure.subplots(rows, columns)


def draw_boundary(axes: Axes, model: cnnlab.Model, points: np.ndarray, labels: np.ndarray) -> None:
    """The model's answer at every place, under the points that it trained on."""
    across, up = np.meshgrid(*[np.linspace(-3, 3, 200)] * 2)
    answers = model.predict(np.c_[across.ravel(), up.ravel()]).reshape(across.shape)
    axes.contourf(across, up, answers, [-1, 0.5, 2], colors=[BLUE, ORANGE], alpha=0.15)
    axes.contour(across, up, answers, [0.5], colors="black", linewidths=1.2)
    axes.scatter(*points[~labels].T, s=9, color=BLUE, marker="x", linewidths=0.9)
    axes.scatter(*points[labels].T, s=9, color=ORANGE, linewidths=0)
    axes.set(xlim=(-3, 3), ylim=(-3, 3), xticks=[], yticks=[], aspect="equal")


def draw_image(axes: Axes, image: np.ndarray, title: str, **style: object) -> None:
    axes.imshow(image, interpolation="nearest", **style)
    axes.set(xticks=[], yticks=[])
    axes.set_title(title, fontsize=10)


def draw_matrix(axes: Axes, values: np.ndarray, title: str, has_windows: bool = False) -> None:
    """The two windows are those of the outputs whose Δ is not 0."""
    margin = (3 - len(values)) / 2
    for (row, column), value in np.ndenumerate(values):
        axes.add_patch(Rectangle((column, row), 1, 1, fill=False, color="0.6"))
        axes.text(column + 0.5, row + 0.5, f"{value:g}", ha="center", va="center", size=13)
    for corner, colour in enumerate((BLUE, ORANGE) if has_windows else ()):
        side = len(values) - 1
        axes.add_patch(Rectangle((corner, corner), side, side, color=colour, alpha=0.25))
    limits = (-margin - 0.05, len(values) + margin + 0.05)
    axes.set(xlim=limits, ylim=limits[::-1], aspect="equal", title=title)
    axes.axis("off")


def boundary(page: Page) -> Figure:
    figure, pair = panels(1, 2, 6, 3.2)
    models = {"One neuron": page.neuron, "Four hidden neurons": page.network}
    for axes, (title, model) in zip(pair, models.items(), strict=True):
        draw_boundary(axes, model, page.points[:200], page.inside[:200])
        axes.set_title(title)
    return figure


def sigmoids(page: Page) -> Figure:
    figure, row = panels(1, 3, 7.5, 2.1)
    for axes, (count, wave) in zip(row, page.waves.items(), strict=True):
        target = np.sin(2 * page.x)
        error = np.sqrt(np.mean((wave - target) ** 2))
        axes.plot(page.x, target, color="0.75", linewidth=5)
        axes.plot(page.x, wave, color=BLUE)
        axes.set(ylim=(-1.3, 1.3), yticks=[-1, 0, 1])
        axes.set_title(f"{count} sigmoids: error {error:.1g}", fontsize=11)
    return figure


def vanishing(page: Page) -> Figure:
    figure, axes = panels(1, 1, 6, 2.9)
    numbers = range(1, 11)
    for label, colour, marker, after in (
        ("batch norm, sigmoid", GREEN, "^", [L.BatchNorm(), L.Sigmoid()]),
        ("ReLU", BLUE, "s", [L.ReLU()]),
        ("sigmoid", ORANGE, "o", [L.Sigmoid()]),
    ):
        health = page.classifier([L.Dense(16), *after] * 10).health(page.points, page.inside)
        norms = [health[f"dense{number}"].gradient_norm for number in numbers]
        axes.semilogy(numbers, norms, color=colour, marker=marker, label=label)
    axes.set(xlabel="dense layer", ylabel="norm of its gradient", xticks=numbers)
    axes.legend(frameon=False, loc="lower right")
    return figure


def overfitting(page: Page) -> Figure:
    figure, (left, middle, right) = panels(1, 3, 8.4, 3)
    for axes, rate, colour in ((left, 0, "black"), (middle, 0.5, GREEN)):
        name = "with dropout" if rate else "without dropout"
        draw_boundary(axes, page.wide[rate], page.points[:200], page.noisy[:200])
        axes.set_title(name.capitalize())
        history = page.curves[rate]
        right.plot(history["epoch"], history["validation_loss"], color=colour, label=name)
        right.plot(history["epoch"], history["loss"], color=colour, linestyle=":", linewidth=1)
    right.set(xlabel="epoch", ylim=(0, 2.1), title="Validation loss")
    right.plot([], color="0.4", linestyle=":", label="training losses")
    right.legend(frameon=False, loc="upper left")
    return figure


def sobel(page: Page) -> Figure:
    figure, row = panels(1, 3, 6, 2.2)
    grey = page.data.train.x[0].mean(axis=2)
    draw_image(row[0], grey, "Image", cmap="gray")
    filters = {"Sobel filter": page.sobel, "Its transpose": np.transpose(page.sobel)}
    for axes, (title, weights) in zip(row[1:], filters.items(), strict=True):
        edges = correlate2d(grey, weights, "valid")
        draw_image(axes, edges, title, cmap="RdBu_r", vmin=-abs(edges).max(), vmax=abs(edges).max())
    return figure


def backward(page: Page) -> Figure:
    figure, row = panels(1, 5, 8, 1.9)
    draw_matrix(row[0], page.grid, "$x$", has_windows=True)
    draw_matrix(row[1], np.array(page.w), "$w$")
    draw_matrix(row[2], page.delta, r"$\Delta$", has_windows=True)
    draw_matrix(row[3], correlate2d(page.grid, page.delta, "valid"), r"$\partial L/\partial w$")
    dx = convolve2d(page.delta, page.w, "full")
    draw_matrix(row[4], dx, r"$\partial L/\partial x$", has_windows=True)
    return figure


def network(page: Page) -> Figure:
    return page.cnn.draw()


def saliency(page: Page) -> Figure:
    figure, rows = panels(2, 4, 7.2, 4)
    fooled = page.cnn.predict(page.attacked).argmax(axis=1) != page.labels
    certainty = page.cnn.predict(page.images)
    for row, label in zip(rows, (1, 3), strict=True):  # the surest square and cross to be fooled
        index = [np.argmax(certainty[:, label] * fooled * (page.labels == label))]
        image = page.images[index]
        draw_image(row[0], image[0], f"Image: {answer(page, image)}")
        draw_image(row[1], page.cnn.saliency(image)[0], "Saliency", cmap="inferno")
        draw_image(row[2], page.cnn.gradcam(image, layer="relu3")[0], "Grad-CAM", cmap="inferno")
        attacked = page.attacked[index]
        draw_image(row[3], attacked[0], f"Attacked: {answer(page, attacked)}")
    return figure


def answer(page: Page, image: np.ndarray) -> str:
    (probabilities,) = page.cnn.predict(image)
    return f"{page.data.classes[probabilities.argmax()]} {probabilities.max():.0%}"


def save(figure: Figure, path: Path) -> None:
    """A palette makes the file several times smaller."""
    drawn = io.BytesIO()
    figure.savefig(drawn, format="png", dpi=110, facecolor="white", bbox_inches="tight")
    picture = Image.open(drawn).convert("RGB")
    picture.quantize(256, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


def main(folder: Path) -> None:
    page = run_examples()
    folder.mkdir(exist_ok=True)
    for draw in (boundary, sigmoids, vanishing, overfitting, sobel, backward, network, saliency):
        save(draw(page), folder / f"{draw.__name__}.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else DOCS / "pictures")
