"""What loading asks of whatever checks a library on a device and selects its variants."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.runtime.devices import Choice


class Preparer(Protocol):
    def prepared(
        self, folder: Path, manifest: Manifest, choice: Choice, threads: int, part: bool = False
    ) -> Choice:
        """The choice with its selection. Raises KernelError. A `part` is one rank of a model."""

    def agreed(self, choice: Choice, rankings: Sequence[Mapping[str, Sequence[str]]]) -> Choice:
        """The rank that was prepared last, with the variants that all ranks take, given each one's usable."""

    def seconds(self, folder: Path, manifest: Manifest, choice: Choice, threads: int) -> float | None:
        """The time of a like share of the model's work on any device, or None if it is not measured."""
