"""Tidying the conditions on a model's dimensions."""

import itertools
from collections.abc import Iterator, Sequence

from tvm_stack.artifact.conditions import Term, evaluate, names_in
from tvm_stack.artifact.tensors import Dimension

_FEW = 12  # values of each other dimension, while one takes all that matter
_LARGEST_CONSTANT = 256
_MOST_TRIED = 1 << 16


def without_idle_names(conditions: Sequence[Term], dimensions: Sequence[Dimension]) -> tuple[Term, ...]:
    """`batch * width == batch * 2 * (width // 2)` says nothing of the batch, and must not forbid batching."""
    if not dimensions:
        return tuple(dict.fromkeys(conditions))
    first, least = dimensions[0].name, {dimension.name: max(dimension.least, 1) for dimension in dimensions}
    tidied = [
        _substitute(condition, first, least[first]) if _is_idle(condition, first, least) else condition
        for condition in conditions
    ]
    return tuple(term for term in dict.fromkeys(tidied) if not _always_holds(term, dimensions))


def _always_holds(condition: Term, dimensions: Sequence[Dimension]) -> bool:
    named = [dimension for dimension in dimensions if dimension.name in names_in(condition)]
    if len(named) != 1:
        return not named and bool(evaluate(condition, {}))
    name, least, most = named[0].name, named[0].least, named[0].most or _MOST_TRIED + 1
    return most <= _MOST_TRIED and all(evaluate(condition, {name: size}) for size in range(least, most + 1))


def _is_idle(condition: Term, name: str, least: dict[str, int]) -> bool:
    """Only where it is a plain factor or a small case, which trying values can settle."""
    others = [other for other in names_in(condition) if other != name]
    largest = max(map(abs, _constants(condition)), default=0)
    if name not in names_in(condition) or len(others) > 2 or largest > _LARGEST_CONSTANT:
        return False
    tried = [*range(least[name], least[name] + 2 * largest + 8), 2**20 + 7]
    for values in itertools.product(*(range(least[other], least[other] + _FEW) for other in others)):
        sizes = dict(zip(others, values, strict=True))
        if len({bool(evaluate(condition, sizes | {name: size})) for size in tried}) > 1:
            return False
    return True


def _constants(term: int | str | Term) -> Iterator[int]:
    if isinstance(term, Term):
        yield from (*_constants(term.left), *_constants(term.right))
    elif isinstance(term, int):
        yield term


def _substitute(term: Term, name: str, value: int) -> Term:
    left, right = (
        _substitute(x, name, value) if isinstance(x, Term) else value if x == name else x
        for x in (term.left, term.right)
    )
    return Term(term.op, left, right)
