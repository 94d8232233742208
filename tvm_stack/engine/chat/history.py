"""Puts a conversation into the form that a template takes, and writes what the template cannot."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from tvm_stack.engine.chat.markup import ID_LENGTH, CallMarkup

Plain = dict[str, Any]  # a checked message, whose content is one string

PARTS = "parts"  # as a `reasoning_key`: the reasoning is a part of the content

_SYSTEM_ROLES = ("system", "developer")
_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and arguments in this form:
{example}"""
# With tags around a result, or the choices in the other order, a small model repeats the result or the call.
_RESULT = "The function returned:\n{}"
_AFTER_RESULTS = "Now answer the question in plain words, unless you need another call."


@dataclass(frozen=True)
class Habits:
    """What trials have shown of a template. The defaults leave a conversation as it is."""

    system_role: bool = True
    later_system: bool = True  # it shows a system message that is not the first
    system_before_result: bool = True  # it still shows the system message when a tool's result comes last
    lists_tools: bool = True
    writes_calls: bool = True
    writes_results: bool = True
    several_calls: bool = True  # in one message
    text_beside_reasoning: bool = True  # in a message with calls
    ids: Literal["any", "short", "named"] = "any"  # "named": the id stands in for the function's name
    arguments_as_text: bool = False
    null_content: bool = False  # it writes calls only where there is no content at all
    reasoning_key: str = "reasoning_content"


def adapted(
    messages: Sequence[Plain], tools: list[Any] | None, habits: Habits, markup: CallMarkup | None
) -> tuple[list[Plain], list[Any] | None]:
    """`markup` is needed only for what the template does not write itself."""
    plain = list(messages) if habits.several_calls else _one_call_each(messages)
    if habits.system_role and not habits.later_system:
        plain = _with_one_system(plain)
    if habits.ids != "any":
        plain = _with_ids(plain, habits.ids)
    if markup and not habits.writes_calls:
        plain = [_with_calls_as_text(message, markup) for message in plain]
    if not habits.writes_results:
        plain = _with_results_as_text(plain)
    if tools and markup and not habits.lists_tools:
        plain, tools = _with_instructions(plain, tools, markup, habits), None
    if habits.system_role and not habits.system_before_result and plain[-1]["role"] == "tool":
        plain = _with_system_in_question(plain)
    return [_assistant(each, habits) if each["role"] == "assistant" else each for each in plain], tools


def with_defaults(tools: Sequence[Any]) -> list[Any]:
    """The tools with what OpenAI's API lets a client leave out, and some templates cannot do without."""
    filled = []
    for tool in tools:
        function: Plain = {"description": ""} | {
            key: x for key, x in tool["function"].items() if x is not None
        }
        parameters = {"type": "object", "properties": {}, "required": []} | function.get("parameters", {})
        if isinstance(properties := parameters["properties"], dict):
            parameters["properties"] = {
                key: {"description": ""} | each if isinstance(each, dict) else each
                for key, each in properties.items()
            }
        filled.append({"type": "function", "function": function | {"parameters": parameters}})
    return filled


def _assistant(message: Plain, habits: Habits) -> Plain:
    message = dict(message)
    # Transformers gives a template the reasoning under both of the first two names.
    names = ("reasoning_content", "thinking", "reasoning")
    reasoning = next((message[name] for name in names if name in message), None)
    if calls := message.get("tool_calls"):
        if reasoning and message["content"] and not habits.text_beside_reasoning:
            reasoning = message["thinking"] = f"{reasoning}\n\n{message['content']}"
            message["content"] = ""
        if habits.arguments_as_text:
            message["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": _json(call["function"]["arguments"])}}
                for call in calls
            ]
        if habits.null_content:
            message["content"] = None
    if reasoning is None:
        return message
    message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    if habits.reasoning_key != PARTS:
        return {habits.reasoning_key: reasoning} | message
    parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"] or ""}]
    return message | {"content": parts} if reasoning else message


def _with_one_system(messages: list[Plain]) -> list[Plain]:
    system = [message for message in messages if message["role"] in _SYSTEM_ROLES]
    others = [message for message in messages if message["role"] not in _SYSTEM_ROLES]
    return (
        [system[0] | {"content": "\n\n".join(each["content"] for each in system)}, *others]
        if system
        else others
    )


def _with_system_in_question(messages: list[Plain]) -> list[Plain]:
    """The system message goes before the last question, where such a template wrote it for the call."""
    first, *rest = messages
    questions = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if first["role"] not in _SYSTEM_ROLES or not questions:
        return messages
    question = rest[questions[-1]]
    rest[questions[-1]] = question | {"content": f"{first['content']}\n\n{question['content']}"}
    return rest


def _one_call_each(messages: Sequence[Plain]) -> list[Plain]:
    """A message with several calls becomes one for each, followed by that call's result."""
    result: list[Plain] = []
    waiting: list[Plain] = []  # calls whose results are still to come
    opening: list[Plain] = []  # their message, whose text and reasoning go with the first

    def place(call: Plain) -> None:
        result.append(
            (opening.pop() if opening else {"role": "assistant", "content": ""}) | {"tool_calls": [call]}
        )

    for message in messages:
        if message["role"] == "tool" and waiting:
            ids, given = [call.get("id") for call in waiting], message.get("tool_call_id")
            place(waiting.pop(ids.index(given) if given in ids else 0))
        while message["role"] != "tool" and waiting:
            place(waiting.pop(0))
        if len(message.get("tool_calls", ())) > 1:
            opening, waiting = [message], list(message["tool_calls"])
        else:
            result.append(message)
    for call in waiting:
        place(call)
    return result


def _with_ids(messages: Sequence[Plain], kind: str) -> list[Plain]:
    result, count = [], 0
    renamed: dict[str, str] = {}
    for message in messages:
        if "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                new = (
                    f"functions.{call['function']['name']}:{count}"
                    if kind == "named"
                    else _short(call.get("id"))
                )
                renamed[ascii(call.get("id"))], count = new, count + 1
                calls.append(call | {"id": new})
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            given = message.get("tool_call_id")
            message = message | {"tool_call_id": renamed.get(ascii(given)) or _short(given)}
        result.append(message)
    return result


def _short(given: object) -> str:
    if isinstance(given, str) and len(given) == ID_LENGTH:
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:ID_LENGTH]


def _with_calls_as_text(message: Plain, markup: CallMarkup) -> Plain:
    message = dict(message)
    calls = [
        (call["function"]["name"], call["function"]["arguments"]) for call in message.pop("tool_calls", ())
    ]
    return message | {"content": "\n".join(filter(None, [message["content"], markup.write(calls)]))}


def _with_results_as_text(messages: Sequence[Plain]) -> list[Plain]:
    """Results that follow one another share a message, since many templates insist that roles alternate."""
    result: list[Plain] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            texts = [_RESULT.format(message["content"]) for message in group]
            result.append({"role": "user", "content": "\n\n".join([*texts, _AFTER_RESULTS])})
        else:
            result += group
    return result


def _with_instructions(
    messages: Sequence[Plain], tools: Sequence[Any], markup: CallMarkup, habits: Habits
) -> list[Plain]:
    if markup.keys:  # a small model would copy an example's values
        example = markup.write([("<function name>", {})]).replace('"<function name>"', "<function name>")
        example = example.replace("{}", "<arguments object>")
    else:
        example = markup.write([("FUNCTION_NAME", {"PARAMETER": "VALUE"})])
    text = _INSTRUCTIONS.format(tools="\n".join(map(_json, tools)), example=example.strip())
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    if habits.system_role:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
