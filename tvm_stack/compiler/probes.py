"""Adds the kernels that measure a machine's ceilings to a library."""

import tvm
from tvm import tirx

from tvm_stack.artifact.profiles import CpuProfile, Profile
from tvm_stack.backends.base import Backend
from tvm_stack.kernels.probes import cpu_probes


def add_probes(library: tvm.runtime.Module, profile: Profile, backend: Backend) -> None:
    if not isinstance(profile, CpuProfile):
        return
    probes = {name: probe.with_attr("global_symbol", name) for name, probe in cpu_probes(profile).items()}
    library.import_module(tirx.build(tvm.IRModule(probes), backend.target, pipeline=backend.tir_pipeline))
