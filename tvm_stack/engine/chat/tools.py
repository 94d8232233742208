"""A request's tools, its choice among them and its earlier calls, checked."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tvm_stack.engine.structured.schemas import Schema, check_schema, check_size
from tvm_stack.errors import RequestError

MAX_TOOLS = 128
MAX_TOOLS_BYTES = 2**18
MAX_ARGUMENTS_BYTES = 2**22

_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_STRUCTURE = re.compile(r'"(?:[^"\\]|\\.)*+"|[{}\[\],]')
# Each escape is matched in turn, and kept unless it is unfinished or half a surrogate pair at the end.
_CUT_ESCAPE = re.compile(r"(?:\\u[dD][89abAB]\w\w)?(?:\\(?:u\w{0,3})?)?\Z|(\\.)")
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Function:
    name: str
    parameters: Schema
    strict: bool
    field: str  # the request field that holds its parameters


@dataclass(frozen=True)
class Toolbox:
    definitions: list[Any]  # as given, for the template
    functions: tuple[Function, ...]  # the functions that may be called
    required: bool
    parallel: bool


def toolbox(tools: Any, choice: Any, parallel: Any) -> Toolbox | None:
    """Returns None if nothing may be called."""
    if parallel is not None and not isinstance(parallel, bool):
        raise _must("parallel_tool_calls", "true or false", parallel)
    functions = _functions([] if tools is None else tools)
    if choice == "none" or (choice in (None, "auto") and not functions):
        return None
    if choice in (None, "auto", "required"):
        if not functions:
            raise RequestError('tool_choice is "required", but there are no tools. Give some.', "tool_choice")
        return Toolbox(list(tools), functions, choice == "required", parallel is not False)
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        match choice.get("allowed_tools"):
            case {"mode": "auto" | "required" as mode, "tools": [_, *_] as entries}:
                allowed = {
                    function.name: function for each in entries for function in _named(each, functions)
                }
                return Toolbox(
                    list(tools), tuple(allowed.values()), mode == "required", parallel is not False
                )
            case other:
                raise _must(
                    "tool_choice.allowed_tools", '{"mode": "auto" or "required", "tools": [...]}', other
                )
    return Toolbox(list(tools), _named(choice, functions), required=True, parallel=False)


def _named(choice: object, functions: tuple[Function, ...]) -> tuple[Function, ...]:
    name = (_function_of(choice) or {}).get("name")
    if not isinstance(name, str):
        forms = '"none", "auto", "required" or {"type": "function", "function": {"name": ...}}'
        raise _must("tool_choice", forms, choice)
    if not (chosen := tuple(function for function in functions if function.name == name)):
        raise RequestError(
            f"tool_choice names {name!r:.40}, which is not in tools. Add it, or name one of them.",
            "tool_choice",
        )
    return chosen


def earlier_calls(calls: object, field: str) -> list[dict[str, Any]]:
    """A message's `tool_calls` as templates expect them: the arguments as an object."""
    if not isinstance(calls, list | tuple):
        raise _must(field, "a list of calls", calls)
    return [_earlier_call(call, f"{field}[{index}]") for index, call in enumerate(calls)]


def _earlier_call(call: Any, field: str) -> dict[str, Any]:
    function = _function_of(call)
    if function is None or not isinstance(function.get("name"), str):
        raise _must(field, '{"type": "function", "function": {"name": ..., "arguments": ...}}', call)
    arguments, field = function.get("arguments"), f"{field}.function.arguments"
    try:
        parsed = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except json.JSONDecodeError as error:
        parsed = _readable_part(error)
    except (ValueError, RecursionError):
        parsed = arguments
    if not isinstance(parsed, dict | None):
        raise _must(field, "a JSON object, or one written as a string", arguments)
    check_size(parsed, field, MAX_ARGUMENTS_BYTES)
    return {**call, "function": {**function, "arguments": parsed or {}}}


def _readable_part(error: json.JSONDecodeError) -> object:
    """The arguments of a call that was cut off or went wrong, up to that point. Otherwise their text."""
    text = error.doc
    if not text.startswith("{") or len(text) > MAX_ARGUMENTS_BYTES:
        return text
    if error.msg.startswith(("Unterminated string", "Invalid \\")):
        end = len(text) if error.msg.startswith("Unterminated") else error.pos
        text = _CUT_ESCAPE.sub(r"\1", text[:end]) + '"'
    else:
        text = text[: error.pos]
    closers, whole = "", ""
    place = 0  # `text[:place] + whole` has only complete members
    for mark in _STRUCTURE.finditer(text):
        if mark[0] in "{[":
            closers = ("}" if mark[0] == "{" else "]") + closers
        elif mark[0] in "}]":
            closers = closers[1:]
        if mark[0] in "{[]},":
            place, whole = mark.start() if mark[0] == "," else mark.end(), closers
    for candidate in (text + closers, text[:place] + whole):
        with suppress(ValueError, RecursionError):
            return json.loads(candidate)
    return error.doc


def _functions(tools: object) -> tuple[Function, ...]:
    if not isinstance(tools, list | tuple):
        raise _must("tools", "a list", tools)
    if len(tools) > MAX_TOOLS:
        raise RequestError(f"tools has {len(tools)} entries; give at most {MAX_TOOLS}.", "tools")
    check_size(tools, "tools", MAX_TOOLS_BYTES)
    functions: dict[str, Function] = {}
    for index, tool in enumerate(tools):
        function = _function(tool, f"tools[{index}]")
        if functions.setdefault(function.name, function) is not function:
            raise RequestError(
                f"Two tools are named {function.name!r}. Rename one.", f"tools[{index}].function.name"
            )
    return tuple(functions.values())


def _function(tool: object, field: str) -> Function:
    function = _function_of(tool)
    if function is None:
        raise _must(field, '{"type": "function", "function": {"name": ..., "parameters": ...}}', tool)
    name, schema, field = function.get("name"), function.get("parameters"), f"{field}.function"
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise _must(f"{field}.name", "1 to 128 letters, digits or characters of _-.:/", name)
    for key, kind, wanted in (("description", str, "a string"), ("strict", bool, "true or false")):
        if function.get(key) is not None and not isinstance(function[key], kind):
            raise _must(f"{field}.{key}", wanted, function[key])
    field += ".parameters"
    schema = check_schema(_NO_PARAMETERS if schema in (None, {}) else schema, field)
    if schema.get("type", "object") != "object":
        raise _must(f"{field}.type", '"object"', schema["type"])
    return Function(name, {"type": "object"} | schema, bool(function.get("strict")), field)


def _function_of(entry: object) -> Mapping[str, Any] | None:
    if not isinstance(entry, Mapping) or entry.get("type") not in ("function", None):
        return None
    function = entry.get("function")
    return function if isinstance(function, Mapping) else None


def _must(field: str, wanted: str, found: object) -> RequestError:
    return RequestError(f"{field} must be {wanted}, but is {found!r:.60}.", field)
