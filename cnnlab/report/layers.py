"""The report's sections on the layers: their drawing, their sizes and their health."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from cnnlab.layers.base import Layer, walk
from cnnlab.layers.network import Network
from cnnlab.model import health, summary
from cnnlab.report import charts, diagram, pictures
from cnnlab.report.markup import Html, folded, image, name, section, tag

SHORT_TABLE = 24  # rows; a longer one starts folded
TALLEST_DRAWING = 13  # inches; so does a taller one
DEEPEST = 8  # of the indentations

Cells = Callable[[Layer], Sequence[str]]


def drawing(network: Network, figures: Path | None) -> Html:
    figure = diagram.draw_network(network)
    width, height = figure.get_size_inches()
    png = pictures.offer(figures, "network", charts.sharp_png(figure))
    picture = image(png, "the network, from its input to its output")
    body = _sideways(picture, width)
    explanation = "From the input to the output, as model.draw() gives it."
    is_tall = height > TALLEST_DRAWING
    return section("Network", explanation, folded("The drawing", body) if is_tall else body)


def architecture(network: Network) -> Html:
    counted = summary.Summary(network)
    rows = {row.name: row for row in counted.rows}

    def cells(own: summary.Row, parts: Sequence[summary.Row]) -> list[str]:
        sums = (sum(getattr(part, key) for part in parts) for key in summary.COUNTS)
        return ["×".join(map(str, own.output_shape)), *(f"{n:,}" if n else "" for n in sums)]

    def of_layer(layer: Layer) -> list[str]:
        return cells(rows[str(layer.name)], [rows[str(one.name)] for one in walk([layer])])

    first = _row("input", cells(counted.rows[0], counted.rows[:1]))
    total = _row("total", ["", *(f"{counted.total[key]:,}" for key in summary.COUNTS)])
    groups = [tag("tbody", first), *_groups(network, of_layer), tag("tfoot", total)]
    body = _table(summary.HEADER, groups)
    if len(network.layers) > SHORT_TABLE:
        body = folded(f"All {len(network.layers):,} layers and blocks", body)
    explanation = (
        "Shapes and counts for one sample. A layer that only reshapes values or applies a "
        "function to each is counted as holding none of its own."
    )
    if any(layer.inside() for layer in network.layers):
        explanation += " A block counts all that it holds. Click its name to open or close it."
    return section("Architecture", explanation, body)


def check_up(network: Network, found: health.Health, figures: Path | None) -> Html:
    figure = diagram.plot_health(found)
    png = pictures.offer(figures, "health", charts.sharp_png(figure))
    plot = image(png, "each layer's outputs, dead units and gradient norms")
    rows = {row.name: row for row in found.rows}
    numbers = _table(health.HEADER, _groups(network, lambda one: rows[str(one.name)].cells()[1:]))
    explanation = (
        f"What model.health() finds on {found.samples:,} samples. A dead unit gave 0 for all of "
        "them. Δ is the gradient that a layer hands back to the one before."
    )
    verdict = [tag("p.notice", note) for note in found.notes] or [tag("p", "Nothing looks wrong.")]
    body = _sideways(plot, figure.get_figwidth()), folded("Each layer's numbers", numbers)
    return section("Health", explanation, *verdict, *body)


def _sideways(picture: Html, inches: float) -> Html:
    """On a phone it scrolls, rather than shrink until its letters cannot be read."""
    return tag("div.scroll.drawing", picture, style=f"--width:{inches:.2f}in")


# ---- A table of layers, which folds by block ----


def _table(header: Sequence[str], groups: Iterable[Html]) -> Html:
    head = tag("thead", tag("tr", *(tag("th", text) for text in header)))
    return tag("div.scroll", tag("table.layers", head, *groups))


def _groups(network: Network, cells: Cells) -> Iterator[Html]:
    """The page has no script. Its CSS hides a block's rows while the first one's is closed."""
    state = {"open": ""} if len(list(walk(network.layers))) <= SHORT_TABLE else {}
    for layer in network.layers:
        label = _label(layer)
        if layer.inside():
            label = tag("details", tag("summary", label), **state)
        yield tag("tbody", _row(label, cells(layer)), *_contents(layer, cells, 1))


def _contents(block: Layer, cells: Cells, depth: int) -> Iterator[Html]:
    for layer in (one for branch in block.inside().values() for one in branch):
        label = tag("span", _label(layer), style=f"margin-left:{min(depth, DEEPEST)}em")
        yield _row(label, cells(layer))
        yield from _contents(layer, cells, depth + 1)


def _label(layer: Layer) -> Html:
    marks = []
    if any(map(summary.is_frozen, walk([layer]))):
        marks.append(tag("span.mark", "frozen" if summary.is_frozen(layer) else "partly frozen"))
    return tag("span.block" if layer.inside() else "span", name(str(layer.name)), *marks)


def _row(label: str, cells: Sequence[str]) -> Html:
    return tag("tr", tag("td", label), *(tag("td", text) for text in cells))
