"""Checking a model whose weights are partly on the host."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.ops import GroupedLinear, Linear
from tvm_stack.runtime.offload.runner import SplitRunner
from tvm_stack.runtime.offload.split import with_linear
from tvm_stack.runtime.offload.stand_ins import CopiedMatmul, HostMatmul
from tvm_stack.selftest.kernels import KernelChecker


class SplitChecker(KernelChecker):
    """A stand-in must give what its kernel would. Each step checks a kernel once in each way that it runs."""

    def __init__(self, folder: Path, manifest: Manifest, runner: SplitRunner, pages: int) -> None:
        super().__init__(folder, manifest, runner, pages)
        self._host, self._ops = runner.host, dict(self._calls.ops)
        self._ways: set[tuple[str, type]] = set()

    def start_step(self, every_weight: bool) -> None:
        super().start_step(every_weight)
        self._ways = set()

    def __call__(self, name: str, before: bool, arguments: Sequence[Any]) -> None:
        if self.first or name not in self._host.kernels:
            super().__call__(name, before, arguments)
            return
        op, stand_in = self._ops[name], self._host.stand_in(arguments)
        if before:
            if (way := (name, type(stand_in))) not in self._ways:
                self._ways.add(way)
                self._seen.discard(name)
            if (
                isinstance(op, Linear | GroupedLinear)
                and isinstance(stand_in, HostMatmul)
                and stand_in.rounds
            ):
                op = with_linear(op, rounds_to="int8")
            self._calls.ops[name] = op
        super().__call__(name, before, arguments)
        if self.first and stand_in and not isinstance(stand_in, CopiedMatmul):  # no variant is to blame
            self.first = replace(self.first, kernel=f"{name} on the host")
