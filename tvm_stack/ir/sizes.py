"""Symbolic sizes: comparing them, and writing them as the terms that a manifest holds."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from tvm_stack.artifact.conditions import OPERATORS, Term
from tvm_stack.artifact.tensors import Dimension

Size = Any  # an int, or an expression of the model's dimensions

TIR_OPERATORS = {**OPERATORS, "//": operator.floordiv, "min": tirx.min, "max": tirx.max}
_SYMBOLS = {"Add": "+", "Sub": "-", "Mul": "*", "FloorDiv": "//", "Min": "min", "Max": "max"}


def simplified(size: Size) -> Size:
    size = size if isinstance(size, int) else tvm.sym.Analyzer().simplify(size)
    return int(size) if isinstance(size, tirx.IntImm) else size


def product(sizes: Iterable[Size]) -> Size:
    return simplified(functools.reduce(operator.mul, sizes, 1))


def equal(a: Size, b: Size) -> bool:
    """Whether they are equal at all values of the dimensions."""
    if tvm_ffi.structural_equal(a, b):  # the usual case needs no analyzer
        return True
    difference = simplified(a - b)
    return isinstance(difference, int) and difference == 0


def same_shape(a: list[Size], b: list[Size]) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def is_one(size: Size) -> bool:
    return isinstance(size, int) and size == 1


def is_static(*sizes: Size) -> bool:
    """Whether all are fixed and above zero. Our kernels are never generated for a size of zero."""
    return all(isinstance(size, int) and size > 0 for size in sizes)


def bounded_analyzer(inputs: Sequence[relax.Var], dimensions: Sequence[Dimension]) -> Any:
    """Makes an analyzer that knows the range of each dimension of these inputs."""
    analyzer = tvm.sym.Analyzer()
    variables = {str(s.name): s for x in inputs for s in x.ty.shape.values if tvm.ir.is_prim_var(s)}
    for dimension in dimensions:
        if dimension.name in variables:
            bound = tvm.sym.ConstIntBound(dimension.least, dimension.most or 2**31)
            analyzer.update(variables[dimension.name], bound)
    return analyzer


def as_term(size: Size) -> int | str | Term:
    if isinstance(size, int | tirx.IntImm):
        return int(size)
    if tvm.ir.is_prim_var(size):
        return str(size.name)
    kind = type(size).__name__
    if kind == "Cast":
        return as_term(size.value)
    if kind == "FloorMod":
        a, b = as_term(size.a), as_term(size.b)
        return Term("-", a, Term("*", b, Term("//", a, b)))
    if kind == "Div":  # toward zero, by a positive size
        a, b = as_term(size.a), as_term(size.b)
        return Term("-", *(Term("//", Term("max", x, 0), b) for x in (a, Term("-", 0, a))))
    if kind not in _SYMBOLS:
        raise ValueError(f"the size {size} is no formula of integers")
    return Term(_SYMBOLS[kind], as_term(size.a), as_term(size.b))
