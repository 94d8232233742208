"""Reads a checkpoint's `response_template`, Transformers' description of its answers, as markup.

Its patterns are regular expressions. Each is turned into the texts that it stands for.
"""

import re
from collections.abc import Collection, Mapping
from itertools import product
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from msgspec.structs import replace

from tvm_stack.engine.chat.markup import (
    FREE,
    ID,
    JSON,
    KEY,
    NAME,
    CallMarkup,
    Literals,
    Markup,
    Span,
    Tags,
    python_calls,
)
from tvm_stack.errors import first_line

_VALUE, _SPACE = "\x0e", "\x0f"  # stand for a parameter's value, and for white space that may be left out
_MOST_SPELLINGS = 4


class UnreadableError(Exception):
    """The description is damaged, or says something that markup cannot."""


def stated_markup(spec: Mapping[str, Any], ends: Collection[str]) -> Markup:
    """`ends` are the spellings of the tokens that end an answer, which the parser never sees."""
    try:
        return _markup(spec, ends)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, re.error) as error:
        raise UnreadableError(f"{type(error).__name__}: {first_line(error)}") from error


def _markup(spec: Mapping[str, Any], ends: Collection[str]) -> Markup:
    if spec.get("version", 1) != 1:
        raise UnreadableError(f"it has version {spec['version']!r:.20}")
    fields = dict(spec["fields"])

    def span(field: Mapping[str, Any]) -> Span:
        opening = _anchors(field, "open")[0]
        return Span(opening, _before_end(_anchors(field, "close"), ends) if opening else "")

    names = [name for name in ("reasoning_content", "thinking", "reasoning") if name in fields]
    reasoning = span(fields.pop(names[0])) if names else None
    content = span(fields.pop("content", {}))
    calls = _calls(fields.pop("tool_calls"), ends) if "tool_calls" in fields else ()
    if fields:
        raise UnreadableError(f"it has the field {next(iter(fields))!r:.40}, for which no API has a place")
    if reasoning and not (reasoning.open.strip() and reasoning.close.strip()):
        raise UnreadableError("its reasoning lacks an opening or a close")
    # Transformers drops what is in no field. That is the header with which a model starts its next part.
    return Markup(reasoning, content, calls, _anchors(spec, "start_anchor")[0] if content.open else "")


def _calls(field: Mapping[str, Any], ends: Collection[str]) -> tuple[CallMarkup, ...]:
    kind, given = field.get("content", "text"), field.get("content_args", {})
    function = (field.get("transform") or {}).get("function", "{content}")
    if isinstance(function, str):
        function = {key: f"{function[:-1]}.{key}}}" for key in ("name", "arguments")}
    name, arguments = (function[key].strip("{}").removeprefix("content.") for key in ("name", "arguments"))
    close = _before_end(_anchors(field, "close", {name: NAME}), ends)
    calls = []
    for opening in _anchors(field, "open", {name: NAME}):
        first, named, head = opening.partition(NAME)
        if kind == "python-call-list":
            calls.append(python_calls(opening, close))
        elif named and arguments == "content":
            between = close + first if field.get("repeats") else None
            calls.append(CallMarkup(first, NAME + head, _style(kind, given), between=between, last=close))
        elif kind == "json" and _style(kind, given) == JSON and "." not in name + arguments:
            call = CallMarkup(
                opening, f'{{"{name}": "{NAME}", "{arguments}": ', JSON, "}", None, close, (name, arguments)
            )
            if field.get("transform_each"):
                calls.append(replace(call, first=opening + "[", between=", ", last="]" + close))
            else:
                calls.append(replace(call, between=close + opening if field.get("repeats") else None))
        else:
            raise UnreadableError(f"its calls are {kind!r:.40}, in a shape that is not known")
    return tuple(calls)


def _style(kind: str, given: Mapping[str, Any]) -> Literals | Tags:
    if kind == "json":
        ((quote, closing),) = given.get("string_delims") or [('"', '"')]
        if quote != closing:
            raise UnreadableError("its strings open and close differently")
        if given.get("unquoted_keys"):
            return Literals(assign=":", separator=",", quote=quote, bare_keys=True)
        return Literals(quote=quote)
    if kind != "xml-inline" or given.get("merge_duplicates"):
        raise UnreadableError(f"its arguments are {kind!r:.40}, in a shape that is not known")
    by = given.get("value_parser_by") or {"group": "", "parsers": {}}
    spellings = _spellings(given["tag_pattern"], {"key": KEY, "value": _VALUE, by["group"]: ID})
    padded = re.sub(f"{_SPACE}(?={_VALUE})|(?<={_VALUE}){_SPACE}", "\n", spellings[0])
    opening, close = padded.replace(_SPACE, "").split(_VALUE)
    # The group that picks a value's parser says whether that value is a string.
    marks = {parser.get("name", "text") == "text": mark for mark, parser in by["parsers"].items()}
    if marks and len(marks) < 2:
        marks[not next(iter(marks))] = {"true": "false", "false": "true"}[next(iter(marks.values()))]
    return Tags(opening.replace(ID, marks.get(True, ID)), opening.replace(ID, marks.get(False, ID)), close)


def _before_end(closes: list[str], ends: Collection[str]) -> str:
    cut = [min((close.partition(end)[0] for end in ends), key=len, default=close) for close in closes]
    return next(filter(str.strip, cut), "")


def _anchors(field: Mapping[str, Any], key: str, slots: Mapping[str, str] | None = None) -> list[str]:
    if (pattern := field.get(f"{key}_pattern")) is not None:
        return [text.replace(_SPACE, "") for text in _spellings(pattern, slots or {})]
    texts = field.get(key, "")
    return [texts] if isinstance(texts, str) else [text + "" for text in texts[:_MOST_SPELLINGS]]


def _spellings(pattern: str, slots: Mapping[str, str]) -> list[str]:
    """`slots` has what stands for each named group. Any other is taken for an id."""
    parsed = _parser.parse(re.sub(r"\(\?<(?=\w)", "(?P<", pattern))
    groups = {number: slots.get(name, ID) for name, number in parsed.state.groupdict.items()}

    def sequence(nodes: Any) -> list[str]:
        texts = [""]
        for operation, value in nodes:
            texts = ["".join(pair) for pair in product(texts, node(str(operation), value))][:_MOST_SPELLINGS]
        return texts

    def node(operation: str, value: Any) -> list[str]:
        match operation, value:
            case "LITERAL", code:
                return [chr(code)]
            case "AT" | "ASSERT" | "ASSERT_NOT", _:
                return [""]
            case "SUBPATTERN", (number, _, _, inner):
                return [groups[number]] if number in groups else sequence(inner)
            case "GROUPREF", number:
                return [groups[number]]
            case "BRANCH", (_, branches):
                return [text for branch in branches for text in sequence(branch)]
            case "IN", items if all(str(kind) == "LITERAL" for kind, _ in items):
                return [chr(code) for _, code in items]
            case "IN", [(_, category)] if str(category) == "CATEGORY_SPACE":
                return [" "]
            case "IN" | "ANY" | "NOT_LITERAL", _:
                return [FREE]
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT", (least, most, inner):
                texts = sequence(inner)
                if texts[0].isspace():
                    return [texts[0] if least else _SPACE]
                if texts == [FREE]:
                    return [ID if least else FREE]
                if most == 1:
                    return texts if least else ["", *texts]
        raise UnreadableError(f"its pattern {pattern!r:.60} is beyond what markup can say")

    return sequence(parsed)
