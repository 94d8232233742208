"""A GPU schedule for any op that we do not own, from dlight's rules."""

import math

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.s_tir import dlight

from tvm_stack.errors import BuildError
from tvm_stack.kernels.gpu.schedule import GpuProfile
from tvm_stack.kernels.gpu.trigonometry import expand_trigonometry, has_trigonometry

# dlight's Matmul is left out: the matmuls that remain are small, and its tensor-core path is slow to import.
_REDUCTIONS = (dlight.gpu.Reduction(), dlight.gpu.GeneralReduction())


def default_schedule(profile: GpuProfile, target: tvm.target.Target) -> tvm.transform.Pass:
    def schedule(name: str, function: tirx.PrimFunc) -> s_tir.Schedule:
        # A reduction across threads must be a single statement, and our sine is many.
        for rule in () if has_trigonometry(function) else _REDUCTIONS:
            try:
                found = rule.apply(function, target, False)
            except (s_tir.ScheduleError, AssertionError):
                continue  # how these rules decline some patterns
            if found is not None and _threads(found.mod["main"]) <= profile.max_threads_per_block:
                return found
        found = dlight.gpu.Fallback().apply(function, target, False)
        if found is None:
            raise BuildError(
                f"The op {name} is not a loop nest that can be spread over a GPU's threads. "
                "Build this model with `--target cpu`."
            )
        return found

    @tvm.transform.module_pass(opt_level=0, name="DefaultSchedule")
    def apply(mod: tvm.IRModule, _: object) -> tvm.IRModule:
        mod = mod.clone()
        for variable, function in mod.functions_items():
            if isinstance(function, tirx.PrimFunc) and not function.attrs.get("tirx.is_scheduled", False):
                scheduled = expand_trigonometry(schedule(variable.name_hint, function).mod["main"])
                mod[variable] = scheduled.with_attr("tirx.is_scheduled", True)
        return mod

    return apply


def _threads(function: tirx.PrimFunc) -> float:
    """The size of its blocks, which the reduction rules choose without reading the target's limit."""
    extents: dict[str, float] = {}

    def visit(loop: tirx.For) -> None:
        if loop.thread_binding is not None and (axis := loop.thread_binding.thread_tag).startswith("thread"):
            extent = int(loop.extent) if isinstance(loop.extent, tirx.IntImm) else math.inf
            extents[axis] = max(extents.get(axis, 1), extent)

    tvm_ffi.structural_walk(function.body, (tirx.For, visit))
    return math.prod(extents.values())
