"""What the compiler asks of a backend."""

from pathlib import Path
from typing import Protocol

import tvm

from tvm_stack.artifact.manifest import KernelUsage, Requirements
from tvm_stack.kernels.templates import Templates


class Backend(Protocol):
    target: tvm.target.Target
    templates: Templates
    requirements: Requirements
    tir_pipeline: str  # the name of the TIR pipeline that lowers its functions

    def schedule_defaults(self) -> tvm.transform.Pass:
        """Gives a schedule to every TIR function that has none: the ops that we do not own."""

    def runtime(self) -> Path | None:
        """The compiled runtime that its libraries need, where TVM's wheel has none for the device."""

    def export(
        self, executable: tvm.runtime.Executable, path: Path, dump: Path | None
    ) -> tuple[KernelUsage, ...]:
        """Writes the shared library, and the generated code into `dump`. Returns what GPU kernels use."""
