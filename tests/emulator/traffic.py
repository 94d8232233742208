"""Counting one kernel's memory accesses. This runs in the emulator's process."""

from tests.emulator import counters, device


def of_kernel(library, inputs, outputs):
    """Its launches. `run_kernel` makes each twice."""
    launches = counters.count(device.run_kernel, library, "kernel", inputs, outputs)
    return launches[: len(launches) // 2]
