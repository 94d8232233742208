"""Kernels of the CPU variants that this machine cannot run, as functions that it can."""

import functools

import tvm

from tests.backends.cpu import qemu
from tests.backends.cpu.definitions import without_vnni
from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.backends.cpu.backend import CpuBackend
from tvm_stack.machine import best_cpu_profile, runs_here

# VNNI's intrinsic is the only one of x86 in these two, so they also compile for Arm.
BY_DEFINITION = ["cpu-avx512vnni", "cpu-avxvnni"]
ALL = [*BY_DEFINITION, *qemu.PROCESSORS]


def lacked():

    return [name for name in ALL if not runs_here(*resolve_target(name))]


def module(backend, function):
    """As shipped."""
    function = function.with_attr("global_symbol", "kernel")
    return tvm.tirx.build(function, backend.target, pipeline=backend.tir_pipeline)


def compiled(variant, backend, function):
    if variant in qemu.PROCESSORS:
        return qemu.Kernel(module(backend, function), qemu.PROCESSORS[variant])
    return module(_native(), without_vnni(function))["kernel"]


@functools.cache
def _native():
    return CpuBackend(best_cpu_profile())
