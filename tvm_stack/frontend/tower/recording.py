"""The ATen ops that a model runs on one real input, as a graph.

Nothing that needs a weight is computed, so a recording is cheap at any size. All else is, so the model's code
may branch on a grid, or turn it into Python's numbers, which no tracer allows.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from numpy.typing import NDArray
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from tvm_stack.errors import UnsupportedModelError

aten = torch.ops.aten
_LARGEST_CORE = 1 << 22  # elements
_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}
_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "full": None}
_READS = (aten.item.default, aten._local_scalar_dense.default, aten.is_nonzero.default, aten.equal.default)
_order = itertools.count()


@dataclass(eq=False, repr=False)  # its repr would spell out every path to it
class Node:
    """A value that never changes. One without an op is a weight, an input or a literal."""

    op: Any = None
    arguments: Any = ()  # (args, kwargs), with a Node for each tensor
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None  # None if the op gives several tensors
    name: str = ""  # of a weight, or of an input
    weighted: bool = False  # it depends on a weight, and so was not computed
    sensed: bool = False  # it depends on the picture's or the sound's own values
    # Its values, with each axis along which they repeat cut to 1. Of sensed values only masks have one.
    core: NDArray[Any] | None = None
    order: float = field(default_factory=_order.__next__)


@dataclass
class _Held:
    """What a tensor holds. Its aliases share `writes`, and it is stale if that has grown since."""

    node: Node
    writes: list[None] = field(default_factory=list)
    seen: int = 0
    base: torch.Tensor | None = None  # that it is a slice of


class Recorder(TorchDispatchMode):
    """Use it in inference mode, where ops such as `linear` arrive whole."""

    def __init__(self, weights: Mapping[int, str]) -> None:
        """`weights` names the parameters, by their ids."""
        super().__init__()
        self._weights, self._held = weights, WeakIdKeyDictionary()
        # What was last written into a tensor that does not depend on the input: the rows among embeddings.
        self.spliced: Node | None = None

    def take_as(self, tensor: torch.Tensor, name: str, sensed: bool) -> None:
        self._held[tensor] = _Held(_described(Node(name=name, sensed=sensed), tensor))

    def node_of(self, tensor: torch.Tensor) -> Node:
        if tensor not in self._held:
            name = self._weights.get(id(tensor), "")
            self._held[tensor] = _Held(_described(Node(name=name, weighted=bool(name)), tensor))
        held = self._held[tensor]
        if held.seen < len(held.writes):  # it was changed through another view, which is not followed
            lost = Node(weighted=held.node.weighted, sensed=held.node.sensed)
            held.node, held.seen = _described(lost, tensor), len(held.writes)
        return held.node

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, args, kwargs = _by_shape(op, args, kwargs or {})
        given = args, kwargs
        arguments = pytree.tree_map_only(torch.Tensor, self.node_of, given)
        call = _call(op, arguments)
        if op is aten.index.Tensor and all(x is None or (is_mask(x) and x.all()) for x in args[1]):
            call.sensed = arguments[0][0].sensed  # a test for padding that finds none
        if call.weighted and op in _READS:
            raise UnsupportedModelError("its control flow depends on what the tower computes")
        if op.overloadpacket.__name__.rstrip("_") in ("masked_scatter", "index_put"):
            if arguments[0][2].sensed and not arguments[0][0].sensed:
                self.spliced = arguments[0][2]
        if op._schema.is_mutable:
            if not call.weighted:
                op(*args, **kwargs)
            self._write(args[0], _call(_pure(op), arguments))
            return args[0]
        result = _stand_ins(op, *given) if call.weighted else op(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            self._hold(result, call, args)
        elif (
            isinstance(result, tuple | list) and op is not aten.unique_consecutive.default
        ):  # see `window_ends`
            for index, part in enumerate(result):
                if isinstance(part, torch.Tensor):
                    self._hold(part, _call(pick, ((call, index), {})), args, op)
        return result

    def _hold(self, tensor: torch.Tensor, node: Node, args: Any, op: Any = None) -> None:
        held, first = _Held(_described(node, tensor)), args[0] if args else None
        if isinstance(first, torch.Tensor) and (op or node.op)._schema.returns[0].alias_info:
            same_memory = tensor.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
            if first.dtype == tensor.dtype if node.weighted else same_memory:
                held.writes = self._held[first].writes
                held.seen, held.base = len(held.writes), first if node.op in _SCATTERS else None
        self._held[tensor] = held

    def _write(self, tensor: torch.Tensor, node: Node) -> None:
        """Gives the tensor its new value, and so too each that it is a slice of."""
        held = self._held[tensor]
        held.writes.append(None)
        while True:
            before, held.node, held.seen = held.node, _described(node, tensor), len(held.writes)
            if held.base is None or before.op not in _SCATTERS:
                return
            tensor, held = held.base, self._held[held.base]
            node = _call(_SCATTERS[before.op], ((held.node, node, *before.arguments[0][1:]), {}))


def pick(parts: Any, index: int) -> Any:
    return parts[index]


def nodes_in(arguments: Any) -> list[Node]:
    return [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Node)]


def weights_of(node: Node) -> set[str]:
    found, waiting = {node}, [node]
    while waiting:
        waiting += (new := {x for x in nodes_in(waiting.pop().arguments) if x.weighted} - found)
        found |= new
    return {x.name for x in found if x.name}


def _call(op: Any, arguments: Any) -> Node:
    operands = nodes_in(arguments)
    return Node(
        op, arguments, weighted=any(x.weighted for x in operands), sensed=any(x.sensed for x in operands)
    )


def _by_shape(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The call without a tensor whose shape or type alone it reads."""
    name = op.overloadpacket.__name__
    if name in ("expand_as", "view_as", "reshape_as"):
        return (
            aten.expand.default if name == "expand_as" else aten.reshape.default,
            (args[0], [*args[1].shape]),
            {},
        )
    if name == "type_as" or op is aten.to.other:
        return aten.to.dtype, (args[0], args[1].dtype), {}
    if (kind := name.removeprefix("new_").removesuffix("_like")) != name and kind in _FILLS:
        shape = [*args[0].shape] if name.endswith("_like") else args[1]
        fill = args[-1] if kind == "full" else _FILLS[kind]
        return aten.full.default, (shape, fill), {"dtype": kwargs.get("dtype") or args[0].dtype}
    return op, args, kwargs


def _pure(op: Any) -> Any:
    """The form of an op that leaves its first argument as it is, or None."""
    packet = getattr(aten, op.overloadpacket.__name__.removesuffix("_"), None)
    found = getattr(packet, op._overloadname, None)
    return None if found is None or found._schema.is_mutable else found


def _described(node: Node, tensor: torch.Tensor) -> Node:
    node.shape, node.dtype = tuple(tensor.shape), tensor.dtype
    if not node.weighted and (not node.sensed or tensor.dtype == torch.bool):
        tensor = tensor.detach()
        for axis, size in enumerate(node.shape):
            first = tensor.narrow(axis, 0, min(size, 1))
            if size and (not tensor.stride(axis) or torch.equal(tensor, first.expand_as(tensor))):
                tensor = first
        node.core = tensor.numpy().copy() if tensor.numel() <= _LARGEST_CORE else None
    return node


def _stand_ins(op: Any, args: Any, kwargs: Any) -> Any:
    """Tensors of the shapes that the op would give, each a single number."""
    if op is aten.index.Tensor:  # the size of what a mask picks depends on its values
        indices = [x.nonzero().unbind(1) if is_mask(x) else [x] for x in args[1]]
        args = args[0], list(itertools.chain(*indices))

    def on_meta(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty(value.shape, dtype=value.dtype, device="meta")
        return torch.device("meta") if isinstance(value, torch.device) else value

    args, kwargs = pytree.tree_map(on_meta, (args, kwargs))
    results = op(*args, **kwargs)
    with torch.inference_mode(False):  # torch makes a view of a parameter share its version counter
        return pytree.tree_map_only(
            torch.Tensor, lambda x: torch.zeros((), dtype=x.dtype).expand(x.shape), results
        )


def is_mask(value: Any) -> bool:
    return getattr(value, "dtype", None) == torch.bool
