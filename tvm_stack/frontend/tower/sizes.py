"""Formulas for the integers that differ between recordings, in terms of the sizes that are known."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvm_stack.errors import UnsupportedModelError

Seen = tuple[int, ...]  # an integer's value in each recording
_LARGEST_DIVISOR = 64


class Sizes:
    """A formula has at most three numbers, and must hold exactly in all recordings, which are many more."""

    def __init__(self) -> None:
        self._known: dict[Seen, Any] = {}  # each with torch's symbolic integer

    def learn(self, seen: Seen, size: Any) -> None:
        if len(set(seen)) > 1:
            self._known.setdefault(seen, size)

    def find(self, seen: Seen, whole: bool = False) -> Any:
        """The integer or its formula, or None. A `whole` formula is a multiple of one size, or of two."""
        if len(set(seen)) == 1:
            return seen[0]
        if seen not in self._known:
            if (found := next(self._formulas(np.array(seen, np.int64), whole), None)) is None:
                return None
            self._known[seen] = found
        return self._known[seen]

    def of(self, seen: Seen) -> Any:
        if (found := self.find(seen)) is None:
            shown = ", ".join(map(str, list(dict.fromkeys(seen))[:4]))
            raise UnsupportedModelError(f"it computes a size ({shown}...) by a rule that was not found")
        return found

    def _formulas(self, wanted: NDArray[np.int64], whole: bool) -> Iterator[Any]:
        known = [(np.array(seen, np.int64), size) for seen, size in self._known.items()]
        latest = known[::-1]  # code rounds a size that it has just been given
        pairs = list(itertools.combinations_with_replacement(known, 2))
        for x, size in known:
            if found := _linear(wanted, [x]):
                yield found[0] * size + found[1]
        for (x, first), (y, second) in pairs:
            if found := _linear(wanted, [x * y]):
                yield found[0] * first * second + found[1]
        if whole:
            return
        for x, size in latest:
            if (found := _linear(x, [wanted])) and found[0] > 1 and not found[1]:
                yield size // found[0]
        for x, size in latest:
            yield from _by_quotient(wanted, x, size, beside=False)
        for (x, first), (y, second) in pairs:
            if found := _linear(wanted, [x, y]):
                yield found[0] * first + found[1] * second + found[2]
        for x, size in latest:
            yield from _by_quotient(wanted, x, size, beside=True)


def _by_quotient(wanted: NDArray[np.int64], x: NDArray[np.int64], size: Any, beside: bool) -> Iterator[Any]:
    """From x over a number, rounded down or up, and perhaps from x `beside` that, as padding is.

    If several ways fit, no recording tells which is right. Both ways with one divisor end the search.
    """
    ways = [(divisor, up) for divisor in range(2, _LARGEST_DIVISOR + 1) for up in (0, divisor - 1)]
    tried = ((way, _linear(wanted, [(x + way[1]) // way[0], *[x] * beside])) for way in ways)
    fits = [(way, found) for way, found in tried if found]
    if len(fits) == 1:
        (divisor, up), found = fits[0]
        yield found[0] * ((size + up) // divisor) + beside * found[1] * size + found[-1]
    elif len(fits) == 2 and fits[0][0][0] == fits[1][0][0] and (x % fits[0][0][0]).any():
        yield None


def _linear(wanted: NDArray[np.int64], terms: Sequence[NDArray[np.int64]]) -> list[int] | None:
    """A whole factor for each term, and then a constant, whose sum is `wanted`."""
    matrix = np.stack([*terms, np.ones_like(wanted)], axis=1)
    solution, _, rank, _ = np.linalg.lstsq(matrix.astype(np.float64), wanted.astype(np.float64))
    factors = np.rint(solution).astype(np.int64)
    return factors.tolist() if rank > len(terms) and np.array_equal(matrix @ factors, wanted) else None
