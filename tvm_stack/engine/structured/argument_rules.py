"""The grammar of a call's arguments, for markup in which they are not JSON.

The schema has been through `enforceable`, so its references all point into its own `$defs`.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from tvm_stack.engine.chat.markup import JSON, KEY, Literals, Tags
from tvm_stack.engine.structured.rules import ANY, Rules, quoted, regex
from tvm_stack.engine.structured.schemas import Schema
from tvm_stack.engine.structured.shapes import Shapes, Text
from tvm_stack.errors import RequestError

_OF_OBJECTS = {"type", "properties", "required", "additionalProperties", "$defs"}
_BARE_KEY = re.compile(r"[^\W\d][\w.-]{0,127}")
_TAGGED_KEY = re.compile(r'(?!\s)[^\n<>"]{1,128}(?<!\s)')
# Templates print these as Python does about as often as they write JSON.
_CONSTANTS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}
_FREE_KEY = r"/[A-Za-z0-9_$@][A-Za-z0-9_$@.\-]{0,63}/"


class ArgumentRules:
    """A value whose schema the markup's own syntax cannot hold is written as JSON. The parser reads both."""

    def __init__(
        self,
        rules: Rules,
        style: Literals | Tags,
        root: Schema,
        field: str,
        json_rule: Callable[[Schema], str],
    ) -> None:
        self._rules, self._style, self._root, self._field, self._json_rule = (
            rules,
            style,
            root,
            field,
            json_rule,
        )
        self._shapes = Shapes(root)
        self._references: dict[str, str] = {}

    def arguments(self) -> str:
        schema = self._shapes.resolved(self._root)
        if beyond := sorted(schema.keys() - _OF_OBJECTS):
            if isinstance(self._style, Literals) and self._style.open == "{":
                return self._json(schema)
            raise RequestError(
                f"{self._field} has {beyond[0]} at its top, which cannot be enforced in this model's markup "
                "for calls. Move it into a parameter.",
                self._field,
            )
        return self._object(schema)

    def _object(self, schema: Schema) -> str:
        style, rules = self._style, self._rules
        required, free = schema.get("required", []), schema.get("additionalProperties", True)
        properties = dict(schema.get("properties", {}))
        properties |= {key: free for key in required if key not in properties}
        keys = [key for key, each in properties.items() if each is not False or key in required]
        separator = rules.text(style.separator)
        # Working backwards: `first` matches the other members if none came before, and `rest` if some did.
        first = rest = ""
        if not properties and free is not False and not (isinstance(style, Tags) and KEY in style.close):
            member = self._member(None, free)
            first = rules.add(f"({member} ({separator} {member})*)?")
        for key in reversed(sorted(keys, key=str.lower) if style.sorted_keys else keys):
            member = self._member(key, properties[key])
            if key in required:
                first, rest = rules.add(f"{member} {rest}"), rules.add(f"{separator} {member} {rest}")
            else:
                first = rules.add(f"{member} {rest} | {first}" if first else f"({member} {rest})?")
                rest = rules.add(f"({separator} {member})? {rest}")
        if isinstance(style, Tags):
            return first or '""'
        return f"{rules.text(style.open)} {first} {rules.text(style.close)}"

    def _member(self, key: str | None, schema: Any) -> str:
        """With no key, the model chooses one."""
        style, rules = self._style, self._rules
        if isinstance(style, Literals):
            bare = key is None or _BARE_KEY.fullmatch(key)
            name = _FREE_KEY if key is None else quoted(key if bare else json.dumps(key, ensure_ascii=False))
            return rules.add(f"{name} {rules.text(style.assign)} {self._literal(schema, style)}")
        if key is not None and not _TAGGED_KEY.fullmatch(key):
            raise RequestError(
                f"{self._field} has the parameter {key!r:.40}, which this model's markup cannot spell. "
                "Rename it.",
                self._field,
            )
        slots = {KEY: _FREE_KEY if key is None else quoted(key)}
        opens_text, opens_other = rules.text(style.text, slots), rules.text(style.other, slots)
        close = style.close.replace(KEY, key or "")
        if schema is True or schema == {}:
            any_text = self._text(Text(None, 0, None, False), close)
            if style.text == style.other:  # the parser reads it as JSON if it is
                return rules.add(f"{opens_text} {any_text}")
            return rules.add(f"{opens_text} {any_text} | {opens_other} {self._json({})} {rules.text(close)}")
        if text := self._shapes.text(schema):
            null = (
                [f"{opens_other} {quoted(word + close)}" for word in _CONSTANTS["null"]]
                if text.nullable
                else []
            )
            words = [] if text.choices == [] else [f"{opens_text} {self._text(text, close)}"]
            return rules.add(" | ".join(words + null))
        return rules.add(f"{opens_other} {self._literal(schema, JSON)} {rules.text(close)}")

    def _text(self, text: Text, close: str) -> str:
        """A string as it is, and what closes it."""
        if text.choices:
            return self._rules.add(" | ".join(quoted(choice + close) for choice in text.choices))
        length = f"/(?s:.{{{text.least},{'' if text.most is None else text.most}}})/"
        solid = regex(close.strip())
        body = self._rules.terminal(
            f"{length if text.least or text.most is not None else ANY} & ~/(?s:.*){solid}(?s:.*)/"
        )
        return self._rules.add(f"{body} {quoted(close)}", lazy=True)

    def _literal(self, schema: Any, style: Literals) -> str:
        rules = self._rules
        if isinstance(schema, dict) and schema.keys() == {"$ref"}:
            if (pointer := schema["$ref"]) not in self._references:
                name = self._references[pointer] = rules.reserve()
                rules.define(name, self._literal(self._root["$defs"][pointer.rpartition("/")[2]], style))
            return self._references[pointer]
        if not isinstance(schema, dict):
            return self._any_literal(style) if schema else self._json(schema)
        if schema.keys() == {"anyOf"}:
            return rules.add(
                " | ".join(self._literal(each, style) for each in schema["anyOf"] if each is not False)
            )
        if schema.keys() == {"type"}:
            if isinstance(kind := schema["type"], list) and kind:
                return self._literal({"anyOf": [{"type": each} for each in kind]}, style)
            if isinstance(kind, str) and kind in _CONSTANTS:
                return rules.add(" | ".join(map(quoted, _CONSTANTS[kind])))
        if len(style.quote) == 1:
            return self._json(schema)
        if not schema:
            return self._any_literal(style)
        if (text := self._shapes.text(schema)) and text.choices != []:
            string = f"{rules.text(style.quote)} {self._text(text, style.quote)}"
            return rules.add(
                string + (f" | {self._literal({'type': 'null'}, style)}" if text.nullable else "")
            )
        if schema.get("type") == "object" and schema.keys() <= _OF_OBJECTS and style.open == "{":
            return rules.add(self._object(schema))
        if schema.get("type") == "array" and schema.keys() <= {"type", "items", "minItems", "maxItems"}:
            return self._array(schema, style)
        return self._json(schema)

    def _array(self, schema: Schema, style: Literals) -> str:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if type(least) is not int or not (most is None or (type(most) is int and most >= max(least, 1))):
            return self._json(schema)
        item = self._literal(schema.get("items", True), style)
        more = self._rules.add(f"{self._rules.text(style.separator)} {item}")
        count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f"{item} {more}{count}"
        return self._rules.add(f'"[" ({items}){"" if least else "?"} "]"')

    def _any_literal(self, style: Literals) -> str:
        if "" not in self._references:
            name = self._references[""] = self._rules.reserve()
            kinds = ("string", "number", "boolean", "null", "array", "object")
            self._rules.define(name, " | ".join(self._literal({"type": kind}, style) for kind in kinds))
        return self._references[""]

    def _json(self, schema: Any) -> str:
        """It takes along only the definitions that it needs, so that equal schemas share a rule."""
        schema = {"allOf": [schema]} if isinstance(schema, bool) else schema
        needed: Schema = {}
        waiting = [schema := {key: value for key, value in schema.items() if key != "$defs"}]
        while waiting:
            for name in re.findall(r'"\$ref": "#/\$defs/(\d+)"', json.dumps(waiting.pop())):
                if name in self._root["$defs"] and name not in needed:
                    needed[name] = self._root["$defs"][name]
                    waiting.append(needed[name])
        return self._rules.add(self._json_rule(schema | {"$defs": needed}))
