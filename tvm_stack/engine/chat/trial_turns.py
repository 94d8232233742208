"""Renders trial turns through a chat template, to see what the model would write for them."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from tvm_stack.engine.chat.history import Habits, Plain, adapted
from tvm_stack.engine.chat.markup import TAG, Call, Span, common_start
from tvm_stack.engine.chat.sandbox import MAX_SECONDS

Render = Callable[[list[Plain], list[Any] | None, Mapping[str, Any]], str]  # it may raise anything

# The texts of trial turns. They all start with PROBE, which no template has.
PROBE = "probe"
QUESTION, THOUGHT, ANSWER = "probequestion", "probethought", "probeanswer"
FIRST, SECOND, KEY_A, KEY_B = "probe_first", "probe_second", "probe_a", "probe_b"
USER: Plain = {"role": "user", "content": QUESTION}

_TYPES = {KEY_A: "string", KEY_B: "string", "count": "integer", "flag": "boolean"}
_PROPERTIES = {key: {"type": kind, "description": "A key."} for key, kind in _TYPES.items()}
_ROWS = {"type": "array", "description": "A key.", "items": {"type": "object", "additionalProperties": {}}}
FUNCTIONS = {
    name: {"type": "object", "properties": _PROPERTIES | {"rows": _ROWS}, "required": []}
    for name in (FIRST, SECOND)
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}
    for name, parameters in FUNCTIONS.items()
]

_SWITCHES = ("enable_thinking", "thinking", "reasoning")  # the variables by which templates turn reasoning on


class Turn(NamedTuple):
    header: str  # the prompt's end, from the user's text on, as far as the turn agrees with it
    written: str  # the rest of the turn, up to its end token


class Turns:
    """Reasoning is turned on in all of them. Set `habits` and `reasoning` as they become known."""

    def __init__(self, render: Render, source: str, ends: Collection[str]) -> None:
        self.source, self.ends = source, ends
        self.habits = Habits()
        self.reasoning: Span | None = None
        self._render, self._deadline = render, time.thread_time() + MAX_SECONDS
        self.switches: tuple[str, ...] = ()
        self.switches = tuple(filter(self._is_switch, _SWITCHES))
        self.prompt, self.tool_prompt = self.render([USER]), self.render([USER], TOOLS)

    @property
    def out_of_time(self) -> bool:
        return time.thread_time() > self._deadline

    def render(self, messages: list[Plain], tools: list[Any] | None = None, /, **variables: Any) -> str:
        """Nothing if the template fails, which is how it says that it takes no such messages."""
        variables = dict.fromkeys(("add_generation_prompt", *self.switches), True) | variables
        try:
            plain, _ = adapted(messages, None, self.habits, None)
            return "" if self.out_of_time else self._render(plain, tools, variables)
        except Exception:
            return ""

    def message(self, content: str = "", calls: Sequence[Call] = (), thought: str = "") -> Plain:
        given = [
            {
                "id": self.call_id(index),
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
            for index, (name, arguments) in enumerate(calls)
        ]
        parts = {"reasoning_content": thought, "tool_calls": given}
        return {"role": "assistant", "content": content} | {key: part for key, part in parts.items() if part}

    def call_id(self, index: int) -> str:
        return f"probeid{index:02}" + ("" if self.habits.ids == "short" else "_longer")

    def turn(self, content: str = "", calls: Sequence[Call] = (), thought: str = "") -> Turn:
        messages = [USER, self.message(content, calls, thought)]
        text = self.render(messages, TOOLS if calls else None, add_generation_prompt=False)
        text, prompt = (
            each.rpartition(QUESTION)[2] for each in (text, self.tool_prompt if calls else self.prompt)
        )
        start = len(common_start(prompt, text))
        # Where the two part ways before the prompt ends, the model still writes what follows its last tag.
        tags = TAG.findall(prompt[start:])
        if tags and prompt.rstrip().endswith(tags[-1]) and tags[-1] in text[start:].partition(PROBE)[0]:
            start = text.index(tags[-1], start) + len(tags[-1])
        last = max(text.rfind(PROBE), start)
        end = min((at for spelling in self.ends if (at := text.find(spelling, last)) >= 0), default=None)
        return Turn(text[:start], text[start:end])

    def answer(self, content: str = "", calls: Sequence[Call] = ()) -> str:
        """What the model writes after any empty block of reasoning."""
        written = self.turn(content, calls).written
        if self.reasoning:
            before, found, after = written.partition(self.reasoning.close.strip())
            return after if found and PROBE not in before else written
        return written

    def calls(self, *calls: Call) -> str:
        return self.answer(calls=calls)

    def _is_switch(self, name: str) -> bool:
        return name in self.source and self.render([USER], **{name: True}) != self.render(
            [USER], **{name: False}
        )
