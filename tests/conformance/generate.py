"""What the GPU targets need of the compiler: kernels, and facts about them."""

import functools

from tests.conformance import on_cuda, on_rocm, on_vulkan
from tests.conformance.specs import make_kernel
from tvm_stack.compiler.functions import signature
from tvm_stack.kernels.gpu import attention, cutoffs, logits, matmul, sampling

# A machine is a module that can run one kind of GPU's kernels here. `on_cuda` shows what each has.
_MACHINES = [on_cuda, on_rocm, on_vulkan]
PROFILES = {name: profile for machine in _MACHINES for name, profile in machine.PROFILES.items()}
_STEP_FUNCTIONS = {
    each.__name__: each for each in (sampling.sample, cutoffs.cut, logits.edit, logits.mask, logits.score)
}


def machine(profile):
    return next(each for each in _MACHINES if profile in each.PROFILES)


@functools.cache
def backend(profile):
    return machine(profile).backend(PROFILES[profile])


@functools.cache
def function(profile, template, spec):
    templates = backend(profile).templates
    if template in _STEP_FUNCTIONS:
        return _STEP_FUNCTIONS[template](templates.gpu, *spec)
    return make_kernel(templates, template, spec)


def params(profile, template, spec):
    return signature(function(profile, template, spec))


def answer(profile, question, spec):
    if question == "traits":
        return _traits(profile)
    templates = backend(profile).templates
    if question == "rounds_attention":
        return attention.attender(templates.gpu, spec, lone=False).rounds
    if question == "gemv_tokens":
        return 0 if matmul.is_packed(templates.gpu, spec.matrix) else matmul.gemv_tokens(templates.gpu, spec)
    if question == "packs":
        return matmul.is_packed(templates.gpu, spec)
    return getattr(templates, question)(spec)


def _traits(name):
    profile = PROFILES[name]
    traits = {
        "every test": name in machine(name).COMPLETE,
        "64-bit offsets": machine(name).WIDE_OFFSETS,
        "matrix unit": profile.matrix_unit != "none",
        "bf16 matrices": profile.matrix_unit not in ("none", "cooperative"),
        "warpgroups": profile.matrix_unit == "wgmma",
        "int8 dot": profile.int8_dot,
    }
    return [trait for trait, present in traits.items() if present]
