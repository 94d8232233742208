"""Every target behind one interface: single kernels, called on NumPy arrays.

A site is the module that finds the kernels and runs them: `local` as a rule, `survey` while the GPU kit is
built, and `prebuilt` within it. The kit has no compiler, so tests import neither that nor the emulator.
"""

import importlib
import os
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

from benchmarks.gpu_kit.contents import SITE_VARIABLE
from tests.conformance.rotation import every_case
from tvm_stack.measure.compare import as_stored
from tvm_stack.ops import COUNTERS

site = importlib.import_module(os.environ.get(SITE_VARIABLE, "tests.conformance.local"))
PROFILES = site.PROFILES


@dataclass(frozen=True)
class Gpu:
    profile: str

    @property
    def name(self):
        return self.profile if "-" in self.profile else f"cuda-{self.profile}"

    @property
    def quantizes_activations(self):
        return self.has("int8 dot")

    def has(self, trait):
        return trait in site.ask(self.profile, "traits", None)

    def call(self, template, spec, *inputs, twice=True, **given):
        """Returns the last parameter. Those after the inputs are given by name, or are 0 or unwritten.

        If it runs `twice`, on the emulator in opposite orders of threads, the results must be equal.
        """
        arguments = [as_stored(x) if isinstance(x, np.ndarray) else x for x in inputs]
        for param in site.params(self.profile, template, spec)[len(inputs) :]:
            if param.shape is None:
                arguments.append(int(given.pop(param.name, 0)))
            elif param.name in given:
                arguments.append(given.pop(param.name))
            elif param.name == COUNTERS:
                arguments.append(np.zeros(param.shape, param.dtype))
            else:
                arguments.append(param.array_type(len(inputs[0])))
        if given:
            raise TypeError(f"The kernel has no parameter {', '.join(given)}.")
        result = site.run(self.profile, template, spec, arguments, twice)
        return result.view(ml_dtypes.bfloat16) if result.dtype == np.uint16 else result

    def input_dtype(self, matrix):
        return site.ask(self.profile, "input_dtype", matrix)

    def rounds_attention(self, op):
        """Whether it goes through a matrix unit."""
        return site.ask(self.profile, "rounds_attention", op)

    def pack(self, matrix, stored):
        return [self.call("pack", matrix, *stored)] if self.packs(matrix) else stored

    def gemv_tokens(self, op):
        """The most tokens that a GEMV takes."""
        return site.ask(self.profile, "gemv_tokens", op)

    def packs(self, matrix):
        return site.ask(self.profile, "packs", matrix)

    def keep(self, rows, first_row=0):
        return site.keep(self.profile, rows, first_row)


def _on(targets):
    return pytest.mark.parametrize("target", targets, ids=lambda target: target.name)


def _with(*traits):
    return [gpu for gpu in map(Gpu, PROFILES) if all(map(gpu.has, traits))]


CPUS = site.CPUS
on_cpus = _on(CPUS)
on_gpus = _on(_with("every test"))
on_matrix_units = _on(_with("matrix unit"))
on_each_gpu_kind = _on(
    _with("every test")
    if every_case()
    else list({gpu.name.partition("-")[0]: gpu for gpu in _with("every test")}.values())
)
on_warpgroups = _on(_with("warpgroups"))
on_int8_gpus = _on(_with("int8 dot"))
on_wide_gpus = _on(_with("every test", "64-bit offsets"))
_SPARSE_CPUS = [cpu for cpu in CPUS if "neon" not in cpu.name]  # qemu's driver would copy the whole tensor
on_wide_targets = _on([*_SPARSE_CPUS, *_with("every test", "64-bit offsets")])
on_gpu_profiles = _on(_with())
on_all_targets = _on([*CPUS, *_with("every test")])
on_all_profiles = _on([*CPUS, *_with()])  # with a GPU so small that the tiles shrink

# For kernels that take no integer dot product. There cuda-dot is cuda-small: the same code and limits.
FLOAT_PROFILES = [profile for profile in PROFILES if profile != "dot"]
on_float_gpus = _on(list(map(Gpu, FLOAT_PROFILES)))
on_float_profiles = _on([*CPUS, *map(Gpu, FLOAT_PROFILES)])
# vulkan-subgroup's are vulkan-dot's shaders too. Lavapipe runs them 16 wide, at three times the cost.
_DISTINCT = [g for g in map(Gpu, FLOAT_PROFILES) if g.profile != "vulkan-subgroup" or g.has("every test")]
on_distinct_float_profiles = _on([*CPUS, *_DISTINCT])
on_distinct_float_gpus = _on(_DISTINCT)
