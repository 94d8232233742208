"""One device function as a whole shader. `vulkan_module` gives the calling convention."""

import math
from dataclasses import dataclass

import tvm
from tvm import tirx

from tvm_stack.artifact.profiles import VulkanProfile
from tvm_stack.backends.vulkan.glsl.expressions import Expressions, type_of
from tvm_stack.backends.vulkan.glsl.header import header
from tvm_stack.backends.vulkan.glsl.memory import Global
from tvm_stack.backends.vulkan.glsl.source import Source, Unsupported
from tvm_stack.backends.vulkan.glsl.statements import Statements
from tvm_stack.backends.vulkan.module import DIRECT_BYTES, Argument, argument_bytes
from tvm_stack.errors import BuildError

_WIDEST_SUBGROUP = 64
_ARGUMENTS: dict[str, Argument] = {  # by GLSL type, and by the axis of an extent
    "uvec2": "buffer",
    "int": "int32",
    "uint": "uint32",
    "float": "float32",
    "blockIdx.x": "blockIdx.x",
    "blockIdx.y": "blockIdx.y",
    "blockIdx.z": "blockIdx.z",
    "threadIdx.x": "ignored",
    "threadIdx.y": "ignored",
    "threadIdx.z": "ignored",
}


@dataclass(frozen=True)
class Kernel:
    name: str
    glsl: str
    arguments: tuple[Argument, ...]
    writes: frozenset[int]  # places in `arguments`
    block: tuple[int, int, int]
    shared_bytes: int
    needs: frozenset[str]  # keys of `header.EXTENSIONS`
    thread_work: int  # about how many operations


def translate(name: str, function: tirx.PrimFunc, profile: VulkanProfile) -> Kernel:
    try:
        kernel = _translate(name, function, profile)
    except Unsupported as error:
        raise BuildError(
            f"The kernel {name} uses {error}, which the Vulkan target lacks. "
            "Build this model with `--target cpu`."
        ) from error
    _check_limits(kernel, profile)
    return kernel


def _translate(name: str, function: tirx.PrimFunc, profile: VulkanProfile) -> Kernel:
    source = Source()
    expressions = Expressions(source)
    fields, buffers = [], {}
    arguments: list[Argument] = []
    for place, param in enumerate(function.params):
        field = source.name(param.name)
        if isinstance(param.ty, tvm.ir.PointerType):
            kind, buffers[place] = "uvec2", Global(source, field)
            expressions.arrays[param] = buffers[place]
        else:
            kind = type_of(param).kind.replace("bool", "int")
            is_flag = type_of(param).kind == "bool"
            expressions.variables[param] = [f"bool(args.{field})" if is_flag else f"args.{field}"]
        fields.append(f"{kind} {field};")
        arguments.append(_ARGUMENTS[kind])
    arguments += [_ARGUMENTS[str(axis)] for axis in function.attrs["tirx.kernel_launch_params"]]
    statements = Statements(source, expressions, profile.matrix_shape)
    statements.write(function.body)

    x, y, z = (statements.extents.get(f"threadIdx.{axis}", 1) for axis in "xyz")
    if not all(isinstance(size, int | tirx.IntImm) for size in (x, y, z)):
        raise Unsupported("a block whose size is not constant")
    block = int(x), int(y), int(z)
    lines = [
        header(source.needs),
        "layout(local_size_x = {}, local_size_y = {}, local_size_z = {}) in;".format(*block),
        *_argument_block(" ".join(fields), argument_bytes(arguments) > DIRECT_BYTES),
        *(line for buffer in buffers.values() for line in buffer.declarations()),
        *(line for array in statements.shared for line in array.declarations()),
        "",
        "void main() {",
        *_indices(statements, block, "subgroups" in source.needs),
        *source.lines,
        "}",
        "",
    ]
    return Kernel(
        name,
        "\n".join(lines),
        tuple(arguments),
        frozenset(place for place, buffer in buffers.items() if buffer.written),
        block,
        sum(array.bytes for array in statements.shared),
        frozenset(source.needs),
        source.work,
    )


def _argument_block(fields: str, indirect: bool) -> list[str]:
    push = "layout(push_constant, std430) uniform Push {{ uvec4 first_block; {} }} push;"
    if not indirect:
        return [push.format(fields), "#define args push"]
    return [
        f"layout(buffer_reference, std430, buffer_reference_align = 16) readonly buffer More {{ {fields} }};",
        push.format("More more;"),
        "#define args push.more",
    ]


def _indices(statements: Statements, block: tuple[int, int, int], by_subgroups: bool) -> list[str]:
    spaces = {"blockIdx": "(push.first_block.xyz + gl_WorkGroupID)", "threadIdx": "gl_LocalInvocationID"}
    values = {axis: spaces[axis[:-2]] + axis[-2:] for axis in statements.extents}
    if by_subgroups:
        # Vulkan does not promise that adjacent invocations share a subgroup. The `min` only shows the range.
        values["threadIdx.x"] = (
            f"min(gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID, {block[0] - 1}u)"
        )
    return [f"  int {axis.replace('.', '_')} = int({value});" for axis, value in values.items()]


def _check_limits(kernel: Kernel, profile: VulkanProfile) -> None:
    threads = math.prod(kernel.block)
    for needed, key, allowed in (
        (threads, "max_threads_per_block", profile.max_threads_per_block),
        (kernel.shared_bytes, "shared_memory_bytes", profile.shared_memory_bytes),
    ):
        if needed > allowed:
            raise BuildError(
                f"The profile {profile.name} has a `{key}` of {allowed}, and the kernel {kernel.name} "
                f"needs {needed}. Raise it if the device has more."
            )
    widest = profile.subgroup_size if profile.matrix_unit != "none" else _WIDEST_SUBGROUP
    if "subgroups" in kernel.needs and threads % widest:
        raise BuildError(
            f"The kernel {kernel.name} has blocks of {threads} threads, and needs whole subgroups, which may "
            f"be {widest} wide. Raise `threads` in {profile.schedule} and `max_threads_per_block` in the "
            f"profile {profile.name} to that, or set `subgroup_size = 1`."
        )
