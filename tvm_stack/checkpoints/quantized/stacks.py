"""Experts that are quantized as one tensor [experts, rows, columns], whose scales are named after it."""

from collections.abc import Callable

import torch

from tvm_stack.checkpoints.checkpoint import (
    Computed,
    LazyTensor,
    common_encoding,
    joined,
    rearranged,
    take,
)
from tvm_stack.checkpoints.quantized.layer import Layer, Tensors

# What follows the stack's name, and what a single matrix calls that tensor.
_SUFFIXES = {
    "_scale_inv": "weight_scale_inv",
    "_scale": "weight_scale",
    "_weight_scale": "weight_scale",
    "_weight_scale_2": "weight_scale_2",
    "_scales": "weight_scale",
}


def unpack_stacks(tensors: Tensors, unpack: Callable[[Layer], LazyTensor]) -> None:
    """Replaces each stack's tensors by its values. `unpack` reads one expert as a layer of its own."""
    for key, weight in list(tensors.items()):
        name, blocks = key.removesuffix("_blocks"), key.endswith("_blocks")
        suffixes = [suffix for suffix in _SUFFIXES if name + suffix in tensors]
        if len(weight.shape) != 3 + blocks or not suffixes:
            continue
        parts = {_SUFFIXES[suffix]: tensors.pop(name + suffix) for suffix in suffixes}
        del tensors[key]
        # The scales show whether the matrices are [inputs, outputs]. gpt-oss's blocks never are, but its
        # model takes them so.
        scales = next(iter(parts.values())).shape
        turned = (
            len(scales) == 3 and not blocks and scales[2] == weight.shape[2] and scales[1] < weight.shape[1]
        )
        parts["weight"] = joined([weight], lambda x: x.flatten(2), by_rows=True)
        layer = Layer(name, {}, weight)
        layer.require(
            all(x.shape in ((), (1,)) or x.shape[0] == weight.shape[0] for x in parts.values()),
            *parts.values(),
        )
        members = []
        for expert in range(weight.shape[0]):
            layer.tensors.update({f"{name}.{x}": _member(part, expert, turned) for x, part in parts.items()})
            members.append(unpack(layer))
        stack = _stacked(members)
        tensors[name] = joined([stack], lambda x: x.mT, by_rows=True) if turned or blocks else stack


def _member(tensor: LazyTensor, index: int, turned: bool) -> LazyTensor:
    if tensor.shape in ((), (1,)):  # all experts share it
        return tensor

    def read(rows: slice) -> torch.Tensor:
        return take(tensor.read(slice(index, index + 1))[0], rows)

    member = Computed(tensor.file, tensor.key, tensor.shape[1:], tensor.dtype, read)
    return rearranged(member, torch.t) if turned else member


def _stacked(members: list[LazyTensor]) -> LazyTensor:
    first = members[0]
    return Computed(
        first.file,
        first.key,
        (len(members), *first.shape),
        first.dtype,
        lambda some: torch.stack([member.read() for member in members[some]]),
        lambda name, some: torch.stack([member.factor(name).read() for member in members[some]]),
        encoding=common_encoding(members),
    )
