"""A tensor's values as JSON, a piece at a time: as Python objects they would take 20 times their bytes."""

import math
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, Literal

import msgspec
import numpy as np

from tvm_stack.artifact.tensors import TensorSpec
from tvm_stack.engine.tensor.inputs import Array, input_error, round_floats
from tvm_stack.errors import RequestError
from tvm_stack.server.pieces import Later

Body = bytes | bytearray

MAX_OUTLINE_BYTES = 2**18  # the limit on a request's JSON, without its arrays of data

_PIECE_BYTES = 2**17
_PIECE_VALUES = 2**11
# JSON has no such numbers, so they travel as the strings that Protocol Buffers, NumPy and JavaScript read.
_Float = float | Literal["NaN", "Infinity", "-Infinity"]
# Python's encoders write them bare. The first branch steps over strings.
_BARE_WORDS = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|(NaN|-?Infinity)', re.DOTALL)
_DATA = re.compile(rb'"data"\s*:\s*(?=\[)')
_AFTER_MEMBER = re.compile(rb'\s*(,\s*"[^"]*"\s*:|})')
_OPENING = re.compile(rb"[\[\s]*")
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b"[],"))


def take_out_data(body: Body, end: int) -> tuple[bytes, dict[bytes, memoryview]]:
    """The JSON up to `end` with a short stand-in for each array of data, and those arrays by their stand-ins.

    An array of numbers has no colon and no brace, so its end is found without reading it.
    """
    arrays: dict[bytes, memoryview] = {}
    outline, copied, searched = bytearray(), 0, 0
    while found := _DATA.search(body, searched, min(end, copied + MAX_OUTLINE_BYTES - len(outline))):
        start = searched = found.end()
        stop = body.find(b":", start, end) + 1 or end
        stop = body.find(b"}", start, stop) + 1 or stop
        close = body.rfind(b"]", start, stop) + 1
        if close and stop - close < MAX_OUTLINE_BYTES and _AFTER_MEMBER.fullmatch(body, close, stop):
            stand_in = b'{"array":%d}' % len(arrays)
            arrays[stand_in] = memoryview(body)[start:close]
            outline += body[copied:start] + stand_in
            copied = searched = close
    if len(outline) + end - copied > MAX_OUTLINE_BYTES:
        raise RequestError(
            f"The request body has over {MAX_OUTLINE_BYTES} bytes of JSON that are not an input's array of "
            "data. Check that it is whole, and that binary data comes with Inference-Header-Content-Length."
        )
    return _quoted(bytes(outline + body[copied:end])), arrays


def from_json(
    text: memoryview, spec: TensorSpec, shape: tuple[int, ...], proceed: Callable[[], None]
) -> Array:
    """The flat values of an array that is flat, or nested as the shape is. `proceed` may raise to stop."""
    count, found, is_empty = math.prod(shape), 0, True
    for piece in _pieces(text, spec):
        proceed()
        found += piece.count(b",") + 1
        is_empty = is_empty and not piece.translate(None, b"[], \t\r\n")
    if (found := 0 if is_empty else found) != count:
        raise input_error(spec.name, f"has {found} values, but its shape {list(shape)} needs {count}")
    opening = _OPENING.match(text[:_PIECE_BYTES])
    depth = opening[0].count(b"[") if opening else 0
    flat, start = np.empty(count, spec.dtype), 0
    for piece in _pieces(text, spec) if count else ():
        proceed()
        punctuation = piece.translate(None, _NOT_PUNCTUATION)
        end = start + punctuation.count(b",") + 1
        if not depth or punctuation != _punctuation(start, end, shape if depth > 1 else (count,)):
            raise input_error(
                spec.name, f"has data that is neither flat nor nested as its shape {list(shape)}"
            )
        flat[start:end] = _values(piece, spec, start, end)
        start = end
    return flat


def to_json(array: Array) -> Later:
    flat = array.reshape(-1)
    pieces = (_plain(flat[start : start + _PIECE_VALUES]) for start in range(0, len(flat), _PIECE_VALUES))
    return Later(chain.from_iterable(pieces), _PIECE_VALUES)


def _pieces(text: memoryview, spec: TensorSpec) -> Iterator[bytes]:
    """Cut at commas, which are left out."""
    while len(text) > _PIECE_BYTES:
        piece, comma, _ = bytes(text[:_PIECE_BYTES]).rpartition(b",")
        if not comma:
            raise input_error(spec.name, f"has data with no comma in {_PIECE_BYTES} bytes")
        yield piece
        text = text[len(piece) + 1 :]
    yield bytes(text)


def _punctuation(start: int, end: int, shape: tuple[int, ...]) -> bytes:
    """The brackets and commas around the values from `start` to `end` of an array nested as `shape`."""
    if len(shape) == 1:
        return (b"[" if start == 0 else b"") + b"," * (end - start - 1) + (b"]" if end == shape[0] else b"")
    edges = np.arange(start, end + 1)
    brackets = np.sum([edges % math.prod(shape[axis:]) == 0 for axis in range(len(shape))], axis=0)
    counts = np.stack([brackets[:-1], brackets[1:], np.ones(end - start, int)], axis=1)
    return np.repeat(np.tile(np.frombuffer(b"[],", np.uint8), end - start), counts.ravel()).tobytes()[:-1]


def _values(piece: bytes, spec: TensorSpec, start: int, end: int) -> Array:
    floats = "float" in spec.dtype
    kind: Any = _Float if floats else bool if spec.dtype == "bool" else int
    try:
        flat = _quoted(piece.replace(b"[", b" ").replace(b"]", b" "))
        values = msgspec.json.decode(b"[%b]" % flat, type=list[kind])
        array = np.fromiter(values, np.float64 if floats else spec.dtype, len(values)).reshape(end - start)
    except OverflowError as error:
        raise input_error(spec.name, f"has a value that {spec.dtype.upper()} cannot hold: {error}") from None
    except ValueError as error:
        place = f", counting from value {start}" if start else ""
        raise input_error(spec.name, f"has invalid data. {error!s:.200}{place}") from None
    return round_floats(spec, array, start) if floats else array


def _quoted(text: bytes) -> bytes:
    if b"N" not in text and b"I" not in text:  # one byte is found many times faster than a word
        return text
    return _BARE_WORDS.sub(lambda match: b'"%b"' % match[1] if match[1] else match[0], text)


def _plain(flat: Array) -> list[Any]:
    values: list[Any] = (flat.astype(np.float64) if "float" in flat.dtype.name else flat).tolist()
    for index in np.flatnonzero(~np.isfinite(flat)).tolist():
        value = values[index]
        values[index] = "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return values
