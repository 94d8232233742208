"""The bodies of the Open Inference Protocol (KServe v2), with Triton's extension for binary tensor data."""

import math
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from tvm_stack.artifact.tensors import TensorInfo, TensorSpec
from tvm_stack.engine.tensor.inputs import Array, check_indices, check_names, check_shapes, input_error
from tvm_stack.errors import RequestError
from tvm_stack.runtime.tensor.memory import Shapes
from tvm_stack.server.kserve.json_values import Body, from_json, take_out_data, to_json
from tvm_stack.server.pieces import pieces_of
from tvm_stack.server.responses import Json

VERSION = "1"  # the model's version; a server has only one
JSON_LENGTH = "inference-header-content-length"  # the header that says where the binary data begins

_DATATYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"{sign}int{bits}": f"{sign.upper()}INT{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_PIECE_BYTES = 2**16
_Size = Annotated[int, msgspec.Meta(ge=0)]


class _Parameters(msgspec.Struct):
    """The parameters of a request, an input and an output together. Unknown ones are dropped."""

    binary_data_output: bool = False
    binary_data: bool | None = None
    binary_data_size: _Size | None = None
    # Triton's other extensions, which would change the answer.
    classification: int = 0
    sequence_id: int | str = 0
    shared_memory_region: str = ""


class _Input(msgspec.Struct):
    """An input's parts are decoded once the name is known, so that an error can give it."""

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


class Outline(NamedTuple):
    """A request whose names, types and shapes have been checked, and whose values are still to decode."""

    shapes: Shapes
    data: dict[str, tuple[memoryview, bool]]  # each input's values, and whether they are binary
    wanted: Wanted


class Answer(NamedTuple):
    """A response whose bytes are made as they are sent."""

    pieces: Iterator[bytes]
    headers: dict[str, str]


def tensor_metadata(spec: TensorSpec) -> Json:
    shape = [size if isinstance(size, int) else -1 for size in spec.shape]
    return {"name": spec.name, "datatype": _DATATYPES[spec.dtype], "shape": shape}


def decompress(data: Body, encoding: str, limit: int, proceed: Callable[[], None]) -> Body:
    if encoding.lower() in ("", "identity"):
        return data
    if encoding.lower() not in ("gzip", "deflate"):
        raise RequestError(f"The Content-Encoding is {encoding!r:.40}. Use gzip, deflate or none.")
    stream = zlib.decompressobj(wbits=zlib.MAX_WBITS | 32)  # takes either header
    expanded = bytearray()
    for start in range(0, len(data), 2**12):  # each may expand a thousandfold
        proceed()
        try:
            expanded += stream.decompress(data[start : start + 2**12])
        except zlib.error as error:
            raise RequestError(f"The request body is not valid {encoding} data: {error}.") from None
        if len(expanded) > limit:
            raise RequestError(f"The request body expands past the limit of {limit} bytes. Send less.")
        if stream.unused_data:
            break
    if not stream.eof or stream.unused_data:
        raise RequestError(f"The request body is not exactly one {encoding} stream.")
    return expanded


def read_outline(data: Body, json_length: str | None, info: TensorInfo) -> Outline:
    if json_length is not None and not (
        re.fullmatch("[0-9]{1,18}", json_length) and 0 < int(json_length) <= len(data)
    ):
        raise RequestError(
            f"Inference-Header-Content-Length is {json_length!r:.40}, but must be the length of the JSON "
            f"at the start of the body, which has {len(data)} bytes."
        )
    start = len(data) if json_length is None else int(json_length)
    text, arrays = take_out_data(data, start)
    body = _parse(text)
    given = {tensor.name: tensor for tensor in body.inputs}
    _check_distinct([tensor.name for tensor in body.inputs], "input")
    check_names(info, given)
    specs = {spec.name: spec for spec in info.inputs}
    shapes = {name: _shape(given[name], spec) for name, spec in specs.items()}
    check_shapes(info, list(shapes.values()))
    wanted = _wanted(body, info)

    values, rest = {}, memoryview(data)[start:]
    for name, tensor in given.items():
        size, text = _supported(tensor.parameters, f"The input {name!r}").binary_data_size, bytes(tensor.data)
        if (size is None) == (text in (b"", b"null")):
            raise input_error(name, "must have either data or the parameter binary_data_size")
        if size is None:
            values[name] = arrays.get(text, memoryview(text)), False
        else:
            _check_binary_size(size, len(rest), specs[name], shapes[name])
            values[name], rest = (rest[:size], True), rest[size:]
    if rest:
        raise RequestError(f"The request body has {len(rest)} bytes that no input's binary_data_size counts.")
    return Outline(tuple(shapes.values()), values, wanted)


def read_inputs(outline: Outline, info: TensorInfo, proceed: Callable[[], None]) -> list[Array]:
    """Checked arrays, in the model's order. `proceed` may raise to stop the work."""
    arrays = []
    for spec, shape in zip(info.inputs, outline.shapes, strict=True):
        data, is_binary = outline.data[spec.name]
        flat = _from_binary(data, spec) if is_binary else from_json(data, spec, shape, proceed)
        try:
            arrays.append(flat.reshape(shape))
        except ValueError:  # an empty tensor's other sizes are bounded by no data
            raise input_error(spec.name, f"has the shape {list(shape)}, which is too large") from None
    check_indices(info, arrays)
    return arrays


def write_response(
    model: str, wanted: Wanted, outputs: Sequence[Array], proceed: Callable[[], None]
) -> Answer:
    """`outputs` are the wanted ones, in their order."""

    def head() -> Iterator[bytes]:
        entries = [
            {"name": name, "datatype": _DATATYPES[array.dtype.name], "shape": array.shape}
            | ({"parameters": {"binary_data_size": array.nbytes}} if is_binary else {"data": to_json(array)})
            for (name, is_binary), array in zip(wanted.outputs.items(), outputs, strict=True)
        ]
        named = {} if wanted.id is None else {"id": wanted.id}
        return pieces_of({"model_name": model, "model_version": VERSION, **named, "outputs": entries})

    binary = [array for array, is_binary in zip(outputs, wanted.outputs.values(), strict=True) if is_binary]
    if not binary:
        return Answer(head(), {"content-type": "application/json"})
    length = 0
    for piece in head():  # written twice, since a header must give its length and it may be too large to keep
        proceed()
        length += len(piece)
    headers = {
        "content-type": "application/octet-stream",
        "content-length": str(length + sum(array.nbytes for array in binary)),
        JSON_LENGTH: str(length),
    }
    return Answer(chain(head(), *map(_to_binary, binary)), headers)


def _parse(text: bytes) -> _Body:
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


def _check_binary_size(size: int, left: int, spec: TensorSpec, shape: tuple[int, ...]) -> None:
    needed = math.prod(shape) * np.dtype(spec.dtype).itemsize
    if size != needed:
        raise input_error(spec.name, f"has a binary_data_size of {size}, but its shape needs {needed} bytes")
    if size > left:
        problem = f"needs {size} bytes, but the body has {left} left. Check Inference-Header-Content-Length"
        raise input_error(spec.name, problem)


def _from_binary(data: memoryview, spec: TensorSpec) -> Array:
    if spec.dtype == "bool" and (largest := np.frombuffer(data, np.uint8).max(initial=0)) > 1:
        raise input_error(spec.name, f"must hold bool, which cannot represent the byte {largest}")
    return np.frombuffer(data, spec.dtype).copy()  # aligned, and free of the body


def _to_binary(array: Array) -> Iterator[bytes]:
    """Every target is little-endian, as the protocol is."""
    flat, count = array.reshape(-1), _PIECE_BYTES // array.itemsize
    return (flat[start : start + count].tobytes() for start in range(0, len(flat), count))
