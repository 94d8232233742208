"""Tidying the conditions on a model's dimensions."""

from collections.abc import Sequence

from tvm_stack.artifact.conditions import Term, evaluate, names_in
from tvm_stack.artifact.tensors import Dimension

_MOST_TRIED = 1 << 16


def tidied(conditions: Sequence[Term], dimensions: Sequence[Dimension]) -> tuple[Term, ...]:
    """`batch * width == batch * 2 * (width // 2)` says nothing of the batch, and must not forbid batching."""
    for name in (dimension.name for dimension in dimensions if dimension.least):
        conditions = [_substitute(c, name, 1) if _is_common_factor(c, name) else c for c in conditions]
    return tuple(term for term in dict.fromkeys(conditions) if not _always_holds(term, dimensions))


def _always_holds(condition: Term, dimensions: Sequence[Dimension]) -> bool:
    named = [dimension for dimension in dimensions if dimension.name in names_in(condition)]
    if len(named) != 1:
        return not named and bool(evaluate(condition, {}))
    name, least, most = named[0].name, named[0].least, named[0].most or _MOST_TRIED + 1
    return most <= _MOST_TRIED and all(evaluate(condition, {name: size}) for size in range(least, most + 1))


def _is_common_factor(condition: Term, name: str) -> bool:
    left, right = _degree(condition.left, name), _degree(condition.right, name)
    only_a_sign = 0 in (condition.left, condition.right) or (condition.op, condition.left) == ("<=", 1)
    return left is not None and right is not None and (left == right or only_a_sign)


def _degree(term: int | str | Term, name: str) -> int | None:
    """d, if the term is name ** d times what it is where the name is 1."""
    if not isinstance(term, Term):
        return int(term == name)
    left, right = _degree(term.left, name), _degree(term.right, name)
    if left is None or right is None:
        return None
    if term.op == "*":
        return left + right
    return None if left != right else left if term.op in ("+", "-", "min", "max") else 0


def _substitute(term: Term, name: str, value: int) -> Term:
    left, right = (
        _substitute(x, name, value) if isinstance(x, Term) else value if x == name else x
        for x in (term.left, term.right)
    )
    return Term(term.op, left, right)
