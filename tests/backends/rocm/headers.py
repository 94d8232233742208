"""Compares our view of HIP with AMD's headers: `python -m tests.backends.rocm.headers INCLUDE_FOLDER...`.

The stand-in for HIP cannot do this, since it was written from the same reading of them.
"""

import ctypes
import subprocess
import sys

from tvm_stack.backends.link import find_compiler
from tvm_stack.backends.native import SOURCES
from tvm_stack.runtime import stream_queue
from tvm_stack.runtime.rocm import api as rocm_api

# Two types agree if a call passes them alike: integers by size, and pointers by what they point to. Only a
# struct may hide behind `void*`, and an enumeration behind `int`.
_PRELUDE = """
#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>
#include <cstdint>
#include <type_traits>
#include "hip.h"

template <typename Ours, typename Theirs>
constexpr bool agree() {
  using namespace std;
  if constexpr (is_pointer_v<Ours> && is_pointer_v<Theirs>) {
    using To = remove_cv_t<remove_pointer_t<Ours>>;
    using TheirTo = remove_cv_t<remove_pointer_t<Theirs>>;
    if constexpr (is_void_v<To> || is_void_v<TheirTo>) {
      return is_void_v<To> && (is_void_v<TheirTo> || is_class_v<TheirTo>);
    } else {
      return agree<To, TheirTo>();
    }
  } else if constexpr (is_enum_v<Theirs>) {
    return is_same_v<Ours, int> && sizeof(Theirs) == sizeof(int);
  } else {
    return is_integral_v<Ours> && is_integral_v<Theirs> && sizeof(Ours) == sizeof(Theirs) &&
           is_signed_v<Ours> == is_signed_v<Theirs>;
  }
}

template <typename R, typename... A, typename TheirR, typename... TheirA>
constexpr bool same_call(R (*)(A...), TheirR (*)(TheirA...)) {
  return agree<R, TheirR>() && (agree<A, TheirA>() && ...);
}

namespace ours = tvmstack::hip;
using Theirs = hipDeviceProp_tR0600;
#define CALL(name, ...) static_assert(same_call(ours::Pointer<__VA_ARGS__>(), &name), #name);
#define CONSTANT(name, value, theirs) static_assert(value == theirs, #theirs);
#define FIELD(name, offset, size) \\
  static_assert(offsetof(Theirs, name) == offset && sizeof(Theirs::name) == size, #name);
#define OWN_FIELD(name) FIELD(name, offsetof(ours::Properties, name), sizeof(ours::Properties::name))

TVMSTACK_HIP_FUNCTIONS(CALL)
TVMSTACK_HIP_CONSTANTS(CONSTANT)
static_assert(sizeof(ours::Properties) == sizeof(Theirs));
OWN_FIELD(name) OWN_FIELD(totalGlobalMem) OWN_FIELD(sharedMemPerBlock) OWN_FIELD(regsPerBlock)
OWN_FIELD(warpSize) OWN_FIELD(maxThreadsPerBlock) OWN_FIELD(multiProcessorCount) OWN_FIELD(gcnArchName)
static_assert(HIP_VERSION / 10000000 == HIP_VERSION_MAJOR && HIP_VERSION / 100000 % 100 == HIP_VERSION_MINOR);
"""
_CONSTANTS = {
    "hipErrorNoDevice": rocm_api.NO_DEVICE,
    "hipStreamNonBlocking": stream_queue._NON_BLOCKING,
    "hipEventDisableTiming": stream_queue._NO_TIMING,
    "hipMemcpyHostToDevice": stream_queue._TO_DEVICE,
    "hipMemcpyDeviceToHost": stream_queue._TO_HOST,
    "hipStreamCaptureModeThreadLocal": stream_queue._THREAD_LOCAL,
    "hipHostMallocDefault": 0,
}
_C_TYPES = {
    ctypes.c_char: "char",
    ctypes.c_int: "int",
    ctypes.c_uint: "unsigned",
    ctypes.c_uint64: "uint64_t",
    ctypes.c_void_p: "void*",
}


def _c_type(kind):
    return _C_TYPES.get(kind) or f"{_c_type(kind._type_)}*"


def assertions():
    """For the C++ runtime, and then for Python."""
    lines = [_PRELUDE, f"static_assert(sizeof(Theirs) == {ctypes.sizeof(rocm_api.Properties)});"]
    for name, types in rocm_api.SIGNATURES.items():
        result = "const char*" if name == "hipGetErrorString" else "int"
        lines.append(f"CALL({name}, {result}({', '.join(map(_c_type, types))}))")
    lines += [f"CONSTANT(, {value}, {name})" for name, value in _CONSTANTS.items()]
    for name, _ in rocm_api.Properties._fields_:
        if not name.startswith("_"):
            field = getattr(rocm_api.Properties, name)
            lines.append(f"FIELD({name}, {field.offset}, {field.size})")
    return "\n".join(lines)


def check(folders):
    """Returns the compiler's exit status, having let it print each disagreement."""
    includes = [f"-I{SOURCES / 'rocm'}", *(f"-isystem{folder}" for folder in folders)]
    command = [find_compiler(), "-std=c++17", "-fsyntax-only", *includes, "-x", "c++", "-"]
    return subprocess.run(command, input=assertions(), text=True, check=False).returncode


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if check(sys.argv[1:]):
        sys.exit("Our declarations and these headers disagree.")
    print("Every call, constant and field agrees with these headers.")
