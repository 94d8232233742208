"""ROCm kernels, on the AMDGPU emulator."""

import os
import tempfile
from pathlib import Path

from tests.backends.cuda import harness
from tests.emulator.process import emulate, scratch
from tools.emulator import call, device, hip
from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.backends.rocm.backend import RocmBackend

_CHOSEN = os.environ.get("TVMSTACK_TEST_CHIPS", "").split()  # these then run every test, and no others run
COMPLETE = [f"rocm-{chip}" for chip in _CHOSEN or ("gfx90a", "gfx1100")]
PROFILES = {
    name: harness.eager(resolve_target(name)[0])
    for name in (COMPLETE if _CHOSEN else [*COMPLETE, "rocm-gfx1201"])
}
WIDE_OFFSETS = True

backend = RocmBackend


def build(backend, function):
    library = harness.export_functions(backend, {"kernel": function}, Path(tempfile.mkdtemp(dir=scratch())))
    hip.register_dump(scratch(), library.parent)
    return library


def run(profile, library, arguments, twice):
    return emulate(profile, call.call, library, arguments, twice)


def keep(profile, rows, first_row):
    return emulate(profile, device.keep, rows, first_row)
