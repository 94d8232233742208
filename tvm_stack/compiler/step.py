"""What a GPU library has around `layers` and `head`, so that a whole step can stay on the device.

scratch() -> storage, which `layers` and `head` take as one more, last, argument
unpack, unpack_rows and sample: see `kernels/gpu/packet.py` and `kernels/gpu/sampling.py`

The VM's pool would lend a function's storage to others once it returns, and frees it when memory is short.
A recorded step keeps its addresses, so the runtime must own that storage instead.
"""

import tvm
import tvm_ffi
from tvm import relax, tirx

from tvm_stack.artifact.manifest import StepFunctions
from tvm_stack.compiler.calls import operator_name, shape_of
from tvm_stack.compiler.passes.lower import BLOCK_TABLE
from tvm_stack.kernels.gpu import packet, sampling
from tvm_stack.kernels.gpu.schedule import Gpu

_MODEL = ("layers", "head")


def planned_size(value: relax.Expr) -> int:
    """In bytes, if it allocates storage whose size is known at compile time, and otherwise 0."""
    if operator_name(value) != "memory.alloc_storage":
        return 0
    size = value.args[0].values[0]
    return int(size) if isinstance(size, tirx.IntImm) else 0


def bound_values(mod: tvm.IRModule) -> list[relax.Expr]:
    return [b.value for name in _MODEL for block in mod[name].body.blocks for b in block.bindings]


def add_step_functions(planned: tvm.IRModule, gpu: Gpu) -> tuple[tvm.IRModule, StepFunctions]:
    rows, vocab_size = gpu.profile.max_head_rows, shape_of(planned["head"].body)[1]
    tables = sum(param.name.startswith(BLOCK_TABLE) for param in planned["layers"].params)
    builder = relax.BlockBuilder(planned)
    _lift_storage(planned, builder)
    for name, function in (
        ("unpack", packet.unpack(gpu, tables)),
        ("unpack_rows", packet.unpack_rows(gpu)),
        ("sample", sampling.sample(gpu, vocab_size, rows)),
    ):
        builder.add_func(function.with_attr("global_symbol", f"step_{name}"), f"step_{name}")
    mod = builder.get()
    return mod, StepFunctions(tuple(sampling.workspace(gpu, vocab_size, rows).values()), not _allocates(mod))


def _lift_storage(planned: tvm.IRModule, builder: relax.BlockBuilder) -> None:
    storage = [
        relax.VarBinding(relax.Var("storage", v.ty), v) for v in bound_values(planned) if planned_size(v)
    ]
    result = builder.normalize(relax.Tuple([binding.var for binding in storage]))
    body = relax.SeqExpr([relax.BindingBlock(storage)], result)
    function = relax.Function([], body, result.ty, is_pure=False).with_attr("global_symbol", "scratch")
    builder.add_func(builder.normalize(function), "scratch")

    slots = iter(range(len(storage)))
    for name in _MODEL:
        function, scratch = planned[name], relax.Var("scratch", result.ty)
        bindings = [
            relax.VarBinding(b.var, relax.TupleGetItem(scratch, next(slots))) if planned_size(b.value) else b
            for block in function.body.blocks
            for b in block.bindings
        ]
        body = relax.SeqExpr([relax.BindingBlock(bindings)], function.body.body)
        lifted = relax.Function(
            [*function.params, scratch], body, function.ret_ty, function.is_pure, function.attrs
        )
        builder.update_func(planned.get_global_var(name), builder.normalize(lifted))


def _allocates(mod: tvm.IRModule) -> bool:
    """Whether a step still takes device memory as it runs: in the VM, or as a kernel's own workspace."""
    buffers: list[tirx.Buffer] = []
    rules = [
        (tirx.AllocBuffer, lambda node: buffers.append(node.buffer)),
        (tvm.s_tir.SBlock, lambda block: buffers.extend(block.alloc_buffers)),
    ]
    for function in mod.functions.values():
        if isinstance(function, tirx.PrimFunc):
            tvm_ffi.structural_walk(function.body, rules)
    in_vm = {"memory.alloc_storage", "builtin.alloc_tensor"} & set(map(operator_name, bound_values(mod)))
    return bool(in_vm) or any(buffer.scope() == "global" for buffer in buffers)
