"""The parameters of the kernels that only tensor models have, which every target declares alike."""

from tvm_stack.kernels.builder import Builder, Expr
from tvm_stack.ops import BatchMatmul, DenseAttention, GroupedConv, Patches


class AttentionParams:
    def __init__(self, b: Builder, op: DenseAttention) -> None:
        self.op = op
        self.batch, self.queries, self.keys = batch, queries, keys = _dims(b, "batch", "queries", "keys")
        asking, asked = [_dims(b, "tokens")] * 2 if op.packed else ([batch, queries], [batch, keys])
        self.q = b.param("q", (*asking, op.q.width))
        self.k = b.param("k", (*asked, op.k.width))
        self.v = b.param("v", (*asked, op.v.width))
        if op.packed:
            self.spans = b.param("spans", (batch, 2), "int32")
        if op.bias:
            self.bias = b.param("bias", (*self.bias_row(batch, op.q.count, queries, absent=1), keys))
        self.out = b.param("out", (*asking, op.q.count * op.value_dim))

    def bias_row(self, item: Expr, head: Expr, query: Expr, absent: int = 0) -> tuple[Expr, ...]:
        axes = self.op.bias
        assert axes is not None
        spans = (axes.batch, axes.heads, axes.queries)
        return tuple(index if has else absent for index, has in zip((item, head, query), spans, strict=True))

    def columns(self, head: Expr) -> list[Expr]:
        """Where a query head starts in q, and the heads that it reads in k and v."""
        op = self.op
        return [part.offset + head // (op.q.count // part.count) * part.stride for part in (op.q, op.k, op.v)]


class MatmulParams:
    def __init__(self, b: Builder, op: BatchMatmul) -> None:
        self.batch, self.rows = batch, rows = _dims(b, "batch", "rows")
        self.depth = depth = b.index(op.depth or b.dim("depth"))
        self.columns = columns = b.index(op.columns or b.dim("columns"))
        self.a = b.param("a", (batch, rows, depth))
        self.b = b.param("b", (batch, columns, depth) if op.transposed else (batch, depth, columns))
        self.out = b.param("out", (batch, rows, columns))


class ImageParams:
    def __init__(self, b: Builder, op: Patches | GroupedConv) -> None:
        self.window = window = op.window
        self.batch, self.height, self.width = _dims(b, "batch", "height", "width")
        self.out_height, self.out_width = _dims(b, "out_height", "out_width")
        self.x = b.param("x", (self.batch, self.height, self.width, op.channels))
        self.outputs = window.size[0] * window.size[1] * op.channels
        if isinstance(op, GroupedConv):
            self.outputs = op.outputs
            self.weight = b.param("weight", (*window.size, op.channels // op.groups, op.outputs))
            self.bias = b.param("bias", (op.outputs,)) if op.bias else None
        self.out = b.param("out", (self.batch, self.out_height, self.out_width, self.outputs))

    def source(self, axis: int, place: Expr, tap: Expr) -> Expr:
        """The row (axis 0) or column of x that a tap of an output pixel reads. It may lie outside."""
        return (
            place * self.window.strides[axis] + tap * self.window.dilations[axis] - self.window.before[axis]
        )


def _dims(b: Builder, *names: str) -> list[Expr]:
    return [b.dim(name) for name in names]
