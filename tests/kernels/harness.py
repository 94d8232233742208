"""Compile single kernels for a CPU profile and call them on NumPy arrays."""

import functools

import tvm

from tests.backends.cpu import foreign
from tests.conformance import guarded
from tests.conformance.specs import make_kernel
from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.backends.cpu.backend import CpuBackend
from tvm_stack.compiler.functions import signature
from tvm_stack.measure.device import Kernel
from tvm_stack.support.host import cpu_flags

# Every variant that this processor can execute; the portable one always can.
VARIANTS = [profile.name for profile in resolve_target("cpu") if set(profile.requires) <= cpu_flags()]
FOREIGN = foreign.lacked()  # emulated, or with an instruction replaced


@functools.cache
def backend(variant):
    return CpuBackend(*resolve_target(variant))


def compiled(variant, function):
    if variant in FOREIGN:
        return foreign.compiled(variant, backend(variant), function)
    return foreign.module(backend(variant), function)["kernel"]  # in memory, which saves linking each one


@functools.cache
def kernel(variant, template, spec):
    function = make_kernel(backend(variant).templates, template, spec)
    return Kernel(signature(function), compiled(variant, function))


def run(kernel, *inputs):
    """Returns the output, which is its last parameter."""
    return guarded.call(tvm.cpu(), kernel.function, [*inputs, kernel.params[-1].array_type(len(inputs[0]))])


def call(variant, template, spec, *inputs):
    return run(kernel(variant, template, spec), *inputs)
