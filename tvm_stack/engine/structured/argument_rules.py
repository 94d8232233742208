"""The grammar of a call's arguments, for markup in which they are not JSON.

The schema has been through `enforceable`, so its references all point into its own `$defs`.
"""

import json
import re
from collections.abc import Callable
from functools import partial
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
        self._values = Literals(quote="'")  # how what is inside a value is written
        if isinstance(style, Tags) and not style.python_values:
            self._values = JSON
        elif isinstance(style, Literals) and style.open == "{":
            self._values = style
        self._references: dict[str, str] = {}

    def arguments(self) -> str:
        schema, style = self._shapes.resolved(self._root), self._style
        if not (beyond := sorted(schema.keys() - _OF_OBJECTS)):
            return self._object(schema, style)
        if isinstance(style, Literals) and style.open == "{":
            return self._json(schema)
        raise RequestError(
            f"{self._field} has {beyond[0]} at its top, which cannot be enforced in this model's markup "
            "for calls. Move it into a parameter.",
            self._field,
        )

    def _object(self, schema: Schema, style: Literals | Tags) -> str:
        rules = self._rules
        required, free = schema.get("required", []), schema.get("additionalProperties", True)
        properties = dict(schema.get("properties", {}))
        properties |= {key: free for key in required if key not in properties}
        keys = [key for key, each in properties.items() if each is not False or key in required]
        separator = self._spaced(style.separator)
        member = partial(self._tagged, style) if isinstance(style, Tags) else partial(self._assigned, style)
        # Working backwards: `first` matches the other members if none came before, and `rest` if some did.
        first = rest = ""
        if not properties and free is not False and not (isinstance(style, Tags) and KEY in style.close):
            one = member(None, free)
            first = rules.add(f"({one} ({separator} {one})*)?")
        for key in reversed(sorted(keys, key=str.lower) if style.sorted_keys else keys):
            one = member(key, properties[key])
            if key in required:
                first, rest = rules.add(f"{one} {rest}"), rules.add(f"{separator} {one} {rest}")
            else:
                first = rules.add(f"{one} {rest} | {first}" if first else f"({one} {rest})?")
                rest = rules.add(f"({separator} {one})? {rest}")
        if isinstance(style, Tags):
            return first or '""'
        return f"{rules.text(style.open)} {first} {rules.text(style.close)}"

    def _assigned(self, style: Literals, key: str | None, schema: Any) -> str:
        """With no key, the model chooses one."""
        if style.bare_keys and (key is None or _BARE_KEY.fullmatch(key)):
            name = _FREE_KEY if key is None else quoted(key)
        else:
            string = self._json if len(style.quote) > 1 else self._literal
            name = string({"type": "string"} if key is None else {"const": key})
        return self._rules.add(f"{name} {self._spaced(style.assign)} {self._literal(schema)}")

    def _tagged(self, style: Tags, key: str | None, schema: Any) -> str:
        rules = self._rules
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
            null = [f"{opens_other} {quoted(word + close)}" for word in _CONSTANTS["null"] if text.nullable]
            words = [] if text.choices == [] else [f"{opens_text} {self._text(text, close)}"]
            return rules.add(" | ".join(words + null))
        return rules.add(f"{opens_other} {self._literal(schema)} {rules.text(close)}")

    def _spaced(self, mark: str) -> str:
        """A comma or a colon may have a space after it or not."""
        return f'{quoted(mark.strip())} " "?' if mark.strip() in (",", ":") else self._rules.text(mark)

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

    def _literal(self, schema: Any) -> str:
        rules = self._rules
        if schema is True or schema == {}:
            kinds = ("string", "number", "boolean", "null", "array", "object")
            return self._recursive("", {"anyOf": [{"type": kind} for kind in kinds]})
        if schema is False:
            return self._json(schema)
        kind = schema.get("type")
        if schema.keys() == {"$ref"}:
            return self._recursive(schema["$ref"], self._root["$defs"][schema["$ref"].rpartition("/")[2]])
        if schema.keys() == {"anyOf"}:
            return rules.add(" | ".join(self._literal(each) for each in schema["anyOf"] if each is not False))
        if schema.keys() == {"type"} and isinstance(kind, list) and kind:
            return self._literal({"anyOf": [{"type": each} for each in kind]})
        if schema.keys() == {"type"} and isinstance(kind, str) and kind in _CONSTANTS:
            return rules.add(" | ".join(map(quoted, _CONSTANTS[kind])))
        if self._values == JSON:
            return self._json(schema)
        if (text := self._shapes.text(schema)) and text.choices != []:
            null = [self._literal({"type": "null"})] if text.nullable else []
            return rules.add(" | ".join([*self._strings(text, schema), *null]))
        if kind == "object" and schema.keys() <= _OF_OBJECTS:
            return rules.add(self._object(schema, self._values))
        if kind == "array" and schema.keys() <= {"type", "items", "minItems", "maxItems"}:
            return self._array(schema)
        return self._json(schema)

    def _strings(self, text: Text, schema: Schema) -> list[str]:
        if len(quote := self._values.quote) > 1:
            return [f"{self._rules.text(quote)} {self._text(text, quote)}"]
        if text.choices:
            simple = (
                choice for choice in text.choices if choice.isprintable() and not {"'", "\\"} & {*choice}
            )
            return [self._json(schema), *(quoted(f"'{choice}'") for choice in simple)]
        count = f"{{{text.least},{'' if text.most is None else text.most}}}"
        return [self._json(schema), rf"""/'(?:[^'\\\x00-\x1f]|\\['"\\nrt]){count}'/"""]

    def _array(self, schema: Schema) -> str:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if type(least) is not int or not (most is None or (type(most) is int and most >= max(least, 1))):
            return self._json(schema)
        item = self._literal(schema.get("items", True))
        more = self._rules.add(f"{self._spaced(',')} {item}")
        count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f"{item} {more}{count}"
        return self._rules.add(f'"[" ({items}){"" if least else "?"} "]"')

    def _recursive(self, pointer: str, schema: Any) -> str:
        if pointer not in self._references:
            self._references[pointer] = self._rules.reserve()
            self._rules.define(self._references[pointer], self._literal(schema))
        return self._references[pointer]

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
