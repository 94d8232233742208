"""Checks on the JSON values and JSON Schemas that a request brings, before anything compiles them."""

import json
from collections.abc import Mapping
from typing import Any

from tvm_stack.errors import RequestError

MAX_SCHEMA_BYTES = 2**16
MAX_DEPTH = 48  # levels of objects and arrays

Schema = dict[str, Any]

_KINDS = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def kinds_of(schema: Schema) -> set[str]:
    """The types that its own keywords leave possible, with integers among the numbers."""
    if isinstance(constants := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return {_KINDS.get(type(each), "array") for each in constants}
    stated = schema.get("type", list(_KINDS.values()))
    return {
        "number" if kind == "integer" else str(kind)
        for kind in (stated if isinstance(stated, list) else [stated])
    }


def identity(value: object) -> object:
    """A hashable that is equal where JSON Schema takes values as equal."""
    if isinstance(value, dict):
        return frozenset((key, identity(each)) for key, each in value.items())
    if isinstance(value, list):
        return tuple(map(identity, value))
    return (bool, value) if isinstance(value, bool) else value


def check_size(value: object, field: str, max_bytes: int) -> None:
    """Refuse what is not JSON, or is too deep or too large."""
    level, count = [value], 0
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        count += sum(map(len, containers))
        if not containers or count > max_bytes:
            break
        level = [x for item in containers for x in (item.values() if isinstance(item, dict) else item)]
    else:
        raise RequestError(f"{field} is nested more than {MAX_DEPTH} levels deep. Flatten it.", field)
    if count <= max_bytes:
        try:
            text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
            count = len(text.encode())
        except (TypeError, ValueError) as error:
            raise RequestError(f"{field} must be plain JSON, but is not: {error}.", field) from None
    if count > max_bytes:
        raise RequestError(
            f"{field} takes at least {count} bytes as JSON, but the limit is {max_bytes}. Shorten it.", field
        )


def check_schema(schema: object, field: str) -> Schema:
    if not isinstance(schema, dict):
        raise RequestError(f"{field} must be a JSON Schema object, but is {schema!r:.40}.", field)
    check_size(schema, field, MAX_SCHEMA_BYTES)
    return schema


def response_schema(response_format: object) -> tuple[Schema, str] | None:
    """The schema that a `response_format` asks for, and the name of its field. None for free text."""
    if response_format is None:
        return None
    if isinstance(response_format, Mapping):
        kind = response_format.get("type")
        if kind in ("text", "json_object"):
            if response_format.get("json_schema") is not None:
                raise RequestError(
                    f'response_format has a json_schema, but the type {kind!r}. Give the type "json_schema".',
                    "response_format.type",
                )
            if kind == "text":
                return None
            if (schema := response_format.get("schema")) is None:  # llama.cpp's spelling
                return {"type": "object"}, "response_format"
            return check_schema(schema, "response_format.schema"), "response_format.schema"
        if kind == "json_schema":
            wrapper, field = response_format.get("json_schema"), "response_format.json_schema.schema"
            return check_schema(wrapper.get("schema") if isinstance(wrapper, Mapping) else None, field), field
    raise RequestError(
        'response_format must be an object of the type "text", "json_object" or "json_schema", '
        f"but is {response_format!r:.60}.",
        "response_format",
    )
