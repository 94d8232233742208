"""What a Vulkan profile's shaders need of a device. This imports no TVM."""

import platform

from tvm_stack.artifact.manifest import Requirements
from tvm_stack.artifact.profiles import VulkanProfile, machine_of

_ALWAYS = (
    "bufferDeviceAddress",
    "storageBuffer8BitAccess",
    "storageBuffer16BitAccess",
    "shaderSignedZeroInfNanPreserveFloat32",
)
_SUBGROUPS = ("subgroupShuffle", "computeFullSubgroups")
_MATRICES = (
    "cooperativeMatrix",
    "shaderFloat16",
    "vulkanMemoryModel",
    "subgroupSizeControl",
    "shaderRoundingModeRTEFloat16",
    "shaderSignedZeroInfNanPreserveFloat16",
)


def requirements(profile: VulkanProfile) -> Requirements:
    subgroups, matrices = profile.subgroup_size > 1, profile.matrix_unit == "cooperative"
    return Requirements(
        "vulkan",
        platform.system(),
        machine_of(profile),
        features=(
            *_ALWAYS,
            *(_SUBGROUPS if subgroups else ()),
            *(("shaderIntegerDotProduct",) if profile.int8_dot or matrices else ()),  # or a variant's GEMV
            *(_MATRICES if matrices else ()),
        ),
        subgroup_size=profile.subgroup_size,
        matrix_shape=profile.matrix_shape if matrices else (),
        threads=profile.max_threads_per_block,
        shared_bytes=profile.shared_memory_bytes,
    )
