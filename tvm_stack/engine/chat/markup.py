"""How a model marks reasoning and tool calls in its text, as data. The parser and the grammar read it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from itertools import takewhile
from typing import Any

from msgspec import Struct, structs

# In a piece of markup, these stand for a function's name, a parameter's name, a call's id, its number, and
# any short text or none.
NAME, KEY, ID, COUNT, FREE = SLOTS = "\x01", "\x02", "\x03", "\x04", "\x05"
ID_LENGTH = 9  # some templates refuse a call id of any other length

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z][A-Z_ ]*\]")
_WORD = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)

Call = tuple[str, Mapping[str, Any]]  # a function's name and its arguments


class Start(Enum):
    """Where in the assistant's turn a prompt ends."""

    OPEN = auto()  # the answer may open with reasoning
    REASONING = auto()  # the prompt has opened it
    ANSWER = auto()  # reasoning is over, or turned off
    IN_REASONING = auto()  # these two continue text that the prompt has begun
    IN_CONTENT = auto()


class Span(Struct, frozen=True):
    open: str = ""
    close: str = ""


class Literals(Struct, frozen=True, tag=True):
    """Arguments whose values show their own types, as in {"a": 1} or (a=1). The defaults are JSON's."""

    open: str = "{"
    assign: str = ": "
    separator: str = ", "
    close: str = "}"
    quote: str = '"'  # one of several characters encloses text that has no escapes
    bare_keys: bool = False
    constants: tuple[str, str, str] = ("true", "false", "null")
    sorted_keys: bool = False


class Tags(Struct, frozen=True, tag=True):
    """Arguments that are each `text VALUE close` if a string, and otherwise `other VALUE close`."""

    text: str  # it has KEY, as `other` does
    other: str
    close: str
    separator: str = ""
    sorted_keys: bool = False
    guard: Span | None = None  # it may enclose a string that looks like markup, as XML's CDATA does
    python_values: bool = False  # lists and objects are as Python prints them, and not JSON


JSON = Literals()


class CallMarkup(Struct, frozen=True):
    """Calls are written as `first CALL between CALL ... last`, and a call is `head ARGUMENTS tail`."""

    first: str
    head: str
    arguments: Literals | Tags = JSON
    tail: str = ""
    between: str | None = None  # None: the template takes only one call a turn
    last: str = ""
    keys: tuple[str, str] | None = None  # those of the name and the arguments, if a call is one JSON object

    @property
    def bare(self) -> bool:
        """Whether no marker announces a call, so that one can only open the answer."""
        return not self.first.strip('[({ \n"')

    @property
    def marker(self) -> str:
        """The start of a call that tells it from text."""
        start = re.split(f"[{''.join(SLOTS)}]", self.first + self.head)[0].strip()
        return start[:1] if self.bare else (TAG.match(start) or re.match(r"\S*", start) or [""])[0]

    def write(self, calls: Sequence[Call]) -> str:
        if self.between is None and len(calls) > 1:
            return "\n".join(self.write([call]) for call in calls)
        text = ""
        for index, (name, arguments) in enumerate(calls):
            slots = {ord(NAME): name, ord(ID): f"{index:0{ID_LENGTH}}", ord(COUNT): str(index)}
            before = "" if index else self.first
            after = self.last if index == len(calls) - 1 else self.between or ""
            text += (before + self.head).translate(slots) + _written(self.arguments, arguments)
            text += (self.tail + after).translate(slots)
        return text.replace(FREE, "")


class Markup(Struct, frozen=True):
    reasoning: Span | None = None
    content: Span = Span()  # what encloses the answer itself
    calls: tuple[CallMarkup, ...] = ()  # the model may write any of these, and we write the first
    restart: str = ""  # what follows the end of the reasoning, before the next part of the turn

    @property
    def in_parts(self) -> bool:
        """Whether each part of a turn, the content too, starts with markup of its own."""
        return bool(self.reasoning and self.restart and self.content.open.strip())

    @property
    def body(self) -> str | None:
        """The tag that ends each part's header, if the turn is a series of channels."""
        if not (self.reasoning and self.in_parts):
            return None
        openings = (self.reasoning.open, self.content.open, *(call.head for call in self.calls))
        ends = {words(opening.strip())[-1] for opening in openings}
        return ends.pop() if len(ends) == 1 else None

    @property
    def text(self) -> str:
        """All its pieces together, in which to look for a token's spelling."""
        return "\n".join(_strings(self))


def words(text: str) -> list[str]:
    """Splits markup into tags, runs of letters and single characters."""
    return _WORD.findall(text)


def common_start(first: str, second: str) -> str:
    """In whole words."""
    return "".join(_shared(words(first), words(second)))


def common_end(first: str, second: str) -> str:
    return "".join(reversed(_shared(words(first)[::-1], words(second)[::-1])))


def readable(markup: str) -> str:
    """Markup on one line, for a message."""
    names = dict(zip(map(ord, SLOTS), ("NAME", "KEY", "ID", "N", ""), strict=True))
    return "".join(c if c.isprintable() else "?" for c in " ".join(markup.translate(names).split()))


def _shared(first: list[str], second: list[str]) -> list[str]:
    return [word for word, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Struct | tuple):
        for item in structs.astuple(value) if isinstance(value, Struct) else value:
            yield from _strings(item)


def _written(style: Literals | Tags, arguments: Mapping[str, Any]) -> str:
    if isinstance(style, Tags):
        return style.separator.join(
            (style.text if isinstance(value, str) else style.other).replace(KEY, key)
            + (value if isinstance(value, str) else _literal(JSON, value))
            + style.close.replace(KEY, key)
            for key, value in arguments.items()
        )
    members = (
        (key if style.bare_keys else _literal(JSON, key)) + style.assign + _literal(style, value)
        for key, value in arguments.items()
    )
    return style.open + style.separator.join(members) + style.close


def _literal(style: Literals, value: object) -> str:
    if value is None or isinstance(value, bool):
        return style.constants[(True, False, None).index(value)]
    if isinstance(value, str) and len(style.quote) > 1:
        return style.quote + value + style.quote
    if isinstance(value, list):
        return f"[{style.separator.join(_literal(style, item) for item in value)}]"
    if isinstance(value, dict):
        return _written(style if style.open == "{" else Literals(constants=style.constants), value)
    return json.dumps(value, ensure_ascii=False)


def json_calls(first: str, between: str | None, last: str, arguments_key: str = "arguments") -> CallMarkup:
    head = f'{{"name": "{NAME}", "{arguments_key}": '
    return CallMarkup(first, head, JSON, "}", between, last, ("name", arguments_key))


def python_calls(first: str, last: str) -> CallMarkup:
    arguments = Literals("(", "=", ", ", ")", bare_keys=True, constants=("True", "False", "None"))
    return CallMarkup(first + "[", NAME, arguments, between=", ", last="]" + last)
