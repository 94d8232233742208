"""The site of the GPU kit: kernels that were compiled elsewhere, run on this machine's GPU."""

import os
from pathlib import Path

import numpy as np
import pytest
import tvm

from benchmarks.gpu_kit.card import Card
from benchmarks.gpu_kit.conformance import CASES_VARIABLE, DEVICE_VARIABLE
from benchmarks.gpu_kit.contents import kernel_key
from tests.conformance import guarded

_card = Card(Path(os.environ[CASES_VARIABLE]), os.environ[DEVICE_VARIABLE])
CPUS = []
PROFILES = [library for library, obstacle in _card.libraries().items() if not obstacle]


def _suite(profile):
    """A test that names a profile of its own runs on the chosen library."""
    return _card.contents.suites.get(profile) or _card.contents.suites[_card.choice.library.target]


def ask(profile, question, spec):
    return _suite(profile).answers[kernel_key(question, spec)]


def params(profile, template, spec):
    return _suite(profile).kernels[kernel_key(template, spec)].params


def run(profile, template, spec, arguments, twice):
    """A race may show as a difference between two runs."""
    function = _card.function(_suite(profile).kernels[kernel_key(template, spec)])
    results = [guarded.call(_card.device, function, arguments) for _ in range(1 + twice)]
    np.testing.assert_array_equal(results[0], results[-1], "differs from one run to the next")
    return results[0]


def keep(profile, rows, first_row):
    size, free = (first_row + len(rows)) * rows[0].nbytes, _card.choice.free_memory()
    if size > min(0.95 * free, _card.choice.card.largest_buffer or free):
        pytest.skip(f"The test needs a buffer of {size} bytes, and {free} bytes are free.")
    tensor = tvm.runtime.empty((first_row + len(rows), *rows.shape[1:]), rows.dtype.name, _card.device)
    tensor._create_view(rows.shape, None, first_row * rows[0].nbytes).copyfrom(rows)
    return tensor
