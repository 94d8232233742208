"""Works out the markup of calls by comparing turns that differ in one thing."""

import json
import re
from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from tvm_stack.engine.chat.markup import (
    COUNT,
    ID,
    JSON,
    KEY,
    NAME,
    TAG,
    CallMarkup,
    Literals,
    Span,
    Tags,
    common_end,
    common_start,
    json_calls,
    python_calls,
)
from tvm_stack.engine.chat.trial_turns import ANSWER, FIRST, KEY_A, KEY_B, SECOND, Turns

_TEXT, _OTHER_TEXT, _NUMBER = "probevalue", "probeother", 4711
_PROBE_ID = re.compile(r"probeid\d\d(?:_longer)?")
_CALL_TAG = re.compile(
    r"[<\[][^\w/]*(?:(?:begin|start)_)?(?:(?:tool|function).?calls?|python.tag)(?:.(?:begin|start))?\W*[>\]]",
    re.IGNORECASE,
)
_LONGEST_CLOSE = 200  # characters; more is the template's own text, and not the model's
_AS_JSON = re.compile(rf"""\{{\s*(["']){KEY_A}\1\s*:\s*\1{_TEXT}\1\s*\}}""")
_BRACKETS = {"(": ")", "{": "}", "[": "]"}


class _ShapeError(Exception):
    """The turns do not differ in a way that markup can describe."""


def shows_calls(turns: Turns) -> bool:
    text = turns.calls((FIRST, {KEY_A: _TEXT}))
    return FIRST in text and _TEXT in text


def written_calls(turns: Turns, added_tokens: Collection[str]) -> tuple[CallMarkup, ...]:
    """The template's own markup, then the variants of it that models write. Nothing if it has no shape."""
    try:
        markup = _markup(turns)
    except _ShapeError:
        return ()
    variants = [markup, replace(markup, head=re.sub(f"(?:{TAG.pattern}){ID}", "", markup.head))]  # with no id
    if inner := re.fullmatch(rf"\s*(?:{TAG.pattern})\s*(<.+)", markup.first, re.DOTALL):
        variants.append(replace(markup, first=inner[1]))  # with the outer of two tags forgotten
    if markup.bare:  # the model may still write a tag that it has, and needs one after text
        tags = sorted(filter(_CALL_TAG.fullmatch, added_tokens))[:3]
        variants += [replace(markup, first=tag + markup.first) for tag in tags]
        _, _, rest = turns.answer(ANSWER, [(FIRST, {})]).partition(ANSWER)
        if not markup.keys and FIRST in rest and (first := rest.partition(FIRST)[0]).strip():
            variants.append(replace(markup, first=first))
    return tuple(dict.fromkeys(variants))


def named_calls(prompt: str, added_tokens: Collection[str]) -> tuple[CallMarkup, ...]:
    """For a template that lists tools and never writes a call: each usual form, inside the model's tag."""
    known = [*TAG.findall(prompt), *sorted(added_tokens)]
    if not (opening := next(filter(_CALL_TAG.fullmatch, known), "")):
        return ()
    letters = re.sub(r"[\W_]|begin|start", "", opening.lower())
    closings = (tag for tag in known if tag != opening and re.sub(r"[\W_]|end", "", tag.lower()) == letters)
    closing, pad = next(closings, ""), "\n" if f"{opening}\n" in prompt else ""
    listed, python = json_calls(opening + "[", ", ", "]" + closing), python_calls(opening, closing)
    single = json_calls(opening + pad, f"{pad}{closing}\n{opening}{pad}", pad + closing)
    if re.search("json (list|array)", prompt, re.IGNORECASE):
        return listed, single, python
    return (single, listed, python) if "json" in prompt.lower() else (python, listed, single)


def _markup(turns: Turns) -> CallMarkup:
    one = turns.calls((FIRST, {KEY_A: _TEXT}))
    if found := _AS_JSON.search(one):
        style: Literals | Tags = JSON
        start, end = found.span()
    else:
        style, start, end = _style(turns, one)
    before, after = one[:start], one[end:]
    if found and (enclosing := _enclosing_object(one, start)):
        opens, closes, keys = enclosing
        markup = CallMarkup(before[:opens], before[opens:], JSON, one[end:closes], None, one[closes:], keys)
    else:
        first, _ = _cut(before, FIRST)
        markup = CallMarkup(first, before[len(first) :], style, last=after)
    pieces = {name: _with_slots(getattr(markup, name)) for name in ("first", "head", "tail", "last")}
    two = turns.calls((FIRST, {KEY_A: _TEXT}), (SECOND, {KEY_A: _TEXT}))
    if SECOND in two:
        call = _with_slots(one[len(markup.first) : len(one) - len(markup.last)])
        parts = _with_slots(two).split(call)
        if len(parts) != 3:
            raise _ShapeError
        pieces["between"] = parts[1]
    if len(markup.last) > _LONGEST_CLOSE:
        raise _ShapeError
    return replace(markup, **pieces)


def _style(turns: Turns, one: str) -> tuple[Literals | Tags, int, int]:
    """How arguments are written, and where they start and end in `one`."""
    before, rest = _cut(one, KEY_A)
    to_text, after_text = _cut(rest, _TEXT)
    number = turns.calls((FIRST, {KEY_A: _NUMBER}))
    before_number, rest = _cut(number, KEY_A)
    to_number, after_number = _cut(rest, str(_NUMBER))
    pair = turns.calls((FIRST, {KEY_A: _TEXT, KEY_B: _OTHER_TEXT}))
    gap, _ = _cut(_cut(pair, _TEXT)[1], KEY_B)
    swapped = turns.calls((FIRST, {KEY_B: _OTHER_TEXT, KEY_A: _TEXT}))
    sorted_keys = swapped == pair
    quote, opened = to_text.removeprefix(to_number), before.rstrip()
    if quote and after_text == quote + after_number and (close := _BRACKETS.get(opened[-1:])):
        if not after_number.lstrip().startswith(close):
            raise _ShapeError
        truth = turns.calls((FIRST, {KEY_A: True}))
        constants = ("True", "False", "None") if f"{to_number}True" in truth else JSON.constants
        separator = gap.removeprefix(quote)
        literals = Literals(opened[-1], to_number, separator, close, quote, True, constants, sorted_keys)
        return literals, len(opened) - 1, len(one) - len(after_number.lstrip()) + 1
    close = common_start(gap, after_text).rstrip()
    opening = common_end(before, gap[len(close) :])
    if not close or not after_number.startswith(close):
        raise _ShapeError
    separator = gap[len(close) : len(gap) - len(opening)]
    awkward = f"{_TEXT}<\n{_OTHER_TEXT}"
    guarded = (
        turns.calls((FIRST, {KEY_A: awkward})).removeprefix(before + KEY_A + to_text).removesuffix(after_text)
    )
    guard_open, found, guard_close = guarded.partition(awkward)
    tags = Tags(
        opening + KEY + to_text,
        before_number[len(before) - len(opening) :] + KEY + to_number,
        close.replace(KEY_A, KEY),
        separator,
        sorted_keys,
        Span(guard_open, guard_close) if found and guard_open and guard_close else None,
        f"['{_TEXT}']" in turns.calls((FIRST, {KEY_A: [_TEXT]})),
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
        raise _ShapeError
    return before, after
