"""The kernels of tensor models on every target, called on NumPy arrays."""

import functools

import tvm

from tests.conformance import generate, guarded
from tests.kernels import harness
from tvm_stack.formats import ArrayType
from tvm_stack.kernels.dense_templates import dense_templates


@functools.cache
def kernel(target, template, spec):
    backend = (harness if target.startswith("cpu") else generate).backend(target)
    function = getattr(dense_templates(backend.templates), template)(spec)
    if not target.startswith("cpu"):
        return generate.machine(target).build(backend, function)
    return harness.compiled(target, function)


def call(target, template, spec, inputs, shape):
    built, arguments = kernel(target, template, spec), [*inputs, ArrayType(shape, "float32")]
    if target.startswith("cpu"):
        return guarded.call(tvm.cpu(), built, arguments)
    return generate.machine(target).run(generate.PROFILES[target], built, arguments, True)
