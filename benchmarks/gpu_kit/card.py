"""What the card is, and how fast its memory is."""

import statistics
from typing import Any

from benchmarks.gpu_kit.contents import READ_KERNEL
from benchmarks.gpu_kit.gpu import this_gpu
from benchmarks.gpu_kit.random_weights import RandomTensors
from tvm_stack.artifact.weights import ArrayType


class CardTasks:
    def __call__(self, task: str) -> dict[str, Any]:
        gpu = this_gpu()
        if task == "bandwidth":
            return _bandwidth()
        choice = gpu.choice
        return {**gpu.driver.describe(), "library": choice.library.target, "passed_over": choice.passed_over}


def _bandwidth() -> dict[str, Any]:
    """The better of two ways, so that a share of it is not flattered. Both count bytes read and written."""
    gpu = this_gpu()
    effort, kernel = gpu.contents.effort, gpu.timed_kernels[READ_KERNEL]
    width, sums = (int(param.shape[1]) for param in kernel.params if param.shape)
    rows = max(effort.bandwidth_bytes // (4 * width), 1)
    source = RandomTensors(gpu).normal(ArrayType((rows, width), "float32"))
    copy, out, read = (
        gpu.empty((rows, width), "float32"),
        gpu.empty((rows, sums), "float32"),
        gpu.function(kernel),
    )
    ways = {
        "read": (lambda: read(source, out), 4 * rows * (width + sums)),
        "copy": (lambda: source.copyto(copy), 8 * rows * width),
    }
    rates = {
        name: statistics.median(
            size / gpu.driver.seconds(work, effort.launches) for _ in range(effort.rounds)
        )
        for name, (work, size) in ways.items()
    }
    return {"bytes_per_second": max(rates.values()), **rates}
