"""Sizes that depend on a model's dimensions, as polynomials in one normal form.

So equal sizes compare equal however a graph spells them, and a reshape's -1 divides out exactly. TVM's
analyzer does neither for products of variables, and SymPy is many times slower.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

import tvm
from tvm import tirx

from tvm_stack.artifact.conditions import Term, describe
from tvm_stack.ir.sizes import TIR_OPERATORS

LARGEST = 2**31 - 1  # the largest size of a dimension


class Variable:
    """A dimension, whose range narrows as the import learns what the model needs."""

    def __init__(self, name: str, least: int = 1) -> None:
        self.name, self.least, self.most = name, least, LARGEST
        self.tir = tirx.Var(name, "int64")

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class _Opaque:
    op: str  # //, min or max
    left: "Dim"
    right: "Dim"


_Atom: TypeAlias = Variable | _Opaque
_Monomial: TypeAlias = tuple[_Atom, ...]


@dataclass(frozen=True, repr=False)
class Size:
    """Never a constant: arithmetic gives those as numbers. A size cast to float may have fractions."""

    terms: tuple[tuple[_Monomial, Any], ...]  # with their coefficients, the leading one first

    @staticmethod
    def of(atom: _Atom) -> "Size":
        return Size((((atom,), 1),))

    def __repr__(self) -> str:
        return describe(as_term(self))

    def __add__(self, other: "Dim") -> "Dim":
        return _collect([*self.terms, *_terms(other)]) if _is_dim(other) else NotImplemented

    def __mul__(self, other: "Dim") -> "Dim":
        if not _is_dim(other):
            return NotImplemented
        return _collect((a + b, x * y) for a, x in self.terms for b, y in _terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Dim":
        return self * -1

    def __sub__(self, other: "Dim") -> "Dim":
        return self + -other

    def __rsub__(self, other: "Dim") -> "Dim":
        return -self + other

    def __floordiv__(self, other: "Dim") -> "Dim":
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: "Dim") -> "Dim":
        return _floor_divide(other, self)


Dim: TypeAlias = int | Size


def _is_dim(value: object) -> bool:
    return isinstance(value, int | Size | Fraction)


def _terms(size: Dim) -> tuple[tuple[_Monomial, Any], ...]:
    return size.terms if isinstance(size, Size) else (((), size),)


def _collect(terms: Iterable[tuple[_Monomial, Any]]) -> Dim:
    sums: dict[_Monomial, Any] = {}
    for atoms, coefficient in terms:
        key = tuple(sorted(atoms, key=repr))
        sums[key] = sums.get(key, 0) + coefficient
    kept = [(atoms, int(c) if c.denominator == 1 else c) for atoms, c in sums.items() if c]
    if not any(atoms for atoms, _ in kept):
        return kept[0][1] if kept else 0
    return Size(tuple(sorted(kept, key=lambda term: (-len(term[0]), [repr(atom) for atom in term[0]]))))


def product(sizes: Iterable[Dim]) -> Dim:
    return functools.reduce(operator.mul, sizes, 1)


def sides(difference: Dim) -> tuple[Dim, Dim]:
    """The two sums of positive terms that it is the difference of."""
    left = _collect(term for term in _terms(difference) if term[1] > 0)
    return left, left - difference


def denominator(size: Dim) -> int:
    return math.lcm(*(coefficient.denominator for _, coefficient in _terms(size)))


def floor(size: Dim) -> Dim:
    return size * denominator(size) // denominator(size)


def _exact_quotient(size: Dim, divisor: Size) -> Dim | None:
    quotient: Dim = 0
    while size != 0:
        (atoms, coefficient), (needed, factor) = _terms(size)[0], divisor.terms[0]
        if coefficient % factor or any(atoms.count(atom) < needed.count(atom) for atom in needed):
            return None
        rest = list(atoms)
        for atom in needed:
            rest.remove(atom)
        step = _collect([(tuple(rest), coefficient // factor)])
        quotient, size = quotient + step, size - step * divisor
    return quotient


def _floor_divide(size: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, Size):
        exact = _exact_quotient(size, divisor)
        return Size.of(_Opaque("//", size, divisor)) if exact is None else exact
    if divisor < 0:
        return -size // -divisor
    whole = _collect((atoms, c // divisor) for atoms, c in _terms(size) if not atoms or c % divisor == 0)
    rest = size - whole * divisor
    least, most = bounds(rest)
    if not isinstance(rest, Size) or least // divisor == most // divisor:
        return whole + least // divisor
    if (common := math.gcd(divisor, *(c for atoms, c in rest.terms if atoms))) > 1:
        return whole + _collect((atoms, c // common) for atoms, c in rest.terms) // (divisor // common)
    (inner, *others), coefficient = rest.terms[0]
    if isinstance(inner, _Opaque) and inner.op == "//" and not others and coefficient == 1:
        offset = rest - Size.of(inner)
        if isinstance(offset, int) and isinstance(inner.right, int):
            return whole + (inner.left + offset * inner.right) // (inner.right * divisor)
    return whole + Size.of(_Opaque("//", rest, divisor))


def minimum(a: Dim, b: Dim) -> Dim:
    return a if at_most(a, b) else b if at_most(b, a) else Size.of(_Opaque("min", *sorted((a, b), key=repr)))


def maximum(a: Dim, b: Dim) -> Dim:
    return b if at_most(a, b) else a if at_most(b, a) else Size.of(_Opaque("max", *sorted((a, b), key=repr)))


def bounds(size: Dim) -> tuple[int, int]:
    least = most = 0
    for atoms, coefficient in _terms(size):
        low = high = coefficient
        for atom in atoms:
            corners = [a * b for a in (low, high) for b in _atom_bounds(atom)]
            low, high = min(corners), max(corners)
        least, most = least + low, most + high
    return least, most


def _atom_bounds(atom: _Atom) -> tuple[int, int]:
    if isinstance(atom, Variable):
        return atom.least, atom.most
    left, right = bounds(atom.left), bounds(atom.right)
    if atom.op == "//":  # whoever divides has required a positive divisor
        corners = [a // max(b, 1) for a in left for b in right]
        return min(corners), max(corners)
    pick = min if atom.op == "min" else max
    return pick(left[0], right[0]), pick(left[1], right[1])


def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` is certain."""
    gap = b - a
    least, most = bounds(gap)
    if least >= 0 or most < 0 or all(isinstance(x, Variable) for atoms, _ in _terms(gap) for x in atoms):
        return least >= 0
    analyzer = tvm.sym.Analyzer()
    for variable in variables(gap):
        analyzer.update(variable.tir, tvm.sym.ConstIntBound(variable.least, variable.most))
    return bool(analyzer.can_prove(as_tir(gap * denominator(gap)) >= 0))


def variables(size: Dim) -> list[Variable]:
    found: list[Variable] = []
    for atom in (atom for atoms, _ in _terms(size) for atom in atoms):
        found += [atom] if isinstance(atom, Variable) else variables(atom.left) + variables(atom.right)
    return list(dict.fromkeys(found))


def rises(size: Dim) -> bool:
    """Whether it is certain never to fall as a dimension grows."""

    def atom_rises(atom: _Atom) -> bool:
        if isinstance(atom, Variable):
            return True
        return rises(atom.left) and (isinstance(atom.right, int) if atom.op == "//" else rises(atom.right))

    return all(
        c > 0 and atom_rises(atom) and (len(atoms) == 1 or _atom_bounds(atom)[0] >= 0)
        for atoms, c in _terms(size)
        for atom in atoms
    )


def spell(size: Dim, leaf: Callable[[int | Variable], Any], join: Callable[[str, Any, Any], Any]) -> Any:
    total = None
    for atoms, coefficient in sorted(_terms(size), key=lambda term: term[1] < 0):
        factors = [
            leaf(a)
            if isinstance(a, Variable)
            else join(a.op, *(spell(x, leaf, join) for x in (a.left, a.right)))
            for a in atoms
        ]
        shown = coefficient if total is None else abs(coefficient)
        factors += [leaf(shown)] if shown != 1 or not atoms else []
        term = functools.reduce(functools.partial(join, "*"), factors)
        total = term if total is None else join("+" if coefficient > 0 else "-", total, term)
    return total


def as_term(size: Dim) -> int | str | Term:
    return spell(size, lambda leaf: leaf.name if isinstance(leaf, Variable) else leaf, Term)


def as_tir(size: Dim) -> Any:
    return spell(
        size,
        lambda leaf: leaf.tir if isinstance(leaf, Variable) else tirx.IntImm("int64", leaf),
        lambda op, a, b: TIR_OPERATORS[op](a, b),
    )
