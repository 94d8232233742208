"""Single steps of an artifact on the emulated GPU. This runs in the emulator's process."""

import numpy as np

import tvm_stack
from tools.emulator import counters, device
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.measure.catalog import FixedVariants
from tvm_stack.runtime.batch import Batch, run_logits
from tvm_stack.runtime.loader import load_runners
from tvm_stack.runtime.options import LoadOptions


def _step(runner, tokens, positions, sequences, table):
    batch = Batch(*map(np.int32, (tokens, positions, sequences, table, np.arange(len(tokens)))))
    return run_logits(runner, batch)


def logits(artifact, text, counts):
    """Every token's logits, from steps of these lengths."""
    with tvm_stack.load(artifact, device.kind(), max_context=64, max_batch=1) as model:
        steps = np.split(np.arange(len(text)), np.cumsum(counts)[:-1])
        return np.concatenate([_step(model.runner, text[p], p, 0 * p, [[3, 1, 0, 2]]) for p in steps])


def kernels_with(artifact, picks, counts):
    """The kernels that a step of each length launches, with those variants."""
    options = LoadOptions(device.kind(), 1, 48, None, 1)
    (runner,) = load_runners([(artifact, read_manifest(artifact))], options, FixedVariants(picks))
    steps = (counters.count(_step, runner, p + 3, p, 0 * p, [[0, 1, 2]]) for p in map(np.arange, counts))
    return [[launch.kernel for launch in launches] for launches in steps]


def decode_kernels(artifact, batches, width):
    """For each batch size, the kernels that one decode step launches, given a table of `width` pages."""
    found = []
    with tvm_stack.load(artifact, device.kind(), max_context=16 * width, max_batch=max(batches)) as model:
        for n in batches:
            rows = np.arange(n)
            table = np.repeat(rows[:, None], width, axis=1)
            launches = counters.count(_step, model.runner, rows + 3, 0 * rows, rows, table)
            found.append([launch.kernel for launch in launches])
    return found
