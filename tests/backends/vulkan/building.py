"""Building for Vulkan in the tests' own process. Every shader must pass spirv-val and fit its profile."""

import functools
import os
import re
import subprocess
from contextlib import contextmanager
from unittest import mock

from tests.backends.vulkan import resident_glslang, tools
from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.backends.vulkan.backend import VulkanBackend
from tvm_stack.backends.vulkan.glslang import Glslang

# The features, or the core version, that allow each capability: the specification's appendix on SPIR-V.
_ALLOWED_BY = {
    "Shader": None,
    "PhysicalStorageBufferAddresses": "bufferDeviceAddress",
    "StorageBuffer8BitAccess": "storageBuffer8BitAccess",
    "StorageBuffer16BitAccess": "storageBuffer16BitAccess",
    "SignedZeroInfNanPreserve": None,  # these two go by the width in their execution modes
    "RoundingModeRTE": None,
    "GroupNonUniform": "computeFullSubgroups",  # any device has it, but our thread index needs full ones
    "GroupNonUniformShuffle": "subgroupShuffle",
    "DotProduct": "shaderIntegerDotProduct",
    "DotProductInput4x8BitPacked": "shaderIntegerDotProduct",
    "Float16": "shaderFloat16",
    "VulkanMemoryModel": "vulkanMemoryModel",
    "CooperativeMatrixKHR": "cooperativeMatrix",
}


Glslang._compile = resident_glslang.compile_shader
_compile = Glslang.compile


def profile(name):
    (found,) = resolve_target(name)
    return found


@contextmanager
def with_tools(unrolled=False):
    """Unless `unrolled`, shaders ask the driver to keep their loops, which changes no result.

    Lavapipe makes a branch for each lane of each load, and takes up to 20 s to compile an unrolled tile.
    """
    hint = "[[unroll]]" if unrolled else "[[dont_unroll]]"

    def compile_with_hint(self, sources):
        return _compile(self, {name: text.replace("[[unroll]]", hint) for name, text in sources.items()})

    with (
        mock.patch.dict(os.environ, tools.build_variables()),
        mock.patch.object(Glslang, "compile", compile_with_hint),
    ):
        yield


@functools.cache
def backend(profile):
    with with_tools():
        return VulkanBackend(profile)


def disassembly(path):
    command = [tools.PREFIX / "bin/spirv-dis", "--raw-id", "--no-indent", path]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def features(text):
    modes = re.findall(r"OpExecutionMode %\d+ (\w+) (\d+)\n", text)
    capabilities = {_ALLOWED_BY[name] for name in re.findall(r"OpCapability (\w+)", text)}
    return capabilities - {None} | {f"shader{mode}Float{bits}" for mode, bits in modes}


def threads(text):
    x, y, z = map(int, re.search(r"LocalSize (\d+) (\d+) (\d+)", text).groups())
    return x * y * z


def shared_bytes(text):
    """With each array at a multiple of 16 bytes."""
    defined = {name: rest.split() for name, rest in re.findall(r"(?m)^(%\d+) = (.*)", text)}

    def size(name):
        op, *operands = defined[name]
        if op in ("OpTypeInt", "OpTypeFloat"):
            return int(operands[0]) // 8
        if op == "OpTypePointer":
            return size(operands[1])
        return size(operands[0]) * int(defined[operands[1]][2] if op == "OpTypeArray" else operands[1])

    return sum(-(-size(kind) // 16) * 16 for kind in re.findall(r"OpVariable (%\d+) Workgroup", text))


def check_shaders(dump, requires):
    """Returns the disassembly of each shader in a library's dump."""
    found = {}
    for path in sorted(dump.glob("shaders/*.spv")):
        command = [tools.PREFIX / "bin/spirv-val", "--target-env", "vulkan1.2", path]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert (done.returncode, done.stderr) == (0, ""), path
        found[path.stem] = text = disassembly(path)
        assert features(text) <= set(requires.features), path
        assert threads(text) <= requires.threads and shared_bytes(text) <= requires.shared_bytes, path
    assert found
    return found
