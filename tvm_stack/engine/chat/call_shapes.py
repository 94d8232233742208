"""Works out the markup of calls by comparing turns that differ in one thing."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from tvm_stack.engine.chat.markup import (
    COUNT,
    ID,
    JSON,
    KEY,
    NAME,
    TAG,
    Call,
    CallMarkup,
    Literals,
    Tags,
    common_end,
    common_start,
)

# The texts of the trial calls. No template has them, and none is part of another.
FIRST, SECOND = "probe_first", "probe_second"
KEY_A, KEY_B = "probe_a", "probe_b"
_TEXT, _OTHER_TEXT, _NUMBER = "probevalue", "probeother", 4711
_PROBE_ID = re.compile(r"probeid\d\d(?:_longer)?")

_AS_JSON = re.compile(rf"""\{{\s*(["']){KEY_A}\1\s*:\s*\1{_TEXT}\1\s*\}}""")
_BRACKETS = {"(": ")", "{": "}", "[": "]"}

Writer = Callable[[Sequence[Call]], str]  # gives what the model writes for those calls, or nothing


class ShapeError(Exception):
    """The turns do not differ in a way that markup can describe."""


def shows_calls(write: Writer) -> bool:
    text = write([(FIRST, {KEY_A: _TEXT})])
    return FIRST in text and _TEXT in text


def call_markups(write: Writer) -> tuple[CallMarkup, ...]:
    """The template's own markup, and then the same without ids, which models often leave out."""
    one = write([(FIRST, {KEY_A: _TEXT})])
    if found := _AS_JSON.search(one):
        style: Literals | Tags = JSON
        start, end = found.span()
    else:
        style, start, end = _style(write, one)
    before, after = one[:start], one[end:]
    if found and (enclosing := _enclosing_object(one, start)):
        opens, closes, keys = enclosing
        markup = CallMarkup(before[:opens], before[opens:], JSON, one[end:closes], None, one[closes:], keys)
    else:
        first, _ = _cut(before, FIRST)
        markup = CallMarkup(first, before[len(first) :], style, last=after)
    pieces = {name: _with_slots(getattr(markup, name)) for name in ("first", "head", "tail", "last")}
    two = write([(FIRST, {KEY_A: _TEXT}), (SECOND, {KEY_A: _TEXT})])
    if SECOND in two:
        call = _with_slots(one[len(markup.first) : len(one) - len(markup.last)])
        parts = _with_slots(two).split(call)
        if len(parts) != 3:
            raise ShapeError
        pieces["between"] = parts[1]
    markup = replace(markup, **pieces)
    short = replace(markup, head=re.sub(f"(?:{TAG.pattern}){ID}", "", markup.head))
    return (markup,) if short == markup else (markup, short)


def _style(write: Writer, one: str) -> tuple[Literals | Tags, int, int]:
    """How arguments are written, and where they start and end in `one`."""
    before, rest = _cut(one, KEY_A)
    to_text, after_text = _cut(rest, _TEXT)
    number = write([(FIRST, {KEY_A: _NUMBER})])
    before_number, rest = _cut(number, KEY_A)
    to_number, after_number = _cut(rest, str(_NUMBER))
    pair = write([(FIRST, {KEY_A: _TEXT, KEY_B: _OTHER_TEXT})])
    gap, _ = _cut(_cut(pair, _TEXT)[1], KEY_B)
    swapped = write([(FIRST, {KEY_B: _OTHER_TEXT, KEY_A: _TEXT})])
    sorted_keys = swapped == pair
    quote, opened = to_text.removeprefix(to_number), before.rstrip()
    if quote and after_text == quote + after_number and (close := _BRACKETS.get(opened[-1:])):
        if not after_number.lstrip().startswith(close):
            raise ShapeError
        truth = write([(FIRST, {KEY_A: True})])
        constants = ("True", "False", "None") if f"{to_number}True" in truth else JSON.constants
        separator = gap.removeprefix(quote)
        literals = Literals(opened[-1], to_number, separator, close, quote, True, constants, sorted_keys)
        return literals, len(opened) - 1, len(one) - len(after_number.lstrip()) + 1
    close = common_start(gap, after_text).rstrip()
    opening = common_end(before, gap[len(close) :])
    if not close or not after_number.startswith(close):
        raise ShapeError
    separator = gap[len(close) : len(gap) - len(opening)]
    tags = Tags(
        opening + KEY + to_text,
        before_number[len(before) - len(opening) :] + KEY + to_number,
        close.replace(KEY_A, KEY),
        separator,
        sorted_keys,
    )
    return tags, len(before) - len(opening), len(one) - len(after_text) + len(close)


def _enclosing_object(text: str, arguments: int) -> tuple[int, int, tuple[str, str]] | None:
    """The start, the end and the two keys of a JSON object that holds both the name and the arguments."""
    for start in (index for index in reversed(range(arguments)) if text[index] == "{"):
        with suppress(ValueError):
            call, end = json.JSONDecoder().raw_decode(text, start)
            name, given = ([*call][[*call.values()].index(value)] for value in (FIRST, {KEY_A: _TEXT}))
            outer = text[:start].count("{") > text[:start].count("}")
            return None if outer else (start, end, (name, given))
    return None


def _with_slots(text: str) -> str:
    text = _PROBE_ID.sub(ID, text.replace(FIRST, NAME).replace(SECOND, NAME))
    return re.sub(r"(?<![^\W_])[012](?![^\W_])", COUNT, text)


def _cut(text: str, probe: str) -> tuple[str, str]:
    before, found, after = text.partition(probe)
    if not found:
        raise ShapeError
    return before, after
