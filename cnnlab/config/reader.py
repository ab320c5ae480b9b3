"""Reads YAML into dicts, lists and text, noting the line of each key.

Every scalar stays text, and the option that receives it converts it. So `1e-3` can be a number
and `no` can be a class's name, neither of which YAML's own guesses allow.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from cnnlab.formats.migrations import ConfigLoader
from cnnlab.support.errors import InputError, Key, OptionError


class Places(dict[Key, str]):
    """A place such as "cnn4.yaml:12" for each key. The empty key stands for the whole config."""

    def replace(self, key: Key, place: str) -> None:
        """Records that `key`, with all that is under it, now comes from `place`."""
        for inner in [known for known in self if known[: len(key)] == key]:
            del self[inner]
        self[key] = place

    @contextmanager
    def blame(self) -> Iterator[None]:
        """Adds to any OptionError the place of its key, or of the nearest key above it."""
        try:
            yield
        except OptionError as error:
            key: Key = ()
            for part in error.key:  # a short form such as `residual: [...]` leaves a part out
                if (*key, part) in self:
                    key = (*key, part)
            raise InputError(f"{self[key]}: {error}") from error


MAX_BYTES = 256 * 1024
MAX_VALUES = 100_000  # with every alias written out
MAX_CHARACTERS = 2_000_000  # likewise
MAX_DEPTH = 50

TAG = "tag:yaml.org,2002:"
PLAIN_TAGS = {"str", "int", "float", "bool", "null", "timestamp", "value", "merge", "seq", "map"}


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from error


def read_content(content: bytes, name: str) -> tuple[Any, Places]:
    if len(content) > MAX_BYTES:
        raise InputError(f"{name}: a config may hold {MAX_BYTES // 1024} KiB, and this is larger.")
    reader = _Reader(name, numbered=True)
    return reader.read(content), reader.places


def read_value(text: str, origin: str) -> Any:
    """A value typed on the command line."""
    return _Reader(origin, numbered=False).read(text)


class _Reader:
    def __init__(self, origin: str, numbered: bool) -> None:
        self.origin = origin
        self.numbered = numbered
        self.places = Places({(): origin})
        self.values = self.characters = 0

    def read(self, content: bytes | str) -> Any:
        try:
            # Given bytes, PyYAML handles a byte-order mark and UTF-16. Composing builds no objects.
            root = yaml.compose(content, Loader=ConfigLoader)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from error
        except yaml.YAMLError as error:
            reason = str(error).splitlines()[0]
            raise InputError(
                f"{self.origin}: is not plain text ({reason}). Save it as UTF-8."
            ) from error
        except (ValueError, OverflowError) as error:  # PyYAML's own checks miss "\U99999999"
            raise InputError(
                f"{self.origin}: a number or an escape is out of range. "
                "Put text that has a backslash in single quotes."
            ) from error
        except RecursionError as error:
            raise InputError(f"{self.origin}: nests deeper than {MAX_DEPTH} levels.") from error
        return None if root is None else self._plain(root, ())

    def _plain(self, node: yaml.Node, key: Key) -> Any:
        self._count(node, len(key))
        if node.tag.removeprefix(TAG) not in PLAIN_TAGS:
            raise self._error(
                node, f"the tag {node.tag} is not allowed. A config holds plain data."
            )
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag == f"{TAG}null" else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self._child(item, item, (*key, index)) for index, item in enumerate(node.value)]
        entries = self._entries(node, len(key)).items()
        return {name: self._child(label, value, (*key, name)) for name, (label, value) in entries}

    def _child(self, label: yaml.Node, value: yaml.Node, key: Key) -> Any:
        self.places[key] = self._place(label.start_mark)
        return self._plain(value, key)

    def _entries(self, node: yaml.Node, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """A mapping's key and value nodes by name. Its own keys win over those that `<<` merges."""
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, "'<<' can merge only sets of 'key: value' options.")
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for label, value in node.value:
            self._count(label, depth)
            if not isinstance(label, yaml.ScalarNode):
                raise self._error(label, "a key must be a plain word.")
            if label.value in own:
                first = own[label.value][0].start_mark.line + 1
                raise self._error(label, f"'{label.value}' is also on line {first}. Remove one.")
            own[label.value] = label, value
        if "<<" in own:
            _, sources = own.pop("<<")
            for source in sources.value if isinstance(sources, yaml.SequenceNode) else [sources]:
                self._count(source, depth)
                merged = self._entries(source, depth + 1) | merged
        return merged | own

    def _count(self, node: yaml.Node, depth: int) -> None:
        """A few lines of aliases can stand for billions of values, or contain themselves."""
        self.values += 1
        if self.values > MAX_VALUES:
            raise self._error(node, f"the aliases expand to more than {MAX_VALUES:,} values.")
        self.characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self.characters > MAX_CHARACTERS:
            raise self._error(node, f"the text expands to more than {MAX_CHARACTERS:,} characters.")
        if depth > MAX_DEPTH:
            raise self._error(node, f"this nests deeper than {MAX_DEPTH} levels, or holds itself.")

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> InputError:
        problem = " ".join(filter(None, [error.context, error.problem]))
        text = getattr(error.problem_mark, "buffer", None) or ""
        pasted = re.search("^[^#\n]*\u00a0", text, re.MULTILINE)
        if pasted:  # as web pages have them
            line = text.count("\n", 0, pasted.end()) + 1
            return InputError(f"{self.origin}:{line}: there is a no-break space. Type a plain one.")
        if "'\\t'" in problem:
            problem = "there is a tab"
            fix = "Use spaces."
        else:
            fix = "Check the indentation, brackets and quotes, and that ':' has a space after it."
            if error.context_mark and self.numbered:
                problem += f" (it began on line {error.context_mark.line + 1})"
        return InputError(f"{self._place(error.problem_mark)}: {problem}. {fix}")

    def _error(self, node: yaml.Node, problem: str) -> InputError:
        return InputError(f"{self._place(node.start_mark)}: {problem}")

    def _place(self, mark: Any) -> str:
        return f"{self.origin}:{mark.line + 1}" if self.numbered and mark else self.origin
