"""What the card is, and how fast its memory is."""

import statistics
from typing import Any

from benchmarks.gpu_kit.contents import READ_KERNEL
from benchmarks.gpu_kit.cuda import Cuda
from benchmarks.gpu_kit.gpu import Gpu, this_gpu
from benchmarks.gpu_kit.random_weights import RandomTensors
from tvm_stack.artifact.weights import ArrayType
from tvm_stack.runtime import rocm, vulkan_probe

_EMULATORS = ("PTX emulator", "AMDGPU emulator")  # how their devices' names start


class CardTasks:
    def __call__(self, task: str) -> dict[str, Any]:
        gpu = this_gpu()
        if task == "bandwidth":
            return _bandwidth()
        choice, card = gpu.choice, gpu.card
        details = {"name": card.name, **_details(gpu)}
        return {
            **details,
            "device": gpu.place,
            "emulated": card.software or details["name"].startswith(_EMULATORS),
            "software": card.software,
            "free_bytes": choice.free_memory(),
            "largest_buffer": card.largest_buffer,
            "library": choice.library.target,
            "libraries": gpu.libraries(),
            "passed_over": choice.passed_over,
        }


def _details(gpu: Gpu) -> dict[str, Any]:
    index = gpu.choice.index
    if isinstance(gpu.driver, Cuda):
        return gpu.driver.describe()
    if gpu.choice.kind == "rocm":
        return {"chip": rocm.chip(index), "driver": f"HIP {rocm.runtime_version()}"}
    device = vulkan_probe.device(index)
    return {
        "driver": "for Vulkan {}.{}".format(*device.version),
        "features": sorted(device.features),
        "subgroup_sizes": device.subgroup_sizes,
        "matrix_shapes": device.matrix_shapes,
    }


def _bandwidth() -> dict[str, Any]:
    """The better of two ways, so that a share of it is not flattered. Both count bytes read and written."""
    gpu = this_gpu()
    effort, kernel = gpu.contents.effort, gpu.timed_kernels[READ_KERNEL]
    width, sums = (int(param.shape[1]) for param in kernel.params if param.shape)
    most = min(effort.bandwidth_bytes, gpu.choice.free_memory() // 3)  # there are two such tensors
    rows = max(min(most, gpu.card.largest_buffer or most) // (4 * width), 1)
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
    return {"bytes_per_second": max(rates.values()), "bytes": 4 * rows * width, **rates}
