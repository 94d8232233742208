"""What an answer must look like, as a grammar in llguidance's dialect of Lark."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from tvm_stack.engine.chat.markup import COUNT, ID, ID_LENGTH, JSON, NAME, CallMarkup, Markup, Start
from tvm_stack.engine.chat.tools import Function, Toolbox
from tvm_stack.engine.structured.forms import asked_form
from tvm_stack.engine.structured.repeats import Outlines, outlines_of
from tvm_stack.engine.structured.rules import ANY, Rules, quoted, regex
from tvm_stack.engine.structured.schemas import Schema

# The rules that a request supplies, by name: a JSON Schema or the text of a grammar, its field, and the
# markup of a call's arguments where that is not JSON.
_Schemas = dict[str, tuple[Schema | str, str, Any]]

_NO_MARKUP = Markup()
_SLOTS = {ID: f"/[A-Za-z0-9]{{{ID_LENGTH}}}/", COUNT: "/[0-9]{1,4}/"}
_NEW_LINES = r"/\n{1,2}/?"
_SPACE = r"[ \n]{0,2}"  # models put this before markup


@dataclass(frozen=True)
class Grammar:
    rules: dict[str, str]  # keyed by name
    schemas: _Schemas
    field: str  # the request field that asked for it
    outlines: Outlines  # of the schemas that ask for more than the rules enforce

    @cached_property
    def source(self) -> str:
        """The rules, the schemas and the field to blame for the whole, as one line of JSON."""
        fields = {field for _, field, _ in self.schemas.values()}
        field = fields.pop() if len(fields) == 1 else self.field.replace("tool_choice", "tools")
        return json.dumps([self.rules, self.schemas, field])


def answer_grammar(
    response_format: object,
    structured_outputs: object = None,
    markup: Markup = _NO_MARKUP,
    start: Start = Start.ANSWER,
    tools: Toolbox | None = None,
) -> Grammar | None:
    """Returns None if the answer may be any text."""
    form = asked_form(response_format, structured_outputs)
    if not (field := _reason(tools, form and form[1].partition(".")[0])):
        return None
    writer = _Writer(markup, start)
    answers = writer.calls(tools) if tools else []
    if form and not (tools and tools.required):  # a form is for the turn that answers
        answers.append(writer.value(*form))
    elif tools and not tools.required:
        answers += writer.prose(tools)
    rules = {"start": writer.turn(answers)} | writer.rules.definitions
    return Grammar(rules, writer.schemas, field, _outlines(form, tools))


def _outlines(form: tuple[Schema | str, str] | None, tools: Toolbox | None) -> Outlines:
    held: dict[str | None, Schema] = {}
    if tools:
        held = {each.name: each.parameters for each in tools.functions if tools.required or each.strict}
    if form and isinstance(form[0], dict):
        held[None] = form[0]
    return outlines_of(held)


def _reason(tools: Toolbox | None, form_field: str | None) -> str | None:
    """The field for whose sake the answer needs a grammar."""
    if tools and (tools.required or len(tools.functions) < len(tools.definitions)):
        return "tool_choice"
    if form_field or not tools:
        return form_field
    if any(function.strict for function in tools.functions):
        return "tools"
    return None if tools.parallel else "parallel_tool_calls"


class _Writer:
    """Its methods give parts of rules. Markup that competes with free text is one lexeme, as that text is."""

    def __init__(self, markup: Markup, start: Start) -> None:
        self.rules = Rules("r")
        self.schemas: _Schemas = {}
        self._markup, self._start = markup, start
        self._styles: dict[object, int] = {}  # a number for each markup of arguments
        self._thinks = None if start in (Start.ANSWER, Start.IN_CONTENT) else markup.reasoning

    def turn(self, answers: list[str]) -> str:
        rules, answer = self.rules, self.rules.add(" | ".join(answers))
        if not self._thinks:
            return answer
        thought = rules.add(f"{ANY} {quoted(self._thinks.close.strip())}", lazy=True)
        then = rules.text(self._markup.restart) or _NEW_LINES
        if self._start is not Start.OPEN:
            return f"{thought} {then} {answer}"
        return f"{answer} | {self._opening(self._thinks.open.strip())} {thought} {then} {answer}"

    def value(self, form: Schema | str, field: str) -> str:
        self.schemas["value"] = form, field, None
        # SentencePiece models start JSON with a space. Other forms are exact.
        value, content = "value" if isinstance(form, str) else '" "? value', self._markup.content
        if not content.open or self._start is Start.IN_CONTENT:
            return value
        enclosed = f"{self._opening(content.open.strip())} {_NEW_LINES} {value}"
        enclosed += f" {self.rules.text(content.close)}?" if content.close else ""
        return enclosed if self._markup.in_parts else f"{value} | {enclosed}"

    def calls(self, tools: Toolbox) -> list[str]:
        """The answers that start with a call."""
        answers = [f"{self._opening(call.marker)} {self._calls(call, tools)}" for call in self._markup.calls]
        if body := self._markup.body:  # models also write the parts of a header in the other order
            call = self._markup.calls[0]
            channel, _, kind = call.head.removeprefix(NAME).removesuffix(body).partition(" ")
            swapped = msgspec.structs.replace(call, first=channel + call.first, head=f"{NAME} {kind}{body}")
            answers.append(f"{self._opening(swapped.marker)} {self._calls(swapped, tools)}")
        return answers

    def prose(self, tools: Toolbox) -> list[str]:
        """The answers that start with free text, in which the parser must find no markup but ours."""
        markup, rules, begun = self._markup, self.rules, self._start is Start.IN_CONTENT
        if markup.in_parts and markup.reasoning:
            text = rules.terminal(f"{ANY} & ~/(?s:.*){regex(markup.reasoning.close.strip())}(?s:.*)/")
            if close := markup.content.close.strip():
                text = rules.add(f"{text} | {rules.add(f'{text} {quoted(close)}', lazy=True)}")
            return [text if begun else f"{self._opening(markup.content.open.strip())} {text}"]
        starts = [call.marker for call in markup.calls if not (begun and call.bare)]
        starts += [markup.reasoning.open.strip()] if markup.reasoning and not begun else []
        excluded = "|".join(regex(start) for start in dict.fromkeys(starts) if start)
        text = rules.terminal(rf"{ANY} & ~/\s*({excluded})(?s:.*)/" if excluded else ANY)
        if not all(call.marker for call in markup.calls) and not begun:  # a call may start with any name
            text = rules.terminal(f"{quoted(markup.content.open)} {text}")
        return [
            text,
            *(
                f"{rules.add(f'{text} {quoted(call.marker)}', lazy=True)} {self._calls(call, tools)}"
                for call in markup.calls
                if not call.bare
            ),
        ]

    def _opening(self, markup: str) -> str:
        if self._markup.in_parts:  # no free text competes, and one opening may be the start of another
            return f'" "? {self.rules.text(markup)}'
        return self.rules.terminal(f"/{_SPACE}{regex(markup)}/") if markup else ""

    def _calls(self, call: CallMarkup, tools: Toolbox) -> str:
        """Calls, from just after their marker."""
        rules = self.rules
        # A function's name may stand in what follows its arguments, so each has its own rule for that.
        named = NAME in (call.between or "") + call.last

        def one(head: str, after: str) -> str:
            choices = []
            for index, function in enumerate(tools.functions):
                slots = _SLOTS | {NAME: quoted(function.name)}
                before, name, rest = head.partition(NAME)
                parts = [rules.text(part, slots) for part in (before, name, rest)]
                parts += [self._arguments(index, function, call, tools), rules.text(call.tail, slots)]
                choices.append(" ".join([*parts, rules.text(after, slots) if named else ""]))
            return f"{rules.add(' | '.join(choices))} {'' if named else rules.text(after, _SLOTS)}"

        first, head, last = call.first.lstrip(), call.head, call.last.rstrip()
        lead, first_head = first.removeprefix(call.marker), head if first else head.removeprefix(call.marker)
        # SentencePiece models write a space after a tag.
        opening = ('" "? ' if lead.startswith(("[", "{")) else "") + rules.text(lead, _SLOTS)
        end = rf'{one(head, last)} "\n"?'  # some templates end the turn on a new line
        alone = rf'{one(first_head, last)} "\n"?'
        if not tools.parallel or call.between is None:
            return rules.add(f"{opening} {alone}")
        several = f"{one(first_head, call.between)} ({one(head, call.between)})* {end}"
        return rules.add(f"{opening} ({alone} | {several})")

    def _arguments(self, index: int, function: Function, call: CallMarkup, tools: Toolbox) -> str:
        schema = function.parameters if tools.required or function.strict else {"type": "object"}
        style = None if call.arguments == JSON else msgspec.to_builtins(call.arguments)
        name = f"arguments_{index}_{self._styles.setdefault(call.arguments, len(self._styles))}"
        self.schemas[name] = schema | {"nullable": False}, function.field, style  # always an object
        return name
