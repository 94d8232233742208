"""Turns a user's JSON Schema into one that llguidance enforces rightly.

Only what constrains a value is kept, and every reference is resolved here, so no part reaches llguidance
unseen. Where the result differs in meaning it is narrower: a value that fits it fits the user's schema.
"""

import json
import math
import re
import sys
from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import combinations
from typing import Any, NoReturn
from urllib.parse import unquote

from tvm_stack.engine.structured.lookahead import ATOM, UNWRITABLE, without_lookahead
from tvm_stack.engine.structured.schemas import Schema
from tvm_stack.errors import RequestError

MAX_REFERENCE_DEPTH = 400  # schemas inside one another, with references followed

_Tags = tuple[str, ...]

_KEPT = (
    *("type", "required", "multipleOf", "minLength", "maxLength"),
    *("minItems", "maxItems", "minProperties", "maxProperties"),
)
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_UNSUPPORTED = (
    *("not", "if", "contains", "uniqueItems", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$recursiveRef", "$dynamicRef"),
    *("divisibleBy", "disallow", "extends", "x-guidance"),
)
# Generators write these, and they forbid nothing.
_IDLE: dict[str, tuple[object, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
}
_DATA = ("const", "enum", "default", "examples", "example")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")

# Any format that is in neither of these is an annotation, as JSON Schema has it.
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_BASE64 = "^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
_UUID = "^[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-V[0-9a-fA-F]{3}-[89abAB][0-9a-fA-F]{3}-[0-9a-fA-F]{12}$"
_FORMAT_PATTERNS = {"byte": _BASE64, "base64": _BASE64} | {
    f"uuid{version}": _UUID.replace("V", version) for version in "1345678"
}

_LARGEST_BOUND = 2**63 - 1024  # llguidance takes a bound as a double, and then as a 64-bit integer


def enforceable(schema: Schema, field: str) -> Schema:
    """The schema must have passed `check_schema`."""
    rewriter = _Rewriter(schema, field)
    root = rewriter.reference(schema, 0, (), False)
    endless = dict(rewriter.definitions)
    while ending := [name for name, target in endless.items() if _can_end(target, endless)]:
        for name in ending:
            del endless[name]
    if endless:
        raise RequestError(
            f"No finite value satisfies a part of {field}, since it always refers onwards. "
            "Make the recursive part optional.",
            field,
        )
    return root | {"$defs": {name.rpartition("/")[2]: each for name, each in rewriter.definitions.items()}}


class _Rewriter:
    """In its methods, `tags` are properties that the value must have, to tell a union's branches apart.

    `exact` is set inside a oneOf that llguidance must prove free of overlap. Narrowing a branch there could
    hide an overlap.
    """

    def __init__(self, root: Schema, field: str) -> None:
        self.definitions: dict[str, Any] = {}  # keyed by reference
        self._field = field
        self._names: dict[tuple[int, _Tags, bool], str] = {}
        self._documents: dict[int, Schema] = {}  # for each object's id, the one that "#" means there
        self._anchors: dict[tuple[int, str], Schema] = {}
        self._index(root, root, is_schema=True)

    def reference(self, target: object, depth: int, tags: _Tags, exact: bool) -> Schema:
        if (key := (id(target), tags, exact)) not in self._names:
            name = self._names[key] = f"#/$defs/{len(self._names)}"
            self.definitions[name] = self._schema(target, depth + 1, tags, exact)
        return {"$ref": self._names[key]}

    def _schema(self, node: Any, depth: int, tags: _Tags, exact: bool) -> Any:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            self._refuse(f"has {node!r:.40} where a schema should be. Give an object")
        self._check_depth(depth)
        if node.get("not") in ({}, True):
            return False
        out: Schema = {}
        patterns: list[str] = []
        for key, value in self._plain(node).items():  # their order decides that of the properties
            if key in _KEPT or (key == "format" and value in _FORMATS):
                out[key] = value
            elif key in _BOUNDS:
                out |= self._bound(key, value)
            elif key in ("const", "enum"):
                out[key] = value
                self._check_literal(value)
            elif key == "pattern":
                patterns += self._patterns(value)
            elif key == "format" and isinstance(value, str) and value in _FORMAT_PATTERNS:
                patterns.append(_FORMAT_PATTERNS[value])
            elif key == "$ref":
                out |= self.reference(self._target(node), depth, tags, exact)
            elif key in ("items", "additionalProperties"):
                out[key] = self._schema(value, depth + 1, (), exact)
            elif key in ("properties", "patternProperties"):
                named = self._of_type(dict, key, value)
                out[key] = {name: self._schema(each, depth + 1, (), exact) for name, each in named.items()}
            elif key in ("prefixItems", "allOf", "anyOf", "oneOf"):
                out |= self._several(node, key, self._of_type(list, key, value), depth + 1, tags, exact)
            elif key in _UNSUPPORTED and value not in _IDLE.get(key, ()):
                self._refuse(f"has the keyword {key}, which cannot be enforced. Remove it")
        if patterns:
            out["pattern"] = patterns.pop()
        if patterns:
            kind = {"type": out["type"]} if "type" in out else {}
            out["allOf"] = [*out.get("allOf", ()), *(kind | {"pattern": each} for each in patterns)]
        required = self._of_type(list, "required", out.get("required", []))
        if missing := [tag for tag in tags if tag in out.get("properties", ()) and tag not in required]:
            out["required"] = required = [*required, *missing]
        self._check_object(out, required)
        return {"anyOf": [out, {"type": "null"}]} if node.get("nullable") is True else out

    def _plain(self, node: Schema) -> Schema:
        """The node, with older or rarer spellings replaced."""
        node = dict(node)
        if isinstance(node.get("items"), list) and "prefixItems" not in node:
            node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
        for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
                node[exclusive] = node.pop(bound)
        names = node.get("propertyNames")
        if isinstance(names, dict) and not node.keys() & {"properties", "patternProperties"}:
            names = self._target(names) if list(names) == ["$ref"] else names
            if isinstance(names, dict) and names.get("type", "string") == "string":
                keys = names.keys() - {"type", "title", "description"}
                values, pattern = node.get("additionalProperties", True), names.get("pattern")
                if keys == {"enum"} and (texts := _strings(names["enum"])):
                    node["properties"] = dict.fromkeys(texts, values)
                elif keys == {"pattern"} and isinstance(pattern, str):
                    node["patternProperties"] = {pattern: values}
                else:
                    return node
                node |= {"propertyNames": True, "additionalProperties": False}
        return node

    def _several(
        self, node: Schema, key: str, items: list[Any], depth: int, tags: _Tags, exact: bool
    ) -> Schema:
        if key == "prefixItems":
            tags = ()
        elif key == "oneOf" and not exact and "anyOf" not in node and (tag := self._tag(items, depth)):
            key, tags = "anyOf", tags if tag in tags else (*tags, tag)
        return {key: [self._schema(each, depth, tags, exact or key == "oneOf") for each in items]}

    def _tag(self, branches: list[Any], depth: int) -> str | None:
        """A property whose value tells the branches of a oneOf apart. With it, that is an anyOf."""
        tags = [self._tags(branch, depth) for branch in branches]
        for name in tags[0] if len(tags) > 1 else ():
            if all(name in each for each in tags):
                if not any(a[name] & b[name] for a, b in combinations(tags, 2)):
                    return name
        return None

    def _tags(self, node: object, depth: int) -> dict[str, set[str]]:
        """The properties of an object's schema that can have only certain values, with those."""
        self._check_depth(depth)
        if not isinstance(node, dict) or node.get("nullable"):
            return {}
        if node.get("type") == "object" and isinstance(properties := node.get("properties"), dict):
            return {name: values for name, each in properties.items() if (values := self._values(each))}
        if "$ref" in node:
            return self._tags(self._target(node), depth + 1)
        union = [self._tags(each, depth + 1) for each in _list(node.get("oneOf"))]
        shared = [name for name in (union[0] if union else ()) if all(name in each for each in union)]
        return {name: {value for each in union for value in each[name]} for name in shared}

    def _values(self, node: object) -> set[str]:
        if isinstance(node, dict) and "$ref" in node and not node.get("nullable"):
            node = self._target(node)
        if not isinstance(node, dict) or node.get("nullable"):
            return set()
        values = [node["const"]] if "const" in node else _list(node.get("enum"))
        return set(map(repr, values)) if all(type(each) in (str, int, bool) for each in values) else set()

    def _bound(self, key: str, value: object) -> Schema:
        """Moves a bound inwards, to a number that llguidance reads as it is."""
        if isinstance(value, bool) or not isinstance(value, int | float):
            self._refuse(f"has {value!r:.40} for {key}. Give a number")
        sign = 1 if "aximum" in key else -1
        upper = sign * value
        if upper >= sys.float_info.max:  # it holds for every double, and a bound would rule out exponents
            return {}
        if upper < -_LARGEST_BOUND:
            self._refuse(f"has a {key} that only numbers beyond 2**63 satisfy. Use a string")
        if abs(upper) <= 2**53:
            return {key: value}
        upper = min(upper, _LARGEST_BOUND)
        near = float(upper)
        while max(Decimal(near), Decimal(repr(near))) > upper:
            near = math.nextafter(near, -math.inf)
        return {key: sign * int(near)}

    def _patterns(self, pattern: object) -> list[str]:
        text = self._of_type(str, "pattern", pattern)
        if any(map(_is_control, set(ATOM.findall(text)))):  # llguidance would leave it out of the string
            self._refuse(f"has a control character in {text!r:.40}, which no answer can hold. Remove it")
        try:
            return without_lookahead(text)
        except ValueError as error:
            self._refuse(f"has look-ahead in {pattern!r:.60}, which cannot be enforced: {error}. Simplify it")

    def _check_object(self, out: Schema, required: list[Any]) -> None:
        self._check_literal([*required, *out.get("properties", ())])
        free = out.get("additionalProperties") is not False or out.get("patternProperties")
        if free and isinstance(least := out.get("minProperties"), int) and least > len(required) + 1:
            self._refuse(
                f"has a minProperties of {least}, which a model could meet by repeating a key. "
                "Name the keys in required"
            )

    def _check_literal(self, value: object) -> None:
        for leaf in _leaves(value):
            if isinstance(leaf, int | float) and abs(leaf) > 2**53:
                self._refuse("has a constant beyond 2**53, which would be rounded. Make it a string")
            if isinstance(leaf, str) and not UNWRITABLE.isdisjoint(leaf):
                self._refuse(f"has a control character in {leaf!r:.40}, which no answer can hold. Remove it")

    def _check_depth(self, depth: int) -> None:
        if depth > MAX_REFERENCE_DEPTH:
            self._refuse(
                f"is nested more than {MAX_REFERENCE_DEPTH} levels deep, with references followed. Flatten it"
            )

    def _index(self, node: object, document: Schema, is_schema: bool) -> None:
        """`is_schema` is false for a table of names and for data, where "$id" is only a key."""
        if isinstance(node, list):
            for item in node:
                self._index(item, document, is_schema)
        elif isinstance(node, dict):
            name = node.get("$id") if is_schema else None
            if isinstance(name, str) and name.partition("#")[0]:
                document = node
            self._documents[id(node)] = document
            older = name.partition("#")[2] if isinstance(name, str) else None
            for anchor in (older, node.get("$anchor"), node.get("$dynamicAnchor")) if is_schema else ():
                if anchor and isinstance(anchor, str):
                    self._anchors[id(document), anchor] = node
            for key, value in node.items():
                if is_schema and key in _NAMED and isinstance(value, dict):
                    self._documents[id(value)] = document
                    self._index(list(value.values()), document, True)
                else:
                    self._index(value, document, is_schema and key not in _DATA)

    def _target(self, node: Schema) -> object:
        reference, document = node["$ref"], self._documents[id(node)]
        if not isinstance(reference, str) or not reference.startswith("#"):
            self._refuse(
                f'refers to {reference!r:.80}, but nothing is fetched. Copy it in, as "#/$defs/name"'
            )
        anchor, *steps = unquote(reference[1:]).split("/")
        try:
            target: Any = self._anchors[id(document), anchor] if anchor else document
            for step in steps:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target[int(name) if isinstance(target, list) and name.isdecimal() else name]
        except (LookupError, TypeError, ValueError):
            self._refuse(f"refers to {reference!r:.80}, which does not exist. Define it")
        return target

    def _of_type(self, kind: type, key: str, value: object) -> Any:
        if not isinstance(value, kind):
            wanted = {"dict": "an object", "list": "an array", "str": "a string"}[kind.__name__]
            self._refuse(f"has {json.dumps(value):.40} for {key}. Give {wanted}")
        return value

    def _refuse(self, problem: str) -> NoReturn:
        raise RequestError(f"{self._field} {problem}.", self._field)


def _is_control(atom: str) -> bool:
    """Whether a character or class of a pattern stands only for characters that no answer can hold."""
    try:
        matched = set(re.findall(atom, "".join(map(chr, range(0x300))))) - {""}
    except re.error:
        return False
    return bool(matched) and matched <= UNWRITABLE


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _can_end(node: object, endless: Mapping[str, object]) -> bool:
    """Whether a value can be written without entering a reference in `endless`."""
    if not isinstance(node, dict):
        return True
    if node.get("$ref") in endless:
        return False
    needed = list(node.get("allOf", ()))
    if node.get("type") == "object":
        needed += [node.get("properties", {}).get(name) for name in _strings(node.get("required"))]
    if node.get("type") == "array" and node.get("minItems"):
        needed += node.get("prefixItems", [])[:1] or [node.get("items")]
    choices = [node.get(key) for key in ("anyOf", "oneOf")]
    return all(_can_end(part, endless) for part in needed) and all(
        any(_can_end(part, endless) for part in parts) for parts in choices if parts
    )


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _strings(value: object) -> list[str]:
    return [each for each in _list(value) if isinstance(each, str)]
