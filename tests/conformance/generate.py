"""What the GPU targets need of the compiler: kernels, and facts about them."""

import functools

from msgspec.structs import replace

from benchmarks.gpu_kit.libraries import signature
from tests.gpu.harness import EAGER as PROFILES
from tvm_stack.backends.cuda import CudaBackend
from tvm_stack.kernels.gpu import sampling, tensor_attention


@functools.cache
def backend(profile):
    return CudaBackend(replace(PROFILES[profile], cubins=()))  # the emulator runs only the PTX


@functools.cache
def function(profile, template, spec):
    templates = backend(profile).templates
    return (
        sampling.sample(templates.gpu, *spec) if template == "sample" else getattr(templates, template)(spec)
    )


def params(profile, template, spec):
    return signature(function(profile, template, spec))


def answer(profile, question, spec):
    templates = backend(profile).templates
    if question == "rounds_attention":
        return tensor_attention.fit(templates.gpu, spec, lone=False) is not None
    return getattr(templates, question)(spec)
