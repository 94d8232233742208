"""Lavapipe as other devices, through a stand-in for the loader. Each device is a dict of settings.

    environment({"type": "discrete", "name": "Big", "lose_after": 20}, {"shaderFloat16": 0})

- `name`, `type` (discrete, integrated, or software by default), `minor` (of the API), `driverVersion`.
- `vendorID`, `pciBus`, `activeComputeUnitCount`, and `uuid`, the value of each of its bytes.
- A feature of `Requirements.features`, `VK_KHR_cooperative_matrix` or `VK_EXT_memory_budget`: 0 removes it.
- Limits: maxComputeSharedMemorySize, maxComputeWorkGroupInvocations, maxComputeWorkGroupCount,
  maxMemoryAllocationCount, maxMemoryAllocationSize, maxBufferSize.
- What it claims, though shaders still run 8 wide: minSubgroupSize, maxSubgroupSize,
  maxComputeWorkgroupSubgroups, and `matrix`, the side of its cooperative matrices.
- `memory`: bytes of its heap (8 GiB), past which allocation fails. `coherent`: 0 makes the host see cached
  memory only through flushing and invalidating.
- `barriers`: 0 drops them all.
- `broken`: 1 makes opening it fail. It is lost after `lose_after` submissions, or at the first one once the
  file `lose_if` exists. With `lose_in`, submissions seem to succeed, and the loss shows in the "wait"
  or in the semaphore's "counter".

Going past a played limit prints a line that `tools.complaints` finds.
"""

import ctypes
import functools
import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.backends.vulkan import tools
from tvm_stack.backends.link import find_compiler


@functools.cache
def _built():
    scratch = tempfile.TemporaryDirectory()
    real = Path(scratch.name, "libbehind.so.1")
    real.write_bytes(tools.LOADER.read_bytes().replace(b"libvulkan.so.1\0", b"libbehind.so.1\0"))
    command = [find_compiler(), "-std=c++17", "-shared", "-fPIC", f"-I{tools.PREFIX / 'include'}"]
    command += [Path(__file__).with_suffix(".cc"), "-Wl,--no-as-needed", real, "-ldl"]
    subprocess.run([*command, "-o", real.with_name("libvulkan.so.1")], check=True)
    return scratch


def environment(*devices, validate=True):
    """As `tools.environment`, for a child that sees these devices."""
    variables = tools.environment(validate)
    settings = "".join("".join(f"{key}={value}," for key, value in each.items()) + ";" for each in devices)
    path = _built().name + os.pathsep + variables["LD_LIBRARY_PATH"]
    return variables | {"VULKAN_SHIM": settings, "LD_LIBRARY_PATH": path}


def count(name):
    """In such a child, over all devices.

    So far: submissions, waits, dispatches, barriers, host_barriers, pipelines, pinned_lanes, full_subgroups,
    cache_bytes (given to the driver), or a feature's name for the devices opened with it.
    Now: allocations, device_bytes, cached_bytes and uncached_bytes.
    """
    function = ctypes.CDLL("libvulkan.so.1").shim_count
    function.restype = ctypes.c_uint64
    return function(name.encode())


@contextmanager
def adding(**expected):
    """Checks by how much those counts change within it."""
    before = {name: count(name) for name in expected}
    yield
    found = {name: count(name) - before[name] for name in expected}
    assert found == expected, found
