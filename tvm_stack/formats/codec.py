"""What the file of each weight format defines."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvm_stack.formats import ArrayType, Format

Array = NDArray[Any]
Floats = NDArray[np.float32]


class Codec(ABC):
    def __init__(self, form: Format) -> None:
        self.format = form

    @abstractmethod
    def arrays(self, shape: tuple[int, ...]) -> dict[str, ArrayType]:
        """The arrays that store a weight, each by the suffix that it adds to the weight's name."""

    @abstractmethod
    def encode(self, values: Floats, importance: Floats | None) -> list[Array]:
        """Rounds rows of a weight to its arrays. Raises OverflowError if the format cannot hold them.

        `importance` is what a squared error costs in each column.
        """

    @abstractmethod
    def decode(self, arrays: list[Array], columns: int) -> Floats:
        """The [rows, columns] values that rows of the arrays stand for."""

    def encode_exactly(self, values: Floats, value_scales: Floats) -> list[Array] | None:
        """Stores values that are whole multiples of their scales, or gives None if that would change one."""
        return None

    def check_finite(self, stored: Array, values: Floats) -> None:
        if not np.isfinite(stored).all():
            raise OverflowError(f"values up to {np.abs(values).max():.3g} do not fit {self.format.name}")
