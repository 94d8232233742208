"""What an answer must look like, as a grammar in llguidance's dialect of Lark."""

import json
import re
from dataclasses import dataclass
from functools import cached_property

from tvm_stack.engine.chat.markup import THINK_END, THINK_START, CallMarkup, Thinking
from tvm_stack.engine.chat.tools import Toolbox
from tvm_stack.engine.structured.forms import asked_form
from tvm_stack.engine.structured.repeats import Outlines, outlines_of
from tvm_stack.engine.structured.schemas import Schema

_ANY = "/(?s:.*)/"

# The rules that a request supplies, by name: a JSON Schema or the text of a grammar, and its field.
_Schemas = dict[str, tuple[Schema | str, str]]


@dataclass(frozen=True)
class Grammar:
    rules: dict[str, str]  # keyed by name
    schemas: _Schemas
    field: str  # the request field that asked for it
    outlines: Outlines  # of the schemas that ask for more than the rules enforce

    @cached_property
    def source(self) -> str:
        """The rules, the schemas and the field to blame for the whole, as one line of JSON."""
        fields = [field for _, field in self.schemas.values()]
        field = fields[0] if len(fields) == 1 else self.field.replace("tool_choice", "tools")
        return json.dumps([self.rules, self.schemas, field])


def answer_grammar(
    response_format: object,
    structured_outputs: object = None,
    thinking: Thinking = Thinking.UNKNOWN,
    tools: Toolbox | None = None,
    markup: CallMarkup | None = None,
) -> Grammar | None:
    """Returns None if the answer may be any text."""
    rules: dict[str, str] = {}
    schemas: _Schemas = {}
    answers = []
    if response := asked_form(response_format, structured_outputs):
        schemas["value"] = response
        # SentencePiece models start JSON with a space. Other forms are exact.
        answers.append("value" if isinstance(response[0], str) else '" "? value')
    if tools and markup and (field := _reason(tools, bool(response))):
        _add_calls(rules, schemas, tools, markup)
        if tools.required:  # the format is for the turn that answers
            answers.clear()
        if tools.required or response or markup.bare:
            answers.append(f'" "? {_text(markup.marker)}{"?" if markup.bare else ""} calls')
        if not tools.required and not response:
            answers.append(_add_prose(rules, markup, thinking))
    elif response:
        field = response[1].partition(".")[0]
    else:
        return None

    start = "answer"
    if thinking in (Thinking.POSSIBLE, Thinking.BEGUN):
        rules["thought[lazy]"] = f"{_ANY} {_text(THINK_END)}"
        start = r"thought /\n{1,2}/? answer"
        if thinking is Thinking.POSSIBLE:
            start = f"answer | {_text(THINK_START)} {start}"
    return Grammar(
        {"start": start, "answer": " | ".join(answers)} | rules, schemas, field, _outlines(response, tools)
    )


def _outlines(response: tuple[Schema | str, str] | None, tools: Toolbox | None) -> Outlines:
    held: dict[str | None, Schema] = {}
    if tools:
        held = {each.name: each.parameters for each in tools.functions if tools.required or each.strict}
    if response and isinstance(response[0], dict):
        held[None] = response[0]
    return outlines_of(held)


def _reason(tools: Toolbox, has_format: bool) -> str | None:
    """The field for whose sake calls need a grammar."""
    if tools.required or len(tools.functions) < len(tools.definitions):
        return "tool_choice"
    if has_format:
        return "response_format"
    if any(function.strict for function in tools.functions):
        return "tools"
    return None if tools.parallel else "parallel_tool_calls"


def _add_calls(rules: dict[str, str], schemas: _Schemas, tools: Toolbox, markup: CallMarkup) -> None:
    calls = []
    for index, function in enumerate(tools.functions):
        schema = function.parameters if tools.required or function.strict else {"type": "object"}
        schemas[f"arguments_{index}"] = schema | {"nullable": False}, function.field  # always an object
        head = f'{{"name": "{function.name}", "{markup.arguments_key}": '
        calls.append(f'{_text(head)} arguments_{index} "}}"')
    rules["call"] = " | ".join(calls)
    # The trail is a lexeme of its own, so that the lexer need not choose between it and a further call.
    further = ""
    if tools.parallel and markup.between is not None:
        if markup.between.startswith(markup.trail):
            further = f"({_text(markup.trail)} {_text(markup.between.removeprefix(markup.trail))} call)*"
        else:
            further = f"({_text(markup.between)} call)*"
    space = '" "?' if markup.lead.strip() else ""
    rules["calls"] = f"{space} {_text(markup.lead)} call {further} {_text(markup.trail)}"


def _add_prose(rules: dict[str, str], markup: CallMarkup, thinking: Thinking) -> str:
    """The answer that may be free text. Its start must not be one that the parser takes for markup."""
    starts = [THINK_START] if thinking is Thinking.POSSIBLE else []
    starts += [r"\{", re.escape(markup.marker)] if markup.bare else []
    rules["PROSE"] = rf"{_ANY} & ~/\s*({'|'.join(starts)})(?s:.*)/" if starts else _ANY
    if markup.bare:
        return "PROSE"
    rules["preamble[lazy]"] = f"PROSE {_text(markup.marker)}"
    return "PROSE | preamble calls"


def _text(text: str) -> str:
    return json.dumps(text) if text else ""
