"""What loading asks of each kind of GPU. A driver is the module `driver` in the package of that name."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, cast

from tvm_stack.artifact.manifest import Requirements

GPU_KINDS = ("cuda", "rocm", "vulkan")  # best first, where one card can run several


@dataclass(frozen=True)
class Card:
    name: str
    software: bool = False  # it is the host's processor in disguise
    integrated: bool = False  # it shares the host's memory
    largest_buffer: int | None = None  # bytes that kernels can address in one tensor, where that is limited
    vendor: str = ""  # "nvidia" or "amd", whose cards more than one driver can reach
    address: str = ""  # the same through each driver: NVIDIA's UUID, or else the PCI address; may be unknown
    carve_out: int = 0  # bytes that an integrated GPU has to itself, and that Linux does not count
    small: bool = False  # an integrated GPU of a sort that is seldom faster than the processor beside it


class Driver(Protocol):
    """All but `load_runtime` work without TVM and without an artifact. Failures are DeviceErrors."""

    def device_count(self) -> int:
        """0 without a working driver; `card` and `obstacle` say why."""

    def card(self, index: int) -> Card: ...

    def identity(self, index: int) -> str:
        """The product, its chip and the exact driver. It is the same at each start, and makes no context."""

    def obstacle(self, requires: Requirements, index: int) -> str | None:
        """Why that GPU cannot run the library, or None if it can."""

    def free_memory(self, index: int) -> int:
        """Gives the device's free memory in bytes."""

    def load_runtime(self, path: Path | None = None) -> None:
        """Makes the device known to TVM. `path` is the library's `runtime` file."""


def driver(kind: str) -> Driver:
    return cast(Driver, importlib.import_module(f"tvm_stack.runtime.{kind}.driver"))
