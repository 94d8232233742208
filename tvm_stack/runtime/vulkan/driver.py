"""Vulkan GPUs at run time: whether one can run a library, and loading the runtime that came with that."""

import atexit
import ctypes
import os
import threading
from pathlib import Path

from tvm_stack.artifact.manifest import Requirements
from tvm_stack.errors import DeviceError
from tvm_stack.runtime.drivers import Card
from tvm_stack.runtime.rocm import carve_out
from tvm_stack.runtime.vulkan import probe as vulkan_probe
from tvm_stack.runtime.vulkan.probe import Device
from tvm_stack.support import host

INTERFACE = 1  # kInterface in module.h. Runtimes that share it can stand in for each other.
_VERSION = (1, 3)
_UNBUDGETED_SHARE = 0.8  # of a heap, counted as ours where the driver does not say what others use
_NVIDIA, _AMD, _INTEL = 0x10DE, 0x1002, 0x8086  # values of vendorID
# Of GPUs for boards and phones: Broadcom, Arm, Qualcomm, Imagination, Samsung, Vivante and VeriSilicon.
_MOBILE_VENDORS = (0x14E4, 0x13B5, 0x5143, 0x1010, 0x144D, 0x10001, 0x10002)
_FEW_COMPUTE_UNITS = 8  # a Radeon 760M has 8, and a desktop Ryzen 2
_lock = threading.Lock()
_runtime: ctypes.CDLL | None = None


def device_count() -> int:
    """0 without a working driver; `card` and `obstacle` say why."""
    try:
        return vulkan_probe.count()
    except DeviceError:
        return 0


def card(index: int) -> Card:
    device = vulkan_probe.device(index)
    return Card(
        device.name,
        device.software,
        device.integrated,
        device.largest_buffer,
        vendor={_NVIDIA: "nvidia", _AMD: "amd"}.get(device.vendor_id, ""),
        # AMD's drivers each make up a UUID of their own for one card.
        address=device.uuid if device.vendor_id == _NVIDIA else device.pci_address,
        carve_out=_carve_out(index),
        small=device.integrated and _is_small(device),
    )


def _is_small(device: Device) -> bool:
    if device.vendor_id == _INTEL:  # HD, UHD and Iris are; a driver may call a new Arc just "Graphics"
        return "Arc" not in device.name and not device.matrix_shapes
    if device.vendor_id == _AMD:
        return 0 < device.compute_units < _FEW_COMPUTE_UNITS
    return device.vendor_id in _MOBILE_VENDORS


def _carve_out(index: int) -> int:
    """An APU's heap spans its carve-out and some of the host's memory."""
    device = vulkan_probe.device(index)
    if device.vendor_id != _AMD or not device.integrated or device.version < _VERSION:
        return 0
    size = carve_out.size(device.pci_address)
    # Without the driver's figure, what the host is too small to hold must be the GPU's own.
    return max(vulkan_probe.heap(index)[0] - host.total_memory(), 0) if size is None else size


def identity(index: int) -> str:
    device = vulkan_probe.device(index)
    return (
        f"{device.name}, vendor {device.vendor_id:#06x}, device {device.device_id:#06x}, "
        f"driver {device.driver_id}, version {device.driver_version:#x} ({device.driver_info})"
    )


def obstacle(requires: Requirements, index: int) -> str | None:
    """Why that GPU cannot run the library, or None if it can."""
    try:
        device = vulkan_probe.device(index)
    except DeviceError as error:
        return str(error)
    subject = f"The GPU vulkan:{index} ({device.name})"
    if device.version < _VERSION:
        major, minor = device.version
        return f"{subject} has Vulkan {major}.{minor}, and 1.3 is needed: update its driver."
    if "bufferDeviceAddress" not in device.features:
        return f"{subject} lacks bufferDeviceAddress, which every library needs: update its driver."
    if lack := _lack(requires, device):
        return f"{subject} {lack}: build with `--target vulkan`, or with a profile that fits it."
    return None


def _lack(requires: Requirements, device: Device) -> str | None:
    for feature in requires.features:
        if feature not in device.features:
            return f"lacks {feature}, which the library needs"
    size, (least, most), threads = requires.subgroup_size, device.subgroup_sizes, device.threads
    if requires.matrix_shape:
        if not (least <= size <= most and (device.pinned_subgroups or least == most)):
            held = f"{least}" if least == most else f"{least} to {most}"
            held += "" if device.pinned_subgroups or least == most else " as it chooses"
            return f"has subgroups of {held}, and the library needs exactly {size}"
        if requires.matrix_shape not in device.matrix_shapes:
            held = ", ".join(map(_shape, device.matrix_shapes)) or "no shape"
            needed = _shape(requires.matrix_shape)
            return f"has cooperative f16 matrices of {held}, and the library needs {needed}"
        threads = min(threads, size * device.pinned_subgroups or threads)
    elif size > least:
        return f"has subgroups as narrow as {least}, and the library needs {size}"
    if requires.threads > threads:
        return f"runs {threads} threads in a block, and the library needs {requires.threads}"
    if requires.shared_bytes > device.shared_bytes:
        return (
            f"has {device.shared_bytes} bytes of shared memory, and the library needs {requires.shared_bytes}"
        )
    return None


def _shape(sides: tuple[int, ...]) -> str:
    return "x".join(map(str, sides))


def free_memory(index: int) -> int:
    """Gives the device's free memory in bytes."""
    size, free = vulkan_probe.heap(index)
    if free is None:
        free = max(int(size * _UNBUDGETED_SHARE) - allocated(index), 0)
    if not (gpu := card(index)).integrated:
        return free
    own = carve_out.unused(gpu.address) if gpu.carve_out else 0
    if own is None:
        own = max(gpu.carve_out - (size - free), 0)
    return min(free, own + host.free_memory())


def allocated(index: int) -> int:
    """Bytes that this process has from that GPU's driver, staging included."""
    return _runtime.tvmstack_vulkan_allocated(index) if _runtime else 0


def load_runtime(path: Path | None = None) -> None:
    """The first one serves the whole process, as TVM takes only one. This opens no device."""
    global _runtime
    import tvm

    with _lock:
        if path is None:
            if _runtime is None:
                raise DeviceError("The library names no Vulkan runtime, and TVM has none: build it again.")
            return
        library = _open(path)
        if _runtime:
            return
        if tvm.get_global_func("device_api.vulkan", allow_missing=True):
            raise DeviceError(
                "This process already has a Vulkan runtime that is not tvmstack's: "
                "install the apache-tvm wheel from PyPI."
            )
        import tvm_ffi

        tvm_ffi.register_error("DeviceError", DeviceError)
        library.tvmstack_vulkan_allocated.restype = ctypes.c_uint64
        library.tvmstack_vulkan_register()
        atexit.register(_settle, library, os.getpid())
        _runtime = library


def _open(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
        interface = library.tvmstack_vulkan_interface()
    except (OSError, AttributeError) as error:
        raise DeviceError(
            f"The Vulkan runtime {path} does not load ({error}): build the artifact again, "
            "on a system no newer than this one."
        ) from error
    if interface != INTERFACE:
        raise DeviceError(
            f"The Vulkan runtime {path} has interface {interface}, and this release of tvmstack has "
            f"{INTERFACE}: build the artifact again."
        )
    return library


def _settle(library: ctypes.CDLL, process: int) -> None:
    if os.getpid() == process:  # a forked child has none of the driver's threads
        library.tvmstack_vulkan_settle()
