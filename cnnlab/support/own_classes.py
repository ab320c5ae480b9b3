"""Explains the slips in how a user has written a layer, a loss or an optimizer as a class."""

import re
from dataclasses import MISSING, Field
from inspect import get_annotations, getattr_static, isfunction, signature
from typing import Any

from cnnlab.support.errors import InputError


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith("cnnlab.")


def check_base(member: type, base: Any, kind: str) -> None:
    name = member.__name__
    parent = base.__name__
    if any(is_ours(one) for one in member.__mro__ if one not in base.__mro__):
        adds_nothing = all(getattr(member, one) is getattr(base, one) for one in base.methods)
        if base.has_variants and adds_nothing:
            return
        raise InputError(f"{name} must derive from {parent}, not from a built-in {parent.lower()}.")
    if not re.fullmatch(r"[a-z][a-z0-9_]*", kind):
        raise InputError(f'name the kind in lower case: class {name}({parent}, kind="mine")')


def check_fields(
    member: Any, hints: dict[str, Any], values: tuple[Any, ...], options: dict[str, Any]
) -> None:
    """Without @dataclass, `size: int = 3` is a constant, which is fine until it is set."""
    name = member.__name__
    for key in _undecorated(member):
        default = vars(member).get(key, MISSING)
        inherited = member.__dataclass_fields__.get(key)
        is_overruled = key in hints and default not in (MISSING, inherited.default)
        if isinstance(default, Field) or is_overruled:
            raise InputError(f"{name} has the field {key}, so put @dataclass above the class.")
    try:
        signature(member.__init__).bind_partial(None, *values, **options)  # a copy gets none
    except TypeError as error:
        advice = forgotten_decorator(member) or " Each needs a type, as in size: int = 3."
        raise InputError(
            f"{name} was given {str(error).removeprefix('got ')}. Its options are "
            f"{', '.join(hints)}.{advice}"
        ) from None


def _undecorated(member: type) -> list[str]:
    """What would be the class's own fields, had it @dataclass."""
    if "__dataclass_fields__" in vars(member):
        return []
    return [key for key, hint in get_annotations(member).items() if "ClassVar" not in str(hint)]


def forgotten_decorator(member: type) -> str:
    keys = _undecorated(member)
    return f" To make {keys[0]} an option, put @dataclass above the class." if keys else ""


def fields_suffice(
    member: Any, arguments: list[str], values: tuple[Any, ...], options: dict[str, Any]
) -> bool:
    """Whether its __init__ takes all the fields, and nothing else that it got would be lost."""
    init = signature(member.__init__)
    try:
        init.bind(None, **dict.fromkeys(arguments))
    except TypeError:
        return False
    given = dict(zip(list(init.parameters)[1:], values, strict=False)) | options
    defaults = {key: one.default for key, one in init.parameters.items()}
    passed_on = [key for key, one in init.parameters.items() if one.kind is one.VAR_POSITIONAL]
    others = given.keys() - {*member.__dataclass_fields__, *passed_on}
    return all(repr(given[key]) == repr(defaults.get(key, MISSING)) for key in others)


def check_method(member: type, base: type, name: str) -> None:
    wanted = list(signature(getattr(base, name)).parameters)
    method = getattr_static(member, name)
    if not isfunction(method):  # such as a staticmethod, which takes no self
        return
    try:
        signature(method, follow_wrapped=False).bind(*wanted)
    except TypeError:
        raise InputError(
            f"{member.__name__}.{name} takes ({', '.join(signature(method).parameters)}). "
            f"Write def {name}({', '.join(wanted)})."
        ) from None
