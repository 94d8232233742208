"""One module for inputs of any size, from recordings of a tower at many sizes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional
from torch.utils import _pytree as pytree

from tvm_stack.engine.media.tower_inputs import DTYPES, GRID, MASK, POSITIONS, VALUES
from tvm_stack.errors import UnsupportedModelError
from tvm_stack.frontend.tower.attention import SEGMENTED, attend_in_segments, window_ends
from tvm_stack.frontend.tower.recording import Node, aten, is_mask, nodes_in, pick
from tvm_stack.frontend.tower.sizes import Seen, Sizes

Twins = tuple[Node, ...]  # the same value in each recording
Shapes = Sequence[tuple[int, ...]]  # of one tensor in each recording

_MOST_FITTED = 16  # integers of a tensor, such as a grid, that each get a formula
_DATA_DEPENDENT = (aten.repeat_interleave.self_Tensor, aten.repeat_interleave.Tensor)  # in their sizes
_CONVOLUTIONS = (aten.conv2d.default, aten.conv3d.default)


class Replay(torch.nn.Module):
    """It runs the ops that the rows need, with a formula for each integer that differs between recordings.

    A value that needs no weights, and that only repeats a constant or a few such integers, is made from
    those. That leaves out the code which finds padding where there is never any.
    """

    def __init__(
        self,
        rows: Twins,
        inputs: Mapping[str, Shapes],
        weight: Callable[[str], torch.Tensor],
        batched: bool,
    ) -> None:
        """It takes those of `inputs` that it needs. With `batched`, each piece's rows stay apart."""
        super().__init__()
        aligned = functools.cache(_aligned)
        self._rows, self._batched = aligned(rows), batched
        self._steps: dict[Twins, list[Twins]] = {}  # each with its operands
        waiting = [self._rows]
        while waiting:
            if (twins := waiting.pop()) not in self._steps:
                self._steps[twins] = list(map(aligned, _operands(twins)))
                waiting += self._steps[twins]
        leaves = [twins[0] for twins, operands in self._steps.items() if not operands and twins[0].name]
        read = {leaf.name for leaf in leaves if not leaf.weighted}
        # The first input may be only a shape, which gives the others theirs.
        self.inputs = {name: shapes for name, shapes in inputs.items() if name in read or name == GRID}
        self.dtypes = {name: getattr(torch, DTYPES[name]) for name in self.inputs}
        self.stored = torch.nn.ParameterDict(
            {_key(leaf): torch.nn.Parameter(weight(leaf.name), False) for leaf in leaves if leaf.weighted}
        )

    def forward(self, values: Any, grid: Any = None, positions: Any = None, mask: Any = None) -> torch.Tensor:
        sizes, given = Sizes(), {VALUES: values, GRID: grid, POSITIONS: positions, MASK: mask}
        for name, shapes in self.inputs.items():
            for seen, size in zip(_axes(shapes), given[name].shape, strict=True):
                if (found := sizes.find(seen, whole=True)) is not None:
                    torch._check(size == found)
                sizes.learn(seen, size)
        made: dict[Twins, Any] = {}
        for twins in sorted(self._steps, key=lambda twins: twins[0].order):
            first, operands = twins[0], [made[each] for each in self._steps[twins]]
            if first.name and first.weighted:
                value = self.stored[_key(first)]
            elif _is_explained(twins):
                value = _made(twins, sizes)
            elif first.name:
                value = given[first.name].reshape(_shape(twins, sizes)).to(first.dtype)
            elif first.op is None:
                value = window_ends([x.core for x in twins], self.inputs.get(GRID), grid)
            else:
                value = _run(twins, operands, sizes)
            made[twins] = value
            if isinstance(value, torch.Tensor):
                for seen, size in zip(_axes([x.shape for x in twins]), value.shape, strict=True):
                    sizes.learn(seen, size)
        rows = made[self._rows].float()
        return rows.reshape(*values.shape[: self._batched], -1, rows.shape[-1])


def side_by_side(columns: Sequence[Node]) -> Node:
    """The rows of several tensors [..., width], joined along their last axes."""
    if len(columns) == 1:
        return columns[0]
    count, dtype = math.prod(columns[0].shape[:-1]), columns[0].dtype

    def node(op: Any, args: Any, width: int) -> Node:
        return Node(op, (args, {}), (count, width), dtype, weighted=True, sensed=True)

    flat = [node(aten.reshape.default, (x, [-1, x.shape[-1]]), x.shape[-1]) for x in columns]
    return node(aten.cat.default, (flat, 1), sum(x.shape[-1] for x in columns))


def _key(weight: Node) -> str:
    return weight.name.replace(".", "/")


def _axes(shapes: Shapes) -> list[Seen]:
    return list(zip(*shapes, strict=True))


def _shape(twins: Twins, sizes: Sizes) -> list[Any]:
    return [sizes.of(seen) for seen in _axes([x.shape for x in twins])]


def _aligned(twins: Twins) -> Twins:
    """Indexing runs no op for a slice that takes a whole axis, which it may do at only some sizes."""
    twins = tuple(nodes_in(x.arguments)[0] if x.op is aten.alias.default else x for x in twins)
    sliced = next((x for x in twins if x.op is aten.slice.Tensor), None)
    if sliced is None:
        return twins
    _, axis, *bounds = sliced.arguments[0]

    def as_slice(x: Node) -> Node:
        if x.op is sliced.op and x.arguments[0][1] == axis:
            return x
        arguments: Any = (x, axis, *[0, x.shape[axis], 1][: len(bounds)]), {}
        return dataclasses.replace(x, op=sliced.op, arguments=arguments, name="", order=x.order + 0.5)

    return tuple(map(as_slice, twins))


def _operands(twins: Twins) -> list[Twins]:
    first = twins[0]
    if _is_explained(twins):
        return []
    forms = {(x.op, x.name, len(x.shape), pytree.tree_structure(x.arguments)) for x in twins}
    if len(forms) > 1 or len({len(nodes_in(x.arguments)) for x in twins}) > 1:
        raise UnsupportedModelError("it runs other ops for inputs of other sizes")
    if first.op is None and not first.name and (first.weighted or first.sensed):
        raise UnsupportedModelError("it changes a tensor in place in a way that is not followed")
    operands = list(zip(*(nodes_in(x.arguments) for x in twins), strict=True))
    # A mask that always picks the first elements needs no computing.
    return operands[:1] if _picks_start(twins) else operands


def _cores(twins: Twins) -> list[NDArray[Any]] | None:
    """Their cores in one shape, if each axis that differs in size only repeats them."""
    cores = [x.core for x in twins if x.core is not None and not x.sensed and x.core.size]
    if len(cores) < len(twins) or len({len(x.shape) for x in twins}) > 1:
        return None
    shape = [max(seen) for seen in _axes([core.shape for core in cores])]
    axes = zip(shape, _axes([x.shape for x in twins]), strict=True)
    if any(size > 1 and len(set(seen)) > 1 for size, seen in axes):
        return None
    return [np.broadcast_to(core, shape) for core in cores]


def _is_constant(cores: Sequence[NDArray[Any]]) -> bool:
    return all(np.array_equal(core, cores[0]) for core in cores)


def _is_explained(twins: Twins) -> bool:
    if not (cores := _cores(twins)):
        return False
    counts = cores[0].dtype.kind == "i" and cores[0].size <= _MOST_FITTED
    return _is_constant(cores) or (counts and (twins[0].op in _DATA_DEPENDENT or not twins[0].op))


def _made(twins: Twins, sizes: Sizes) -> torch.Tensor:
    cores = _cores(twins)
    assert cores
    core = torch.tensor(cores[0])
    if not _is_constant(cores):
        numbers = [sizes.of(seen) for seen in _axes([tuple(each.flatten().tolist()) for each in cores])]
        core = torch.cat([torch.full((1,), x, dtype=core.dtype) for x in numbers]).reshape(core.shape)
    return core.expand(_shape(twins, sizes))


def _mask_of(node: Node) -> tuple[int, Node] | None:
    """The first axis and the mask, if the node is `x[mask]`."""
    if node.op is not aten.index.Tensor:
        return None
    given = [(axis, index) for axis, index in enumerate(node.arguments[0][1]) if index is not None]
    return given[0] if len(given) == 1 and is_mask(given[0][1]) else None


def _picks_start(twins: Twins) -> bool:
    masks = [found[1] for x in twins if (found := _mask_of(x)) and found[1].core is not None]
    flat = [np.broadcast_to(mask.core, mask.shape).ravel() for mask in masks if mask.core is not None]
    return len(flat) == len(twins) and all(bool(mask[: int(mask.sum())].all()) for mask in flat)


def _run(twins: Twins, operands: list[Any], sizes: Sizes) -> Any:
    first = twins[0]
    if found := _mask_of(first):  # its size is a formula here, where torch's depends on values
        axis, mask = found
        x, count = operands[0].flatten(axis, axis + len(mask.shape) - 1), _shape(twins, sizes)[axis]
        if _picks_start(twins):
            whole = all(node.shape[axis] == math.prod(nodes_in(node.arguments)[1].shape) for node in twins)
            return x if whole else x.index_select(axis, torch.arange(count))
        picked = operands[1].flatten()
        places = torch.where(picked, picked.cumsum(0), 0)  # those not picked land before the first
        sources = torch.zeros(count + 1, dtype=torch.long).scatter(0, places, torch.arange(picked.size(0)))
        return x.index_select(axis, sources[1:])
    remaining = iter(operands)
    leaves = zip(*(pytree.tree_leaves(x.arguments) for x in twins), strict=True)
    flat = [next(remaining) if isinstance(seen[0], Node) else _number(seen, sizes) for seen in leaves]
    args, kwargs = pytree.tree_unflatten(flat, pytree.tree_structure(first.arguments))
    if first.op is aten.scaled_dot_product_attention.default and len(operands) > 3:
        if all(_hides_nothing(nodes_in(x.arguments)[3]) for x in twins):
            args = (*args[:3], None, *args[4:])
    if first.op is SEGMENTED:
        return attend_in_segments([nodes_in(x.arguments)[3].core for x in twins], *args)
    if first.op in _CONVOLUTIONS and _covers_its_input(twins):
        x, weight, bias = args[0], args[1], (*args, None)[2]
        return functional.linear(x.flatten(1), weight.flatten(1), bias)[(..., *[None] * (x.dim() - 2))]
    if first.op is aten.unfold.default:  # as a view, torch would hold it to the example's strides
        x, axis, size, step = args[0], args[1] % args[0].dim(), args[2], args[3]
        places = torch.arange((x.size(axis) - size) // step + 1)[:, None] * step + torch.arange(size)
        return x[(*[slice(None)] * axis, places)].movedim(axis + 1, -1).contiguous()
    if first.op in (aten.view.default, aten._unsafe_view.default):  # a made value has other strides
        return args[0].reshape(args[1])
    result = first.op(*args, **kwargs)
    return result if first.op is pick or first.dtype is None else result.to(first.dtype)


def _number(seen: tuple[Any, ...], sizes: Sizes) -> Any:
    if all(value == seen[0] for value in seen):
        return seen[0]
    if not all(type(value) is int for value in seen):
        raise UnsupportedModelError(f"an op's argument differs between inputs, such as {seen[0]}")
    return sizes.of(seen)


def _hides_nothing(mask: Node) -> bool:
    return mask.core is not None and bool(mask.core.all() if is_mask(mask) else not mask.core.any())


def _covers_its_input(twins: Twins) -> bool:
    """Whether a convolution is one matmul, as where each of its inputs is a patch."""
    pairs = [[each.shape[1:] for each in nodes_in(x.arguments)[:2]] for x in twins]
    return all(x == weight for x, weight in pairs) and set(twins[0].shape[2:]) == {1}
