"""glslang's library in place of its program, which spends nine tenths of a run building its symbol tables."""

import ctypes
import functools
import threading
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

from tests.backends.vulkan.tools import PREFIX
from tvm_stack.backends.vulkan.glslang import Glslang

# From glslang_c_shader_types.h.
_GLSL, _COMPUTE, _VULKAN, _VULKAN_1_2, _SPIRV, _SPIRV_1_5 = 1, 5, 1, 1 << 22 | 2 << 12, 1, 1 << 16 | 5 << 8
_NO_PROFILE, _SPIRV_AND_VULKAN_RULES = 1, 1 << 3 | 1 << 4
_lock = threading.Lock()
by_program = Glslang._compile


class _Input(ctypes.Structure):
    _fields_ = (
        ("targets", c_int * 6),
        ("code", c_char_p),
        ("defaults", c_int * 4),
        ("messages", c_int),
        ("resource", c_void_p),
        ("callbacks", c_void_p * 4),
    )


@functools.cache
def library():
    """None where this process's libstdc++ is too old for it."""
    try:
        glslang = ctypes.CDLL(PREFIX / "lib/libglslang.so")
        limits = ctypes.CDLL(PREFIX / "lib/libglslang-default-resource-limits.so").glslang_default_resource
    except OSError:
        return None
    for function in (limits, glslang.glslang_shader_create, glslang.glslang_program_create):
        function.restype = POINTER(c_int)
    glslang.glslang_program_SPIRV_get_size.restype = c_size_t
    glslang.glslang_initialize_process()
    return glslang, ctypes.cast(limits(), c_void_p)


def by_library(source):
    """None if it finds fault with the source."""
    glslang, limits = library()
    targets = _GLSL, _COMPUTE, _VULKAN, _VULKAN_1_2, _SPIRV, _SPIRV_1_5
    given = _Input(targets, source.encode(), (100, _NO_PROFILE, 0, 0), _SPIRV_AND_VULKAN_RULES, limits)
    shader, program = glslang.glslang_shader_create(byref(given)), glslang.glslang_program_create()
    try:
        glslang.glslang_shader_set_preprocessed_code(shader, source.encode())  # parsing does that too
        if not glslang.glslang_shader_parse(shader, byref(given)):
            return None
        glslang.glslang_program_add_shader(program, shader)
        if not glslang.glslang_program_link(program, _SPIRV_AND_VULKAN_RULES):
            return None
        glslang.glslang_program_SPIRV_generate(program, _COMPUTE)
        words = (ctypes.c_uint32 * glslang.glslang_program_SPIRV_get_size(program))()
        glslang.glslang_program_SPIRV_get(program, words)
        return bytes(words)
    finally:
        glslang.glslang_program_delete(program)
        glslang.glslang_shader_delete(shader)


def compile_shader(self, name, source):
    """For `Glslang._compile`. Any other glslang, and any fault, still goes to the program."""
    with _lock:
        spirv = Path(self.path).parent == PREFIX / "bin" and library() and by_library(source)
    return spirv or by_program(self, name, source)
