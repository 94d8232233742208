"""CUDA kernels, on the PTX emulator."""

import tempfile
from pathlib import Path

from msgspec.structs import replace

from tests.backends.cuda import harness
from tests.emulator.process import emulate, scratch
from tools.emulator import call, device
from tvm_stack.backends.cuda.backend import CudaBackend
from tvm_stack.compiler.functions import signature

PROFILES = harness.EAGER
COMPLETE = ["ordinary", "sm90"]  # these run every test, the others those whose tiles depend on the profile
WIDE_OFFSETS = True  # an array may pass 2**31 elements
_activations = {}  # of each library: the places of the arrays that the launch before it may still be writing


def backend(profile):
    return CudaBackend(replace(profile, cubins=()))  # the emulator runs only the PTX


def build(backend, function):
    """A library whose function `kernel` is this one."""
    library = harness.export_functions(backend, {"kernel": function}, Path(tempfile.mkdtemp(dir=scratch())))
    params = enumerate(signature(function))
    _activations[library] = [i for i, param in params if param.shape is not None and param.name != "matrix"]
    return library


def run(profile, library, arguments, twice):
    return emulate(profile, call.call, library, arguments, twice, _activations[library])


def keep(profile, rows, first_row):
    return emulate(profile, device.keep, rows, first_row)
