"""HTML from functions. Every string is escaped unless `tag` made it, so `<b>` can be a class."""

import base64
from collections.abc import Iterable, Sequence
from html import escape

from cnnlab.report.style import STYLE

# The browser itself then refuses any script, and anything from the network.
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Html(str):
    """Text that is markup already."""


def join(parts: Iterable[str]) -> Html:
    return Html("".join(part if isinstance(part, Html) else escape(part) for part in parts))


def tag(element: str, *children: str, **attributes: str) -> Html:
    """tag("p.note", "a < b") is <p class="note">a &lt; b</p>."""
    name, *classes = element.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    written = "".join(f' {key}="{escape(value)}"' for key, value in attributes.items())
    end = "" if name == "img" else f"</{name}>"
    return Html(f"<{name}{written}>{join(children)}{end}")


def section(title: str, explanation: str, *children: str) -> Html:
    return tag("section", tag("h2", title), tag("p.explanation", explanation), *children)


def name(text: str) -> Html:
    """A user's name for something. A long one is cut short on screen; its tooltip is whole."""
    return tag("bdi.name", text, title=text)


def image(png: bytes, description: str) -> Html:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return tag("img", src=source, alt=description)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], footer: Sequence[str] = ()) -> Html:
    """On a narrow screen it scrolls sideways by itself, and the page does not."""
    parts = [
        tag("thead", _row("th", header)),
        tag("tbody", *(_row("td", row) for row in rows)),
        tag("tfoot", _row("td", footer)) if footer else "",
    ]
    return tag("div.scroll", tag("table", *parts))


def _row(cell: str, texts: Sequence[str]) -> Html:
    return tag("tr", *(tag(cell, text) for text in texts))


def tiles(values: dict[str, str]) -> Html:
    """A few numbers in large type, each under its label."""
    pairs = (tag("div", tag("dt", label), tag("dd", value)) for label, value in values.items())
    return tag("dl.tiles", *pairs)


def document(title: str, parts: Iterable[Html]) -> str:
    body = "\n".join(parts)
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<link rel="icon" href="data:,">
{tag("title", title)}
<style>{STYLE}</style>
</head>
<body>
{body}
</body>
</html>
"""
