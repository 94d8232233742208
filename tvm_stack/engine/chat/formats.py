"""The format in use for a model: what its template shows, and what its checkpoint states."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from msgspec import structs

from tvm_stack.engine.chat.markup import CallMarkup, Literals, Markup, Tags, readable
from tvm_stack.engine.chat.response_template import UnreadableError, stated_markup
from tvm_stack.engine.chat.trials import PROOF, Format, read_back


def with_stated(derived: Format, spec: Mapping[str, Any], ends: Collection[str]) -> Format:
    """Follows a `response_template`. Where the two agree the derived markup stays, since it is more exact."""
    try:
        stated = stated_markup(spec, ends)
        if not all(_reads(stated, call) for call in stated.calls):
            raise UnreadableError("a call in its markup does not parse back")
    except UnreadableError as error:
        note = f"the checkpoint's response_template is not followed: {error}"
        return replace(derived, notes=(*derived.notes, note))
    markup, origin = derived.markup, derived.origin
    sample = f"{stated.content.open}answer{stated.content.close}"
    if stated.reasoning:
        sample = f"{stated.reasoning.open}thought{stated.reasoning.close}{stated.restart}{sample}"
    if read_back(markup, sample) != read_back(stated, sample):
        markup = structs.replace(stated, reasoning=stated.reasoning or markup.reasoning, calls=markup.calls)
    if unread := tuple(call for call in stated.calls if not _reads(markup, call)):
        markup = structs.replace(markup, calls=unread + (markup.calls if derived.habits.writes_calls else ()))
        origin = "the checkpoint's response_template"
    return replace(derived, markup=markup, origin=origin, notes=() if markup.reasoning else derived.notes)


def _reads(markup: Markup, call: CallMarkup) -> bool:
    return read_back(markup, call.write(PROOF[:1])) == ("", "", PROOF[:1])


def described(found: Format) -> dict[str, str]:
    """What `serve` and `inspect` say, by subject."""
    markup = found.markup
    words = {"tool calls": "refused, since their markup could not be derived", "reasoning": "none"}
    if markup.calls:
        call = markup.calls[0]
        place = "in a channel" if markup.body else "with no tag" if call.bare else f"after {call.marker}"
        words["tool calls"] = f"{_kind(call.arguments)} {readable(place)}, from {found.origin}"
    if markup.reasoning:
        words["reasoning"] = readable(f"between {markup.reasoning.open} and {markup.reasoning.close}")
    return words | ({"warning": "; ".join(found.notes)} if found.notes else {})


def _kind(style: Literals | Tags) -> str:
    if isinstance(style, Tags):
        return "tagged parameters"
    return "Python calls" if style.open == "(" else "JSON with bare keys" if style.bare_keys else "JSON"
