"""The format in use for a model: what its template shows, and what its checkpoint states."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from msgspec import structs

from tvm_stack.engine.chat.markup import Literals, Markup, readable
from tvm_stack.engine.chat.response_template import UnreadableError, stated_markup
from tvm_stack.engine.chat.trials import PROOF, Format, read_back


def with_stated(derived: Format, spec: Mapping[str, Any], ends: Collection[str]) -> Format:
    """Follows a `response_template`. Where the two agree the derived markup stays, since it is more exact."""
    try:
        stated = stated_markup(spec, ends)
    except UnreadableError as error:
        return replace(
            derived, notes=(*derived.notes, f"the checkpoint's response_template is not followed, as {error}")
        )
    markup, origin = derived.markup, derived.origin
    sample = f"{stated.content.open}answer{stated.content.close}"
    if stated.reasoning:
        sample = f"{stated.reasoning.open}thought{stated.reasoning.close}{stated.restart}{sample}"
    if read_back(markup, sample) != read_back(stated, sample):
        markup = structs.replace(stated, reasoning=stated.reasoning or markup.reasoning, calls=markup.calls)
    if unread := tuple(call for call in stated.calls if not _reads(markup, call.write(PROOF[:1]))):
        if not _reads(stated, unread[0].write(PROOF[:1])):
            return replace(
                derived,
                notes=(
                    *derived.notes,
                    "the checkpoint's response_template is not followed, as its calls do not parse back",
                ),
            )
        markup = structs.replace(markup, calls=unread + (markup.calls if derived.habits.writes_calls else ()))
        origin = "the checkpoint's response_template"
    return replace(derived, markup=markup, origin=origin, notes=() if markup.reasoning else derived.notes)


def _reads(markup: Markup, text: str) -> bool:
    return read_back(markup, text) == ("", "", PROOF[:1])


def described(found: Format) -> dict[str, str]:
    """What `serve` and `inspect` say, by subject."""
    markup = found.markup
    calls = "refused, since their markup could not be derived from the chat template"
    if markup.calls:
        call = markup.calls[0]
        style = call.arguments
        kind = (
            "tagged parameters"
            if not isinstance(style, Literals)
            else "Python calls"
            if style.open == "("
            else "JSON"
        )
        calls = f"{kind} after {readable(call.marker)}" if not call.bare else f"{kind} with no tag"
        calls = f"{f'{kind} in a channel' if markup.body else calls}, from {found.origin}"
    reasoning = "none"
    if markup.reasoning:
        reasoning = f"between {readable(markup.reasoning.open)} and {readable(markup.reasoning.close)}"
    return {"tool calls": calls, "reasoning": reasoning} | (
        {"warning": "; ".join(found.notes)} if found.notes else {}
    )
