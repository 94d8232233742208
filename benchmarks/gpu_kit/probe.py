"""The program that NVIDIA's tools watch. It has few launches, since a tool makes each one slow."""

import sys
from pathlib import Path

import numpy as np

from benchmarks.gpu_kit.steps import Span, load_runner, steps_of
from tvm_stack.runtime.batch import Draw
from tvm_stack.runtime.options import LoadOptions


def main() -> None:
    """The arguments are a model's folder, the device, and the new tokens in each step of one sequence."""
    folder, device, counts = Path(sys.argv[1]), sys.argv[2], list(map(int, sys.argv[3:]))
    runner = load_runner(folder, LoadOptions(device, max_context=sum(counts), max_batch=1))
    for new, end in zip(counts, np.cumsum(counts), strict=True):
        for batch in steps_of(runner, Span(np.arange(end) % runner.vocab_size, new, 0)):
            runner.submit(batch, [Draw(inverse_temperature=1.0, top_p=0.9, uniform=0.5)])
            list(runner.results())
