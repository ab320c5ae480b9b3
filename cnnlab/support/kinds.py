"""Which class a kind names, when both cnnlab and a user have a layer or a loss of that name.

A user may have written `class SiLU(Layer, kind="silu")` before cnnlab had a `silu`. Their configs
and saved models must go on meaning their own class. So:

- No user can take one of a family's first kinds, and those always name the built-in.
- A later built-in is also called `cnnlab.silu`, and cnnlab always writes it that way.
- In a config, plain `silu` is the user's if they have one, and otherwise the built-in.
- In a model file or a run's config.yaml, plain `silu` can only be the user's.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from cnnlab.support.errors import InputError, OptionError
from cnnlab.support.options import look_up, spelling

PREFIX = "cnnlab."

_saved = ContextVar("saved", default=False)


@contextmanager
def as_saved(is_saved: bool = True) -> Iterator[None]:
    """Surrounds the parsing of what cnnlab has written itself."""
    token = _saved.set(is_saved)
    try:
        yield
    finally:
        _saved.reset(token)


def plain_names(kinds: dict[str, Any]) -> dict[str, Any]:
    """The classes by names without the prefix. A user's own come before the later built-ins."""
    names = {name: one for name, one in kinds.items() if not name.startswith(PREFIX)}
    return names | {one.kind: one for one in kinds.values() if one.kind not in names}


@dataclass(frozen=True)
class Naming:
    """These rules for one family, whose `kinds` holds its classes by their exact names."""

    noun: str  # "layer" or "loss"
    family: str  # the words that end "… is not a"
    first_kinds: frozenset[str]  # those that were built in before users could add any

    def exact_name(self, member: Any) -> str:
        """The name that can mean no other class."""
        is_later = member.built_in and member.kind not in self.first_kinds
        return PREFIX + member.kind if is_later else member.kind

    def register(self, base: type, member: Any, kind: str) -> None:
        """Takes a class that has just been derived from `base` into the family."""
        member.built_in = member.__module__.startswith("cnnlab.")
        if not member.built_in:
            self._check_own(base, member, kind)
        if kind:
            member.kind = kind
            member.kinds[self.exact_name(member)] = member

    def find(self, kinds: dict[str, Any], name: Any) -> Any:
        """The class that `name` means here."""
        advice = f" For a {self.noun} of your own, --import the file that defines it."
        try:
            member = kinds.get(str(name)) or look_up(plain_names(kinds), name, self.family)
        except OptionError as error:
            error.problem += advice
            raise
        exact = self.exact_name(member)
        if _saved.get() and name not in kinds and exact.startswith(PREFIX):
            problem = f"'{name}' was a user's own {self.noun} when this file was written."
            raise OptionError(f"{problem}{advice} The built-in one is {exact}.")
        return member

    def _check_own(self, base: type, member: type, kind: str) -> None:
        name = member.__name__
        parent = base.__name__
        if any(one is not base and vars(one).get("built_in") for one in member.__mro__):
            raise InputError(f"{name} must derive from {parent}, not from a built-in {self.noun}.")
        if not re.fullmatch(r"[a-z][a-z0-9_]*", kind):
            raise InputError(f'name the kind in lower case: class {name}({parent}, kind="mine")')
        if spelling(kind) in map(spelling, self.first_kinds):
            raise InputError(f"'{kind}' is a built-in kind of {self.noun}. Choose another.")
