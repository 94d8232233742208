"""Shaders as TVM's device module, and the runtime that launches them. Neither needs a Vulkan device.

The calling convention. A shader's entry point is `main`, and it has no descriptors, only this:

    layout(push_constant, std430) uniform Push {
        uvec4 first_block;  // blockIdx is first_block.xyz + gl_WorkGroupID
        ...                 // from byte 16, the buffers and scalars in their order
    };

- A buffer is its device address, a `uvec2` or a `buffer_reference`, aligned to 8 among the arguments.
  A tensor of its own starts at a multiple of 256 bytes from a block of the driver's.
- A scalar takes 4 bytes. The host's integers, int64 too, are checked to fit.
- If those take more than `DIRECT_BYTES`, byte 16 holds instead the address of a std430 block with them,
  laid out alike from its byte 0 and aligned to 16. `Shader.indirect` tells which.
- A grid past maxComputeWorkGroupCount, or too long for one submission, runs as several dispatches with
  different `first_block`. So a shader must always add that, and never read gl_NumWorkGroups or
  gl_GlobalInvocationID.
"""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tvm

from tvm_stack.backends.native import SOURCES, compile_runtime
from tvm_stack.backends.vulkan.headers import require_headers
from tvm_stack.errors import BuildError
from tvm_stack.runtime.vulkan import driver as vulkan

DIRECT_BYTES = 112  # the 128 that every device can push, less `first_block`
_MOST_BYTES = 1024  # kMostArgumentBytes in encoder.h

# What TVM's host code passes: the parameters, then the launch's extents. Those of threadIdx are `ignored`.
Argument = Literal[
    "buffer", "int32", "uint32", "float32", "blockIdx.x", "blockIdx.y", "blockIdx.z", "ignored"
]
_SIZES = {"buffer": 8, "int32": 4, "uint32": 4, "float32": 4}
_LETTERS = {"buffer": "r", "int32": "i", "uint32": "u", "float32": "f", "ignored": "-"}
_LETTERS |= {f"blockIdx.{axis}": axis for axis in "xyz"}


def argument_bytes(arguments: Iterable[Argument]) -> int:
    end = 0
    for size in filter(None, map(_SIZES.get, arguments)):
        end += -end % size + size
    return end


@dataclass(frozen=True)
class Shader:
    name: str
    spirv: bytes
    arguments: tuple[Argument, ...]
    writes: frozenset[int]  # places in `arguments`. Barriers follow from it, so it must miss none.
    block: tuple[int, int, int]  # as the SPIR-V declares it
    subgroup_size: int | None = None  # the size to pin, if any
    full_subgroups: bool = False  # block[0] must be a multiple of a size that the device can be held to
    thread_work: int = 4096  # about how many operations a thread does; it bounds a submission

    @property
    def indirect(self) -> bool:
        return argument_bytes(self.arguments) > DIRECT_BYTES


def device_module(shaders: Sequence[Shader]) -> tvm.runtime.Module:
    """What `target.build.vulkan` returns."""
    vulkan.load_runtime(runtime_library())  # this machine's, whichever the library is for
    return tvm.get_global_func("ffi.Module.load_from_bytes.vulkan")(serialize(shaders))


def serialize(shaders: Sequence[Shader]) -> bytes:
    """The bytes that `Module` in module.h reads."""
    parts = [struct.pack("<I", vulkan.INTERFACE)]
    for shader in shaders:
        if (size := argument_bytes(shader.arguments)) > _MOST_BYTES:
            raise BuildError(
                f"The kernel {shader.name} has {size} bytes of arguments, and Vulkan's runtime takes "
                f"{_MOST_BYTES}. Build this model for another target."
            )
        assert all(shader.arguments[place] == "buffer" for place in shader.writes)
        letters = ("w" if i in shader.writes else _LETTERS[kind] for i, kind in enumerate(shader.arguments))
        for field in (shader.name.encode(), "".join(letters).encode(), shader.spirv):
            parts += [struct.pack("<I", len(field)), field]
        work = min(max(shader.thread_work, 1), 2**32 - 1)
        parts.append(
            struct.pack("<6I", *shader.block, shader.subgroup_size or 0, shader.full_subgroups, work)
        )
    return b"".join(parts)


def runtime_library(machine: str = "") -> Path:
    """The runtime is compiled at the first call, which takes seconds, and is then cached."""
    return compile_runtime(SOURCES / "vulkan", require_headers(machine), machine)
