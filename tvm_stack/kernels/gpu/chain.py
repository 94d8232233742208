"""A chain's kernel: a block for each token runs the links in order. Their results are in global memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import tvm
from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr, run
from tvm_stack.kernels.generic.values import flat
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder
from tvm_stack.kernels.gpu.election import global_barrier
from tvm_stack.kernels.gpu.experts import top_k_in_block
from tvm_stack.kernels.gpu.norm import narrow_in_block, norm_in_block
from tvm_stack.kernels.gpu.schedule import Gpu
from tvm_stack.ops import Chain, Narrow, Norm, Op, TopK

SPEC, _FUNCTIONS = "tvm_stack.chain", "tvm_stack.links"  # the attributes of a chain that is only declared
# A thread's turns in one link. Each waits for memory, and many more would take as long as a launch.
MOST_TURNS = 4

# Emits one of TVM's functions for one token: (builder, function, the chain's buffer for each of its, token).
Generic = Callable[[GpuBuilder, tirx.PrimFunc, Mapping[Any, Any], Expr], None]


def takes(gpu: Gpu, op: Op, rows: int) -> bool:
    """Whether one of our ops, with so many rows for each token, can be a link."""
    most = MOST_TURNS * gpu.threads(gpu.schedule.threads)
    match op:
        case TopK():
            return rows * op.width <= most
        case Narrow():
            return rows == 1 and op.width <= 2 * QUAD * most
        case Norm():  # it has one block for a row in any case
            return rows == 1 and not op.quantize
    return False


def declare(
    gpu: Gpu, op: Chain, arrays: Sequence[tuple[Sequence[Expr], str]], functions: Sequence[tirx.PrimFunc]
) -> tirx.PrimFunc:
    """A function with no body yet, since only a backend knows the arithmetic for TVM's ops."""
    b = GpuBuilder(gpu)
    for name, (shape, dtype) in zip([*op.parameters, "out"], arrays, strict=True):
        b.param(name, shape, dtype)
    spec = tvm.ir.StringImm(msgspec.json.encode(op).decode())
    return b.finish().with_attr({SPEC: spec, _FUNCTIONS: list(functions)})


def fill(gpu: Gpu, declared: tirx.PrimFunc, generic: Generic) -> tirx.PrimFunc:
    b, op = GpuBuilder(gpu), msgspec.json.decode(str(declared.attrs[SPEC].value), type=Chain)
    buffers, unseen = list(declared.params), set[int]()  # the places that were written since a barrier
    n = buffers[-1].shape[0]
    for (token,) in b.launch([n.astype("int32")], gpu.threads(gpu.schedule.threads)):
        for link, function in zip(op.links, declared.attrs[_FUNCTIONS], strict=True):
            if unseen.intersection(link.places):
                global_barrier(b)
                unseen.clear()
            unseen.add(link.places[-1])
            homes = dict(zip(function.params, (buffers[place] for place in link.places), strict=True))
            if link.op is None:
                generic(b, function, homes, token)
                continue
            arrays = {own.name: _View(b, own, home) for own, home in homes.items()}
            match link.op:
                case TopK():
                    rows = int(buffers[link.places[-1]].shape[1]) // link.op.k
                    top_k_in_block(b, link.op, arrays["scores"], arrays["out"], token, rows)
                case Narrow():
                    narrow_in_block(b, link.op, arrays["x"], arrays["out"], token)
                case Norm():
                    norm_in_block(b, link.op, arrays, token)
    return declared.with_body(b.finish().body).without_attr(SPEC).without_attr(_FUNCTIONS)


class _View(Array):
    """A vector or a matrix, in the memory of a buffer of another shape."""

    def __init__(self, b: GpuBuilder, own: Any, home: Any) -> None:
        super().__init__(b, own)  # only its type is used
        self._home = Array(b, home)

    def __getitem__(self, index: Any) -> Expr:
        return self._home[self._place(index)]

    def __setitem__(self, index: Any, value: Expr) -> None:
        self._home[self._place(index)] = value

    def _place(self, index: Any) -> tuple[Any, ...]:
        row, column = index if len(self.buffer.shape) == 2 else (0, index)
        start, count = column if isinstance(column, run) else (column, 1)
        return flat(self._home.buffer, row * int(self.buffer.shape[-1]) + start, count)
