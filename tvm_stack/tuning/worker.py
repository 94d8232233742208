"""The process that compiles and runs candidates, with a folder for what it compiles."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tvm_stack.measure.verdict import Rejected
from tvm_stack.measure.worker import Worker
from tvm_stack.support.full_disk import lack_of_room

if TYPE_CHECKING:
    from tvm_stack.tuning.bench import Setting

_LEAST_ROOM = 1 << 20  # bytes


class CompilingWorker(Worker):
    """A worker that calls the methods of `CompilingBench`."""

    def __init__(self, setting: "Setting", patience: float, scratch: Path) -> None:
        make, environment = "tvm_stack.tuning.bench:CompilingBench", {"TMPDIR": str(scratch)}
        super().__init__(make, setting, scratch, patience=patience, environment=environment)
        self.setting, self._scratch = setting, scratch

    def start(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)  # what a killed run left
        self._scratch.mkdir()
        self._cleanup.callback(shutil.rmtree, self._scratch, ignore_errors=True)
        super().start()

    def _exchange(self, request: object, patience: float) -> Any:
        try:
            return super()._exchange(request, patience)
        except Rejected as error:
            self._require_room(error)
            raise

    def _require_room(self, error: Rejected) -> None:
        """A full disk is not the candidate's fault, and the journal must never say that it was."""
        if error.status in ("failed", "crashed"):
            if reason := lack_of_room(error):
                raise OSError(reason) from None
            (probe := self._scratch / "room").write_bytes(bytes(_LEAST_ROOM))
            probe.unlink()
