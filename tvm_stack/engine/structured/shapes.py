"""What a parameter's JSON Schema says of its type, for markup whose values do not show theirs."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from tvm_stack.engine.structured.references import References
from tvm_stack.engine.structured.schemas import Schema

_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_ANNOTATIONS = ("title", "description", "default", "examples", "$defs", "definitions", "$schema")
_NOT_PLAIN = ("pattern", "format", "allOf", "anyOf", "oneOf", "$ref", "not")
_MOST_STEPS = 64  # references to follow, and branches to look at


class Text(NamedTuple):
    """A string that can be written as it is, with no quotes."""

    choices: list[str] | None
    least: int
    most: int | None
    nullable: bool


def kind_of(value: object) -> str:
    return _KINDS.get(type(value), "null")


class Shapes:
    """Its methods take the parts of one function's parameters."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self._references = References(root)

    def resolved(self, schema: Any) -> Schema:
        """Follows references, as far as what they name can be merged with what stands beside them."""
        beside: Schema = {}
        for _ in range(_MOST_STEPS):
            if not isinstance(schema, dict):
                return {"not": {}} if schema is False else {}
            match schema:
                case {"$ref": _}:
                    key, target = "$ref", self._target(schema)
                case {"allOf": [target]}:
                    key = "allOf"
                case _:
                    break
            rest = beside | {
                name: value for name, value in schema.items() if name != key and name not in _ANNOTATIONS
            }
            if not isinstance(target, dict) or any(
                target.get(name, rest[name]) != rest[name] for name in rest
            ):
                break
            if {"properties", "additionalProperties"} & rest.keys():  # the second depends on the first
                break
            schema, beside = target, rest
        return beside | schema

    def types(self, schema: Any) -> frozenset[str]:
        """Empty if the schema does not say."""
        types: set[str] = set()
        for branch in self._branches(schema):
            if not (own := _own_types(branch)):
                return frozenset()
            types |= own
        return frozenset(types)

    def text(self, schema: Any) -> Text | None:
        """None unless it is a string with no more than choices or lengths, and perhaps null."""
        schema = self.resolved(schema)
        nullable = schema.get("nullable") is True
        if schema.keys() - {*_ANNOTATIONS, "nullable"} == {"anyOf"} and isinstance(schema["anyOf"], list):
            branches = [self.resolved(branch) for branch in schema["anyOf"][:3]]
            others = [branch for branch in branches if branch.get("type") != "null"]
            if len(others) != 1 or len(branches) > 2:
                return None
            schema, nullable = others[0], nullable or len(branches) == 2
        types, choices = _own_types(schema), _choices(schema)
        least, most = schema.get("minLength", 0), schema.get("maxLength")
        if types - {"null"} != {"string"} or any(key in schema for key in _NOT_PLAIN):
            return None
        if type(least) is not int or not (most is None or type(most) is int):
            return None
        if choices is not None:
            if least or most is not None or {"const", "enum"} <= schema.keys():
                return None
            nullable = nullable or ("null" in types and None in choices)
            return Text([choice for choice in choices if isinstance(choice, str)], 0, None, nullable)
        return Text(None, least, most, nullable or "null" in types)

    def parameter(self, key: str) -> Any:
        """The schema of one of a function's arguments."""
        root = self.resolved(self.root)
        joined = [each for name in ("anyOf", "oneOf", "allOf") if isinstance(each := root.get(name), list)]
        parts = [root, *map(self.resolved, itertools.islice(itertools.chain(*joined), _MOST_STEPS))]
        found = [own[key] for part in parts if isinstance(own := part.get("properties"), dict) and key in own]
        if not found:
            return None if joined or "patternProperties" in root else root.get("additionalProperties")
        return found[0] if len(found) == 1 else {"anyOf": found}

    def _branches(self, schema: Any) -> Iterator[Schema]:
        waiting = [schema]
        for _ in range(_MOST_STEPS):
            if not waiting:
                return
            schema = self.resolved(waiting.pop())
            if schema.get("nullable") is True:
                yield {"type": "null"}
            union = schema.get("anyOf") or schema.get("oneOf")
            if isinstance(union, list) and not _own_types(schema):
                waiting += union
            else:
                yield schema
        yield {}  # there are more, which may be anything

    def _target(self, schema: Schema) -> object:
        with suppress(ValueError, KeyError):
            return self._references.target(schema)
        return None


def _own_types(schema: Schema) -> set[str]:
    stated = schema.get("type")
    if named := {
        kind for kind in (stated if isinstance(stated, list) else [stated]) if isinstance(kind, str)
    }:
        return named
    return set(map(kind_of, _choices(schema) or ()))


def _choices(schema: Schema) -> list[Any] | None:
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    return choices if isinstance(choices, list) else None
