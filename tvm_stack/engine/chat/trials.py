"""Derives a model's markup from its chat template, by rendering trial turns and parsing others back."""

import itertools
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from msgspec import structs

from tvm_stack.engine.chat.call_shapes import named_calls, shows_calls, written_calls
from tvm_stack.engine.chat.history import PARTS, Habits
from tvm_stack.engine.chat.markup import TAG, Call, Markup, Span, Start, json_calls
from tvm_stack.engine.chat.output_parser import AnswerParser, assembled
from tvm_stack.engine.chat.trial_turns import (
    ANSWER,
    FIRST,
    FUNCTIONS,
    KEY_A,
    KEY_B,
    PROBE,
    QUESTION,
    SECOND,
    THOUGHT,
    TOOLS,
    USER,
    Render,
    Turn,
    Turns,
)

# These are unlike the calls that the markup is derived from.
_VALUES = {
    "count": -3,
    "flag": True,
    KEY_A: "12",
    KEY_B: "é, {x} = [y] <i> &\n z",
    "rows": [{"k": "v", "n": 1.5}],
}
PROOF: list[Call] = [(SECOND, _VALUES), (FIRST, {})]

_OUR_CALLS = json_calls("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
_ID_KINDS: tuple[Literal["any", "short", "named"], ...] = ("any", "short", "named")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thought", "tool_plan", PARTS)
_THINK_END = re.compile(r"</[\w:]*(?:think|thought|reason)\w*>|\[/THINK\]")
_NAMED_CONTENT = re.compile(r"(<(response|answer)>)(</\2>)")


@dataclass(frozen=True)
class Format:
    """All that is known of how a model and its template write a turn."""

    markup: Markup  # it has no calls if their markup could not be found
    habits: Habits
    switches: tuple[str, ...]  # the template's variables that turn reasoning on and off
    origin: str  # where the markup of calls is from
    notes: tuple[str, ...] = ()  # what could not be followed


def derive(render: Render, source: str, ends: Collection[str], added_tokens: Collection[str]) -> Format:
    """`ends` are the spellings of the tokens that end an answer."""
    turns = Turns(render, source, ends)
    lists_tools, writes_calls = FIRST in turns.tool_prompt, _find_call_habits(turns)
    markup, unread = _text_markup(turns)
    origin = "the chat template"
    if writes_calls:
        markup = structs.replace(markup, calls=written_calls(turns, added_tokens))
        if not _reads_calls(turns, markup):
            markup, writes_calls = structs.replace(markup, calls=()), lists_tools
    if not markup.calls and not lists_tools and turns.prompt:
        turns.habits = Habits(reasoning_key=turns.habits.reasoning_key)
        markup = structs.replace(markup, calls=(_OUR_CALLS,))
        origin = "tvmstack's own instructions, since the template has no tools"
    elif lists_tools and "tool_calls" not in source:
        markup = structs.replace(markup, calls=named_calls(turns.tool_prompt, added_tokens))
        origin = "the tag that the template or the tokenizer names"
    habits = _habits(turns, markup, lists_tools, writes_calls)
    if turns.out_of_time:
        return Format(Markup(), Habits(), (), origin, ("the chat template is too slow to derive its markup",))
    note = "the markup of reasoning could not be derived, so any reasoning comes as part of the answer"
    return Format(markup, habits, turns.switches, origin, (note,) if unread else ())


def start_of(prompt: str, markup: Markup) -> Start:
    ending, reasoning = prompt.rstrip(), markup.reasoning
    if markup.content.open.strip() and ending.endswith(markup.content.open.strip()):
        return Start.IN_CONTENT
    if reasoning is None or ending.endswith(reasoning.close.strip()):
        return Start.ANSWER
    return Start.REASONING if ending.endswith(reasoning.open.strip()) else Start.OPEN


def read_back(markup: Markup, text: str, start: Start = Start.OPEN) -> tuple[str, str, list[Call] | None]:
    """The reasoning, the content and the calls in a trial turn. None if a call's JSON is broken."""
    reasoning, content, calls = assembled(AnswerParser(markup, start, FUNCTIONS).push(text, final=True))
    try:
        return reasoning, content.strip(), [(name, json.loads(arguments)) for name, arguments in calls]
    except ValueError:
        return reasoning, content.strip(), None


def _find_call_habits(turns: Turns) -> bool:
    """Whether the template writes calls, given in some form."""
    forms = itertools.product(_ID_KINDS, (False, True), (False, True)) if "tool_calls" in turns.source else ()
    for ids, as_text, null in forms:
        turns.habits = habits = Habits(ids=ids, arguments_as_text=as_text, null_content=null)
        if shows_calls(turns):
            # A template that prints the arguments as they come would write Python's form of an object.
            if f"{{'{KEY_A}'" in turns.calls((FIRST, {KEY_A: "a"})):
                turns.habits = replace(habits, arguments_as_text=True)
                if f'{{"{KEY_A}"' not in turns.calls((FIRST, {KEY_A: "a"})):
                    turns.habits = habits
            return True
    turns.habits = Habits()
    return False


def _text_markup(turns: Turns) -> tuple[Markup, bool]:
    """The markup of reasoning and content, and whether there is reasoning that it cannot read."""
    if thought := _thought(turns):
        turns.reasoning = reasoning = _reasoning_span(turns, thought)
        content, restart = _content_span(turns), ""
        if reasoning and ANSWER in thought.written:
            gap = thought.written.partition(THOUGHT + reasoning.close)[2].partition(ANSWER)[0]
            restart = gap.rstrip().removesuffix(content.open.strip())
        markup = Markup(reasoning, content, restart=restart if restart.strip() else "")
        if _reads_reasoning(turns, markup):
            return markup, False
    # A template that drops the reasoning of earlier turns still names its tags.
    close = found[0] if (found := _THINK_END.search(turns.source)) else "</think>"
    named = found or "<think>" in turns.source
    turns.reasoning = Span(close.replace("/", "", 1), close) if named else None
    return Markup(turns.reasoning, _content_span(turns)), not named and bool(thought or turns.switches)


def _thought(turns: Turns) -> Turn | None:
    """A turn with reasoning, under whichever name the template reads that."""
    habits = turns.habits
    for key in _REASONING_KEYS:
        if key == _REASONING_KEYS[0] or ("thinking" if key == PARTS else key) in turns.source:
            turns.habits = replace(habits, reasoning_key=key)
            for turn in (turns.turn(ANSWER, [], THOUGHT), turns.turn("", [(FIRST, {})], THOUGHT)):
                before, found, _ = turn.written.partition(THOUGHT)
                # A template that takes no parts may print their list.
                if found and not re.search("['\"]thinking['\"]", before):
                    return turn
    turns.habits = habits
    return None


def _reasoning_span(turns: Turns, turn: Turn) -> Span | None:
    opening, _, after = turn.written.partition(THOUGHT)
    tags = 1  # in the close
    rest = turns.prompt.rpartition(QUESTION)[2].removeprefix(turn.header)
    if not opening.strip() and not TAG.search(rest):  # the prompt opens it with words that the turn lacks
        opening = rest
    if not opening.strip():
        # The prompt opens it, with as many of its last tags as tell it from a prompt with reasoning off.
        off = turns.render([USER], **dict.fromkeys(turns.switches, False)).rstrip() if turns.switches else ""
        ends = [turn.header[tag.start() :] for tag in TAG.finditer(turn.header)][::-1]
        tags = next((count for count, end in enumerate(ends, 1) if not off.endswith(end.strip())), 1)
        opening = ends[tags - 1] if ends else ""
    closes = list(TAG.finditer(after.partition(PROBE)[0]))
    return Span(opening, after[: closes[tags - 1].end()]) if len(closes) >= tags and opening.strip() else None


def _content_span(turns: Turns) -> Span:
    before, found, after = turns.answer(ANSWER).partition(ANSWER)
    if found and before.strip():
        return Span(before, after if after.strip() else "")
    named = _NAMED_CONTENT.search(turns.prompt)
    return Span(named[1], named[3]) if named else Span()


def _reads_reasoning(turns: Turns, markup: Markup) -> bool:
    thought, answer = f"{THOUGHT}, and\n\nmore.", f"{ANSWER} too."
    header, written = turns.turn(answer, [], thought)
    if THOUGHT in written:
        start = Start.REASONING if written.lstrip().startswith(THOUGHT) else Start.OPEN
        return read_back(markup, written, start) == (thought, answer, [])
    header, written = turns.turn("", PROOF[1:], thought)
    return read_back(markup, written, start_of(header, markup))[0] == thought


def _reads_calls(turns: Turns, markup: Markup) -> bool:
    if not markup.calls:
        return False
    for calls in [PROOF] if markup.calls[0].between is not None else [[call] for call in PROOF]:
        if read_back(markup, turns.calls(*calls)) != ("", "", calls):
            return False
    if any(end in turns.calls(PROOF[1]) for end in turns.ends):  # the answer would stop before its call
        return False
    # A template may drop text that comes with a call, or write it last, as reasoning or as its own turn.
    text = turns.answer(ANSWER, PROOF[:1])
    if SECOND not in text.rpartition(ANSWER)[2] or any(end in text for end in turns.ends):
        return True
    reasoning, content, found = read_back(markup, text)
    return reasoning + content in ("", ANSWER) and found == PROOF[:1]


def _habits(turns: Turns, markup: Markup, lists_tools: bool, writes_calls: bool) -> Habits:
    call = [(FIRST, {KEY_A: "a"})]
    asking = turns.message("", call) if writes_calls else turns.message(ANSWER)
    result = {"role": "tool", "tool_call_id": turns.call_id(0), "name": FIRST, "content": "proberesult"}
    system = {"role": "system", "content": "probesystem"}
    with_result = turns.render([system, USER, asking, result], TOOLS)
    has_results = "proberesult" in turns.render([USER, asking, result], TOOLS)
    return replace(
        turns.habits,
        system_role="probesystem" in turns.render([system, USER]),
        later_system="probesystem" in turns.render([USER, turns.message(ANSWER), system, USER]),
        system_before_result="probesystem" in with_result or "proberesult" not in with_result,
        lists_tools=lists_tools,
        writes_calls=writes_calls,
        writes_results=has_results and (lists_tools or writes_calls),
        several_calls=not (writes_calls and markup.calls and markup.calls[0].between is None),
        text_beside_reasoning=not writes_calls or bool(turns.turn(ANSWER, call, THOUGHT).written),
    )
