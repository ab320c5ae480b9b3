"""The JSON Schema of a config, from which an editor completes keys and marks mistakes.

It is made from the same dataclasses that read a config, so it has every option, and every kind of
layer and loss that has been imported. It has no rules that join several options, such as shapes.
"""

import inspect
import json
from dataclasses import MISSING, Field, fields
from typing import Any, get_args, get_origin, get_type_hints

import pydantic
import pydantic_core
from pydantic.json_schema import GenerateJsonSchema

from cnnlab.config.schema import Config, ModelSection
from cnnlab.data.views import Views
from cnnlab.layers.base import Layer
from cnnlab.losses import Loss
from cnnlab.optim import Optimizer
from cnnlab.support.options import Choice, Options, plain_value, required
from cnnlab.tasks import TASKS

Schema = dict[str, Any]
WEIGHTS = {"required": ["weights"]}
WHEN = {
    "description": "For a task, the keys that differ, with dots as for --set.",
    "type": "object",
    "properties": {name: {"type": "object"} for name in TASKS},
    "additionalProperties": False,
}


def config_schema() -> Schema:
    keys = _mapping(Config)
    keys["properties"]["when"] = WHEN  # it is spent as the config is loaded
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",  # the one that editors know best
        "title": "A cnnlab config",
        **keys,
        # These are named, since each may hold another of its own family.
        "definitions": {"layer": _layer(), "optimizer": _choice(Optimizer)},
    }


def _value(hint: Any) -> Schema:
    """What `options.convert` accepts for an annotation."""
    if type(None) in get_args(hint):
        return {"anyOf": [_value(choice) for choice in get_args(hint)]}
    if get_origin(hint) is list:
        return {"type": "array", "items": _value(get_args(hint)[0])}
    if hint in (Layer, Optimizer):  # a bare $ref would hide a default beside it
        return {"allOf": [{"$ref": f"#/definitions/{hint.__name__.lower()}"}]}
    if hint is ModelSection:  # its weights may bring the input and the layers
        section = _mapping(ModelSection)
        return section | {"required": [], "anyOf": [{"required": section["required"]}, WEIGHTS]}
    if hint is Views:
        return {"anyOf": [_mapping(Views), {"const": False}]}
    if isinstance(hint, type) and issubclass(hint, Options):
        return _choice(hint) if issubclass(hint, Choice) else _mapping(hint)
    return pydantic.TypeAdapter(hint).json_schema(schema_generator=_Scalars)


def _mapping(cls: type[Options]) -> Schema:
    """`{key: value, ...}`, which may be left empty if every option has a default."""
    hints = get_type_hints(cls, include_extras=True)
    return {
        **_description(cls),
        "type": "object" if required(cls) else ["object", "null"],
        "properties": {option.name: _option(option, hints[option.name]) for option in fields(cls)},
        "required": required(cls),
        "additionalProperties": False,
    }


def _option(option: Field[Any], hint: Any) -> Schema:
    either = option.metadata.get("either")
    schema = {"anyOf": [_value(choice) for choice in either]} if either else _value(hint)
    default = option.default if option.default_factory is MISSING else option.default_factory()
    return schema if default is MISSING else {**schema, "default": _as_json(default)}


def _choice(family: type[Choice]) -> Schema:
    """`adam`, or `{name: adam, lr: 0.1}`."""
    kinds = _by_every_name(family)
    forms = _bare_names(kinds)
    for kind, member in kinds.items():
        form = _mapping(member)
        form.update(type="object", required=["name", *required(member)])
        form["properties"] = {"name": {"const": kind}, **form["properties"]}
        forms.append(form)
    return {"anyOf": forms}


def _layer() -> Schema:
    """`kind`, or a mapping whose one key is the kind."""
    kinds = _by_every_name(Layer)
    with_options = {
        "type": "object",
        "properties": {kind: _layer_options(member) for kind, member in kinds.items()},
        "additionalProperties": False,
        "minProperties": 1,
        "maxProperties": 1,
    }
    return {"anyOf": [*_bare_names(kinds), with_options]}


def _layer_options(member: type[Layer]) -> Schema:
    """All the options, or the first one's value alone if no other is required."""
    options = _mapping(member)
    first = [option.name for option in fields(member) if not option.kw_only][:1]
    if not first or required(member) not in ([], first):
        return options
    return {**_description(member), "anyOf": [options["properties"][first[0]], options]}


def _by_every_name(family: type[Choice]) -> dict[str, Any]:
    bare = {one.kind: family.lookup(one.kind) for one in family.kinds.values()}
    exact = {one.exact_name(): one for one in family.kinds.values()}
    return bare | exact if family in (Layer, Loss, Optimizer) else bare


def _bare_names(kinds: dict[str, Any]) -> list[Schema]:
    """Those that need no option."""
    return [{"const": kind, **_description(c)} for kind, c in kinds.items() if not required(c)]


def _description(cls: type) -> Schema:
    text = inspect.cleandoc(cls.__doc__ or "")
    # A dataclass without a docstring gets its signature as one.
    return {} if text.startswith(f"{cls.__name__}(") else {"description": text}


def _as_json(value: Any) -> Any:
    """JSON has no infinity, so that becomes text."""
    return json.loads(pydantic_core.to_json(plain_value(value), inf_nan_mode="strings"))


class _Scalars(GenerateJsonSchema):
    """pydantic's schemas for single values, with two changes."""

    def str_schema(self, schema: Any) -> Schema:
        # An editor takes `007` for a number and `true` for a flag. cnnlab keeps them as text.
        return super().str_schema(schema) | {"type": ["string", "number", "boolean"]}

    def tuple_schema(self, schema: Any) -> Schema:
        result = super().tuple_schema(schema)
        # Draft 7 has another word for the items of a pair.
        return {key.replace("prefixItems", "items"): value for key, value in result.items()}
