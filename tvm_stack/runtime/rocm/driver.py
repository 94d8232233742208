"""AMD GPUs at run time: what HIP reports, and loading our device runtime for TVM."""

import ctypes
import math
import os
import platform
import threading
from pathlib import Path

from tvm_stack.artifact.manifest import Requirements
from tvm_stack.errors import DeviceError
from tvm_stack.runtime.drivers import Card
from tvm_stack.runtime.rocm import carve_out
from tvm_stack.runtime.rocm.api import NO_DEVICE, Properties, open_hip
from tvm_stack.support import host

KERNEL_DEVICE = Path("/dev/kfd")
_RELEASE_FILE = Path("/sys/module/amdgpu/version")  # absent where the driver came with the kernel
_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"  # makes HIP report, and load code for, another chip
_FILTERS = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")  # HIP obeys all three
_FEW_PROCESSORS = 4  # HIP counts RDNA's compute units in pairs: a Radeon 760M has 4, and a desktop Ryzen 1
_loading = threading.Lock()
_runtimes: list[ctypes.CDLL] = []  # the one that TVM knows, once there is one


def _exact_version() -> str:
    """Such as 6.3.42134."""
    version = ctypes.c_int()
    open_hip().call("hipRuntimeGetVersion", ctypes.byref(version))
    return f"{version.value // 10_000_000}.{version.value // 100_000 % 100}.{version.value % 100_000}"


def device_count() -> int:
    """0 without a working runtime; `obstacle` says why."""
    try:
        return _count()
    except DeviceError:
        return 0


def chip(index: int) -> str:
    """Such as gfx90a. Our code objects run with any setting of the features after it, as in `:xnack-`."""
    return _properties(index).gcnArchName.decode().partition(":")[0]


def card(index: int) -> Card:
    properties = _properties(index)
    name = properties.name.decode(errors="replace").strip() or "AMD GPU"
    integrated, text = bool(properties.integrated), ctypes.create_string_buffer(32)
    open_hip().call("hipDeviceGetPCIBusId", text, len(text), index)
    address = text.value.decode().lower()
    return Card(
        f"{name} ({_reported_chip(index)})",
        integrated=integrated,
        vendor="amd",
        address=address,
        carve_out=_own_memory(address, properties.totalGlobalMem) if integrated else 0,
        small=integrated and properties.multiProcessorCount < _FEW_PROCESSORS,
    )


def _own_memory(address: str, total: int) -> int:
    """HIP takes all of an APU's memory from its carve-out or all from the host. Its total shows which."""
    if (size := carve_out.size(address)) is None:
        return total if total > host.total_memory() else 0
    return total if math.isclose(total, size, rel_tol=0.05) else 0


def identity(index: int) -> str:
    release = host.system_file(_RELEASE_FILE).strip() or f"of Linux {platform.release()}"
    return f"{card(index).name}, HIP {_exact_version()}, amdgpu {release}"


def obstacle(requires: Requirements, index: int) -> str | None:
    """Why that GPU cannot run the library, or None if it can."""
    try:
        properties, found = _properties(index), chip(index)
    except DeviceError as error:
        return str(error)
    if found != requires.chip:
        unset = f"unset {_OVERRIDE}, " if os.environ.get(_OVERRIDE) else ""
        return (
            f"The GPU rocm:{index} is {_reported_chip(index)}, and the library is for {requires.chip}: "
            f"{unset}build with `--target rocm-{found}`, or use Vulkan."
        )
    for needed, most, what, field in (
        (requires.threads, properties.maxThreadsPerBlock, "threads", "max_threads_per_block"),
        (
            requires.shared_bytes,
            properties.sharedMemPerBlock,
            "bytes of shared memory",
            "shared_memory_bytes",
        ),
    ):
        if needed > most:
            return (
                f"The GPU rocm:{index} gives a block {most} {what}, and the library needs {needed}: "
                f"build with a profile whose `{field}` is lower."
            )
    return None


def free_memory(index: int) -> int:
    """Gives bytes. An APU with no memory of its own gets no more than the host has free."""
    gpu = card(index)
    hip, free, total = open_hip(), ctypes.c_size_t(), ctypes.c_size_t()
    hip.call("hipSetDevice", index)
    hip.call("hipMemGetInfo", ctypes.byref(free), ctypes.byref(total))
    return min(free.value, host.free_memory()) if gpu.integrated and not gpu.carve_out else free.value


def load_runtime(path: Path | None = None) -> None:
    """The first artifact's runtime serves the whole process."""
    import tvm  # noqa: F401  (the runtime links against its libraries)

    with _loading:
        if not _runtimes:
            _runtimes.append(_open_runtime(path))


def _open_runtime(path: Path | None) -> ctypes.CDLL:
    hip, remedy = open_hip(), "Rebuild it with `tvmstack build ARTIFACT --target rocm`."
    if path is None:
        raise DeviceError(f"The artifact's ROCm library names no runtime. {remedy}")
    try:
        runtime = ctypes.CDLL(str(path))
        runtime.tvmstack_rocm_open.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        raise DeviceError(f"The artifact's ROCm runtime does not load ({error}). {remedy}") from error
    if reason := runtime.tvmstack_rocm_open(os.fsencode(hip.file)):
        raise DeviceError(f"The HIP runtime {hip.file} cannot be used ({reason.decode()}): reinstall ROCm.")
    return runtime


def _count() -> int:
    hip, count = open_hip(), ctypes.c_int()
    status = hip.attempt("hipGetDeviceCount", ctypes.byref(count))
    if not status and count.value:
        return count.value
    # HIP gives one answer for all of these.
    if not KERNEL_DEVICE.exists():
        raise DeviceError(
            f"There is no AMD GPU for ROCm, as {KERNEL_DEVICE} is missing: load the amdgpu driver, or start "
            "the container with `--device /dev/kfd --device /dev/dri`."
        )
    if not os.access(KERNEL_DEVICE, os.R_OK | os.W_OK):
        raise DeviceError(
            f"This user may not open {KERNEL_DEVICE}: run `sudo usermod -aG render,video $USER`, "
            "and log in again."
        )
    hip.check("hipGetDeviceCount", 0 if status == NO_DEVICE else status)
    return 0


def _check_index(index: int) -> None:
    if not 0 <= index < (count := _count()):
        filters = [f"{name}={os.environ[name]}" for name in _FILTERS if name in os.environ]
        check = " and ".join(filters) or "that `rocminfo` lists it, which takes a ROCm as new as the chip"
        raise DeviceError(
            f"There is no GPU rocm:{index}, as HIP sees {count}: choose another device, or check {check}."
        )


def _properties(index: int) -> Properties:
    _check_index(index)
    properties = Properties()
    open_hip().call("hipGetDevicePropertiesR0600", ctypes.byref(properties), index)
    return properties


def _reported_chip(index: int) -> str:
    override = os.environ.get(_OVERRIDE)
    return f"{chip(index)} under {_OVERRIDE}={override}" if override else chip(index)
