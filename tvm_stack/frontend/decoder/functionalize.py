"""Taking the ops that work in place out of a traced program."""

import functools

import torch
from torch import fx

from tvm_stack.frontend.decoder.rewriting import rewrite
from tvm_stack.frontend.decoder.token_axis import COPIES, RESHAPES, op_name
from tvm_stack.frontend.torch.context import argument


def without_writes(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Torch's own pass traces again and triples the time, so it is kept for what the plain cases leave."""
    for node in list(program.graph.nodes):
        writes = isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
        if isinstance(node.target, torch._ops.HigherOrderOperator) or (writes and not _rewrite(node)):
            program.graph_module.recompile()
            return program.run_decompositions({})
    return program


def _rewrite(write: fx.Node) -> bool:
    """A write to a whole new tensor, or to one slice of it, as ops that make another tensor."""
    packet = getattr(torch.ops.aten, op_name(write).removesuffix("_"), None)
    plain, target = getattr(packet, write.target._overloadname, None), write.args[0]
    if plain is None or plain._schema.is_mutable or not isinstance(target, fx.Node):
        return False
    if any(_dtype(source) != _dtype(write) and _is_float(source) for source in write.all_input_nodes):
        return False  # the plain op could give a wider type
    sliced = op_name(target) == "slice" and set(target.users) == {write} and not write.users
    base = target.args[0] if sliced else target
    maker = base.args[0] if op_name(base) == "getitem" else base
    earlier = [user for user in base.users if user < write and user is not target]
    if any(map(_may_alias, [maker, *earlier])):
        return False
    write.target, result = plain, write
    if sliced:
        with write.graph.inserting_after(write):
            arguments = (base, write, *target.args[1:])
            result = write.graph.call_function(torch.ops.aten.slice_scatter.default, arguments, target.kwargs)
        result.meta = {**write.meta, "val": base.meta["val"]}
    base.replace_all_uses_with(result, lambda user: user > result)
    return True


def _dtype(node: fx.Node) -> torch.dtype | None:
    return getattr(node.meta.get("val"), "dtype", None)


def _is_float(node: fx.Node) -> bool:
    return getattr(_dtype(node), "is_floating_point", False)


def _may_alias(node: fx.Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return True
    if op_name(node) in {*COPIES, *RESHAPES} - {"clone"}:  # not all of them declare it
        return True
    return any(result.alias_info for result in node.target._schema.returns)


def simplify_masked_writes(graph: fx.Graph) -> None:
    """`x[mask] = number` and `x[..., indices] = number` become the elementwise ops that they are."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.index_put.default):
        x, (*skipped, index), new = node.args[:3]
        if any(skipped) or index is None or new.meta["val"].dim() or argument(node, "accumulate"):
            continue
        if _dtype(index) == torch.bool or isinstance(x.meta["val"].shape[len(skipped)], int):
            rewrite(node, functools.partial(_filled, len(skipped)), x, index, new)


def _filled(axis: int, x: torch.Tensor, mask: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    if mask.dtype != torch.bool:
        mask = torch.zeros(x.shape[axis], dtype=torch.bool).index_put(
            [mask], torch.ones((), dtype=torch.bool)
        )
    return torch.where(mask[(..., *[None] * (x.dim() - axis - mask.dim()))], new, x)
