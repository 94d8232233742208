"""CUDA kernels, on the PTX emulator."""

import tempfile
from pathlib import Path

from msgspec.structs import replace

from tests.emulator import call, device
from tests.emulator.process import emulate, scratch
from tests.gpu import harness
from tvm_stack.backends.cuda import CudaBackend

PROFILES = harness.EAGER
COMPLETE = ["ordinary"]  # these run every test, and the others only those whose tiles depend on the profile
WIDE_OFFSETS = True  # an array may pass 2**31 elements


def backend(profile):
    return CudaBackend(replace(profile, cubins=()))  # the emulator runs only the PTX


def build(backend, function):
    """A library whose function `kernel` is this one."""
    return harness.export_functions(backend, {"kernel": function}, Path(tempfile.mkdtemp(dir=scratch())))


def run(profile, library, arguments, twice):
    return emulate(profile, call.call, library, arguments, twice)


def keep(profile, rows, first_row):
    return emulate(profile, device.keep, rows, first_row)
