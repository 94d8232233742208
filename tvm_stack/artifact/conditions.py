"""What a tensor model needs of its dimensions beyond each one's range, such as `total == past + new`."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

Operators = Mapping[str, Callable[[Any, Any], Any]]

OPERATORS: Operators = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": lambda a, b: a // b if b else 0,
    "min": min,
    "max": max,
    "==": operator.eq,
    "<=": operator.le,
}
_PRECEDENCE = {"==": 0, "<=": 0, "+": 1, "-": 1, "*": 2, "//": 2}
_TRIES = 50_000
_Size = TypeVar("_Size")


class Term(msgspec.Struct, frozen=True, array_like=True):
    """A string is a dimension's name. A condition is a term whose `op` is `==` or `<=`.

    In JSON it is a list, such as ["<=", "past", ["+", "new", 8]].
    """

    op: str
    left: "int | str | Term"
    right: "int | str | Term"


def evaluate(
    term: int | str | Term, sizes: Mapping[str, _Size], operators: Operators = OPERATORS
) -> _Size | int:
    """Gives the term's value. Other `operators` give it in another form, such as TVM's expressions."""
    if isinstance(term, Term):
        return operators[term.op](
            evaluate(term.left, sizes, operators), evaluate(term.right, sizes, operators)
        )
    return sizes[term] if isinstance(term, str) else term


def describe(term: int | str | Term, outer: int = 0) -> str:
    if not isinstance(term, Term):
        return str(term)
    if term.op not in _PRECEDENCE:
        return f"{term.op}({describe(term.left)}, {describe(term.right)})"
    level = _PRECEDENCE[term.op]
    text = f"{describe(term.left, level)} {term.op} {describe(term.right, level + 1)}"
    return f"({text})" if level < outer else text


def names_in(term: int | str | Term) -> list[str]:
    if isinstance(term, Term):
        return list(dict.fromkeys([*names_in(term.left), *names_in(term.right)]))
    return [term] if isinstance(term, str) else []


def unmet(conditions: Sequence[Term], sizes: Mapping[str, int]) -> str | None:
    """A sentence about the first condition that `sizes` break."""
    for condition in conditions:
        if not evaluate(condition, sizes):
            found = " and ".join(f"{name} is {sizes[name]}" for name in names_in(condition))
            return f"The model needs {describe(condition)}, but {found}."
    return None


def nearest_sizes(
    conditions: Sequence[Term], ranges: Mapping[str, tuple[int, int | None]], wanted: Mapping[str, int]
) -> dict[str, int] | None:
    """Sizes near `wanted` that lie within `ranges` (least, most) and meet every condition, if any do."""
    names = list(dict.fromkeys(name for condition in conditions for name in names_in(condition)))
    sizes, tries = dict(wanted), itertools.count()

    def choose(depth: int) -> bool:
        if depth == len(names):
            return True
        name, chosen = names[depth], set(names[: depth + 1])
        due = [c for c in conditions if name in names_in(c) and chosen.issuperset(names_in(c))]
        least, most = ranges[name]
        for step in range(2048):
            size = sizes[name] = wanted[name] + (-step // 2 if step % 2 == 0 else (step + 1) // 2)
            if size < least or (most is not None and size > most):
                continue
            if next(tries) > _TRIES:
                return False
            if all(evaluate(condition, sizes) for condition in due) and choose(depth + 1):
                return True
        return False

    return sizes if choose(0) else None
