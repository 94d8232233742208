"""Index arithmetic: substituting, simplifying, and following an element through a reshape."""

from collections.abc import Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tvm_stack.kernels.builder import Expr, element_type


def long(value: Expr) -> Expr:
    return tirx.const(value, "int64") if isinstance(value, int) else value.astype("int64")


def static(extent: Expr) -> int | None:
    return int(extent) if isinstance(extent, int | tirx.IntImm) else None


def substitute(node: Any, values: Mapping[Any, Expr]) -> Any:
    def replace(variable: Expr) -> Expr:
        return long(values[variable]).astype(element_type(variable)) if variable in values else variable

    return tvm_ffi.structural_map(node, (tirx.Var, replace)) if values else node


def found(node: Any, kind: type) -> list[Any]:
    """Every part of a node that has this type."""
    parts: list[Any] = []
    tvm_ffi.structural_walk(node, (kind, parts.append))
    return parts


def loads(node: Any) -> list[Expr]:
    return found(node, tvm.ir.TensorLoad)


def uses(node: Any, variable: Expr) -> bool:
    return any(map(variable.same_as, found(node, tirx.Var)))


def key(*parts: Any) -> Any:
    """A key that is equal for equal expressions over the same variables."""
    return tvm_ffi.StructuralKey(tvm_ffi.convert(parts))


class Indices:
    def __init__(self, function: tirx.PrimFunc) -> None:
        self.analyzer = tvm.sym.Analyzer()
        self._offsets: dict[Any, Expr] = {}  # offsets that a reshape split; they need no division
        shapes = [list(param.ty.shape) for param in function.params if isinstance(param.ty, tirx.BufferType)]
        for size in {size for shape in shapes for size in shape if isinstance(size, tirx.Var)}:
            self.analyzer.update(size, tvm.sym.ConstIntBound(0, tvm.sym.ConstIntBound.POS_INF))

    def bound(self, variable: Expr, extent: Expr) -> Expr:
        """Notes that the variable is at least 0 and below `extent`."""
        if not loads(extent) and static(extent) != 0:
            self.analyzer.bind(variable, tvm.ir.Range(long(0), long(extent)))
        return variable

    def simplify(self, index: Expr) -> Expr:
        """Arithmetic on data, or through floats, stays as it was written."""
        if isinstance(index, tirx.Var | tirx.IntImm) or loads(index) or found(index, tirx.FloatImm):
            return index
        return self.analyzer.simplify(index)

    def offset(self, shape: Sequence[Expr], indices: Sequence[Expr]) -> Expr:
        """The flat offset, in elements."""
        known = self._offsets.get(key(list(shape), list(indices))) if self._offsets else None
        return self.simplify(_joined(shape, indices)) if known is None else known

    def reshaped(self, shape: Sequence[Expr], indices: Sequence[Expr], to: Sequence[Expr]) -> list[Expr]:
        """The same element's indices in another shape. Axes that both shapes begin or end with are kept."""
        old, new = ([i for i, size in enumerate(sizes) if static(size) != 1] for sizes in (shape, to))
        result = [long(0)] * len(to)
        for end in (0, -1):
            while old and new and self.analyzer.can_prove_equal(shape[old[end]], to[new[end]]):
                result[new.pop(end)] = indices[old.pop(end)]
        flat = _joined([shape[i] for i in old], [indices[i] for i in old])
        for i in reversed(new):  # one size at a time, so that the static ones can cancel
            result[i] = flat if i == new[0] else self.simplify(flat % long(to[i]))
            flat = flat if i == new[0] else self.simplify(flat // long(to[i]))
        self._offsets[key(list(to), result)] = self.offset(shape, indices)
        return result

    def stride(self, offset: Expr, variable: Expr) -> int | None:
        """0 or 1, if that is how far `offset` moves with each step of the variable."""
        if not uses(offset, variable):
            return 0
        return None if uses(self.simplify(offset - variable), variable) else 1


def _joined(shape: Sequence[Expr], indices: Sequence[Expr]) -> Expr:
    total = long(0)
    for size, index in zip(shape, indices, strict=True):
        total = total * long(size) + long(index)
    return total
