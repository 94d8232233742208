"""Whether an artifact's library would load on a device here, found without running any of its code."""

import importlib.util

from tvm_stack.artifact.manifest import Library, Manifest
from tvm_stack.artifact.reader import tvm_obstacle
from tvm_stack.autotune.record import RecordStore
from tvm_stack.errors import DeviceError
from tvm_stack.runtime.cuda import driver as cuda
from tvm_stack.runtime.devices import Choice, obstacle
from tvm_stack.runtime.loader import plan_for, with_split
from tvm_stack.runtime.memory import format_bytes
from tvm_stack.runtime.options import LoadOptions
from tvm_stack.runtime.tensor.loader import check_room


def check_library(manifest: Manifest, library: Library, index: int) -> str:
    """Says how it fits, or raises the DeviceError that loading would. Of ranks, it checks the first."""
    if reason := tvm_obstacle(manifest):
        raise DeviceError(f"the artifact {reason}")
    if reason := obstacle(library, index):
        raise DeviceError(reason)
    if ranks := len(manifest.ranks):
        if importlib.util.find_spec("torch") is None:
            raise DeviceError(f"its {ranks} ranks need torch, which this Python lacks")
        manifest = manifest.of_rank(0)
    choice = Choice(library, index)
    store = RecordStore(manifest, choice, lambda _: None)
    records = [each for mode in store.modes() if "speed" not in mode and (each := store.read(mode))]
    if records and all(record.state == "failed" for record in records):
        raise DeviceError(f"it fails its check: {records[0].failure}. `tvmstack verify` checks it again.")
    free, room = choice.free_memory(), ""
    if manifest.generates:
        choice = choice if ranks else with_split([(manifest, choice)], LoadOptions())
        room = f", with a context of {plan_for([(manifest, choice)], LoadOptions()).max_context} tokens"
        room += (
            f" and {format_bytes(choice.split.weight_bytes)} of weights on the host" if choice.split else ""
        )
    else:
        check_room(library, free, None)
    if choice.kind == "cuda":
        cuda.load_cudart()
    return f"fits in {format_bytes(free)}{room}"
