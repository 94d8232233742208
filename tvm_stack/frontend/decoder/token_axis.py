"""Proof that outside attention and recurrences each token is computed alone.

A step holds pieces of many sequences, so an op that looks along the token axis, or at its length, would
mix requests. Ops pass only if they are known not to. Those that only number the tokens pass too, and are
given each token's position in its own sequence.
"""

import math
import operator

import torch
from torch import fx

from tvm_stack.frontend.torch.context import argument

RESHAPES = {
    "view",
    "reshape",
    "_unsafe_view",
    "view_as",
    "reshape_as",
    "flatten",
    "unflatten",
    "squeeze",
    "unsqueeze",
}
COPIES = {"alias", "clone", "contiguous", "detach", "dropout", "lift_fresh_copy", "to", "_to_copy", "type_as"}
BROADCASTS = {"expand", "expand_as", "broadcast_to"}
# Each op with its value, or None if that is its argument `fill_value`.
FILLS = {
    name: value
    for kind, value in (("zeros", 0), ("ones", 1), ("empty", 0), ("full", None))
    for name in (kind, f"new_{kind}", f"{kind}_like")
}
# Given that their inputs and outputs each have one whole token axis, these cannot mix along it.
_PER_TOKEN = {
    *("transpose", "permute", "t", "slice", "select", "cat", "concat", "stack", "split", "split_with_sizes"),
    *("chunk", "unbind", "linear", "addmm", "matmul", "mm", "bmm", "outer", "layer_norm", "rms_norm"),
    *(
        "gelu",
        "silu",
        "softplus",
        "leaky_relu",
        "log_sigmoid",
        "where",
        "rsub",
        "masked_fill",
        "floor_divide",
    ),
    *("elu", "selu", "celu", "hardtanh", "relu6", "hardswish", "hardsigmoid", "softsign"),
    *("repeat", "copy", "slice_scatter", "select_scatter", "one_hot", "numpy_T", "mT", "__and__", "__or__"),
    *("polar", "view_as_complex", "view_as_real", "attention", "grouped_linear", "recurrent"),
}


def op_name(node: fx.Node) -> str:
    """Without its overload: `add` for aten.add.Tensor."""
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def numbers_tokens(node: fx.Node) -> bool:
    """Whether it is `arange(start, start + n)`, `table[start : start + n]` or a running sum of a constant."""
    name = op_name(node)
    if name not in ("arange", "slice", "cumsum") or not _has_one_token_axis(node.meta["val"]):
        return False
    if name == "cumsum":
        axis = argument(node, "dim") % node.meta["val"].dim()
        return [axis] == token_axes(node.meta["val"]) and _same_for_all_tokens(node.args[0])
    if name == "slice" and token_axes(node.args[0].meta["val"]):
        return False
    start = argument(node, "start") or 0
    return isinstance(start, int) and start >= 0 and argument(node, "step") in (None, 1)


def _same_for_all_tokens(node: fx.Node) -> bool:
    return op_name(_origin(node)) in FILLS or not token_axes(_origin(node).meta["val"])


def fill_value(node: fx.Node) -> float | None:
    """The number in all its elements, if it was made so."""
    source = _origin(node)
    if op_name(source) not in FILLS:
        return None
    value = argument(source, "fill_value") if FILLS[op_name(source)] is None else FILLS[op_name(source)]
    return None if isinstance(value, fx.Node) else value


def _origin(node: fx.Node) -> fx.Node:
    """The node whose values this one only copies, reshapes or repeats."""
    return _origin(node.args[0]) if op_name(node) in {*COPIES, *RESHAPES, *BROADCASTS} else node


def mixes_tokens(node: fx.Node) -> bool:
    outputs = _tensors(node)
    if node.target is operator.getitem or not outputs or numbers_tokens(node):
        return False
    inputs = [tensor for arg in node.all_input_nodes for tensor in _tensors(arg)]
    carriers = [tensor for tensor in inputs if token_axes(tensor)]
    reads_length = any(
        isinstance(arg.meta.get("val"), torch.SymInt | torch.SymFloat) for arg in node.all_input_nodes
    )
    if not carriers and not reads_length:
        return False
    if op_name(node) in FILLS and not token_axes(outputs[0]):
        return reads_length
    # A reshape may give each token several adjacent rows. No other op changes how many it has.
    name, rows = op_name(node), {_rows_of_a_token(tensor) for tensor in outputs}
    if name not in RESHAPES:
        rows |= {_rows_of_a_token(tensor) for tensor in carriers} or {1}
    if len(rows) > 1 or 0 in rows or not hasattr(node.target, "_schema"):
        return True
    if name in FILLS or name in BROADCASTS:
        return isinstance(argument(node, "fill_value"), fx.Node)
    if not carriers:
        return True
    if name in RESHAPES:
        return _leading_size(inputs[0]) != _leading_size(outputs[0])
    if reads_length and name != "slice":
        return True
    if name in ("embedding", "index", "index_select") and not token_axes(inputs[0]):
        return False
    if name == "index":
        indexed = [axis for axis, index in enumerate(node.args[1]) if index is not None]
        return len(carriers) > 1 or len(indexed) > 1 or indexed == token_axes(inputs[0])
    if name in ("pad", "constant_pad_nd"):
        from_end = inputs[0].dim() - 1 - token_axes(inputs[0])[0]
        return any(node.args[1][2 * from_end : 2 * from_end + 2])
    if name in ("gather", "scatter", "scatter_add"):
        # Along the other axes they pair equal indices, even of axes that differ in length.
        axis, tokens = argument(node, "dim") % inputs[0].dim(), token_axes(outputs[0])
        if not token_axes(inputs[0]):
            return tokens != [axis]
        return tokens == [axis] or any(token_axes(tensor) != tokens for tensor in inputs)
    if name in _PER_TOKEN or name in COPIES or torch.Tag.pointwise in node.target.tags:
        return False
    axes = argument(node, "dim")
    axes = argument(node, "dims") if axes is None else axes
    axes = [axes] if isinstance(axes, int) else axes
    return not axes or any(axis % inputs[0].dim() in token_axes(inputs[0]) for axis in axes)


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    value = node.meta.get("val")
    return [
        item
        for item in (value if isinstance(value, list | tuple) else [value])
        if isinstance(item, torch.Tensor)
    ]


def token_axes(tensor: torch.Tensor) -> list[int]:
    return [
        axis
        for axis, size in enumerate(tensor.shape)
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
    ]


def _has_one_token_axis(tensor: torch.Tensor) -> bool:
    return _rows_of_a_token(tensor) == 1


def _rows_of_a_token(tensor: torch.Tensor) -> int:
    """The size of its one token axis, over the number of tokens. 0 if it has no such axis, or several."""
    axes = token_axes(tensor)
    if len(axes) != 1 or not (size := tensor.shape[axes[0]].node).has_hint():
        return 0
    factor, rest = size.expr.as_coeff_Mul()
    return int(factor) if rest.is_Symbol and factor.is_Integer else 0


def _leading_size(tensor: torch.Tensor) -> int:
    return math.prod(tensor.shape[: token_axes(tensor)[0]])
