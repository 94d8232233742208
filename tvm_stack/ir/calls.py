"""Our ops in Relax, until a target is chosen: `call_pure_packed("tvm_stack.op", JSON spec, *inputs)`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import tvm
from tvm import relax, tirx

from tvm_stack.artifact.entry_points import CROSS, DRAFT_ENTRY_POINTS
from tvm_stack.artifact.manifest import AttentionLayer, RecurrentLayer
from tvm_stack.artifact.weights import Weight
from tvm_stack.ops import AnyOp, Attention, Recurrent

PACKED_NAME = "tvm_stack.op"


class OpCall(msgspec.Struct, frozen=True, omit_defaults=True):
    op: AnyOp
    weight: Weight | None = None  # the matrix, an Attention's sinks, or what Load loads
    layer: int = 0  # numbers the Attention ops, and apart from them the Recurrent ones


@functools.lru_cache(maxsize=4096)
def decode_call(text: str) -> OpCall:
    return msgspec.json.decode(text.encode(), type=OpCall)


def call_op(
    call: OpCall, inputs: Sequence[relax.Expr], shape: Sequence[Any], dtype: str = "float32"
) -> relax.Call:
    return call_op_as(call, inputs, relax.TensorType(shape, dtype))


def call_op_as(call: OpCall, inputs: Sequence[relax.Expr], result_type: Any) -> relax.Call:
    spec = tvm.ir.StringImm(msgspec.json.encode(call).decode())
    return relax.call_pure_packed(PACKED_NAME, spec, *inputs, ty_args=result_type)


def parse_call(value: relax.Expr) -> tuple[OpCall, list[relax.Expr]] | None:
    if operator_name(value) != "call_pure_packed" or value.args[0].global_symbol != PACKED_NAME:
        return None
    _, spec, *inputs = value.args
    return decode_call(str(spec.value)), inputs


def operator_name(value: relax.Expr) -> str:
    """`add` for a call of relax.add; empty for anything but a call of an operator."""
    if isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op):
        return str(value.op.name).removeprefix("relax.")
    return ""


def shape_of(value: relax.Expr) -> list[Any]:
    """Static sizes as ints."""
    return [int(size) if isinstance(size, tirx.IntImm) else size for size in value.ty.shape.values]


def dtype_of(value: relax.Expr) -> str:
    return str(value.ty.dtype.dtype)


def token_axis(value: relax.Expr) -> int | None:
    if not isinstance(value.ty, relax.TensorType):
        return None
    return next((axis for axis, size in enumerate(shape_of(value)) if not isinstance(size, int)), None)


def token_shape(value: relax.Expr) -> list[int]:
    """The shape that it has in a step of one token."""
    return [size if isinstance(size, int) else _factor(size)[1] for size in shape_of(value)]


def tokens_first(value: relax.Expr) -> bool:
    """Whether each token's elements are adjacent in memory."""
    axis = token_axis(value)
    return axis is not None and math.prod(shape_of(value)[:axis]) == 1


def as_rows(emit: Callable[[relax.Expr], relax.Var], value: relax.Expr) -> relax.Expr:
    """Reshapes a value to [tokens, elements of one token]."""
    axis = token_axis(value)
    assert axis is not None
    tokens, width = _factor(shape_of(value)[axis])[0], math.prod(token_shape(value))
    if not tokens_first(value):
        value = emit(relax.op.permute_dims(value, [axis, *(a for a in range(value.ty.ndim) if a != axis)]))
    return emit(relax.op.reshape(value, (tokens, width)))


def _factor(size: Any) -> tuple[Any, int]:
    """A symbolic size is always the token count times a constant."""
    if isinstance(size, tirx.Mul):
        variable, constant = (size.a, size.b) if isinstance(size.b, tirx.IntImm) else (size.b, size.a)
        tokens, factor = _factor(variable)
        return tokens, factor * int(constant)
    return size, 1


def module_calls(
    mod: tvm.IRModule, names: Sequence[str] = ("main", CROSS, "layers", "head", *DRAFT_ENTRY_POINTS)
) -> list[OpCall]:
    """Every call of our ops in those functions, in the order that they run."""
    functions = [mod[name] for name in names if name in mod]
    bindings = (b for function in functions for block in function.body.blocks for b in block.bindings)
    return [parsed[0] for binding in bindings if (parsed := parse_call(binding.value))]


def step_inputs(mod: tvm.IRModule) -> list[str]:
    """The names of what `layers` takes, before lowering adds the tables, pools and weights."""
    return [str(param.name) for param in mod["layers"].params]


def module_weights(mod: tvm.IRModule) -> list[Weight]:
    return list({call.weight.name: call.weight for call in module_calls(mod) if call.weight}.values())


def attention_ops(mod: tvm.IRModule) -> dict[int, Attention]:
    """By layer, in the order of their pools, where cross-attention comes last."""
    ops = {call.layer: call.op for call in module_calls(mod) if type(call.op) is Attention}
    return {layer: ops[layer] for layer in sorted(ops, key=lambda layer: (ops[layer].cross, layer))}


def attention_layers(mod: tvm.IRModule, cross: bool = False) -> tuple[AttentionLayer, ...]:
    ops = [op for op in attention_ops(mod).values() if op.cross == cross]
    return tuple(AttentionLayer(op.q.count, op.k.count, op.head_dim, op.window, op.latent_dim) for op in ops)


def recurrent_layers(mod: tvm.IRModule) -> tuple[RecurrentLayer, ...]:
    """In the order of their pools."""
    calls = sorted(module_calls(mod), key=lambda call: call.layer)
    return tuple(RecurrentLayer(c.op.name, c.op.state_shape) for c in calls if isinstance(c.op, Recurrent))
