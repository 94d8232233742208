"""A rank's part of a weight. It is cut from the rounded weight, so the ranks hold one device's values."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.weights import Part, Weight
from tvm_stack.formats import Format, codec_of

Array = NDArray[Any]


@dataclass(frozen=True)
class Cut:
    whole: Weight
    rows: tuple[int, ...] | None = None  # rising; None means all
    columns: range | None = None  # from a multiple of the format's `column_step`
    zeros: bool = False  # a bias that another rank adds

    def weight(self, name: str) -> Weight:
        height, *rest = self.whole.shape
        height = height if self.rows is None else len(self.rows)
        shape = (height, *rest) if self.columns is None else (height, len(self.columns))
        return Weight(name, shape, self.whole.format, (Part(self.whole.name, height),))

    def apply(self, runs: Iterable[list[Array]], form: Format) -> Iterator[list[Array]]:
        """Cuts a weight that comes in runs, each with some rows of all the arrays that the format stores."""
        start, rows = 0, np.array(self.rows or (), np.intp)
        for arrays in runs:
            first, start = start, start + len(arrays[0])
            if self.rows is not None:
                own = rows[(rows >= first) & (rows < start)] - first
                arrays = [array[own] for array in arrays]
            if self.columns is not None and len(arrays[0]):
                arrays = codec_of(form).cut(arrays, self.columns)
            if len(arrays[0]):
                yield [np.zeros_like(array) if self.zeros else array for array in arrays]
