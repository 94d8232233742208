"""The bodies of the Open Inference Protocol (KServe v2), with Triton's extension for binary tensor data."""

import math
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from starlette.responses import Response

from tvm_stack.artifact.tensors import TensorInfo, TensorSpec
from tvm_stack.engine.tensor_inputs import Array, check_names, check_shapes, input_error, round_floats
from tvm_stack.errors import RequestError
from tvm_stack.server.responses import Json, json_response

VERSION = "1"  # of the model: a server has only one
JSON_LENGTH = "inference-header-content-length"  # the header that says where the binary data begins

_DATATYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"{sign}int{bits}": f"{sign.upper()}INT{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
# JSON has no such numbers, so they travel as the strings that Protocol Buffers, NumPy and JavaScript read.
_Float = float | Literal["NaN", "Infinity", "-Infinity"]
# Python's encoders write them bare. The first branch steps over strings.
_BARE_WORDS = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|(NaN|-?Infinity)', re.DOTALL)
_OPENING = re.compile(rb"[\[\s]*")
_Size = Annotated[int, msgspec.Meta(ge=0)]


class _Parameters(msgspec.Struct):
    """Those of a request, an input and an output together. Unknown ones are dropped."""

    binary_data_output: bool = False
    binary_data: bool | None = None
    binary_data_size: _Size | None = None
    # Triton's other extensions, which would change the answer.
    classification: int = 0
    sequence_id: int | str = 0
    shared_memory_region: str = ""


class _Input(msgspec.Struct):
    """Its parts are decoded once the name is known, so that an error can give it."""

    name: str
    datatype: msgspec.Raw = msgspec.Raw()
    shape: msgspec.Raw = msgspec.Raw()
    data: msgspec.Raw = msgspec.Raw()
    parameters: _Parameters | None = None


class _Output(msgspec.Struct):
    name: str
    parameters: _Parameters | None = None


class _Body(msgspec.Struct):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: _Parameters | None = None


class Wanted(NamedTuple):
    """What a request asks of its response."""

    id: str | None
    outputs: dict[str, bool]  # in order, each name and whether it goes as binary data


def tensor_metadata(spec: TensorSpec) -> Json:
    shape = [size if isinstance(size, int) else -1 for size in spec.shape]
    return {"name": spec.name, "datatype": _DATATYPES[spec.dtype], "shape": shape}


def decompress(data: bytes, encoding: str, limit: int) -> bytes:
    if encoding.lower() in ("", "identity"):
        return data
    if encoding.lower() not in ("gzip", "deflate"):
        raise RequestError(f"The Content-Encoding is {encoding!r:.40}. Use gzip, deflate or none.")
    stream = zlib.decompressobj(wbits=zlib.MAX_WBITS | 32)  # takes either header
    try:
        data = stream.decompress(data, limit + 1)
    except zlib.error as error:
        raise RequestError(f"The request body is not valid {encoding} data: {error}.") from None
    if len(data) > limit:
        raise RequestError(f"The request body expands past the limit of {limit} bytes. Send less.")
    if not stream.eof or stream.unused_data:
        raise RequestError(f"The request body is not exactly one {encoding} stream.")
    return data


def read_request(data: bytes, json_length: str | None, info: TensorInfo) -> tuple[dict[str, Array], Wanted]:
    """Names, types and shapes are checked before any tensor's values are decoded."""
    if json_length is not None and not (
        re.fullmatch("[0-9]{1,18}", json_length) and 0 < int(json_length) <= len(data)
    ):
        raise RequestError(
            f"Inference-Header-Content-Length is {json_length!r:.40}, but must be the length of the JSON "
            f"at the start of the body, which has {len(data)} bytes."
        )
    start = len(data) if json_length is None else int(json_length)
    body = _parse(data[:start])
    given = {tensor.name: tensor for tensor in body.inputs}
    _check_distinct([tensor.name for tensor in body.inputs], "input")
    check_names(info, given)
    specs = {spec.name: spec for spec in info.inputs}
    shapes = {name: _shape(given[name], spec) for name, spec in specs.items()}
    check_shapes(info, list(shapes.values()))
    wanted = _wanted(body, info)

    arrays, rest = {}, memoryview(data)[start:]
    for name, tensor in given.items():
        size = _supported(tensor.parameters, f"The input {name!r}").binary_data_size
        if (size is None) == (bytes(memoryview(tensor.data)[:4]) in (b"", b"null")):
            raise input_error(name, "must have either data or the parameter binary_data_size")
        if size is None:
            arrays[name] = _from_json(bytes(tensor.data), specs[name], shapes[name])
        else:
            arrays[name], rest = _from_binary(rest, size, specs[name], shapes[name]), rest[size:]
    if rest:
        raise RequestError(f"The request body has {len(rest)} bytes that no input's binary_data_size counts.")
    return arrays, wanted


def write_response(model: str, wanted: Wanted, outputs: Mapping[str, Array]) -> Response:
    entries, parts = [], []
    for name, binary in wanted.outputs.items():
        array = outputs[name]
        entry: Json = {"name": name, "datatype": _DATATYPES[array.dtype.name], "shape": array.shape}
        if binary:
            parts.append(array.tobytes())  # every target is little-endian, as the protocol is
            entry["parameters"] = {"binary_data_size": array.nbytes}
        else:
            entry["data"] = _to_json(array.reshape(-1))
        entries.append(entry)
    named = {} if wanted.id is None else {"id": wanted.id}
    body = {"model_name": model, "model_version": VERSION, **named, "outputs": entries}
    if not parts:
        return json_response(body)
    head = msgspec.json.encode(body)
    return Response(b"".join([head, *parts]), 200, {JSON_LENGTH: str(len(head))}, "application/octet-stream")


def _parse(text: bytes) -> _Body:
    if b"NaN" in text or b"Infinity" in text:
        text = _BARE_WORDS.sub(lambda match: b'"%b"' % match[1] if match[1] else match[0], text)
    try:
        return msgspec.json.decode(text, type=_Body)
    except msgspec.ValidationError as error:
        raise RequestError(f"The request body is invalid. {error!s:.300}.") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"The request body is not valid JSON: {error}.") from None


def _decode(text: bytes | msgspec.Raw, kind: Any, name: str, part: str) -> Any:
    if not len(text):
        raise input_error(name, f"has no {part}")
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise input_error(name, f"has invalid {part}. {error!s:.200}") from None


def _shape(tensor: _Input, spec: TensorSpec) -> tuple[int, ...]:
    found, needed = _decode(tensor.datatype, str, spec.name, "datatype"), _DATATYPES[spec.dtype]
    if found != needed:
        raise input_error(spec.name, f"has the datatype {found!r:.40}, but the model takes {needed}")
    return tuple(_decode(tensor.shape, list[_Size], spec.name, "shape"))


def _wanted(body: _Body, info: TensorInfo) -> Wanted:
    binary = _supported(body.parameters, "The request").binary_data_output
    known = [spec.name for spec in info.outputs]
    if not body.outputs:
        return Wanted(body.id, dict.fromkeys(known, binary))
    outputs = {}
    for output in body.outputs:
        if output.name not in known:
            raise RequestError(f"The model has no output {output.name!r:.80}. It gives {', '.join(known)}.")
        own = _supported(output.parameters, f"The output {output.name!r}").binary_data
        outputs[output.name] = binary if own is None else own
    _check_distinct([output.name for output in body.outputs], "output")
    return Wanted(body.id, outputs)


def _supported(parameters: _Parameters | None, owner: str) -> _Parameters:
    parameters = parameters or _Parameters()
    for name in ("classification", "sequence_id", "shared_memory_region"):
        if getattr(parameters, name):
            raise RequestError(f"{owner} has the parameter {name}, which is not supported. Leave it out.")
    return parameters


def _check_distinct(names: Sequence[str], kind: str) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise RequestError(f"The {kind} {name!r:.80} is listed twice.")
        seen.add(name)


def _from_binary(rest: memoryview, size: int, spec: TensorSpec, shape: tuple[int, ...]) -> Array:
    needed = math.prod(shape) * np.dtype(spec.dtype).itemsize
    if size != needed:
        raise input_error(spec.name, f"has a binary_data_size of {size}, but its shape needs {needed} bytes")
    if size > len(rest):
        problem = (
            f"needs {size} bytes, but the body has {len(rest)} left. Check Inference-Header-Content-Length"
        )
        raise input_error(spec.name, problem)
    # As bytes, a bool other than 0 or 1 meets the same check as any value that its type cannot hold.
    return _reshape(np.frombuffer(rest[:size], "uint8" if spec.dtype == "bool" else spec.dtype), spec, shape)


def _from_json(text: bytes, spec: TensorSpec, shape: tuple[int, ...]) -> Array:
    """The values are flat, or nested as the shape is."""
    count, opening = math.prod(shape), _OPENING.match(text)
    depth = opening[0].count(b"[") if opening else 0
    # Counting punctuation first keeps a wrong request from becoming a large heap of objects.
    found = 0 if not text.translate(None, b"[], \t\r\n") else text.count(b",") + 1
    if found != count:
        raise input_error(spec.name, f"has {found} values, but its shape {list(shape)} needs {count}")
    if count == 0:
        return _reshape(np.zeros(0, spec.dtype), spec, shape)
    misshapen = input_error(spec.name, f"has data that is neither flat nor nested as its shape {list(shape)}")
    if depth not in (1, len(shape)):
        raise misshapen
    floats = "float" in spec.dtype
    kind: Any = _Float if floats else bool if spec.dtype == "bool" else int
    for _ in range(depth):
        kind = list[kind]
    values = _decode(text, kind, spec.name, "data")
    try:
        array = np.array(values, np.float64 if floats else spec.dtype)
    except OverflowError as error:
        raise input_error(
            spec.name, f"has a value that {_DATATYPES[spec.dtype]} cannot hold: {error}"
        ) from None
    except ValueError:
        raise misshapen from None
    if depth > 1 and array.shape != shape:
        raise misshapen
    array = array.reshape(shape)
    return round_floats(spec, array) if floats else array


def _reshape(flat: Array, spec: TensorSpec, shape: tuple[int, ...]) -> Array:
    try:
        return flat.reshape(shape)
    except ValueError:  # an empty tensor's other sizes are bounded by no data
        raise input_error(spec.name, f"has the shape {list(shape)}, which is too large") from None


def _to_json(flat: Array) -> list[Any]:
    if "float" not in flat.dtype.name:
        return flat.tolist()
    flat = flat.astype(np.float64)
    values = flat.tolist()
    for index in np.flatnonzero(~np.isfinite(flat)).tolist():
        value = values[index]
        values[index] = "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return values
