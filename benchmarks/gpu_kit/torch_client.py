"""Asking `torch_side.py`, in a process of its own, for PyTorch's times."""

import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.gpu_kit.supervisor import Lines

TORCH_KINDS = ("cuda", "rocm")  # of GPU that PyTorch runs on
_PATIENCE = 40  # seconds; less than a task has, so that our own figure outlives a hang of torch


class TorchError(Exception):
    pass


class Torch:
    """After an error, the next request gets a new process. One that cannot start is not tried again."""

    def __init__(self, index: int, kind: str = "cuda") -> None:
        self._index, self._kind = index, kind
        self._process: subprocess.Popen[bytes] | None = None
        self._obstacle = "" if importlib.util.find_spec("torch") else "PyTorch is not installed."
        self.about: dict[str, str] = {}

    def ask(self, do: str, **fields: Any) -> Any:
        if self._obstacle:
            raise TorchError(self._obstacle)
        if not self._process:
            self._start()
        assert self._process and self._process.stdin
        try:
            os.write(self._process.stdin.fileno(), json.dumps({"do": do, **fields}).encode() + b"\n")
            answer = json.loads(self._lines.read(time.monotonic() + _PATIENCE))
        except TimeoutError:
            answer = {"error": f"PyTorch gave no answer in {_PATIENCE} s."}
        except (EOFError, OSError, ValueError):
            answer = {"error": "PyTorch's process crashed, or could not import it."}
        if "error" in answer:
            self._process.kill()
            self._process = None
            raise TorchError(answer["error"])
        return answer["value"]

    def _start(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("torch_side.py"))]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdout
        self._lines = Lines(self._process.stdout.fileno())
        try:
            self.about = self.ask("start", index=self._index, kind=self._kind)
        except TorchError as error:
            self._obstacle = str(error)
            raise
