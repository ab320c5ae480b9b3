"""HTML from functions. Every string is escaped unless `tag` made it, so `<b>` can be a class."""

import base64
import os
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from cnnlab.report.pictures import is_chart
from cnnlab.support.errors import InputError
from cnnlab.support.files import write_atomically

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


class Section(Html):
    heading: str


def section(title: str, explanation: str, *children: str) -> Section:
    parts = tag("h2", title), tag("p.explanation", explanation), *children
    made = Section(tag("section", *parts, id=_anchor(title)))
    made.heading = title
    return made


def _anchor(title: str) -> str:
    return title.lower().replace(" ", "-")


def link(title: str) -> Html:
    """To the section with that title."""
    return tag("a", title, href=f"#{_anchor(title)}")


def contents(parts: Iterable[Html]) -> Html:
    return tag("nav", *(link(part.heading) for part in parts if isinstance(part, Section)))


def folded(title: str, *children: str) -> Html:
    return tag("details", tag("summary", title), *children)


def name(text: str) -> Html:
    """A user's name for something. A long one is cut short on screen; its tooltip is whole."""
    return tag("bdi.name", text, title=text)


def image(png: bytes, description: str) -> Html:
    """In the dark, a chart's lightness is turned over. A photo stays as it is."""
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return tag("img.chart" if is_chart(png) else "img", src=source, alt=description)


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


def write_page(path: Path, title: str, parts: Iterable[Html]) -> None:
    body = "\n".join(parts)
    page = f"""<!DOCTYPE html>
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
    # A class named after a folder may hold bytes that are no letters at all.
    write_atomically(path, page.encode(errors="replace"))


# ---- Saving to a path that a user chose, where a file of their own may lie ----


def save_page(path: Path, subject: str, kind: str, parts: Iterable[Html]) -> None:
    """Its title ends in `kind`, by which a page of the same kind is known and may be replaced."""
    require_room(path, kind)
    write_page(path, subject + kind, parts)


def require_room(path: Path, kind: str) -> None:
    if not path.parent.is_dir():
        raise InputError(f"{path.parent}: there is no such folder. Make it first.")
    if os.path.lexists(path) and not _is_page(path, kind):
        raise InputError(
            f"{path}: is there already, and is not a {kind.strip(': ')}, so it is not replaced. "
            "Move it away, or choose another place."
        )


def _is_page(path: Path, kind: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f"{kind}</title>".encode() in file.read(2000)


# ---- How the report looks ----


INK = "#1c2430"
GREY = "#5b6675"
RULE = "#dfe3e9"
BLUE = "#1f63b5"
ORANGE = "#d9730d"
GREEN = "#1a7f55"

STYLE = f"""
:root {{ --ink: {INK}; --grey: {GREY}; --rule: {RULE}; --blue: {BLUE}; --orange: {ORANGE}; }}
"""
STYLE += """
:root { --paper: white; --panel: #f4f6f9; --warm: #fdf4e9; --best: #eaf2fc; }
@media screen and (prefers-color-scheme: dark) {
  :root {
    color-scheme: dark; --ink: #e2e6ec; --grey: #a3adba; --rule: #363b43; --blue: #7db3f5;
    --orange: #f0a04b; --paper: #171717; --panel: #23262b; --warm: #33281a; --best: #1c2838;
  }
  /* White becomes the paper's colour, and every hue stays. */
  .chart { filter: invert(.91) hue-rotate(180deg); }
}
* { box-sizing: border-box; print-color-adjust: exact; }
body {
  max-width: 62rem; margin: 0 auto; padding: 2rem 1rem 3rem;
  color: var(--ink); background: var(--paper);
  font: 16px/1.5 system-ui, "Segoe UI", Helvetica, Arial, sans-serif; overflow-wrap: break-word;
}
h1 { margin: 0; font-size: 2.1rem; line-height: 1.2; }
h2 { margin: 0; font-size: 1.3rem; }
h3 { margin: 1.5rem 0 .4rem; font-size: 1rem; }
section { margin-top: 2.2rem; padding-top: 1.2rem; border-top: 1px solid var(--rule); }
.explanation { max-width: 46rem; margin: .3rem 0 1rem; color: var(--grey); }
.notice {
  padding: .7rem 1rem; border-left: 4px solid var(--orange); background: var(--warm);
  white-space: pre-line;
}
.notes { color: var(--grey); font-size: .92rem; white-space: pre-wrap; }
nav { display: flex; flex-wrap: wrap; gap: .2rem 1.1rem; margin-top: 1.2rem; font-size: .92rem; }
a { color: var(--blue); }
summary { margin: .8rem 0; color: var(--blue); cursor: pointer; }
pre { margin: 0; padding: 1rem; overflow-x: auto; background: var(--panel); font-size: .82rem; }

.tiles { display: flex; flex-wrap: wrap; gap: .6rem; margin: 1rem 0; white-space: nowrap; }
.tiles div { flex: 1 1 auto; padding: .7rem; border-radius: 8px; background: var(--panel); }
.tiles dt { color: var(--grey); font-size: .85rem; }
.tiles dd { margin: 0; font-size: 1.55rem; font-weight: 600; }
.tiles div:first-child dd { color: var(--blue); }

figure { margin: 0; break-inside: avoid; }
figcaption { margin-top: .2rem; color: var(--grey); font-size: .85rem; line-height: 1.35; }
img { display: block; width: 100%; max-width: 42rem; }
.drawing img { min-width: calc(.66 * var(--width)); max-width: var(--width); }
.pair, .trio, .gallery { display: grid; gap: 1rem 1.5rem; align-items: start; }
.pair { grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)); }
.trio { grid-template-columns: repeat(auto-fill, minmax(min(18rem, 100%), 1fr)); }
.gallery { grid-template-columns: repeat(auto-fill, minmax(6.6rem, 1fr)); gap: 1rem .7rem; }
.tags { grid-template-columns: repeat(auto-fill, minmax(10.6rem, 1fr)); }
.tags figcaption div { flex-wrap: wrap; row-gap: 0; }
.tags .name { max-width: 100%; }
.heats img + img { margin-top: .3rem; }
.heats figcaption { overflow-wrap: anywhere; }
.gallery img { border-radius: 4px; }
.gallery figcaption div { display: flex; gap: .3em; white-space: nowrap; }
.gallery .name { color: var(--ink); font-weight: 600; }
.legend { display: flex; flex-wrap: wrap; gap: .2rem 1rem; margin-bottom: .6rem; }
.legend > * { overflow-wrap: anywhere; }
.swatch {
  display: inline-block; width: .9em; height: .9em; margin-right: .35em;
  outline: 1px solid var(--grey);
}
.origin { display: block; font-size: .75rem; overflow-wrap: anywhere; }
.sample { width: 7rem; margin-bottom: 1rem; }
.name {
  display: inline-block; max-width: min(18rem, 26vw); vertical-align: bottom;
  overflow: hidden; text-overflow: ellipsis; white-space: nowrap;
}

.scroll { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .6rem; text-align: right; white-space: nowrap; }
th { color: var(--grey); font-size: .85rem; font-weight: 600; vertical-align: bottom; }
thead th { white-space: normal; }
tr { border-bottom: 1px solid var(--rule); }
th:first-child, td:first-child { padding-left: 0; text-align: left; }
tfoot { font-weight: 600; }
.label { margin-right: .5em; color: var(--grey); font-size: .85em; font-weight: 400; }
.bar {
  display: inline-block; width: 5rem; height: .5rem; margin-left: .6rem; border-radius: 2px;
  background: linear-gradient(to right, var(--blue) var(--share), var(--rule) 0);
}

.layers tbody:has(details:not([open])) tr + tr { display: none; }
.layers td { padding-block: .15rem; }
.layers :is(th, td):not(:first-child) { padding-left: .5rem; }
.layers summary { margin: 0; }
.layers .block { font-weight: 600; }
.mark {
  margin-left: .5em; padding: 0 .4em; border-radius: 4px; font-size: .8em; font-weight: 400;
  color: var(--ink); background: var(--best);
}

.runs td { font-size: .85rem; white-space: normal; overflow-wrap: anywhere; vertical-align: top; }
.runs :is(th, td):first-child { min-width: 9rem; padding-left: .5rem; }
.scores td + td { white-space: nowrap; }
.best { background: var(--best); }
.badge {
  margin-left: .5em; padding: 0 .45em; border-radius: 4px; font-weight: 600; white-space: nowrap;
  color: var(--paper); background: var(--blue);
}
.links { display: flex; flex-wrap: wrap; gap: 0 .8em; font-weight: 400; }

.confusion { width: auto; }
.confusion tr { border: 0; }
.confusion th { text-align: center; vertical-align: middle; }
.confusion th:first-child { color: var(--ink); font-size: 1em; text-align: left; }
.confusion thead th:first-child { color: var(--grey); font-size: .85rem; }
.confusion td { width: 4.6rem; height: 2.7rem; border: 2px solid var(--paper); text-align: center; }

@media (max-width: 40rem) {
  body { padding-inline: .6rem; }
  table { font-size: .72rem; }
  th, td { padding: .3rem .15rem; }
  thead th, .confusion thead th:first-child { font-size: .65rem; }
  .confusion td { height: 2rem; padding: .1rem; }
}
@media (max-width: 52rem) {
  .bar { display: none; }
  .runs thead { display: none; }
  .runs tr {
    display: grid; grid-template-columns: repeat(auto-fill, minmax(7.6rem, 1fr)); padding: .4rem;
  }
  .runs td { padding: .1rem; text-align: left; font-size: .8rem; }
  .runs td:first-child { grid-column: 1 / -1; padding-left: .1rem; font-weight: 600; }
  .runs td + td::before { content: attr(data-label); display: block; color: var(--grey); }
}
"""
