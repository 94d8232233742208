"""Every target behind one interface: single kernels, called on NumPy arrays."""

import functools
import mmap
import tempfile
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tvm
from msgspec.structs import replace

from tests.emulator import device
from tests.emulator.process import emulate, scratch
from tests.gpu import harness as gpu
from tests.kernels import harness as cpu
from tvm_stack.backends.cuda import CudaBackend
from tvm_stack.kernels.builder import DETERMINISTIC, SCRATCH
from tvm_stack.kernels.gpu import tensor_attention


@dataclass(frozen=True)
class Cpu:
    name: str
    quantizes_activations = True

    def call(self, template, spec, *inputs):
        return cpu.call(self.name, template, spec, *inputs)

    def input_dtype(self, matrix):
        return "float32"

    def rounds_attention(self, op):
        return False

    def pack(self, matrix, stored):
        """The arrays of a matrix in the target's own layout."""
        return [self.call("pack", matrix, *stored)]

    def keep(self, rows, first_row=0):
        """A tensor that kernels may write, and that ends with these rows. Those before take no memory."""
        memory = mmap.mmap(-1, (first_row + len(rows)) * rows[0].nbytes, mmap.MAP_PRIVATE)
        array = np.frombuffer(memory, rows.dtype).reshape(-1, *rows.shape[1:])
        array[first_row:] = rows
        return tvm.runtime.from_dlpack(array)


@dataclass(frozen=True)
class Cuda:
    profile: str
    quantizes_activations = False

    @property
    def name(self):
        return f"cuda-{self.profile}"

    def call(self, template, spec, *inputs, deterministic=False):
        library, params = _cuda_kernel(self.profile, template, spec)
        arrays = [x.view(np.uint16) if getattr(x, "dtype", None) == "bfloat16" else x for x in inputs]
        arrays += [int(deterministic)] * (DETERMINISTIC in params)
        scratch = [(tuple(map(int, params[SCRATCH].shape)), "float32")] if SCRATCH in params else []
        out = list(params.values())[-1]
        outputs = [*scratch, ((len(inputs[0]), int(out.shape[1])), str(out.dtype))]
        result = self._emulate(device.run_kernel, library, "kernel", arrays, outputs)
        return result.view(ml_dtypes.bfloat16) if result.dtype == np.uint16 else result

    def input_dtype(self, matrix):
        return _cuda_backend(self.profile).templates.input_dtype(matrix)

    def rounds_attention(self, op):
        """Whether it goes through a matrix unit."""
        return tensor_attention.fit(_cuda_backend(self.profile).templates.gpu, op, lone=False) is not None

    def pack(self, matrix, stored):
        return stored

    def keep(self, rows, first_row=0):
        return self._emulate(device.keep, rows, first_row)

    def _emulate(self, function, *arguments):
        return emulate(gpu.EAGER[self.profile], function, *arguments)


@functools.cache
def _cuda_backend(profile):
    return CudaBackend(replace(gpu.EAGER[profile], cubins=()))  # only the PTX runs


@functools.cache
def _cuda_kernel(profile, template, spec):
    backend = _cuda_backend(profile)
    function = getattr(backend.templates, template)(spec)
    library = gpu.export_functions(backend, {"kernel": function}, Path(tempfile.mkdtemp(dir=scratch())))
    return library, {param.name: param for param in function.params}


def _on(targets):
    return pytest.mark.parametrize("target", targets, ids=lambda target: target.name)


CPUS = [Cpu(variant) for variant in cpu.VARIANTS]
on_cpus = _on(CPUS)
on_gpus = _on([Cuda("ordinary")])
on_gpu_profiles = _on(list(map(Cuda, gpu.EAGER)))
on_all_targets = _on([*CPUS, Cuda("ordinary")])
on_all_profiles = _on([*CPUS, *map(Cuda, gpu.EAGER)])  # with a GPU so small that the tiles shrink
