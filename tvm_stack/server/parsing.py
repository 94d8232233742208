"""Reading a request's body, within limits, into a typed structure."""

import asyncio
import difflib
import io
import json
import math
import re
from typing import Any, ClassVar, TypeVar

import msgspec
from starlette.requests import Request

from tvm_stack.errors import RequestError
from tvm_stack.server.admission import memory_of
from tvm_stack.server.process import return_large_blocks
from tvm_stack.server.responses import Json, StatusError

MAX_BODY_BYTES = 16 * 2**20
MAX_NESTING = 64
# Parsed, a value takes up to 30 times its bytes, and the parser holds up every other thread.
MAX_VALUES = 1_200_000
MAX_OBJECTS = 200_000  # strings, arrays and objects
MAX_FIELDS = 256
UPLOAD_SECONDS = 30  # how long an upload may pause, or fall behind the rate below
UPLOAD_RATE = 2**14  # bytes a second

_DIAGNOSED_BYTES = 2**18
_LARGE_BYTES = 2**20

Neutral = dict[str, tuple[object, ...]]


class Part(msgspec.Struct, kw_only=True):
    """An object of a request. A null stands for the default, and an unknown field is dropped."""

    # Known fields that would change the answer, and that we cannot honour. Unless the class declares it, each
    # is accepted only as null or with one of these values, which ask for nothing.
    neutral: ClassVar[Neutral] = {}


class Fields(Part, kw_only=True):
    """A body. An unknown field that looks misspelt is refused."""

    # Known fields that have no bearing on the answer.
    idle: ClassVar[frozenset[str]] = frozenset()
    takes_files: ClassVar[bool] = False  # pictures or sounds may come in it

    model: str = ""


_B = TypeVar("_B", bound=Fields)
_P = TypeVar("_P", bound=Part)


async def read_body(http: Request, limit: int = MAX_BODY_BYTES, remedy: str = "Send less") -> bytes:
    """Bytes count against the server's memory as they arrive, so a stalled upload reserves nothing."""

    def check(size: int) -> None:
        if size > limit:
            raise RequestError(
                f"The request body has {size} bytes or more, which is over the limit of {limit}. {remedy}."
            )

    memory, now = memory_of(http.scope), asyncio.get_running_loop().time
    check(size := int(http.headers.get("content-length", 0)))  # the HTTP parser has made sure of a number
    memory.admission.check(size)
    data, began = io.BytesIO(), now()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS) as timeout:
            async for chunk in http.stream():
                data.write(chunk)
                check(size := data.tell())
                memory.resize(size)
                if size > _LARGE_BYTES:
                    return_large_blocks()
                timeout.reschedule(min(now(), began + size / UPLOAD_RATE) + UPLOAD_SECONDS)
        return data.getvalue()  # this makes no copy
    except TimeoutError:
        message = f"The request body stalled after {data.tell()} bytes. Send it again."
        raise StatusError(408, message, code="upload_timeout") from None
    finally:
        data.close()  # an error's traceback would keep it until the next collection


def parse(data: bytes, kind: type[_B]) -> _B:
    fields = decode_json(data)
    if not isinstance(fields, dict):
        raise RequestError(f"The request body must be a JSON object, but is {_shown(fields)}.")
    if len(fields) > MAX_FIELDS:
        raise RequestError(f"The request body has {len(fields)} fields, but the limit is {MAX_FIELDS}.")

    known = {*kind.__struct_encode_fields__, *kind.neutral, *kind.idle}
    for name, value in fields.items():
        _check_nesting(value, name)
        if name not in known and value is not None:
            _check_spelling(name, kind)
    return convert(fields, kind)


def convert(fields: Json, kind: type[_P], name: str = "") -> _P:
    """`name` is the field that holds this object, unless it is the body."""
    prefix = name and f"{name}."
    fields = {key: value for key, value in fields.items() if value is not None}
    for key, value in fields.items():
        if key in kind.neutral and key not in kind.__struct_encode_fields__:
            _check_neutral(prefix + key, value, kind.neutral[key])
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        if match := re.fullmatch(r"(.*) - at `\$\.(.*)`", str(error), re.DOTALL):
            field = prefix + match[2]
            raise RequestError(f"{field} is invalid. {match[1]:.200}.", field) from None
        missing = re.search(r"required field `(\w+)`", str(error))
        raise RequestError(
            f"{name or 'The request body'} is invalid. {error}.", prefix + missing[1] if missing else None
        ) from None


def decode_json(data: bytes) -> Any:
    """Any JSON value within the limits, whose numbers are finite and whose strings are text."""
    try:
        if (encoding := json.detect_encoding(data)) != "utf-8":
            data = data.decode(encoding).encode()
        check_counts(data)
        return msgspec.json.decode(data)
    except RecursionError:
        raise RequestError(f"The request body nests deeper than the limit of {MAX_NESTING} levels.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        if len(data) <= _DIAGNOSED_BYTES:
            _name_bad_field(data)
        raise RequestError(f"The request body is not valid JSON: {error}.") from None


def check_counts(data: bytes) -> None:
    """Refuse UTF-8 JSON with too many values, without making any of them."""
    if len(data) <= min(MAX_OBJECTS, MAX_VALUES):
        return
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    objects, values = data.count(b'"') // 2, 0
    if objects <= MAX_OBJECTS:
        outside = b"".join(data.split(b'"')[::2])
        objects += outside.count(b"[") + outside.count(b"{")
        values = outside.count(b",") + 1
    if objects > MAX_OBJECTS or values > MAX_VALUES:
        raise RequestError(
            f"The request body has more than {MAX_VALUES} values, or more than {MAX_OBJECTS} strings, "
            "arrays and objects. Split it into several requests."
        )


def _check_nesting(value: object, field: str) -> None:
    level = [value] if type(value) in (list, dict) else []
    for _ in range(MAX_NESTING - 1):
        if not level:
            return
        inside: Any = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inside for item in items if type(item) is list or type(item) is dict]
    if level:
        raise RequestError(f"{field:.80} nests deeper than the limit of {MAX_NESTING} levels.", field[:80])


def _check_neutral(name: str, value: object, neutral: tuple[object, ...]) -> None:
    if value not in neutral:
        allowed = " or ".join(map(json.dumps, neutral)) or "null"
        raise RequestError(
            f"{name} is {_shown(value)}, which this endpoint does not support. "
            f"Leave it out, or set it to {allowed}.",
            name,
        )


def _check_spelling(name: str, kind: type[Fields]) -> None:
    """Clients add fields of their own, which are no fault. A near miss of a setting asks for that setting."""
    plain = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", name[:64]).lower()
    settings = set(kind.__struct_encode_fields__) - {"model"}
    for meant in difflib.get_close_matches(plain, settings, 1, 0.8):
        if not plain.startswith(f"{meant}_"):  # such as user_id
            raise RequestError(f"There is no field {name!r:.80}. Did you mean {meant}?", name[:80])


def _name_bad_field(data: bytes) -> None:
    """The standard parser lets NaN and lone surrogates through, so it can tell which field has them."""
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        return
    for name, value in fields.items() if isinstance(fields, dict) else ():
        _check_value(name, "A field name", None)
        _check_nesting(value, name)
        _check_value(value, name[:80], name[:80])


def _check_value(value: object, label: str, field: str | None) -> None:
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise RequestError(f"{label} has a lone surrogate, which is not text. Send valid Unicode.", field)
    if isinstance(value, float) and not math.isfinite(value):
        raise RequestError(f"{label} has the number {value}; numbers must be finite.", field)
    if isinstance(value, list | dict):
        for item in value if isinstance(value, list) else [*value, *value.values()]:
            _check_value(item, label, field)


def _shown(value: object) -> str:
    return msgspec.json.encode(value)[:40].decode(errors="ignore")
