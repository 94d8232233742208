"""A rank that `runtime/parallel/local.py` has started."""

import os
import sys
import threading
from pathlib import Path

import msgspec

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.reader import language_manifest, open_artifact
from tvm_stack.artifact.watch import Watch
from tvm_stack.autotune.tuner import Autotuner
from tvm_stack.runtime.parallel.loader import follow
from tvm_stack.runtime.parallel.local import Orders


def main() -> None:
    os.environ.setdefault("TVM_USE_RUNTIME_LIB", "1")
    orders = msgspec.json.decode(sys.stdin.buffer.readline(), type=Orders)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    folder = Path(os.fsdecode(orders.folder))

    def read() -> Manifest:
        """Rank 0 checks the signature, and that this is its own manifest, and watches every file."""
        return language_manifest(folder, open_artifact(folder, None, Watch(), orders.place.rank))

    follow(folder, read, orders.options, Autotuner(orders.options), orders.place)


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)
