"""What the probe needs of vulkan_core.h, under its names. A test compares all this with the header."""

import ctypes
from ctypes import c_char, c_int32, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any

VK_API_VERSION_1_3 = 1 << 22 | 3 << 12
VK_ERROR_INCOMPATIBLE_DRIVER = -9
VK_ERROR_INITIALIZATION_FAILED = -3
VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU = 1
VK_PHYSICAL_DEVICE_TYPE_CPU = 4
VK_SHADER_STAGE_COMPUTE_BIT = 0x20
VK_SUBGROUP_FEATURE_SHUFFLE_BIT = 0x10
VK_MEMORY_HEAP_DEVICE_LOCAL_BIT = 1
VK_COMPONENT_TYPE_FLOAT16_KHR = 0
VK_COMPONENT_TYPE_FLOAT32_KHR = 1
VK_SCOPE_SUBGROUP_KHR = 3
HEADER = 16  # bytes of sType and pNext, after which a struct ending in 2 has the one that it extends


class Struct:
    """Some fields of a C struct, by their offsets on a 64-bit machine."""

    def __init__(self, size: int, tag: int | None, /, **fields: tuple[int, Any]) -> None:
        self.size, self.tag, self.fields = size, tag, fields  # `tag` is its sType

    def new(self, then: Any = None, **values: Any) -> Any:
        """`then` is the next in its chain, which the caller keeps alive."""
        memory = (c_uint64 * -(-self.size // 8))()
        if self.tag is not None:
            memory[0], memory[1] = self.tag, ctypes.addressof(then) if then else 0
        for name, value in values.items():
            offset, kind = self.fields[name]
            kind.from_buffer(memory, offset).value = value
        return memory

    def read(self, memory: Any, start: int = 0) -> dict[str, Any]:
        found = {name: kind.from_buffer(memory, start + at) for name, (at, kind) in self.fields.items()}
        return {name: field.value if hasattr(field, "value") else field[:] for name, field in found.items()}


VkApplicationInfo = Struct(48, 0, apiVersion=(44, c_uint32))
VkInstanceCreateInfo = Struct(64, 1, pApplicationInfo=(24, c_void_p))
VkExtensionProperties = Struct(260, None, extensionName=(0, c_char * 256))
VkPhysicalDeviceProperties2 = Struct(840, 1000059001)
VkPhysicalDeviceProperties = Struct(
    824,
    None,
    apiVersion=(0, c_uint32),
    driverVersion=(4, c_uint32),
    vendorID=(8, c_uint32),
    deviceID=(12, c_uint32),
    deviceType=(16, c_int32),
    deviceName=(20, c_char * 256),
    limits=(296, c_char * 504),
)
VkPhysicalDeviceDriverProperties = Struct(
    536, 1000196000, driverID=(16, c_int32), driverInfo=(276, c_char * 256)
)
VkPhysicalDeviceLimits = Struct(
    504,
    None,
    maxComputeSharedMemorySize=(216, c_uint32),
    maxComputeWorkGroupInvocations=(232, c_uint32),
    maxComputeWorkGroupSize=(236, c_uint32 * 3),
)
VkPhysicalDeviceVulkan11Properties = Struct(
    112,
    50,
    deviceUUID=(16, c_uint8 * 16),
    subgroupSupportedStages=(68, c_uint32),
    subgroupSupportedOperations=(72, c_uint32),
    maxMemoryAllocationSize=(104, c_uint64),
)
VkPhysicalDeviceVulkan12Properties = Struct(
    736,
    52,
    shaderSignedZeroInfNanPreserveFloat16=(544, c_uint32),
    shaderSignedZeroInfNanPreserveFloat32=(548, c_uint32),
    shaderRoundingModeRTEFloat16=(580, c_uint32),
)
VkPhysicalDeviceVulkan13Properties = Struct(
    216,
    54,
    minSubgroupSize=(16, c_uint32),
    maxSubgroupSize=(20, c_uint32),
    maxComputeWorkgroupSubgroups=(24, c_uint32),
    requiredSubgroupSizeStages=(28, c_uint32),
    maxBufferSize=(208, c_uint64),
)
VkPhysicalDevicePCIBusInfoPropertiesEXT = Struct(
    32,
    1000212000,
    pciDomain=(16, c_uint32),
    pciBus=(20, c_uint32),
    pciDevice=(24, c_uint32),
    pciFunction=(28, c_uint32),
)
VkPhysicalDeviceShaderCoreProperties2AMD = Struct(24, 1000227000, activeComputeUnitCount=(20, c_uint32))
VkPhysicalDeviceFeatures2 = Struct(240, 1000059000)
VkPhysicalDeviceFeatures = Struct(220, None, shaderInt64=(160, c_uint32), shaderInt16=(164, c_uint32))
VkPhysicalDeviceVulkan11Features = Struct(64, 49, storageBuffer16BitAccess=(16, c_uint32))
VkPhysicalDeviceVulkan12Features = Struct(
    208,
    51,
    storageBuffer8BitAccess=(24, c_uint32),
    shaderFloat16=(44, c_uint32),
    shaderInt8=(48, c_uint32),
    scalarBlockLayout=(140, c_uint32),
    shaderSubgroupExtendedTypes=(152, c_uint32),
    bufferDeviceAddress=(168, c_uint32),
    vulkanMemoryModel=(180, c_uint32),
)
VkPhysicalDeviceVulkan13Features = Struct(
    80,
    53,
    subgroupSizeControl=(44, c_uint32),
    computeFullSubgroups=(48, c_uint32),
    shaderIntegerDotProduct=(68, c_uint32),
)
VkPhysicalDeviceCooperativeMatrixFeaturesKHR = Struct(24, 1000506000, cooperativeMatrix=(16, c_uint32))
VkCooperativeMatrixPropertiesKHR = Struct(
    56,
    1000506001,
    MSize=(16, c_uint32),
    NSize=(20, c_uint32),
    KSize=(24, c_uint32),
    AType=(28, c_uint32),
    BType=(32, c_uint32),
    CType=(36, c_uint32),
    ResultType=(40, c_uint32),
    saturatingAccumulation=(44, c_uint32),
    scope=(48, c_uint32),
)
VkPhysicalDeviceMemoryProperties2 = Struct(536, 1000059006)
VkPhysicalDeviceMemoryProperties = Struct(
    520, None, memoryHeapCount=(260, c_uint32), memoryHeaps=(264, c_uint64 * 32)
)
VkMemoryHeap = Struct(16, None, size=(0, c_uint64), flags=(8, c_uint32))
VkPhysicalDeviceMemoryBudgetPropertiesEXT = Struct(
    272, 1000237000, heapBudget=(16, c_uint64 * 16), heapUsage=(144, c_uint64 * 16)
)
