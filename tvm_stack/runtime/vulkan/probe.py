"""What the Vulkan loader says of each device. It opens none, and needs neither TVM nor our runtime."""

import ctypes
import functools
import threading
from ctypes import byref, c_uint32, c_void_p
from dataclasses import dataclass
from typing import Any

from tvm_stack.errors import DeviceError
from tvm_stack.runtime.vulkan import types as vk

_LOADER = "libvulkan.so.1"
_MATRICES, _BUDGET = "VK_KHR_cooperative_matrix", "VK_EXT_memory_budget"
_OPTIONAL_PROPERTIES = {
    "VK_EXT_pci_bus_info": vk.VkPhysicalDevicePCIBusInfoPropertiesEXT,
    "VK_AMD_shader_core_properties2": vk.VkPhysicalDeviceShaderCoreProperties2AMD,
}
_PCI_ADDRESS = "{pciDomain:04x}:{pciBus:02x}:{pciDevice:02x}.{pciFunction:x}"
_NO_DRIVER = (vk.VK_ERROR_INCOMPATIBLE_DRIVER, vk.VK_ERROR_INITIALIZATION_FAILED)
_lock = threading.Lock()


@dataclass(frozen=True)
class Device:
    """What a driver says of a GPU. Before Vulkan 1.3, only the fields without a default are read."""

    name: str
    version: tuple[int, int]
    software: bool
    integrated: bool
    vendor_id: int
    device_id: int
    driver_version: int  # each vendor packs it in its own way
    features: frozenset[str] = frozenset()
    subgroup_sizes: tuple[int, int] = (0, 0)  # the least and the most
    pinned_subgroups: int = 0  # the most in a block whose subgroup size is pinned; 0 if it cannot be
    matrix_shapes: tuple[tuple[int, int, int], ...] = ()  # M, N and K, for f16 with f32 sums
    threads: int = 0  # in a block of one row
    shared_bytes: int = 0
    largest_buffer: int | None = None
    driver_id: int = 0  # a VkDriverId
    driver_info: str = ""  # such as "Mesa 26.2.3"
    uuid: str = ""  # in hex
    pci_address: str = ""  # such as 0000:03:00.0, where the driver tells
    compute_units: int = 0  # only AMD's drivers tell


class _Instance:
    """Made as loader.h makes its own, so both number the devices alike. It is kept, with its drivers."""

    def __init__(self) -> None:
        try:
            self.library = ctypes.CDLL(_LOADER)
        except OSError as error:
            raise DeviceError(
                f"There is no Vulkan loader ({error}): install it and your GPU's driver "
                "(Debian and Ubuntu: `apt-get install libvulkan1 mesa-vulkan-drivers`), or use the CPU."
            ) from error
        if not hasattr(self.library, "vkWaitSemaphores"):
            raise DeviceError("The Vulkan loader is older than 1.2, and 1.3 is needed: update it.")
        application = vk.VkApplicationInfo.new(apiVersion=vk.VK_API_VERSION_1_3)
        info = vk.VkInstanceCreateInfo.new(pApplicationInfo=ctypes.addressof(application))
        self.handle, count = c_void_p(), c_uint32()
        status = self.library.vkCreateInstance(info, None, byref(self.handle))
        status = status or self.library.vkEnumeratePhysicalDevices(self.handle, byref(count), None)
        found = (c_void_p * count.value)()
        if count.value:
            status = self.library.vkEnumeratePhysicalDevices(self.handle, byref(count), found)
        if status not in _NO_DRIVER:
            _check(status, "listing its devices")
        self.devices = [c_void_p(handle) for handle in found[: count.value] if handle]

    def device(self, index: int) -> c_void_p:
        if not self.devices:
            raise DeviceError(
                "Vulkan sees no device: install your GPU's Vulkan driver (for AMD and Intel on Debian and "
                "Ubuntu: `apt-get install mesa-vulkan-drivers`), or use the CPU."
            )
        if not 0 <= index < len(self.devices):
            raise DeviceError(
                f"There is no GPU vulkan:{index}, as Vulkan sees {len(self.devices)}: choose another device."
            )
        return self.devices[index]


_made = functools.cache(_Instance)


def _instance() -> _Instance:
    with _lock:
        return _made()


def _check(status: int, action: str) -> None:
    if status < 0:
        raise DeviceError(f"Vulkan failed in {action} (VkResult {status}): check it with `vulkaninfo`.")


def count() -> int:
    return len(_instance().devices)


@functools.cache
def device(index: int) -> Device:
    library, handle = _instance().library, _instance().device(index)
    memory = vk.VkPhysicalDeviceProperties.new()
    library.vkGetPhysicalDeviceProperties(handle, memory)
    basics = vk.VkPhysicalDeviceProperties.read(memory)
    name, version = basics["deviceName"].decode(errors="replace"), basics["apiVersion"]
    software = basics["deviceType"] == vk.VK_PHYSICAL_DEVICE_TYPE_CPU
    integrated = software or basics["deviceType"] == vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU
    identity = name, (version >> 22 & 0x7F, version >> 12 & 0x3FF), software, integrated
    numbers = basics["vendorID"], basics["deviceID"], basics["driverVersion"]
    if version < vk.VK_API_VERSION_1_3:
        return Device(*identity, *numbers)

    limits = vk.VkPhysicalDeviceLimits.read(memory, vk.VkPhysicalDeviceProperties.fields["limits"][0])
    _, more = _query(
        library.vkGetPhysicalDeviceProperties2,
        handle,
        vk.VkPhysicalDeviceProperties2,
        vk.VkPhysicalDeviceVulkan11Properties,
        vk.VkPhysicalDeviceVulkan12Properties,
        vk.VkPhysicalDeviceVulkan13Properties,
        vk.VkPhysicalDeviceDriverProperties,
        *(struct for extension, struct in _OPTIONAL_PROPERTIES.items() if extension in _extensions(index)),
    )
    features = _features(index)
    features.update(name for name in vk.VkPhysicalDeviceVulkan12Properties.fields if more[name])
    compute = vk.VK_SHADER_STAGE_COMPUTE_BIT
    shuffles = more["subgroupSupportedOperations"] & vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
    if shuffles and more["subgroupSupportedStages"] & compute:
        features.add("subgroupShuffle")
    pins = "subgroupSizeControl" in features and more["requiredSubgroupSizeStages"] & compute
    return Device(
        *identity,
        *numbers,
        frozenset(features),
        (more["minSubgroupSize"], more["maxSubgroupSize"]),
        more["maxComputeWorkgroupSubgroups"] if pins else 0,
        _matrix_shapes(index) if "cooperativeMatrix" in features else (),
        min(limits["maxComputeWorkGroupInvocations"], limits["maxComputeWorkGroupSize"][0]),
        limits["maxComputeSharedMemorySize"],
        min(more["maxMemoryAllocationSize"], more["maxBufferSize"], 2**31) // 256 * 256,  # as in heap.h
        more["driverID"],
        more["driverInfo"].decode(errors="replace"),
        bytes(more["deviceUUID"]).hex(),
        _PCI_ADDRESS.format(**more) if "pciBus" in more else "",
        more.get("activeComputeUnitCount", 0),
    )


def heap(index: int) -> tuple[int, int | None]:
    """Gives the bytes of the tensors' heap, and those still to be had if the driver tells."""
    budgets = [vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT] if _BUDGET in _extensions(index) else []
    call, handle = _instance().library.vkGetPhysicalDeviceMemoryProperties2, _instance().device(index)
    memory, budget = _query(call, handle, vk.VkPhysicalDeviceMemoryProperties2, *budgets)
    layout = vk.VkPhysicalDeviceMemoryProperties
    first = vk.HEADER + layout.fields["memoryHeaps"][0]
    starts = (
        first + i * vk.VkMemoryHeap.size for i in range(layout.read(memory, vk.HEADER)["memoryHeapCount"])
    )
    heaps = [vk.VkMemoryHeap.read(memory, start) for start in starts]
    sizes = [heap["size"] if heap["flags"] & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT else 0 for heap in heaps]
    at = sizes.index(max(sizes))
    return sizes[at], max(budget["heapBudget"][at] - budget["heapUsage"][at], 0) if budget else None


def _query(call: Any, handle: c_void_p, head: vk.Struct, *chain: vk.Struct) -> tuple[Any, dict[str, Any]]:
    """The head's memory, and the fields of the rest."""
    links = [None]
    for struct in (*chain, head):
        links.append(struct.new(links[-1]))
    call(handle, links[-1])
    pairs = zip(chain, links[1:-1], strict=True)
    return links[-1], {name: value for struct, link in pairs for name, value in struct.read(link).items()}


def _list(struct: vk.Struct, call: Any, *arguments: Any) -> list[dict[str, Any]]:
    number = c_uint32()
    _check(call(*arguments, byref(number), None), "describing a device")
    memory = ctypes.create_string_buffer(bytes(struct.new())[: struct.size] * number.value)
    _check(call(*arguments, byref(number), memory), "describing a device")
    return [struct.read(memory, i * struct.size) for i in range(number.value)]


@functools.cache
def _extensions(index: int) -> frozenset[str]:
    call = _instance().library.vkEnumerateDeviceExtensionProperties
    found = _list(vk.VkExtensionProperties, call, _instance().device(index), None)
    return frozenset(entry["extensionName"].decode() for entry in found)


def _features(index: int) -> set[str]:
    memory, found = _query(
        _instance().library.vkGetPhysicalDeviceFeatures2,
        _instance().device(index),
        vk.VkPhysicalDeviceFeatures2,
        vk.VkPhysicalDeviceVulkan11Features,
        vk.VkPhysicalDeviceVulkan12Features,
        vk.VkPhysicalDeviceVulkan13Features,
        *([vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR] if _MATRICES in _extensions(index) else []),
    )
    found |= vk.VkPhysicalDeviceFeatures.read(memory, vk.HEADER)
    return {name for name, present in found.items() if present}


def _matrix_shapes(index: int) -> tuple[tuple[int, int, int], ...]:
    instance = _instance()
    find = ctypes.CFUNCTYPE(c_void_p, c_void_p, ctypes.c_char_p)(("vkGetInstanceProcAddr", instance.library))
    address = find(instance.handle, b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
    if not address:
        return ()
    call = ctypes.CFUNCTYPE(ctypes.c_int32, c_void_p, c_void_p, c_void_p)(address)
    half, single = vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR
    wanted = {"AType": half, "BType": half, "CType": single, "ResultType": single}
    wanted |= {"saturatingAccumulation": 0, "scope": vk.VK_SCOPE_SUBGROUP_KHR}
    return tuple(
        (entry["MSize"], entry["NSize"], entry["KSize"])
        for entry in _list(vk.VkCooperativeMatrixPropertiesKHR, call, instance.device(index))
        if wanted.items() <= entry.items()
    )
