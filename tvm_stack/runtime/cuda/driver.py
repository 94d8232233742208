"""NVIDIA GPUs at run time: what the driver reports, and loading TVM's CUDA runtime."""

import ctypes
import re
import sys
import threading
from pathlib import Path
from typing import Any

from tvm_stack.artifact.manifest import Requirements
from tvm_stack.errors import DeviceError
from tvm_stack.runtime.cuda import free as cuda_free
from tvm_stack.runtime.drivers import Card
from tvm_stack.support import host

CUDA_MAJOR = 13  # what TVM's wheel is linked against
OLDEST_DRIVER = 580  # the first release for that CUDA
_OLDEST_CHIP = 75
_JETSONS = (87, 110)  # Orin and Thor
_INTEGRATED = (*_JETSONS, 121)  # and DGX Spark
_DRIVER = "libcuda.so.1"
_RELEASE_FILES = (Path("/sys/module/nvidia/version"), Path("/proc/driver/nvidia/version"))
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute
_CUDART = f"libcudart.so.{CUDA_MAJOR}"
_loading = threading.Lock()
_retained: list[int] = []  # a device's index, once for each hold that we have on its primary context


class _Driver:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(_DRIVER)
        except OSError as error:
            raise DeviceError(
                f"There is no NVIDIA driver ({error}): install release {OLDEST_DRIVER} or later, "
                "or use the CPU."
            ) from error

    def _function(self, name: str) -> Any:
        try:
            return getattr(self._library, name)
        except AttributeError as error:
            raise DeviceError(
                f"The NVIDIA driver has no {name}: install release {OLDEST_DRIVER} or later."
            ) from error

    def call(self, name: str, *args: Any) -> None:
        if status := self._function(name)(*args):
            text = ctypes.c_char_p()
            self._function("cuGetErrorString")(status, ctypes.byref(text))
            reason = text.value.decode() if text.value else f"error {status}"
            raise DeviceError(f"The NVIDIA driver failed in {name} ({reason}): check it with `nvidia-smi`.")

    def integer(self, name: str, *args: Any) -> int:
        value = ctypes.c_int()
        self.call(name, ctypes.byref(value), *args)
        return value.value

    def count(self) -> int:
        if self._function("cuInit")(0) == _NO_DEVICE:
            return 0
        self.call("cuInit", 0)
        return self.integer("cuDeviceGetCount")

    def device(self, index: int) -> int:
        count = self.count()
        if not 0 <= index < count:
            raise DeviceError(
                f"There is no GPU cuda:{index}, as the NVIDIA driver sees {count}: "
                "choose another device, or check CUDA_VISIBLE_DEVICES."
            )
        return self.integer("cuDeviceGet", index)


def driver_version() -> int:
    """The newest CUDA that it supports, as 1000 * major + 10 * minor."""
    return _Driver().integer("cuDriverGetVersion")


def capability(index: int) -> int:
    """Such as 86."""
    driver = _Driver()
    device = driver.device(index)
    major = driver.integer("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
    return 10 * major + driver.integer("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)


def card(index: int) -> Card:
    chip, driver, uuid = capability(index), _Driver(), ctypes.create_string_buffer(16)
    driver.call("cuDeviceGetUuid", uuid, driver.device(index))
    return Card(f"NVIDIA sm_{chip}", integrated=chip in _INTEGRATED, vendor="nvidia", address=uuid.raw.hex())


def identity(index: int) -> str:
    driver, name = _Driver(), ctypes.create_string_buffer(256)
    driver.call("cuDeviceGetName", name, len(name), driver.device(index))
    return (
        f"{name.value.decode(errors='replace')}, sm_{capability(index)}, "
        f"driver {_driver_release()}, CUDA {release(driver_version())}"
    )


def _driver_release() -> str:
    """Such as 580.65.06. A container may hide the kernel's files, and libcuda's own name has it too."""
    for path in _RELEASE_FILES:
        if found := re.search(r"(?<!\S)\d+(\.\d+)+(?!\S)", host.system_file(path).partition("\n")[0]):
            return found[0]
    found = re.search(r"/libcuda\.so\.(\d{3,}(?:\.\d+)+)", host.system_file(Path("/proc/self/maps")))
    return found[1] if found else "unknown"


def device_count() -> int:
    """0 without a working driver; `obstacle` says why."""
    try:
        return _Driver().count()
    except DeviceError:
        return 0


def obstacle(requires: Requirements, index: int) -> str | None:
    """Why that GPU cannot run the library, or None if it can."""
    try:
        version, chip = driver_version(), capability(index)
    except DeviceError as error:
        return str(error)
    if chip < _OLDEST_CHIP:
        return (
            f"The GPU cuda:{index} is sm_{chip}, and CUDA {CUDA_MAJOR} needs sm_{_OLDEST_CHIP} or later: "
            "use the CPU."
        )
    native = has_cubin(requires, index)
    if not native and not 0 < requires.ptx <= chip:
        held = [f"sm_{cubin}" for cubin in requires.cubins]
        held += [f"PTX for sm_{requires.ptx} and later"] if requires.ptx else []
        return (
            f"The GPU cuda:{index} is sm_{chip}, and the library holds {', '.join(held)}: "
            f"build with a profile whose `cubins` include {chip}."
        )
    # Any driver of the compiler's major release loads its cubins, but only one as new compiles its PTX.
    needed = requires.cuda_version // 1000 * 1000 if native else requires.cuda_version
    return driver_obstacle(version, needed)


def has_cubin(requires: Requirements, index: int) -> bool:
    """Whether that GPU needs no PTX compiled. False if it cannot be asked."""
    try:
        chip = capability(index)
    except DeviceError:
        return False
    return any(_cubin_runs(cubin, chip) for cubin in requires.cubins)


def driver_obstacle(version: int, needed: int) -> str | None:
    if version >= needed:
        return None
    remedy = "update the driver"
    if needed == CUDA_MAJOR * 1000:
        remedy += f" to release {OLDEST_DRIVER} or later"
    if device_count() and capability(0) in _JETSONS:
        remedy = "move to a JetPack that has it, or use Vulkan or the CPU"
    return (
        f"The NVIDIA driver supports CUDA {release(version)}, and the library needs "
        f"{release(needed)}: {remedy}."
    )


def _cubin_runs(cubin: int, chip: int) -> bool:
    """A cubin also runs on later chips of its generation, but NVIDIA does not promise that with a Jetson."""
    if cubin in _JETSONS or chip in _JETSONS:
        return cubin == chip
    return cubin // 10 == chip // 10 and cubin <= chip


def free_memory(index: int) -> int:
    """Gives bytes. The primary context, which TVM uses too, stays alive so that its cost is counted."""
    driver, context = _Driver(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    driver.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), driver.device(index))
    _retained.append(index)
    driver.call("cuCtxPushCurrent_v2", context)
    try:
        driver.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    finally:
        driver.call("cuCtxPopCurrent_v2", ctypes.byref(context))
    # Of shared memory the driver counts file caches as taken, and a model that was just read fills those.
    return host.free_memory() if card(index).integrated else free.value


def release_context(index: int) -> None:
    """Undoes `free_memory`. A context takes memory, and a card in exclusive mode allows only one process."""
    with _loading:
        while index in _retained:
            _retained.remove(index)
            driver = _Driver()
            driver.call("cuDevicePrimaryCtxRelease_v2", driver.device(index))


def load_runtime(path: Path | None = None) -> None:
    """TVM does this itself only with a toolkit installed and its compiler loaded, and hides any failure."""
    import tvm

    folder = Path(tvm.__file__).parent / "lib"
    with _loading:
        if tvm.get_global_func("device_api.cuda", allow_missing=True) is None:
            _open_runtime(folder / "libtvm_runtime_cuda.so")
        device_api = tvm.get_global_func("device_api.cuda")().value
        cuda_free.never_throw(device_api, str(folder / "libtvm_runtime.so"), _CUDART)


def _open_runtime(path: Path) -> None:
    _Driver()
    load_cudart()
    try:
        ctypes.CDLL(str(path))
    except OSError as error:
        raise DeviceError(
            f"TVM's CUDA runtime does not load ({error}). It needs an NVIDIA driver for CUDA {CUDA_MAJOR} "
            "and the apache-tvm wheel for Linux: update the one, or reinstall the other."
        ) from error


def load_cudart() -> str:
    """Pip's, or else the system's. Returns the path or the name that loaded."""
    found = str(nvidia_file(f"lib/{_CUDART}") or _CUDART)
    try:
        ctypes.CDLL(found)
    except OSError as error:
        raise DeviceError(
            f"Running on CUDA needs {_CUDART}, which does not load ({error}). "
            f"Run `pip install 'nvidia-cuda-runtime=={CUDA_MAJOR}.0.*'`."
        ) from error
    return found


def nvidia_file(pattern: str) -> Path | None:
    """A file of NVIDIA's pip packages, which share one namespace and may lie in several folders."""
    folders = (Path(entry, "nvidia", f"cu{CUDA_MAJOR}") for entry in sys.path)
    return next((path for folder in folders for path in sorted(folder.glob(pattern))), None)


def release(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
