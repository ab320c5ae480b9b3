"""Telling when two spellings name the same class."""

import unicodedata
from collections.abc import Sequence


def composed(name: str) -> str:
    """Unicode can write é as one character or as e and an accent, and macOS prefers the second."""
    return unicodedata.normalize("NFC", name)


class Labels:
    """Each class's label by its name. `café` matches in either form, and `07` matches `7`."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact = {name: label for label, name in reversed(list(enumerate(names)))}
        self._alike = {_plain(name): label for name, label in self._exact.items()}

    def get(self, name: str) -> int | None:
        return self._exact.get(name, self._alike.get(_plain(name)))

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def __getitem__(self, name: str) -> int:
        return self._exact[name] if name in self._exact else self._alike[_plain(name)]


def _plain(name: str) -> str:
    return (name.lstrip("0") or "0") if name.isdecimal() else composed(name)
