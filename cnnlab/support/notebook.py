"""What differs in a notebook: outputs that change in place, and short tracebacks.

IPython is never imported here. If it has not been already, this is no notebook.
"""

import sys
import sysconfig
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from html import escape
from pathlib import Path
from traceback import FrameSummary, extract_tb
from typing import Any, Self

from cnnlab.support.text import printable_lines

REDRAW_SECONDS = 0.25
PATIENCE_SECONDS = 0.5  # work that is done sooner leaves no bar behind
MOST_FRAMES = 4


def shell() -> Any:
    """The kernel's shell in Jupyter, Colab and the like. IPython in a terminal has no kernel."""
    running = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return running if hasattr(running, "kernel") else None


class Live:
    """One output of the running cell, which each `show` replaces."""

    def __init__(self, delay: float = 0.0) -> None:
        self._cell = shell().execution_count
        self._handle: Any = None
        self._due = time.perf_counter() + delay

    @property
    def is_due(self) -> bool:
        """Whether the last picture has stood for long enough."""
        return time.perf_counter() >= self._due

    @property
    def is_shown(self) -> bool:
        return self._handle is not None

    @property
    def is_in_this_cell(self) -> bool:
        return self._cell == shell().execution_count

    def show(self, text: str, share: float | None = None, below: str = "") -> None:
        """Lines of text, after a bar that is filled to that `share`, and above some HTML."""
        bar = "" if share is None else f'<progress value="{share:.3f}"></progress> '
        lines = f'<pre style="white-space:pre-wrap;margin:0">{bar}{escape(text)}</pre>'
        forms = {"text/plain": text, "text/html": lines + below}
        if self._handle is None:
            self._handle = sys.modules["IPython.display"].display(forms, raw=True, display_id=True)
        else:
            self._handle.update(forms, raw=True)
        self._due = time.perf_counter() + REDRAW_SECONDS


class Bar:
    """It takes the place of tqdm's, which writes to standard error."""

    def __init__(self, title: str, unit: str, total: int = 0, scale: float = 1) -> None:
        """`scale` is how many of what it counts make one `unit`."""
        self.total = total
        self._title = title
        self._unit = unit
        self._scale = scale
        self._done = 0
        self._began = time.perf_counter()
        self._live = Live(PATIENCE_SECONDS)

    def update(self, more: int) -> None:
        self._done += more
        if self._live.is_due:
            share = min(self._done / self.total, 1) if self.total else None
            self._live.show(self._text(), share)

    def reset(self) -> None:
        """pooch counts in whole chunks, and at the end starts again with any exact total."""
        if self.total:
            self._done = 0

    def close(self) -> None:
        if self._live.is_shown:
            self._live.show(self._text())

    def _text(self) -> str:
        whole = f" of {self.total / self._scale:,.0f}" if self._done < self.total else ""
        seconds = time.perf_counter() - self._began
        amount = f"{self._done / self._scale:,.0f}{whole} {self._unit}"
        return f"{self._title}: {amount} in {seconds:.1f} s"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()


@contextmanager
def without_red() -> Iterator[None]:
    """Around a library with bars of its own: in a notebook, they go to standard output."""
    if shell() is None:
        yield
        return
    with redirect_stderr(sys.stdout), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # tqdm would like ipywidgets
        yield


class ShownBriefly(BaseException):
    """In a notebook it shows as the user's lines and its message. `%xmode Verbose` shows all."""

    @property
    def _render_traceback_(self) -> Any:
        """IPython asks an exception for this method before it draws a traceback of its own."""
        if shell() is None or shell().InteractiveTB.mode == "Verbose":
            raise AttributeError("_render_traceback_")
        return lambda: [*map(_show_frame, _users_frames(self)), _show_message(self)]


def _users_frames(error: BaseException) -> list[FrameSummary]:
    """Those of its cause too, as that is where a user's own layer went wrong."""
    installed = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    others = [Path(__file__).parents[1], *map(Path, installed)]
    frames = [*extract_tb(error.__traceback__)]
    if error.__cause__:
        frames += [one for one in extract_tb(error.__cause__.__traceback__) if one not in frames]
    own = [
        frame
        for frame in frames
        if frame.line and not any(map(Path(frame.filename).is_relative_to, others))
        if "IPython" not in Path(frame.filename).parts
    ]
    return own[-MOST_FRAMES:]


def place_of(frame: FrameSummary) -> str:
    """Such as "mine.py:12", or in a notebook "Cell In[3], line 12"."""
    cell = shell() and getattr(shell().compile, "format_code_name", lambda _: None)(frame.filename)
    return f"{' '.join(cell)}, line {frame.lineno}" if cell else f"{frame.filename}:{frame.lineno}"


def _show_frame(frame: FrameSummary) -> str:
    inside = "" if frame.name.startswith("<") else f", in {frame.name}"
    return f"\x1b[32m{place_of(frame)}{inside}\x1b[0m\n    {frame.line}"


def _show_message(error: BaseException) -> str:
    lines = [str(error), *getattr(error, "__notes__", [])]
    return f"\x1b[31m{type(error).__name__}\x1b[0m: " + printable_lines("\n".join(lines))
