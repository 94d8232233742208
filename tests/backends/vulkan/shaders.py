"""Hand-written shaders, and a device to launch them on. For a child with `tools.environment`."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import tvm

from tvm_stack.backends.vulkan.module import Shader, argument_bytes, serialize

_TYPES = {"buffer": "Ints", "int32": "int", "uint32": "uint", "float32": "float"}
GRID = ("blockIdx.x", "blockIdx.y", "blockIdx.z")


def shader(name, body, writes=(), block=(1, 1, 1), options=None, **parameters):
    """The body has each parameter as `p.NAME`, and its place in the grid as `block`."""
    kinds = tuple(parameters.values())
    fields = " ".join(f"{_TYPES[kind]} {field};" for field, kind in parameters.items())
    if argument_bytes(kinds) > 112:
        layout = f"""layout(buffer_reference, std430) readonly buffer Arguments {{ {fields} }};
            layout(push_constant, std430) uniform Push {{ uvec4 first_block; Arguments p; }} push;
            #define p push.p"""
    else:
        layout = f"""layout(push_constant, std430) uniform Push {{ uvec4 first_block; {fields} }} push;
            #define p push"""
    source = f"""#version 460
        #extension GL_EXT_buffer_reference : require
        #extension GL_KHR_shader_subgroup_basic : require
        layout(local_size_x = {block[0]}, local_size_y = {block[1]}, local_size_z = {block[2]}) in;
        layout(buffer_reference, std430, buffer_reference_align = 4) buffer Ints {{ int at[]; }};
        {layout}
        void main() {{ ivec3 block = ivec3(push.first_block.xyz + gl_WorkGroupID); {body} }}
    """
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "shader.spv")
        command = ["glslang", "--quiet", "--target-env", "vulkan1.3", "--stdin", "-S", "comp", "-o", path]
        subprocess.run(command, input=source, text=True, check=True)
        spirv = path.read_bytes()
    places = frozenset(list(parameters).index(field) for field in writes)
    return Shader(name, spirv, kinds + GRID, places, block, **options or {})


def launcher(shader):
    """Takes tensors and numbers, as TVM's host code would pass them."""
    module = tvm.get_global_func("ffi.Module.load_from_bytes.vulkan")(serialize([shader]))
    function = module[shader.name]

    def launch(*values, grid=(1, 1, 1)):
        tensors = [value for value in values if isinstance(value, tvm.runtime.Tensor)]
        device = tensors[0].device
        tvm.get_global_func("__tvm_set_device")(device.dlpack_device_type(), device.index)
        function(*(ctypes.c_void_p(v.data_ptr()) if hasattr(v, "data_ptr") else v for v in values), *grid)

    return launch


def add(**options):
    """target = source + amount, an element a block."""
    body = "p.target.at[block.x] = p.source.at[block.x] + p.amount;"
    kinds = {"source": "buffer", "amount": "int32", "target": "buffer"}
    launch = launcher(shader("add", body, ["target"], options=options, **kinds))
    return lambda source, amount, target: launch(source, amount, target, grid=(source.shape[0], 1, 1))


def tensor(values, index=0):
    return tvm.runtime.tensor(np.asarray(values, np.int32), tvm.vulkan(index))
