"""Turns a user's JSON Schema into one that llguidance enforces rightly.

Only what constrains a value is kept, and every reference is resolved here, so no part reaches llguidance
unseen. Where the result differs in meaning it is narrower: a value that fits it fits the user's schema,
once `repeats` has been through it.
"""

import json
import math
import re
import sys
from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import combinations, permutations
from typing import Any, NoReturn

from tvm_stack.engine.structured import string_formats
from tvm_stack.engine.structured.lookahead import ATOM, UNWRITABLE, as_one, in_rust_syntax, without_lookahead
from tvm_stack.engine.structured.references import References
from tvm_stack.engine.structured.schemas import Schema, identity, kinds_of
from tvm_stack.errors import RequestError

MAX_REFERENCE_DEPTH = 400  # schemas inside one another, with references followed

_Tags = tuple[str, ...]

_KEPT = (
    *("type", "required", "multipleOf", "minLength", "maxLength"),
    *("minItems", "maxItems", "minProperties", "maxProperties"),
)
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_UNSUPPORTED = (
    *("not", "if", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$recursiveRef", "$dynamicRef"),
    *("divisibleBy", "disallow", "extends", "x-guidance"),
)

_MOST_OPENINGS = 256  # ways to begin a set that are spelled out
_SMALLEST_BOUND = 1e-30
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
        self._references = References(root)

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
        if node.get("nullable") is True and node.get("enum") == [None]:  # how OpenAPI 3.0 spells null
            return {"type": "null"}
        out: Schema = {}
        patterns: list[str] = []
        for key, value in self._plain(node, depth).items():  # their order decides that of the properties
            if key in _KEPT or (key == "format" and value in string_formats.BUILT_IN):
                out[key] = value
            elif key in _BOUNDS:
                out |= self._bound(key, value)
            elif key in ("const", "enum"):
                out[key] = value
                self._check_literal(value)
            elif key == "pattern":
                patterns += self._patterns(value)
            elif key == "format" and isinstance(value, str) and value in string_formats.PATTERNS:
                patterns.append(string_formats.PATTERNS[value])
            elif key == "$ref":
                out |= self.reference(self._target(node), depth, tags, exact)
            elif key in ("items", "additionalProperties"):
                out[key] = self._schema(value, depth + 1, (), exact)
            elif key in ("properties", "patternProperties"):
                named = self._of_type(dict, key, value)
                spell = str if key == "properties" else self._one_pattern
                out[key] = {
                    spell(name): self._schema(each, depth + 1, (), exact) for name, each in named.items()
                }
            elif key in ("prefixItems", "allOf", "anyOf", "oneOf"):
                out |= self._several(node, key, self._of_type(list, key, value), depth + 1, tags, exact)
            elif key in _UNSUPPORTED:
                self._refuse(f"has the keyword {key}, which cannot be enforced. Remove it")
        if patterns:
            out["pattern"] = patterns.pop()
        if patterns:
            kind = {"type": out["type"]} if "type" in out else {}
            out["allOf"] = [*out.get("allOf", ()), *(kind | {"pattern": each} for each in patterns)]
        required = self._of_type(list, "required", out.get("required", []))
        if missing := [tag for tag in tags if tag in out.get("properties", ()) and tag not in required]:
            out["required"] = required = [*required, *missing]
        self._check_literal([*required, *out.get("properties", ())])
        if node.get("uniqueItems") is True:
            self._narrow_set(node, out, depth)
        return {"anyOf": [out, {"type": "null"}]} if node.get("nullable") is True else out

    def _plain(self, node: Schema, depth: int) -> Schema:
        """The node, with older or rarer spellings replaced."""
        node = dict(node)
        if isinstance(node.get("items"), list) and "prefixItems" not in node:
            node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
        for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
                node[exclusive] = node.pop(bound)
        if "propertyNames" in node:
            node |= self._with_keys(node, node.pop("propertyNames"), depth)
        return node

    def _with_keys(self, node: Schema, names: object, depth: int) -> Schema:
        """What replaces `propertyNames`."""
        constants, patterns = self._constants(names, depth), self._key_patterns(names, depth)
        if constants is None and not patterns:
            return {}
        own = self._of_type(dict, "patternProperties", node.get("patternProperties", {}))
        if "properties" in node or (own and constants is not None):
            self._refuse("has propertyNames beside other rules for keys, which cannot be enforced. Remove it")
        values = node.get("additionalProperties", True)
        if constants is not None:
            # Pydantic gives an enum of numbers for keys, and reads those from their text.
            keys = [key if isinstance(key, str) else json.dumps(key) for key in constants]
            if not node.keys() & {"minProperties", "maxProperties"} and not patterns:
                return {"properties": dict.fromkeys(keys, values), "additionalProperties": False}
            patterns.append(f"^(?:{'|'.join(map(_literal, keys))})$")
        kinds = {self._one_pattern(*patterns, pattern): each for pattern, each in own.items()}
        return {
            "patternProperties": kinds or {self._one_pattern(*patterns): values},
            "additionalProperties": False,
        }

    def _key_patterns(self, names: object, depth: int) -> list[str]:
        """What a key must match, apart from any constants."""
        self._check_depth(depth)
        if names is True:
            return []
        node = self._of_type(dict, "propertyNames", names)
        unions = () if self._constants(node, depth) is not None else ("allOf", "anyOf", "oneOf")
        if key := next((key for key in (*unions, *_UNSUPPORTED) if key in node), None):
            self._refuse(f"has the keyword {key} in propertyNames, which cannot be enforced. Remove it")
        patterns = self._key_patterns(self._target(node), depth + 1) if "$ref" in node else []
        if "pattern" in node:
            patterns.append(self._of_type(str, "pattern", node["pattern"]))
        elif pattern := string_formats.PATTERNS.get(str(node.get("format"))):
            patterns.append(pattern)
        if node.keys() & {"minLength", "maxLength"}:
            least, most = (
                self._of_type(int, key, node[key]) if key in node else ""
                for key in ("minLength", "maxLength")
            )
            patterns.append(rf"^[\s\S]{{{least or 0},{most}}}$")
        return patterns

    def _narrow_set(self, node: Schema, out: Schema, depth: int) -> None:
        """A set of named values ends once it could have them all, and starts with enough that differ."""
        constants = None if "prefixItems" in out else self._constants(node.get("items"), depth)
        if constants is None:
            return
        values = list({identity(each): each for each in constants}.values())
        out["maxItems"] = min(self._of_type(int, "maxItems", out.get("maxItems", len(values))), len(values))
        least = self._of_type(int, "minItems", out.get("minItems", 0))
        if least > 1 and 0 < math.perm(len(values), least) <= _MOST_OPENINGS:
            openings = [{"prefixItems": [{"const": x} for x in each]} for each in permutations(values, least)]
            out["allOf"] = [*out.get("allOf", ()), {"anyOf": openings}]

    def _several(
        self, node: Schema, key: str, items: list[Any], depth: int, tags: _Tags, exact: bool
    ) -> Schema:
        if key == "prefixItems":
            tags = ()
        elif key == "oneOf" and not exact and "anyOf" not in node:
            kinds = [self._kinds(each, depth) for each in items]
            objects = [each for each, own in zip(items, kinds, strict=True) if "object" in own]
            tag = self._tag(objects, depth)
            if all(a & b <= ({"object"} if tag else set()) for a, b in combinations(kinds, 2)):
                key, tags = "anyOf", tags if tag is None or tag in tags else (*tags, tag)
        return {key: [self._schema(each, depth, tags, exact or key == "oneOf") for each in items]}

    def _kinds(self, node: object, depth: int) -> set[str]:
        """The types that a value may have."""
        self._check_depth(depth)
        if not isinstance(node, dict):
            return kinds_of({})
        kinds = kinds_of(node) & (
            self._kinds(self._target(node), depth + 1) if "$ref" in node else kinds_of({})
        )
        if branches := _list(node.get("oneOf") or node.get("anyOf")):
            kinds &= {kind for each in branches for kind in self._kinds(each, depth + 1)}
        return kinds | {"null"} if node.get("nullable") else kinds

    def _tag(self, branches: list[Any], depth: int) -> str | None:
        """A property whose value tells the branches of a oneOf apart. With it, that is an anyOf."""
        tags = [self._tags(branch, depth) for branch in branches]
        for name in tags[0] if len(tags) > 1 else ():
            if all(name in each for each in tags):
                if not any(a[name] & b[name] for a, b in combinations(tags, 2)):
                    return name
        return None

    def _tags(self, node: object, depth: int) -> dict[str, set[object]]:
        """The properties of an object's schema that can have only certain values, with those."""
        self._check_depth(depth)
        if not isinstance(node, dict) or node.get("nullable"):
            return {}
        if node.get("type") == "object" and isinstance(properties := node.get("properties"), dict):
            return {
                name: values for name, each in properties.items() if (values := self._values(each, depth))
            }
        if "$ref" in node:
            return self._tags(self._target(node), depth + 1)
        union = [self._tags(each, depth + 1) for each in _list(node.get("oneOf"))]
        shared = [name for name in (union[0] if union else ()) if all(name in each for each in union)]
        return {name: {value for each in union for value in each[name]} for name in shared}

    def _values(self, node: object, depth: int) -> set[object]:
        return set(map(identity, self._constants(node, depth) or ()))

    def _constants(self, node: object, depth: int) -> list[Any] | None:
        """A list with every value that the schema allows, if it names them."""
        self._check_depth(depth)
        if not isinstance(node, dict):
            return None
        constants: Any = [node["const"]] if "const" in node else node.get("enum")
        if not isinstance(constants, list):
            constants = {"boolean": [False, True], "null": [None]}.get(str(node.get("type")))
        if constants is None and "$ref" in node:
            constants = self._constants(self._target(node), depth + 1)
        if constants is None and (branches := _list(node.get("anyOf"))):
            lists = [self._constants(each, depth + 1) for each in branches]
            constants = None if None in lists else [value for each in lists for value in each or ()]
        return [*constants, None] if constants is not None and node.get("nullable") else constants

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
        if key.startswith("exclusive") and -(2**52) < upper <= 0 and upper == int(upper):
            # Where the other bound is less than 1 away, llguidance would let this number itself through.
            return {key: sign * min(math.nextafter(upper, -math.inf), -_SMALLEST_BOUND)}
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
            return without_lookahead(in_rust_syntax(text))
        except ValueError as error:
            self._refuse(f"has look-ahead in {pattern!r:.60}, which cannot be enforced: {error}. Simplify it")

    def _one_pattern(self, *patterns: str) -> str:
        try:
            return as_one(list(map(in_rust_syntax, patterns)))
        except ValueError as error:
            self._refuse(f"has keys that must match {patterns[-1]!r:.60}, which cannot be enforced: {error}")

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

    def _target(self, node: Schema) -> object:
        try:
            return self._references.target(node)
        except ValueError as error:
            self._refuse(str(error))

    def _of_type(self, kind: type, key: str, value: object) -> Any:
        if not isinstance(value, kind):
            wanted = {"dict": "an object", "list": "an array", "str": "a string", "int": "an integer"}[
                kind.__name__
            ]
            self._refuse(f"has {json.dumps(value):.40} for {key}. Give {wanted}")
        return value

    def _refuse(self, problem: str) -> NoReturn:
        raise RequestError(f"{self._field} {problem}.", self._field)


def _literal(text: str) -> str:
    return re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", text)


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
