"""The site of the GPU kit: kernels that were compiled elsewhere, run on this machine's GPU."""

import numpy as np
import pytest

from benchmarks.gpu_kit.contents import kernel_key
from benchmarks.gpu_kit.gpu import this_gpu, view
from tvm_stack.artifact.weights import ArrayType
from tvm_stack.runtime.memory import byte_size

_gpu = this_gpu()
_SUITES = {suite.profile: suite for suite in _gpu.contents.suites}
CPUS = []
PROFILES = [library for library, obstacle in _gpu.libraries().items() if not obstacle]


def _suite(profile):
    """A test that names a profile of its own runs on the chosen library."""
    return _SUITES.get(profile) or _SUITES[_gpu.choice.library.target]


def ask(profile, question, spec):
    return _suite(profile).answers[kernel_key(question, spec)]


def params(profile, template, spec):
    return _suite(profile).kernels.kernels[kernel_key(template, spec)].params


def run(profile, template, spec, arguments, twice):
    """A race may show as a difference between two runs."""
    function, results = _gpu.function(_suite(profile).kernels.kernels[kernel_key(template, spec)]), []
    for _ in range(1 + twice):
        tensors = list(map(_on_device, arguments))
        function(*tensors)
        results.append(tensors[-1].numpy())
    np.testing.assert_array_equal(results[0], results[-1], "differs from one run to the next")
    return results[0]


def _on_device(value):
    if isinstance(value, ArrayType):  # unwritten: large in every type, but no NaN, which some tests expect
        value = np.full(byte_size(value), 0x79, np.uint8).view(value.dtype).reshape(value.shape)
    return _gpu.upload(value) if isinstance(value, np.ndarray) else value


def keep(profile, rows, first_row):
    size, free = (first_row + len(rows)) * rows[0].nbytes, _gpu.choice.free_memory()
    if size > 0.95 * free:
        pytest.skip(f"The test needs {size} bytes of the card's memory, and {free} are free.")
    tensor = _gpu.empty((first_row + len(rows), *rows.shape[1:]), rows.dtype.name)
    view(tensor, first_row * rows[0].size, rows.shape).copyfrom(rows)
    return tensor
