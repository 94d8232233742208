"""What the engine asks of a tensor model on a device. It knows no TVM."""

from collections.abc import Sequence
from typing import Any, Protocol

from numpy.typing import NDArray


class TensorStep(Protocol):
    """For one thread at a time; each calling thread starts workers of its own."""

    @property
    def summary(self) -> str: ...

    def run(self, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """Both are in the manifest's order. The caller has checked the inputs' types, shapes and indices."""

    def empty_pool(self) -> None:
        """Free the buffers that earlier runs left for later ones of the same shapes."""

    def close(self) -> None: ...
