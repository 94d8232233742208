"""One node as its converter sees it, and the table of converters."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx
from onnx import helper

from tvm_stack.frontend.onnx.refusals import Refused
from tvm_stack.frontend.onnx.sizes import Dim
from tvm_stack.frontend.onnx.values import Array, Value, static

MICROSOFT = "com.microsoft"


@dataclass
class Node:
    """An ONNX node that notes what is read of it, so that no attribute or input is ignored by accident."""

    proto: onnx.NodeProto
    opset: int
    inputs: Sequence[Value | None]
    attributes: Mapping[str, Any]
    wanted: Sequence[bool]  # for each output, whether anything reads it
    run: Callable[[onnx.GraphProto, Sequence[Value]], list[Value]]  # imports a subgraph
    read: set[int | str] = field(default_factory=set)

    @property
    def op(self) -> str:
        return str(self.proto.op_type)

    def get(self, index: int) -> Value | None:
        self.read.add(index)
        return self.inputs[index] if index < len(self.inputs) else None

    def __getitem__(self, index: int) -> Value:
        if (value := self.get(index)) is None:
            raise Refused(f"it lacks its input number {index + 1}")
        return value

    def rest(self, start: int = 0) -> list[Value]:
        return [self[index] for index in range(start, len(self.inputs))]

    def wants(self, *outputs: int) -> bool:
        return any(self.wanted[index] for index in outputs if index < len(self.wanted))

    def attribute(self, name: str, default: Any = ...) -> Any:
        self.read.add(name)
        if default is ... and name not in self.attributes:
            raise Refused(f"it lacks the attribute {name}")
        return self.attributes.get(name, default)

    def ignore(self, *names: int | str) -> None:
        self.read.update(names)

    def table(self, index: int, what: str) -> Array | None:
        """An input that must be known by now, though it may hold sizes."""
        value = self.get(index)
        if value is not None and value.array is None:
            raise Refused(f"its {what} {_origin(value.sources)}", value.sources)
        return None if value is None else value.array

    def constant(self, index: int, what: str) -> Array:
        value = self[index]
        if value.constant is None:
            raise Refused(f"its {what} {_origin(value.sources)}", value.sources)
        return value.constant

    def sizes(self, index: int, what: str) -> list[Dim] | None:
        """An input, or in older opsets the attribute `what`."""
        if what in self.attributes:
            return np.ravel(self.attribute(what)).tolist()
        table = self.table(index, what)
        return None if table is None else table.ravel().tolist()

    def integers(self, index: int, what: str) -> list[int] | None:
        found = self.sizes(index, what)
        return None if found is None else static(found, f"its {what}")


def _origin(sources: Iterable[str]) -> str:
    origin = f"the values of {', '.join(sorted(sources))}" if sources else "a dynamic size in this way"
    return f"must be known at build time, not computed from {origin}"


def numpy_type(element_type: int) -> np.dtype[Any]:
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(element_type))
    except KeyError:
        raise Refused(f"it has the unknown element type {element_type}") from None


Converter: TypeAlias = Callable[[Node], Value | Sequence[Value | None]]
_Converter = TypeVar("_Converter", bound=Converter)

CONVERTERS: dict[tuple[str, str], Converter] = {}
NOT_FOLDING: set[tuple[str, str]] = set()  # ONNX's own evaluator does these where every input is a constant


def converts(*ops: str, domain: str = "", folds: bool = True) -> Callable[[_Converter], _Converter]:
    def register(converter: _Converter) -> _Converter:
        CONVERTERS.update({(domain, op): converter for op in ops})
        NOT_FOLDING.update((domain, op) for op in ops if not folds)
        return converter

    return register
