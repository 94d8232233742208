"""Reading a request's body, within limits, into a typed structure."""

import json
import math
import re
from typing import ClassVar, TypeVar

import msgspec
from starlette.requests import Request

from tvm_stack.errors import RequestError

MAX_BODY_BYTES = 16 * 2**20
MAX_NESTING = 64

Neutral = dict[str, tuple[object, ...]]


class Fields(msgspec.Struct, kw_only=True):
    """A body. A null stands for the default, and unknown fields are dropped."""

    # Known fields that would change the answer, and that we cannot honour. Each is accepted only as
    # null or with one of these values, which ask for nothing.
    neutral: ClassVar[Neutral] = {}

    model: str = ""


_B = TypeVar("_B", bound=Fields)


async def read_body(http: Request, limit: int = MAX_BODY_BYTES, remedy: str = "Send less") -> bytes:
    def check(size: int) -> None:
        if size > limit:
            raise RequestError(
                f"The request body has {size} bytes or more, which is over the limit of {limit}. {remedy}."
            )

    check(int(http.headers.get("content-length", 0)))  # the HTTP parser has made sure of a number
    data = bytearray()
    async for chunk in http.stream():
        data += chunk
        check(len(data))
    return bytes(data)


def parse(data: bytes, kind: type[_B]) -> _B:
    # The standard parser lets NaN and lone surrogates through, so that their field can be named.
    try:
        fields = json.loads(data)
    except RecursionError:
        raise RequestError(f"The request body nests deeper than the limit of {MAX_NESTING} levels.") from None
    except ValueError as error:
        raise RequestError(f"The request body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise RequestError(f"The request body must be a JSON object, but is {json.dumps(fields):.40}.")

    fields = {name: value for name, value in fields.items() if value is not None}
    for name, value in fields.items():
        _check_value(name, "A field name", None, 0)
        _check_value(value, name, name, 1)
        if name in kind.neutral and value not in kind.neutral[name]:
            allowed = " or ".join(json.dumps(neutral) for neutral in kind.neutral[name]) or "null"
            raise RequestError(
                f"{name} is {json.dumps(value):.40}, which this endpoint does not support. "
                f"Leave it out, or set it to {allowed}.",
                name,
            )
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        if match := re.fullmatch(r"(.*) - at `\$\.(.*)`", str(error)):
            raise RequestError(f"{match[2]} is invalid. {match[1]}.", match[2]) from None
        missing = re.search(r"required field `(\w+)`", str(error))
        raise RequestError(
            f"The request body is invalid. {error}.", missing[1] if missing else None
        ) from None


def _check_value(value: object, label: str, field: str | None, depth: int) -> None:
    if isinstance(value, str):
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise RequestError(f"{label} has a lone surrogate, which is not text. Send valid Unicode.", field)
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise RequestError(f"{label} has the number {value}; numbers must be finite.", field)
    elif isinstance(value, list | dict):
        if depth >= MAX_NESTING:
            raise RequestError(f"{label} nests deeper than the limit of {MAX_NESTING} levels.", field)
        for item in value if isinstance(value, list) else [*value, *value.values()]:
            _check_value(item, label, field, depth + 1)
