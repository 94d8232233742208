"""What the engine asks of a tensor model on a device. It knows no TVM."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray


class TensorStep(Protocol):
    """A loaded tensor model, for one thread at a time."""

    @property
    def summary(self) -> str: ...

    @property
    def on_any_thread(self) -> bool:
        """Whether threads may take turns at no cost. Otherwise one should make all the calls."""

    @property
    def packs(self) -> bool:
        """Whether `run` also takes texts without their padding, given `packed_inputs` after the others."""

    def run(
        self, inputs: Sequence[NDArray[Any]], pause: Callable[[], None] | None = None
    ) -> list[NDArray[Any]]:
        """Inputs and outputs are in the manifest's order. The caller has checked the inputs.

        `pause` is called whenever a kernel has ended. That slows the run a little, and more on a GPU.
        """

    def empty_pool(self) -> None:
        """Free the buffers that earlier runs left for later ones of the same shapes."""

    def close(self) -> None: ...
