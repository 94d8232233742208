"""An exported program's symbolic sizes, as named dimensions and as TVM's expressions."""

import functools
import operator
import warnings
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from tvm import tirx

from tvm_stack.artifact.conditions import Term
from tvm_stack.artifact.tensors import Dimension
from tvm_stack.errors import UnsupportedModelError
from tvm_stack.frontend.torch.guards import compare, read_guard
from tvm_stack.ir.sizes import Size, as_term, simplified

_USUAL = {("input_ids", 1): "tokens"}  # other dimensions are named after an input and an axis
_FUNCTIONS = {
    "Add": operator.add,
    "Mul": operator.mul,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), tirx.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), tirx.floormod),
    "Min": tirx.min,
    "Max": tirx.max,
}


def expression_of(size: Any) -> Any:
    return (
        size.node.expr
        if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool)
        else sympy.sympify(size)
    )


class Symbols:
    """Writes torch's sizes as TVM's. `sizes` has the variable for each of torch's symbols."""

    def __init__(self, sizes: dict[Any, Size]) -> None:
        self._sizes = sizes
        self.items: dict[Any, Any] = {}  # the tensor behind each symbol that came from `.item()`

    def size(self, size: Any) -> Size:
        if isinstance(size, int):
            return size
        size = expression_of(size)
        return self._sizes[size] if size in self._sizes else simplified(self._convert(size))

    def _convert(self, size: Any) -> Any:
        if size.is_Integer:
            return tirx.IntImm("int64", int(size))
        if size in self._sizes:
            return self._sizes[size]
        kind = type(size).__name__
        if kind in _FUNCTIONS:
            return functools.reduce(_FUNCTIONS[kind], map(self._convert, size.args))
        if kind in ("Pow", "PowByNatural") and size.args[1].is_Integer and 0 < size.args[1] < 8:
            return functools.reduce(operator.mul, [self._convert(size.args[0])] * int(size.args[1]))
        if kind in ("CeilToInt", "FloorToInt", "TruncToInt") and type(size.args[0]).__name__ == "IntTrueDiv":
            a, b = map(self._convert, size.args[0].args)
            return (
                tirx.truncdiv(a, b)
                if kind == "TruncToInt"
                else a // b
                if kind == "FloorToInt"
                else -(-a // b)
            )
        raise UnsupportedModelError(
            "a size depends on a tensor's values" if size.is_Symbol else f"it computes the size {size}"
        )


class Dimensions(Symbols):
    """`inputs` are the program's placeholders, by the names that users know them by."""

    def __init__(self, program: Any, inputs: Mapping[str, torch.fx.Node], shared_batch: bool) -> None:
        super().__init__({})
        self.dimensions: list[Dimension] = []
        self.conditions: list[Term] = []
        self.shapes: dict[str, list[Size]] = {}
        axes = [
            (name, axis, expression_of(size))
            for name, node in inputs.items()
            for axis, size in enumerate(node.meta["val"].shape)
        ]
        firsts = {size for _, axis, size in axes if axis == 0 and size.is_Symbol}
        batch = firsts if shared_batch or len(firsts) == 1 else set()
        variables: dict[tuple[str, int], Size] = {}
        for name, axis, size in sorted(axes, key=lambda item: not item[2].is_Symbol):
            if size.is_Symbol and size not in self._sizes:
                joined = batch if size in batch else {size}
                bounds = [program.range_constraints.get(symbol) for symbol in joined]
                variable = self._new(
                    "batch" if size in batch else _USUAL.get((name, axis), f"{name}_{axis}"),
                    list(filter(None, bounds)),
                )
                self._sizes |= dict.fromkeys(joined, variable)
            elif size.free_symbols and not size.is_Symbol:
                variables[name, axis] = self._derived(f"{name}_{axis}", size, program)
        for name, axis, size in axes:
            self.shapes.setdefault(name, []).append(
                variables[name, axis] if (name, axis) in variables else self.size(size)
            )
        terms = {node.name: list(map(as_term, self.shapes.get(name, []))) for name, node in inputs.items()}
        for code in getattr(program, "_guards_code", []):
            try:
                self.conditions += filter(None, [read_guard(code, terms)])
            except ValueError:
                self._fix_sizes(inputs, code)
                break

    def require(self, claim: Any) -> None:
        """Adds a program's assertion about its sizes to the conditions."""
        claim = expression_of(claim)
        if isinstance(claim, sympy.Rel):
            term = compare(claim.rel_op, as_term(self.size(claim.lhs)), as_term(self.size(claim.rhs)))
            if term.left != term.right:
                self.conditions.append(term)
        elif isinstance(claim, sympy.And):
            for part in claim.args:
                self.require(part)
        elif claim is not sympy.true:
            raise UnsupportedModelError(f"it asserts {claim} of its sizes")

    def _new(self, name: str, bounds: list[Any]) -> tirx.Var:
        """Torch's lower bound of 2 stands for none."""
        least = max([int(bound.lower) for bound in bounds if bound.lower > 2], default=1)
        most = min([int(bound.upper) for bound in bounds if bound.upper < 2**62], default=None)
        self.dimensions.append(Dimension(name, least, most))
        return tirx.Var(name, "int64")

    def _derived(self, name: str, size: Any, program: Any) -> tirx.Var:
        """An axis such as 2 * s + 1 is a dimension of its own, tied to the others by a condition."""
        variable = self._new(name, list(filter(None, [program.range_constraints.get(size)])))
        for symbol in size.free_symbols - self._sizes.keys():
            factor, offset = size.coeff(symbol), size.subs(symbol, 0)
            if not (factor.is_Integer and offset.is_Integer and factor > 0):
                raise UnsupportedModelError(f"an input has the size {size}, which is no a * x + b")
            self._sizes[symbol] = simplified((variable - int(offset)) // int(factor))
        self.conditions.append(Term("==", name, as_term(self.size(size))))
        return variable

    def _fix_sizes(self, inputs: Mapping[str, torch.fx.Node], code: str) -> None:
        warnings.warn(
            f"The program holds only where {code}, which cannot be checked as it runs. "
            "So it takes only the sizes of its example inputs.",
            stacklevel=2,
        )
        for name, node in inputs.items():
            for size, example in zip(self.shapes.get(name, []), node.meta["val"].shape, strict=True):
                if not isinstance(size, int):
                    self.conditions.append(Term("==", as_term(size), int(example.node.hint)))
