"""The kernels of tensor models on every target, called on NumPy arrays."""

import functools

import tvm

from tests.conformance import generate, guarded
from tests.kernels import harness
from tvm_stack.formats import ArrayType


@functools.cache
def kernel(target, spec):
    backend = (harness if target.startswith("cpu") else generate).backend(target)
    function = backend.templates.kernel(spec)
    if not target.startswith("cpu"):
        return generate.machine(target).build(backend, function)
    return harness.compiled(target, function)


def call(target, spec, inputs, shape):
    built, arguments = kernel(target, spec), [*inputs, ArrayType(shape, "float32")]
    if target.startswith("cpu"):
        return guarded.call(tvm.cpu(), built, arguments)
    return generate.machine(target).run(generate.PROFILES[target], built, arguments, True)
