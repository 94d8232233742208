"""Derives a model's markup from its chat template, by rendering trial turns and parsing others back."""

import itertools
import json
import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from tvm_stack.engine.chat.call_shapes import (
    FIRST,
    KEY_A,
    KEY_B,
    SECOND,
    ShapeError,
    call_markups,
    shows_calls,
)
from tvm_stack.engine.chat.history import PARTS, Habits, Plain, adapted
from tvm_stack.engine.chat.markup import (
    TAG,
    Call,
    CallMarkup,
    Markup,
    Span,
    Start,
    common_start,
    json_calls,
    python_calls,
)
from tvm_stack.engine.chat.output_parser import AnswerParser, assembled
from tvm_stack.engine.chat.sandbox import MAX_SECONDS

Render = Callable[[list[Plain], list[Any] | None, Mapping[str, Any]], str]  # it may raise anything

OUR_CALLS = json_calls("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")

_QUESTION, _THOUGHT, _ANSWER, _RESULT = "probequestion", "probethought", "probeanswer", "proberesult"
_USER: Plain = {"role": "user", "content": _QUESTION}
_SWITCHES = ("enable_thinking", "thinking", "reasoning")  # the variables by which templates turn reasoning on
_REASONING_KEYS = ("reasoning_content", "reasoning", "thought", "tool_plan", PARTS)

_TYPES = {KEY_A: "string", KEY_B: "string", "count": "integer", "flag": "boolean", "rows": "array"}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "A key."} for key, kind in _TYPES.items()}
    | {"rows": {"type": "array", "items": {"type": "object"}, "description": "A key."}},
    "required": [],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A probe.", "parameters": _PARAMETERS}}
    for name in (FIRST, SECOND)
]
FUNCTIONS = dict.fromkeys((FIRST, SECOND), _PARAMETERS)
# These are unlike the calls that the markup is derived from.
PROOF: list[Call] = [
    (
        SECOND,
        {"count": -3, "flag": True, KEY_A: "12", KEY_B: "é, {x} = [y]\n z", "rows": [{"k": "v", "n": 1.5}]},
    ),
    (FIRST, {}),
]

_THINK_END = re.compile(r"</[\w:]*(?:think|thought|reason)\w*>|\[/THINK\]")
_NAMED_CONTENT = re.compile(r"(<(response|answer)>)(</\2>)")
_CALL_TAG = re.compile(
    r"[<\[]\W*(?:(?:begin|start)_)?(?:(?:tool|function).?calls?|python.tag)(?:.(?:begin|start))?\W*[>\]]",
    re.I,
)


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
    return _Trials(render, source, ends).derive(added_tokens)


def start_of(prompt: str, reasoning: Span | None) -> Start:
    ending = prompt.rstrip()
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


class _Trials:
    def __init__(self, render: Render, source: str, ends: Collection[str]) -> None:
        self._render, self._source, self._ends = render, source, ends
        self._deadline = time.thread_time() + MAX_SECONDS
        self._habits = Habits()
        self._variables: dict[str, Any] = {}
        self._reasoning: Span | None = None
        self._switches = tuple(
            name
            for name in _SWITCHES
            if name in source
            and self._trial([_USER], **{name: True}) != self._trial([_USER], **{name: False})
        )
        self._variables = dict.fromkeys(self._switches, True)
        self._prompts = {
            False: self._trial([_USER]),
            True: self._trial([_USER], _TOOLS),
        }  # by whether it has tools

    def derive(self, added_tokens: Collection[str]) -> Format:
        lists_tools = FIRST in self._prompts[True]
        writes_calls = self._find_call_habits()
        thought = self._thought()
        self._reasoning = self._reasoning_span(thought) if thought else self._named_reasoning()
        content = self._content_span()
        if writes_calls:
            calls, origin = self._written_calls(added_tokens), "the chat template"
        elif "tool_calls" in self._source or not self._prompts[False]:  # it takes them in some other form
            calls, origin = (), ""
        elif lists_tools:
            calls, origin = (
                self._named_calls(added_tokens),
                "the tag that the template or the tokenizer names",
            )
        else:
            calls, origin = (OUR_CALLS,), "tvmstack's own instructions, since the template has no tools"
        markup = Markup(self._reasoning, content, calls)
        if thought and self._reasoning:
            markup = structs.replace(markup, restart=self._restart(thought[1], markup))
        unread = bool(thought) and not self._reads_reasoning(markup, writes_calls)
        if unread:
            markup = structs.replace(markup, reasoning=self._named_reasoning(), restart="")
        if writes_calls and not self._reads_calls(markup):
            markup = structs.replace(markup, calls=())
        habits = self._other_habits(markup, lists_tools, writes_calls)
        if time.thread_time() > self._deadline:
            return Format(
                Markup(), Habits(), (), "", (f"the template's trials took more than {MAX_SECONDS} s",)
            )
        note = "the markup of reasoning could not be derived, so reasoning comes as part of the answer"
        return Format(
            markup, habits, self._switches, origin, (note,) if unread and not markup.reasoning else ()
        )

    def _trial(self, messages: list[Plain], tools: list[Any] | None = None, /, **variables: Any) -> str:
        if time.thread_time() > self._deadline:
            return ""
        try:
            plain, _ = adapted(messages, None, self._habits, None)
            return self._render(plain, tools, {"add_generation_prompt": True} | self._variables | variables)
        except Exception:  # how a template says that it takes no such messages
            return ""

    def _turn(self, content: str = "", calls: Sequence[Call] = (), thought: str = "") -> tuple[str, str]:
        """A turn from the user's text on, as what the prompt has too and what the model then writes."""
        messages = [_USER, _assistant(content, calls, thought, self._habits)]
        text = self._trial(messages, _TOOLS if calls else None, add_generation_prompt=False)
        text, prompt = (each.rpartition(_QUESTION)[2] for each in (text, self._prompts[bool(calls)]))
        header = common_start(prompt, text)
        written = text[len(header) :]
        last = max(written.rfind("probe"), 0)
        end = min((at for spelling in self._ends if (at := written.find(spelling, last)) >= 0), default=None)
        return header, written[:end]

    def _answer(self, content: str = "", calls: Sequence[Call] = ()) -> str:
        """What the model writes after any empty block of reasoning."""
        _, written = self._turn(content, calls)
        if self._reasoning:
            before, found, after = written.partition(self._reasoning.close.strip())
            return after if found and "probe" not in before else written
        return written

    def _write_calls(self, calls: Sequence[Call]) -> str:
        return self._answer(calls=calls)

    def _find_call_habits(self) -> bool:
        """Whether the template writes calls, given in some form."""
        for ids, as_text, null in itertools.product(("any", "short", "named"), (False, True), (False, True)):
            self._habits = Habits(ids=ids, arguments_as_text=as_text, null_content=null)  # type: ignore[arg-type]
            if "tool_calls" in self._source and shows_calls(self._write_calls):
                # A template that prints the arguments as they come would write Python's form of an object.
                if not as_text and f"{{'{KEY_A}'" in self._write_calls([(FIRST, {KEY_A: "a"})]):
                    own, self._habits = self._habits, replace(self._habits, arguments_as_text=True)
                    if f'{{"{KEY_A}"' not in self._write_calls([(FIRST, {KEY_A: "a"})]):
                        self._habits = own
                return True
        self._habits = Habits()
        return False

    def _thought(self) -> tuple[str, str, str] | None:
        """What the prompt has before the reasoning, what the model writes after it, and what before it."""
        habits = self._habits
        turns: list[tuple[str, list[Call]]] = [(_ANSWER, []), ("", [(FIRST, {})])]
        for key in _REASONING_KEYS:
            if ("thinking" if key == PARTS else key) in self._source or key == _REASONING_KEYS[0]:
                self._habits = replace(habits, reasoning_key=key)
                for content, calls in turns:
                    header, written = self._turn(content, calls, _THOUGHT)
                    before, found, after = written.partition(_THOUGHT)
                    # A template that takes no parts may print their list.
                    if found and not re.search("['\"]thinking['\"]", before):
                        return header, after, before
        self._habits = habits
        return None

    def _reasoning_span(self, thought: tuple[str, str, str]) -> Span | None:
        header, after, opening = thought
        if not opening.strip():  # the prompt opens it
            tags = list(TAG.finditer(header))
            opening = header[tags[-1].start() :] + opening if tags else ""
        close = TAG.search(after.partition("probe")[0])
        return Span(opening, after[: close.end()]) if close and opening.strip() else None

    def _named_reasoning(self) -> Span | None:
        """A template that drops reasoning from earlier turns still names its tags."""
        if found := _THINK_END.search(self._source):
            return Span(found[0].replace("/", "", 1), found[0])
        return Span("<think>", "</think>") if "<think>" in self._source else None

    def _content_span(self) -> Span:
        before, found, after = self._answer(_ANSWER).partition(_ANSWER)
        if found and before.strip():
            return Span(before, after if after.strip() else "")
        named = _NAMED_CONTENT.search(self._prompts[False])
        return Span(named[1], named[3]) if named else Span()

    def _restart(self, after_thought: str, markup: Markup) -> str:
        assert markup.reasoning
        rest = after_thought.removeprefix(markup.reasoning.close).partition("probe")[0]
        if _ANSWER not in after_thought:
            return ""
        rest = rest.rstrip().removesuffix(markup.content.open.strip())
        return rest if rest.strip() else ""

    def _written_calls(self, added_tokens: Collection[str]) -> tuple[CallMarkup, ...]:
        try:
            calls = call_markups(self._write_calls)
        except ShapeError:
            return ()
        # Where the template writes no tag before a call, the model may still write the one that it has.
        tags = sorted(filter(_CALL_TAG.fullmatch, added_tokens))[:3] if calls[0].bare else []
        return *calls, *(
            structs.replace(calls[0], first=tag + calls[0].first) for tag in tags if "/" not in tag
        )

    def _named_calls(self, added_tokens: Collection[str]) -> tuple[CallMarkup, ...]:
        """For a template that lists tools and never writes a call: any usual form, inside the model's tag."""
        prompt = self._prompts[True]
        known = [*TAG.findall(prompt), *sorted(added_tokens)]
        if not (opening := next(filter(_CALL_TAG.fullmatch, (tag for tag in known if "/" not in tag)), "")):
            return ()
        letters = re.sub(r"[\W_]|begin|start", "", opening.lower())
        closing = next(
            (tag for tag in known if tag != opening and re.sub(r"[\W_]|end", "", tag.lower()) == letters), ""
        )
        pad = "\n" if f"{opening}\n" in prompt else ""
        listed, python = json_calls(opening + "[", ", ", "]" + closing), python_calls(opening, closing)
        single = json_calls(opening + pad, f"{pad}{closing}\n{opening}{pad}", pad + closing)
        if re.search("json (list|array)", prompt, re.I):
            return listed, single, python
        return (single, listed, python) if "json" in prompt.lower() else (python, listed, single)

    def _reads_reasoning(self, markup: Markup, with_calls: bool) -> bool:
        thought, answer = f"{_THOUGHT}, and\n\nmore.", f"{_ANSWER} too."
        for content, calls in ((answer, []), ("", PROOF[:1] if with_calls else [])):
            header, written = self._turn(content, calls, thought)
            if _THOUGHT in written:
                reasoning, text, _ = read_back(markup, written, start_of(header, markup.reasoning))
                return reasoning == thought and (bool(calls) or text == answer)
        return False

    def _reads_calls(self, markup: Markup) -> bool:
        if not markup.calls:
            return False
        turns = [PROOF] if markup.calls[0].between is not None else [[call] for call in PROOF]
        return all(read_back(markup, self._write_calls(calls)) == ("", "", calls) for calls in turns)

    def _other_habits(self, markup: Markup, lists_tools: bool, writes_calls: bool) -> Habits:
        system = self._trial([{"role": "system", "content": "probesystem"}, _USER])
        result = {"role": "tool", "tool_call_id": "probeid00_longer", "name": FIRST, "content": _RESULT}
        asking = _assistant("", [(FIRST, {})]) if writes_calls else _assistant(_ANSWER)
        both = [_USER, _assistant(_ANSWER, [(FIRST, {})], _THOUGHT)]
        return replace(
            self._habits,
            system_role="probesystem" in system,
            lists_tools=lists_tools,
            writes_calls=writes_calls,
            writes_results=(lists_tools or writes_calls)
            and _RESULT in self._trial([_USER, asking, result], _TOOLS),
            several_calls=not (writes_calls and markup.calls and markup.calls[0].between is None),
            text_beside_reasoning=not writes_calls or bool(self._trial(both, _TOOLS)),
        )


def _assistant(
    content: str, calls: Sequence[Call] = (), thought: str = "", habits: Habits | None = None
) -> Plain:
    suffix = "" if habits and habits.ids == "short" else "_longer"
    message: Plain = {"role": "assistant", "content": content}
    if thought:
        message["reasoning_content"] = thought
    if calls:
        message["tool_calls"] = [
            {
                "id": f"probeid{index:02}{suffix}",
                "type": "function",
                "function": {"name": name, "arguments": given},
            }
            for index, (name, given) in enumerate(calls)
        ]
    return message
