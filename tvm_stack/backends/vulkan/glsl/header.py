"""What comes before a shader's own declarations."""

import re
from collections.abc import Collection
from pathlib import Path

_ALWAYS = """#version 460
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_spirv_intrinsics : require
#extension GL_KHR_memory_scope_semantics : require"""
EXTENSIONS = {
    "subgroups": "#extension GL_KHR_shader_subgroup_shuffle : require",
    "matrices": """#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
// RoundingModeRTE
spirv_execution_mode(extensions = ["SPV_KHR_float_controls"], capabilities = [4467], 4462, 16);
#define CONVERSION_ROUNDS_TO_EVEN""",
    # It goes by number, since GL_EXT_integer_dot_product is newer than most builds of glslang.
    "dot": """// OpSDot, on words of four bytes
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int packed_dot(uint first, uint second, spirv_literal int packing);""",
}
_FLOAT_CONTROLS = """// SignedZeroInfNanPreserve: without it, a driver may assume that every value is finite.
spirv_execution_mode(extensions = ["SPV_KHR_float_controls"], capabilities = [4466], 4461, 32);"""
_LIBRARY = Path(__file__).with_name("library.glsl").read_text(encoding="utf-8")
_LONGS = Path(__file__).with_name("longs.glsl").read_text(encoding="utf-8")


def header(needs: Collection[str]) -> str:
    """`needs` has keys of EXTENSIONS, and "longs" for the functions on pairs of words."""
    extensions = [text for name, text in EXTENSIONS.items() if name in needs]
    longs = [_LONGS] if "longs" in needs else []
    return "\n".join([_ALWAYS, *extensions, _FLOAT_CONTROLS, "", _LIBRARY, *longs])


def preserving_f16(spirv: bytes) -> bytes:
    """Repeats SignedZeroInfNanPreserve for 16 bits, as glslang keeps only one width of each mode."""
    mode = re.search(rb"(?s)(\x10\0\x04\0.{4}\x6d\x11\0\0)\x20\0\0\0", spirv)  # OpExecutionMode _ 4461 32
    assert mode and mode.start() % 4 == 0
    return spirv[: mode.end()] + mode[1] + (16).to_bytes(4, "little") + spirv[mode.end() :]
