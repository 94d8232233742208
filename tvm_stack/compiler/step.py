"""What a GPU library has around `layers` and `head`, so that a whole step can stay on the device.

scratch(the bytes of each buffer) -> storage, which the model's functions take as one more, last, argument
accept, resume, add_positions, unpack and unpack_rows: see `kernels/gpu/packet.py`
score, edit, mask, sample, cut and pick: see `logits.py`, `sampling.py` and `cutoffs.py` there

The VM's pool would lend a function's storage to others once it returns, and frees it when memory is short.
A recorded step keeps its addresses, so the runtime must own that storage instead. It also chooses the
sizes, since only at load is it known how long a step the card has room for.
"""

import math

import tvm
import tvm_ffi
from tvm import relax, tirx

from tvm_stack.artifact.entry_points import CROSS, DRAFT_ENTRY_POINTS
from tvm_stack.artifact.manifest import ScratchBuffer, StepFunctions
from tvm_stack.artifact.profiles import GpuProfile
from tvm_stack.compiler.passes.lower import BLOCK_TABLE
from tvm_stack.ir.calls import operator_name, shape_of
from tvm_stack.kernels.gpu import cutoffs, logits, packet, sampling
from tvm_stack.kernels.gpu.schedule import Gpu
from tvm_stack.ops.recurrent import SLOT_PLAN
from tvm_stack.runtime.packet import OWN_POSITIONS

_MODEL = ("layers", "head", CROSS)


def planned_size(value: relax.Expr) -> int:
    """Gives the bytes that a call allocates, if they are known at compile time, and otherwise 0."""
    if operator_name(value) != "memory.alloc_storage":
        return 0
    size = value.args[0].values[0]
    return int(size) if isinstance(size, tirx.IntImm) else 0


def bound_values(mod: tvm.IRModule) -> list[relax.Expr]:
    functions = [mod[name] for name in (*_MODEL, *DRAFT_ENTRY_POINTS) if name in mod]
    return [b.value for function in functions for block in function.body.blocks for b in block.bindings]


def add_step_functions(planned: tvm.IRModule, gpu: Gpu) -> tuple[tvm.IRModule, StepFunctions]:
    rows, vocab_size = gpu.profile.max_head_rows, shape_of(planned["head"].body)[1]
    tables = sum(param.name.startswith(BLOCK_TABLE) for param in planned["layers"].params)
    resumes = any(param.name in SLOT_PLAN for param in planned["layers"].params)
    shifts = any(param.name in OWN_POSITIONS for param in planned["layers"].params)
    builder = relax.BlockBuilder(planned)
    _lift_storage(planned, builder)
    for name, function in (
        ("accept", packet.accept(gpu)),
        ("unpack", packet.unpack(gpu, tables)),
        ("unpack_rows", packet.unpack_rows(gpu)),
        ("sample", sampling.sample(gpu, vocab_size)),
        ("cut", cutoffs.cut(gpu, vocab_size)),
        ("score", logits.score(gpu, vocab_size)),
        ("edit", logits.edit(gpu, vocab_size)),
        ("mask", logits.mask(gpu, vocab_size)),
        ("pick", logits.pick(gpu, vocab_size)),
        *([("resume", packet.resume(gpu))] if resumes else []),
        *([("add_positions", packet.add_positions(gpu))] if shifts else []),
    ):
        builder.add_func(function.with_attr("global_symbol", f"step_{name}"), f"step_{name}")
    mod = builder.get()
    workspace = tuple(sampling.workspace(gpu, vocab_size, rows).values())
    scratch = _scratch_buffers(planned, gpu.profile)
    return mod, StepFunctions(workspace, not _allocates(mod), scratch, edits=True, cuts=True, resumes=resumes)


def _scratch_buffers(planned: tvm.IRModule, profile: GpuProfile) -> tuple[ScratchBuffer, ...]:
    """Lists the buffers in `_lift_storage`'s order. Tensors take turns in each, so it fits the largest."""
    buffers = []
    for name in (name for name in _MODEL if name in planned):
        bound = profile.max_head_rows if name == "head" else profile.max_step_tokens
        bindings = [binding for block in planned[name].body.blocks for binding in block.bindings]
        tensors = [b.value for b in bindings if operator_name(b.value) == "memory.alloc_tensor"]
        for storage in bindings:
            if planned_size(storage.value):
                needs = [_need(tensor, bound) for tensor in tensors if tensor.args[0].same_as(storage.var)]
                each, least = (max(column) for column in zip(*needs, strict=True))
                buffers.append(
                    ScratchBuffer(0, each, least) if name == "head" else ScratchBuffer(each, 0, least)
                )
    return tuple(buffers)


def _need(tensor: relax.Call, bound: int) -> tuple[int, int]:
    """Gives a tensor's bytes for each token or row, and its fixed bytes.

    A tensor that is not in proportion to their number always gets what it takes for `bound` of them.
    """
    kind, analyzer = tvm.DataType(tensor.ty.dtype.dtype), tvm.sym.Analyzer()
    item = -(-kind.bits * kind.lanes // 8)
    size = math.prod(tensor.ty.shape.values, start=tirx.const(item, "int64"))
    variables: list[tirx.Var] = []
    tvm_ffi.structural_walk(size, [(tirx.Var, variables.append)])

    def at(count: int) -> int:
        known = tvm_ffi.structural_map(size, (tirx.Var, lambda _: tirx.const(count, "int64")))
        return int(analyzer.simplify(known))

    # The planner gives storage only to a tensor with a bounded size, and only that number has a bound.
    if variables and analyzer.can_prove_equal(size, variables[0] * at(1)):
        return at(1), 0
    return 0, at(bound)


def _lift_storage(planned: tvm.IRModule, builder: relax.BlockBuilder) -> None:
    calls = [value for value in bound_values(planned) if planned_size(value)]
    sizes = [tirx.Var(f"bytes_{index}", "int64") for index in range(len(calls))]
    storage = [
        relax.VarBinding(
            relax.Var("storage", call.ty),
            builder.normalize(relax.Call(call.op, [relax.ShapeExpr([size]), *call.args[1:]])),
        )
        for call, size in zip(calls, sizes, strict=True)
    ]
    result = builder.normalize(relax.Tuple([binding.var for binding in storage]))
    body = relax.SeqExpr([relax.BindingBlock(storage)], result)
    function = relax.Function([relax.Var("sizes", relax.ShapeType(sizes))], body, result.ty, is_pure=False)
    builder.add_func(builder.normalize(function.with_attr("global_symbol", "scratch")), "scratch")

    slots = iter(range(len(storage)))
    for name in (name for name in _MODEL if name in planned):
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
