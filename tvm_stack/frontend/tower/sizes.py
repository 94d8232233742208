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

    def find(self, seen: Seen) -> Any:
        """The integer or its formula, or None."""
        if len(set(seen)) == 1:
            return seen[0]
        if seen not in self._known:
            if (found := next(self._formulas(np.array(seen, np.int64)), None)) is None:
                return None
            self._known[seen] = found
        return self._known[seen]

    def of(self, seen: Seen) -> Any:
        if (found := self.find(seen)) is None:
            shown = ", ".join(map(str, list(dict.fromkeys(seen))[:4]))
            raise UnsupportedModelError(f"it computes a size ({shown}...) by a rule that was not found")
        return found

    def _formulas(self, wanted: NDArray[np.int64]) -> Iterator[Any]:
        known = [(np.array(seen, np.int64), size) for seen, size in self._known.items()]
        pairs = list(itertools.combinations_with_replacement(known, 2))
        for x, size in known:
            if found := _linear(wanted, [x]):
                yield found[0] * size + found[1]
        for (x, first), (y, second) in pairs:
            if found := _linear(wanted, [x * y]):
                yield found[0] * first * second + found[1]
        for x, size in known:
            # Only rounding down or up is tried, and one way must fit, since no recording may tell two apart.
            ways = [(d, up) for d in range(2, _LARGEST_DIVISOR + 1) for up in (0, d - 1)]
            fits = [(d, up) for d, up in ways if np.array_equal(wanted, (x + up) // d)]
            if len(fits) == 1 or (fits and not (x % fits[0][0]).any()):
                yield (size + fits[0][1]) // fits[0][0]
        for (x, first), (y, second) in pairs:
            if found := _linear(wanted, [x, y]):
                yield found[0] * first + found[1] * second + found[2]


def _linear(wanted: NDArray[np.int64], terms: Sequence[NDArray[np.int64]]) -> list[int] | None:
    """A whole factor for each term, and then a constant, whose sum is `wanted`."""
    matrix = np.stack([*terms, np.ones_like(wanted)], axis=1)
    solution, _, rank, _ = np.linalg.lstsq(matrix.astype(np.float64), wanted.astype(np.float64))
    factors = np.rint(solution).astype(np.int64)
    return factors.tolist() if rank > len(terms) and np.array_equal(matrix @ factors, wanted) else None
