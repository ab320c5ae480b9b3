"""Dataclasses whose fields are their YAML options.

Layers, losses, optimizers, schedules and the config's sections all derive from `Options`. A field's
annotation converts and checks its value, so YAML and Python meet the same rules.
"""

import re
from dataclasses import MISSING, dataclass, fields
from functools import cache, reduce
from inspect import Signature, signature
from operator import or_
from os import PathLike
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin, get_type_hints

import numpy as np
import pydantic
import yaml

from cnnlab.support import own_classes
from cnnlab.support.errors import InputError, OptionError, suggest, under


def rule(description: str, **limits: Any) -> Any:
    """An annotation with limits, and the words that end "… is not" when a value breaks them."""
    return pydantic.Field(description=description, **limits)


OWN = "own."
BUILT_IN = "cnnlab."

LARGEST = 2**31 - 1
SPARE = {"spare": True}  # the metadata of a family's option that a member can do without
Count = Annotated[int, rule("a whole number from 1 to 2³¹ − 1", ge=1, le=LARGEST)]
Whole = Annotated[int, rule("a whole number from 0 to 2³¹ − 1", ge=0, le=LARGEST)]
Seed = Annotated[int, rule("a whole number from 0 to 2³² − 1", ge=0, lt=2**32)]
Number = Annotated[float, rule("a number", allow_inf_nan=False)]
Positive = Annotated[float, rule("a number above 0", gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, rule("a number, 0 or more", ge=0, allow_inf_nan=False)]
Share = Annotated[float, rule("a number from 0 up to, but not including, 1", ge=0, lt=1)]
Flag = Annotated[bool, rule("true or false")]
Text = Annotated[str, rule("a piece of text", min_length=1)]


@dataclass
class Options:
    def __post_init__(self) -> None:
        for name, hint in _hints(type(self)).items():
            with under(name):
                setattr(self, name, convert(hint, getattr(self, name)))
        self.check()

    def check(self) -> None:
        """Raises an OptionError if the options do not go together."""

    @classmethod
    def parse(cls, data: Any) -> Self:
        """From the form that a config gives it."""
        return cls.from_mapping(data)

    def plain(self) -> Any:
        """The form that `parse` reads: dicts, lists, numbers and text, with no default left out."""
        return {name: plain_value(value) for name, value in _values(self).items()}

    @classmethod
    def advice(cls, unknown: str, names: list[str]) -> str:
        return suggest(unknown, names)

    @classmethod
    def from_mapping(cls, data: Any) -> Self:
        names = list(_hints(cls))
        if not isinstance(data, dict | None):
            raise OptionError(
                f"{show(data)} is not a set of 'key: value' options, or {{}} for none."
            )
        data = data or {}
        for key in data:
            if str(key)[:1].isdecimal():  # {lr: 0,001} is two entries to YAML
                raise OptionError("a comma has split a number. Write decimals with a point.", key)
            if ":" in str(key) or "=" in str(key):
                raise OptionError("write an option as 'key: value', with the space.", key)
            if key not in names:
                raise OptionError(f"unknown option. {cls.advice(str(key), names)}", key)
        for name in required(cls):
            if name not in data:
                raise OptionError(f"'{name}' is missing.")
        return cls(**data)


@dataclass
class Choice(Options):
    """One of a family, picked by name: `adam`, or `{name: adam, lr: 0.1}`.

    A family's base class says `class Loss(Choice, family="loss")`, and each member
    `class Quadratic(Loss, kind="quadratic")`. If it adds `extensible=True`, users may write
    members too. A user's kind shadows a built-in of the same name:

    silu          the user's if they have one, and otherwise the built-in
    own.silu      always the user's
    cnnlab.silu   always the built-in
    """

    kind: ClassVar[str]
    family: ClassVar[str]
    kinds: ClassVar[dict[str, Any]]  # a built-in under its kind, and a user's under own.KIND
    built_in: ClassVar[bool] = True
    methods: ClassVar[tuple[str, ...]] = ()  # those that a user's member may write
    has_variants: ClassVar[bool] = False  # whether users may derive from a built-in member
    _extensible_base: ClassVar[Any] = None

    def __new__(cls, *values: Any, **options: Any) -> Self:
        """Only now has a decorator had its turn, and Python has not yet refused the arguments."""
        made = super().__new__(cls)
        if cls._extensible_base and not own_classes.is_ours(cls):
            member: Any = cls
            own_classes.check_fields(cls, _hints(member), values, options)
            for name in cls._extensible_base.methods:
                own_classes.check_method(cls, cls._extensible_base, name)
            if not own_classes.fields_suffice(cls, _arguments(member), values, options):
                vars(made)["_needs_more_than_fields"] = True
        return made

    def __init_subclass__(cls, family: str = "", kind: str = "", extensible: bool = False) -> None:
        if cls._extensible_base and not own_classes.is_ours(cls):
            own_classes.check_base(cls, cls._extensible_base, kind)
        if family:
            cls.family = family
            cls.kinds = {}
            cls._extensible_base = cls if extensible else None
        if kind:
            cls.kind = kind
            cls.built_in = own_classes.is_ours(cls)
            cls.kinds[kind if cls.built_in else OWN + kind] = cls

    @classmethod
    def named(cls, name: str) -> Any:
        """The member that `name` means now, or None."""
        wanted = _spelling(name)
        found = [
            one
            for one in cls.kinds.values()
            if wanted in (_spelling(one.kind), _spelling(one.exact_name()))
        ]
        return min(found, key=lambda one: (one.built_in, not name.endswith(one.kind)), default=None)

    @classmethod
    def lookup(cls, name: Any) -> type[Self]:
        member = cls.named(str(name))
        if member:
            return member
        problem = f"{show(name)} is not a {cls.family}."
        if not str(name).startswith(OWN):  # for which a built-in would be no substitute
            kinds = dict.fromkeys(one.kind for one in cls.kinds.values())
            problem += f" {suggest(str(name), kinds)}"
        if cls._extensible_base:
            noun = cls._extensible_base.__name__.lower()
            article = "an" if noun[0] in "aeiou" else "a"
            problem += f" For {article} {noun} of your own, --import the file that defines it."
        raise OptionError(problem)

    @classmethod
    def advice(cls, unknown: str, names: list[str]) -> str:
        advice = super().advice(unknown, names) + own_classes.forgotten_decorator(cls)
        kind = getattr(cls, "kind", "")
        if cls.built_in or kind not in cls.kinds:
            return advice
        return (
            f"{advice} Your class {cls.__name__} has taken the name {kind}. Write {BUILT_IN}{kind} "
            "for the built-in one, or give yours another kind and start Python again."
        )

    @classmethod
    def exact_name(cls) -> str:
        return (BUILT_IN if cls.built_in else OWN) + cls.kind

    @classmethod
    def built_in_name(cls, kind: str) -> str:
        """The shortest name that now means the built-in of that kind."""
        return BUILT_IN + kind if cls.named(OWN + kind) else kind

    def written_name(self) -> str:
        return self.built_in_name(self.kind) if self.built_in else self.exact_name()

    def is_superseded(self) -> bool:
        """Whether another class has taken its kind, as when a notebook's cell is run again."""
        return not self.built_in and self.kinds.get(self.exact_name()) is not type(self)

    def is_built_in(self, *kinds: str | None) -> bool:
        """Whether it is one of those kinds, and not a user's class that shadows one."""
        return self.built_in and self.kind in kinds

    @classmethod
    def parse(cls, data: Any) -> Self:
        if not isinstance(data, dict):
            return cls.lookup(data).from_mapping({})
        if "name" not in data:
            raise OptionError(f"'name' is missing. Choose from: {', '.join(cls.kinds)}.")
        with under("name"):
            member = cls.lookup(data["name"])
        return member.from_mapping({key: value for key, value in data.items() if key != "name"})

    def plain(self) -> Any:
        return {"name": self.written_name(), **super().plain()}


def _spelling(name: str) -> str:
    """The same for `leaky_relu` and `LeakyReLU`."""
    return name.lower().replace("_", "")


def shorten_help(*classes: type[Options]) -> None:
    """`help` then shows their options and defaults without the annotations, which fill a screen."""
    for cls in classes:
        full = signature(cls.__init__)
        bare = [one.replace(annotation=one.empty) for one in full.parameters.values()]
        vars(cls.__init__)["__signature__"] = Signature(bare)


def convert(hint: Any, value: Any) -> Any:
    """`value` as the type that `hint` names. Every scalar of a YAML file arrives as text."""
    if hint is Any:
        return value
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, type) and issubclass(value, Options):
        raise OptionError(f"{value.__name__} is a class. Call it: {value.__name__}(...).")
    if type(None) in get_args(hint):
        hint = reduce(or_, (choice for choice in get_args(hint) if choice is not type(None)))
        return None if value is None else convert(hint, value)
    if isinstance(hint, type) and issubclass(hint, Options):
        return value if isinstance(value, hint) else hint.parse(value)
    if value is None:
        raise OptionError("the value is missing.")
    if get_origin(hint) is list:
        return _convert_list(get_args(hint)[0], value)
    if get_origin(hint) is Literal:
        if str(value).lower() not in get_args(hint):
            raise OptionError(f"{show(value)} is unknown. {suggest(str(value), get_args(hint))}")
        return str(value).lower()
    return _convert_scalar(hint, value)


def checked(name: str, hint: Any, value: Any) -> Any:
    """`convert`, for the argument `name` of a function."""
    with under(name):
        return convert(hint, value)


def show(value: Any) -> str:
    """A value, short enough for a message."""
    text = "nothing" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def as_yaml(plain: Any, width: int = 120) -> str:
    """A tuple, or a list or dict of single values, stands in brackets."""
    return yaml.dump(
        plain,
        Dumper=_Dumper,
        default_flow_style=None,
        width=width,
        allow_unicode=True,
        sort_keys=False,
    )


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Only in double quotes can YAML escape what is not printable, so that it reads back."""
        style = None if text.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def represent_tuple(self, items: tuple[Any, ...]) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)

    def expect_flow_mapping(self) -> None:
        """In brackets, a layer with options starts a new line, unless it lies deep inside."""
        if self.sequence_context and self.flow_level in (1, 2):
            self.write_indent()
        super().expect_flow_mapping()


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(tuple, _Dumper.represent_tuple)


def _convert_list(hint: Any, values: Any) -> list[Any]:
    if not isinstance(values, list | tuple):
        raise OptionError(f"{show(values)} is not a list. Write [a, b], or '- a' on each line.")
    converted = []
    for index, value in enumerate(values):
        with under(index):
            converted.append(convert(hint, value))
    return converted


def _convert_scalar(hint: Any, value: Any) -> Any:
    # A user's own layer may annotate a field with a bare type, which has no rule.
    base, *_, last = get_args(hint) if get_origin(hint) is Annotated else (hint, None)
    description = getattr(last, "description", f"a valid {getattr(base, '__name__', base)}")
    if base is str and type(value) is not bool and isinstance(value, PathLike | int):
        value = str(value)  # as it would be in YAML
    try:
        if base is str and isinstance(value, str) and re.search("[\ud800-\udfff]", value):
            # A file's name may hold bytes that are no letters, which pydantic cannot look at.
            _adapter(hint).validate_python(value.encode(errors="replace").decode())
            return value
        result = _adapter(hint).validate_python(
            value.lower() if isinstance(value, str) and base is not str else value
        )
        if isinstance(result, bool) or not isinstance(value, bool):  # True is not a count of 1
            return result
    except pydantic.ValidationError:
        pass
    problem = f"{show(value)} is not {description}."
    if re.fullmatch(r"-?\d+,\d+(e-?\d+)?", str(value)):
        problem += " Write decimals with a point, and thousands without a comma."
    raise OptionError(problem)


@cache
def _adapter(hint: Any) -> "pydantic.TypeAdapter[Any]":
    return pydantic.TypeAdapter(hint)


_annotations: Any = cache(get_type_hints)


def _hints(cls: Any) -> dict[str, Any]:
    """Each option's annotation, with the options that a whole family shares last."""
    hints = _annotations(cls, include_extras=True)
    return {
        field.name: hints[field.name]
        for field in sorted(fields(cls), key=lambda f: bool(f.kw_only))
    }


def required(cls: Any) -> list[str]:
    """The options that have no default."""
    return [f.name for f in fields(cls) if f.default is MISSING and f.default_factory is MISSING]


def plain_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [plain_value(item) for item in value]
    return value.plain() if isinstance(value, Options) else value


@cache
def _arguments(cls: Any) -> list[str]:
    """Its options, without any spare one that a user's own __init__ does not take."""
    parameters = signature(cls.__init__).parameters
    takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    spare = [] if takes_all else [one.name for one in fields(cls) if one.metadata == SPARE]
    return [name for name in _hints(cls) if name in parameters or name not in spare]


def _values(options: Options) -> dict[str, Any]:
    """Its fields, from which a copy or a file's reader makes it again."""
    cls: Any = type(options)
    if getattr(options, "_needs_more_than_fields", False):
        raise InputError(
            f"{cls.__name__} has an __init__ whose arguments are not its fields "
            f"({', '.join(_hints(cls))}), so cnnlab can neither copy nor save it. Put @dataclass "
            "above the class, and list its options as fields, such as size: int = 3."
        )
    return {name: getattr(options, name) for name in _arguments(cls)}


def copied(value: Any) -> Any:
    """Options made anew from their fields alone, so without what they have gained since.

    Unlike `parse(value.plain())`, it keeps each one's class, whichever now has that kind.
    """
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    if isinstance(value, Options):
        return type(value)(**copied(_values(value)))
    return value
