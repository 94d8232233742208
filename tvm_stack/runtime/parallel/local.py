"""The other ranks as child processes, which end with this one."""

import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import msgspec

from tvm_stack.errors import DeviceError
from tvm_stack.runtime.options import LoadOptions
from tvm_stack.runtime.parallel.place import Place
from tvm_stack.support.children import Child, python_command
from tvm_stack.support.scratch import scratch_folder

_EXIT_SECONDS = 5


class Orders(msgspec.Struct, frozen=True):
    """A child's first line of input. The end of its input tells it that its parent is gone."""

    folder: bytes
    options: LoadOptions
    place: Place


class LocalRanks:
    def __init__(self, folder: Path, options: LoadOptions, size: int) -> None:
        self._children: list[Child] = []
        self._scratch = ExitStack()
        try:
            meeting = str(self._scratch.enter_context(scratch_folder()) / "ranks")
            self.place = Place(0, size, 0, size, meeting)
            for rank in range(1, size):
                self._start(Orders(bytes(folder.absolute()), options, Place(rank, size, rank, size, meeting)))
        except OSError as error:
            self.close(patient=False)
            raise DeviceError(f"The other ranks could not be started: {error}.") from error

    def check(self) -> None:
        for rank, child in enumerate(self._children, 1):
            if not child.alive:
                raise DeviceError(f"Rank {rank} {child.ending} as it started.")

    def close(self, patient: bool) -> None:
        for child in self._children:
            child.end(_EXIT_SECONDS if patient else 0)
        self._scratch.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close(patient=False)

    def _start(self, orders: Orders) -> None:
        command = python_command("tvm_stack.rank", f"tvmstack rank {orders.place.rank}")
        self._children.append(child := Child(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL))
        assert child.stdin
        child.stdin.write(msgspec.json.encode(orders) + b"\n")
        child.stdin.flush()
