"""What the file of each weight format defines."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvm_stack.formats import FORMATS, ArrayType, Format, codec_of

Array = NDArray[Any]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Limits:
    """How much a model may lose in a format. An error is an RMS error over the output's own size."""

    matmul_error: float  # above which one matmul stands out: about four times what normal values lose
    divergence: float  # a language model's mean KL in nats: several times the usual, and far below a fault's
    output_error: float  # of a tensor model, above which its build widens matrices
    order_error: float  # that a tensor model's self-test allows for rounding in another order
    unmeasured_error: float  # that it allows where the build measured none, and the share of wrong integers


class Codec(ABC):
    limits: Limits
    wider: str | None  # the format that a weight moves to if it loses too much in this one
    column_step = 1  # a rank's part of a row starts at a multiple of this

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

    @abstractmethod
    def cut(self, arrays: list[Array], columns: range) -> list[Array]:
        """The arrays of a weight that has only those columns."""

    @property
    def widenings(self) -> list[Format]:
        """Ever wider formats, up to f32."""
        return [FORMATS[self.wider], *codec_of(FORMATS[self.wider]).widenings] if self.wider else []

    def check_finite(self, stored: Array, values: Floats) -> None:
        if not np.isfinite(stored).all():
            raise OverflowError(f"values up to {np.abs(values).max():.3g} do not fit {self.format.name}")


def limits_of(name: str) -> Limits:
    return codec_of(FORMATS[name]).limits
