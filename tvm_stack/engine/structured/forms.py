"""The form that a request asks of its answer: by `response_format`, or by vLLM's `structured_outputs`."""

import json
from collections.abc import Mapping
from contextlib import suppress

from tvm_stack.engine.structured.schemas import (
    MAX_SCHEMA_BYTES,
    Schema,
    check_schema,
    check_size,
    response_schema,
)
from tvm_stack.errors import RequestError

_FIELD = "structured_outputs"
_KINDS = {
    "choice": "a list of one or more strings",
    "regex": "a regular expression",
    "grammar": "the text of a grammar in GBNF or Lark",
    "json": "a JSON Schema",
    "json_object": "true",
}


def asked_form(response_format: object, outputs: object) -> tuple[Schema | str, str] | None:
    """A JSON Schema or the text of a grammar, and the field that holds it. None for free text."""
    response = response_schema(response_format)
    if outputs is None:
        return response
    # vLLM's clients send the fields that they leave unset too.
    items = outputs.items() if isinstance(outputs, Mapping) else ()
    given = [(kind, value) for kind, value in items if value is not None and value is not False]
    if len(given) != 1 or given[0][0] not in _KINDS:
        raise RequestError(
            f"{_FIELD} must have exactly one of {', '.join(_KINDS)}, but is {outputs!r:.60}.", _FIELD
        )
    if response:
        raise RequestError(f"response_format and {_FIELD} both say what to write. Give only one.", _FIELD)
    ((kind, value),) = given
    field = f"{_FIELD}.{kind}"
    check_size(value, field, MAX_SCHEMA_BYTES)
    return _form(kind, value, field), field


def _form(kind: str, value: object, field: str) -> Schema | str:
    from llguidance import regex_to_lark

    match kind, value:
        case "choice", [*choices] if choices and all(isinstance(choice, str) for choice in choices):
            return "start: " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
        case "regex", str(pattern) if pattern:
            return f"start: /{regex_to_lark(pattern, '')}/"
        case "grammar", str(text) if text.strip():
            return text
        case "json", str(text):
            with suppress(ValueError, RecursionError):
                value = json.loads(text)
            return check_schema(value, field)
        case "json", _:
            return check_schema(value, field)
        case "json_object", True:
            return {"type": "object"}
    raise RequestError(f"{field} must be {_KINDS[kind]}, but is {value!r:.40}.", field)
