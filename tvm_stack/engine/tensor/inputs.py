"""Checking a tensor model's inputs. Compiled kernels trust their shapes and indices, so all of it is here."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.conditions import names_in, unmet
from tvm_stack.artifact.tensors import TensorInfo, TensorSpec
from tvm_stack.errors import RequestError

Array = NDArray[Any]

_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)  # the import also teaches NumPy the name


def check_inputs(info: TensorInfo, given: Mapping[str, object]) -> list[Array]:
    """Contiguous arrays of the model's types, in the model's order."""
    if not isinstance(given, Mapping):
        raise RequestError(
            f"The inputs must be a dict from names to arrays, but are of type {type(given).__name__}. "
            f"The model takes {_listed(info.inputs)}.",
            "inputs",
        )
    check_names(info, given)
    arrays = [convert(spec, given[spec.name]) for spec in info.inputs]
    check_shapes(info, [array.shape for array in arrays])
    for place, spec in enumerate(info.inputs):
        if any(limits.input == spec.name for limits in info.indices):
            arrays[place] = arrays[place].copy()  # or another thread could change it after the check
    check_indices(info, arrays)
    return arrays


def check_indices(info: TensorInfo, arrays: Sequence[Array]) -> None:
    for limits in info.indices:
        array = next(x for spec, x in zip(info.inputs, arrays, strict=True) if spec.name == limits.input)
        if array.size and not limits.least <= array.min() <= array.max() <= limits.most:
            found = _first(array, ~((array >= limits.least) & (array <= limits.most)))
            raise input_error(
                limits.input,
                f"has {found}, but its values select rows of a table, "
                f"so they must be from {limits.least} to {limits.most}",
            )


def check_names(info: TensorInfo, names: Collection[str]) -> None:
    known = [spec.name for spec in info.inputs]
    for name in names:
        if name not in known:
            message = f"The model has no input {name!r:.80}. It takes {_listed(info.inputs)}."
            raise RequestError(message, f"{name!s:.80}")
    for name in known:
        if name not in names:
            raise input_error(name, f"is missing. The model takes {_listed(info.inputs)}")


def check_shapes(info: TensorInfo, shapes: Sequence[Sequence[int]]) -> None:
    chosen: dict[str, tuple[int, str]] = {}  # each dimension's size, and where it was first seen
    for spec, shape in zip(info.inputs, shapes, strict=True):
        if len(shape) != len(spec.shape):
            raise input_error(
                spec.name, f"{_found(spec, shape)}: rank {len(spec.shape)} and not {len(shape)}"
            )
        for axis, (size, wanted) in enumerate(zip(shape, spec.shape, strict=True)):
            if isinstance(wanted, int):
                if size != wanted:
                    raise input_error(spec.name, f"{_found(spec, shape)}: axis {axis} is fixed at {wanted}")
                continue
            limits = info.dimension(wanted)
            if size < limits.least or (limits.most is not None and size > limits.most):
                span = "or more" if limits.most is None else f"to {limits.most}"
                raise input_error(
                    spec.name, f"{_found(spec, shape)}, where {wanted} is {limits.least} {span}"
                )
            first, place = chosen.setdefault(wanted, (size, f"axis {axis} of {spec.name!r}"))
            if size != first:
                raise input_error(
                    spec.name, f"{_found(spec, shape)}, where {wanted} is {first} as in {place}"
                )
    sizes = {name: size for name, (size, _) in chosen.items()}
    for condition in info.conditions:
        if problem := unmet([condition], sizes):
            names = names_in(condition)
            places = "; ".join(f"{name} is {chosen[name][1]}" for name in names)
            field = next((spec.name for spec in info.inputs if set(names) & set(spec.shape)), None)
            raise RequestError(f"{problem} Here {places}.", field)


def _found(spec: TensorSpec, shape: Sequence[int]) -> str:
    return f"has the shape {_shape(shape):.120}, but must have {_shape(spec.shape)}"


def convert(spec: TensorSpec, value: Any) -> Array:
    """No value may change, except that float64 rounds to float32, and Python's floats to any float."""
    wanted = np.dtype(spec.dtype)
    if type(value) is np.ndarray and value.dtype == wanted and value.flags.carray:
        return value
    try:
        if hasattr(value, "detach") and hasattr(value, "numpy"):  # a torch tensor
            value = (value.float() if str(value.dtype).endswith("bfloat16") else value).numpy(force=True)
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise input_error(
            spec.name, f"is not a rectangular array of numbers ({str(error).rstrip('.'):.200})"
        ) from None
    typed = hasattr(value, "dtype")
    if array.dtype.kind not in "biu" and not _is_float(array.dtype):
        raise input_error(
            spec.name, f"must hold numbers of type {wanted}, but holds {array.dtype.name} values"
        )
    if _is_float(array.dtype) and not _is_float(wanted) and (typed or array.size):
        raise input_error(spec.name, f"holds {array.dtype.name} values, but must hold {wanted}. Convert it")
    if array.dtype.name == wanted.name:
        return np.require(array, wanted, ["C", "A", "W"])
    if _is_float(wanted) and (not typed or (array.dtype.name, wanted.name) == ("float64", "float32")):
        return round_floats(spec, array)
    with np.errstate(all="ignore"):
        result = array.astype(wanted, order="C")
        # The way back alone would miss a sign that wraps around twice. A NaN stays one.
        lost = ((result.astype(array.dtype) != array) | ((result < 0) != (array < 0))) & (array == array)
    _check_nothing_lost(spec, array, lost)
    return result


def round_floats(spec: TensorSpec, array: Array, start: int = 0) -> Array:
    """Rounds to the input's float type, whose range must fit. `start` is this piece's place in the input."""
    with np.errstate(all="ignore"):
        result = array.astype(spec.dtype, order="C")
    _check_nothing_lost(spec, array, np.isinf(result) & np.isfinite(array), start)
    return result


def _check_nothing_lost(spec: TensorSpec, array: Array, lost: Array, start: int = 0) -> None:
    if lost.any():
        found = _first(array, lost) + (f", counting from value {start}" if start else "")
        raise input_error(spec.name, f"must hold {spec.dtype}, which cannot represent {found}")


def _is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype == _BFLOAT16


def _first(array: Array, where: Array) -> str:
    index = np.unravel_index(np.argmax(where), array.shape)
    return f"the {array.dtype.name} value {array[index]}" + (f" at {_shape(index)}" if index else "")


def _shape(sizes: Sequence[object]) -> str:
    return f"[{', '.join(map(str, sizes))}]"


def _listed(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(f"{spec.name} ({spec.dtype} {_shape(spec.shape)})" for spec in specs) or "no inputs"


def input_error(name: str, problem: str) -> RequestError:
    return RequestError(f"The input {name!r} {problem}.", name)
