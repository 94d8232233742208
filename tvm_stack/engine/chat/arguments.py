"""Turns a call's arguments into JSON as they arrive, from whichever markup the model writes them in."""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import lru_cache

from msgspec.structs import replace

from tvm_stack.engine.chat.markup import JSON, Literals, Tags
from tvm_stack.engine.chat.reader import SPACE, Atoms, Patterns, Reader, Reading, exact, loose, patterns
from tvm_stack.engine.structured.schemas import MAX_DEPTH
from tvm_stack.engine.structured.shapes import Shapes, kind_of

Give = Callable[[str], object]

_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_WORD_END = patterns((r"[^\w.+-]",))
_BARE_KEY = patterns((r"""([^\n<>"'=:,(){}\[\]]{1,128})""",))
_CONTAINER = patterns((SPACE, r"[\[{]"))
_HEX = "[0-9a-fA-F]"
_ESCAPES = patterns(
    (r"\\", r'["\\/bfnrt]'), (r"\\", "u", *[_HEX] * 4), (r"\\", "x", _HEX, _HEX), (r"\\", "'"), (r"\\",)
)


class MalformedError(Exception):
    """The text ends, or leaves the markup, in the middle of the arguments."""


class Values:
    """Reads literals of JSON, of Python, or with a model's own quotes, and gives them out as JSON."""

    def __init__(self, reader: Reader, quote: str = '"') -> None:
        self._reader = reader
        self._quotes, self._starts = _any_of(quote, '"', "'"), _any_of("{", "[", quote, '"', "'")

    def members(
        self, give: Give, style: Literals, parameters: Shapes | None, depth: int = 0
    ) -> Reading[None]:
        """Reads an object whose bracket is open. Its values get the types that `parameters` has for them."""
        give("{")
        separator = ""
        while not (yield from self.skip(style.close)):
            give(separator)
            key = yield from self.key(give, style.assign)
            give(": ")
            types = parameters.types(parameters.parameter(key)) if parameters else frozenset()
            yield from self.value(give, types, depth + 1)
            separator = ", "
            yield from self.separator(style.separator, style.close)
        give("}")

    def key(self, give: Give, assign: str = ":") -> Reading[str]:
        if start := (yield from self._reader.match(self._quotes)):
            parts: list[str] = []
            try:
                yield from self._string(parts.append, start.text)
            finally:
                give("".join(parts))
            key: str = json.loads("".join(parts))
        elif bare := (yield from self._reader.match(_BARE_KEY)):
            give(_quoted(key := bare.slot.strip()))
        else:
            raise MalformedError
        if not (yield from self.skip(assign)):
            raise MalformedError
        return key

    def separator(self, separator: str, close: str) -> Reading[None]:
        if not (yield from self.skip(separator)) and separator.strip():
            if not (yield from self._reader.peek(_any_of(close))):
                raise MalformedError

    def whole(self) -> Reading[object]:
        parts: list[str] = []
        yield from self.value(parts.append)
        try:
            return json.loads("".join(parts))
        except ValueError:  # an integer of thousands of digits
            raise MalformedError from None

    def value(self, give: Give, types: Collection[str] = (), depth: int = 0) -> Reading[None]:
        yield from self._reader.space()
        start = yield from self._reader.match(self._starts)
        if depth > 2 * MAX_DEPTH:
            raise MalformedError
        if start is None:
            yield from self._word(give, types)
        elif start.text == "{":
            yield from self.members(give, JSON, None, depth)
        elif start.text == "[":
            give("[")
            separator = ""
            while not (yield from self.skip("]")):
                give(separator)
                yield from self.value(give, (), depth + 1)
                separator = ", "
                yield from self.separator(",", "]")
            give("]")
        elif not types or "string" in types:
            yield from self._string(give, start.text)
        else:
            parts: list[str] = []
            try:
                yield from self._string(parts.append, start.text)
                parts = [typed(json.loads("".join(parts)), types)]
            finally:
                give("".join(parts))

    def skip(self, markup: str) -> Reading[bool]:
        yield from self._reader.space()
        return (yield from self._reader.match(_any_of(markup.strip()))) is not None

    def _word(self, give: Give, types: Collection[str]) -> Reading[None]:
        parts: list[str] = []
        yield from self._reader.until(_WORD_END, parts.append)
        word = "".join(parts)
        if not _NUMBER.fullmatch(word) and word.lower() not in _CONSTANTS:
            give(word)
            raise MalformedError
        literal = _CONSTANTS.get(word.lower(), word)
        give(typed(word, types) if types and literal != "null" else literal)

    def _string(self, give: Give, quote: str) -> Reading[None]:
        reader, ends = self._reader, _any_of(quote) if len(quote) > 1 else _any_of(quote, "\\")
        give('"')
        while (yield from reader.until(ends, lambda text: give(_quoted(text)[1:-1]))):
            if (yield from reader.match(_any_of(quote))):
                give('"')
                return
            escape = yield from reader.match(_ESCAPES)
            assert escape
            give((escape.text, escape.text, "\\u00" + escape.text[2:], "'", "\\\\")[escape.which])
        raise MalformedError


def read_tags(
    reader: Reader, give: Give, style: Tags, parameters: Shapes, ends: Patterns, closes_at_end: bool
) -> Reading[None]:
    """`ends` are what may follow the last argument. With `closes_at_end`, so may the end of the text."""
    openings = tag_openings(style)
    give("{")
    separator = ""
    yield from reader.space()
    while opening := (yield from reader.match(openings)):
        key = opening.slot.strip()
        give(f"{separator}{_quoted(key)}: ")
        # Some markup says whether a value is a string.
        is_text = None if style.text == style.other else opening.which % 2 == 0
        yield from _tagged_value(reader, give, style, ends, parameters, key, is_text)
        separator = ", "
    if not (yield from reader.peek(ends)) and not (closes_at_end and (yield from reader.ended())):
        raise MalformedError
    give("}")


@lru_cache(maxsize=64)
def tag_openings(style: Tags) -> Patterns:
    """Those of a string and of another value, in turn."""
    return patterns(
        *(
            loose(before + opening) + _padding(opening[len(opening.rstrip()) :])
            for before in dict.fromkeys((style.separator.strip(), ""))
            for opening in (style.text, style.other)
        )
    )


def _tagged_value(
    reader: Reader,
    give: Give,
    style: Tags,
    ends: Patterns,
    parameters: Shapes,
    key: str,
    is_text: bool | None,
) -> Reading[None]:
    """A value whose type is in doubt is read whole. Any other streams."""
    schema = parameters.parameter(key)
    types, plain = parameters.types(schema), parameters.text(schema) is not None
    if types and "string" not in types and (yield from reader.peek(_CONTAINER)):
        # Its own syntax says where it ends, even if a string in it has the closing tag.
        yield from Values(reader).value(give, types)
        yield from reader.space()
        yield from _tagged_text(reader, give, style, ends)
        return
    if style.guard and (yield from reader.match(_any_of(style.guard.open))):
        style, streams = replace(style, close=style.guard.close + style.close), True
    elif is_text is None:
        exceptions = _not_text(style, may_be_quoted=not plain, nullable="null" in types)
        streams = (plain or types == {"string"}) and not (yield from reader.peek(exceptions))
    else:
        streams = is_text and (not types or "string" in types)
    if streams:
        give('"')
        yield from _tagged_text(reader, lambda text: give(_quoted(text)[1:-1]), style, ends)
        give('"')
        return
    parts: list[str] = []
    try:
        yield from _tagged_text(reader, parts.append, style, ends)
        parts = [typed("".join(parts), types)]
    finally:
        give("".join(parts))


def _tagged_text(reader: Reader, give: Give, style: Tags, ends: Patterns) -> Reading[None]:
    close = patterns(_closing(style))
    while (yield from reader.until(close, give)):
        found = yield from reader.match(close)
        space = yield from reader.space()
        # The closing tag is part of the value, as in a file of XML, unless more markup follows it.
        if (yield from reader.peek(tag_openings(style))) or (yield from reader.peek(ends)):
            return
        reader.drop_unfinished(tag_openings(style))
        reader.drop_unfinished(ends)
        if (yield from reader.ended()):
            return
        assert found
        give(found.text + space)
    raise MalformedError


@lru_cache(maxsize=64)
def _closing(style: Tags) -> Atoms:
    return _padding(style.close[: -len(style.close.lstrip())]) + loose(style.close)


def _not_text(style: Tags, may_be_quoted: bool, nullable: bool) -> Patterns:
    """The starts of a value that must be read whole."""
    nulls = [(SPACE, *exact(word), SPACE, *_closing(style)) for word in ("null", "None") if nullable]
    return patterns(exact('"') if may_be_quoted else None, *nulls)


def _padding(space: str) -> Atoms:
    """White space that the template puts around a value. Any more is the value's own."""
    return tuple(f"{re.escape(character)}?" for character in space)


def typed(text: str, types: Collection[str]) -> str:
    """The JSON of the value that some text spells, if that has one of the types. Otherwise of the text."""
    reader, parts = Reader(), list[str]()
    reader.feed(text.strip(), final=True)
    with suppress(MalformedError, ValueError):
        next(Values(reader).value(parts.append), None)
        value = json.loads(literal := "".join(parts))
        kind = kind_of(value)
        if not reader.take(1):
            if not types or kind in types or (kind == "integer" and "number" in types):
                return literal
            if kind == "number" and "integer" in types and value.is_integer():
                return str(int(value))
            if kind == "integer" and "boolean" in types and "string" not in types and value in (0, 1):
                return json.dumps(bool(value))
            if "string" not in types:
                return literal
    return _quoted(text)


@lru_cache(maxsize=256)
def _any_of(*texts: str) -> Patterns:
    return patterns(*map(exact, texts))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
