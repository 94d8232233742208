"""Recurrent ops. A thread holds its part of the state in registers, through all of a run's tokens.

The order of each sum is fixed, so the bits depend on neither the batch nor how tokens are cut into steps.
"""

import math
from collections.abc import Callable, Iterator

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr, run
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.schedule import Gpu, power_above
from tvm_stack.kernels.slots import SlotParams
from tvm_stack.ops import NO_SLOT, CausalConv, Heads, Scan
from tvm_stack.ops.scan import L2_EPSILON

_HELD_ROWS = 16  # of a column of the state, in one thread; more threads share a longer column


def causal_conv(gpu: Gpu, op: CausalConv) -> tirx.PrimFunc:
    """A thread takes one channel. A slot is [history, channels], oldest first."""
    b = GpuBuilder(gpu)
    p, threads = SlotParams(b, op), gpu.threads(gpu.schedule.scan.conv_threads)
    for sequence, part in b.launch([p.batch.astype("int32"), ceil_div(op.channels, threads)], threads):
        tokens, channel = p.run(sequence), b.let(part * threads + b.thread, "channel")
        with b.guard(op.channels % threads > 0, channel < op.channels):
            weights = [b.let(p.inputs["weight"][channel * op.taps + tap]) for tap in range(op.taps)]
            bias = b.let(p.inputs["bias"][channel]) if op.bias else f32(0)
            seen = [b.register(f32(0)) for _ in range(op.history + 1)]
            with b.when(tokens.source != NO_SLOT):
                for age in range(op.history):
                    seen[age].value = p.pool[tokens.source, age * op.channels + channel]
            for token, slot in p.each_token(tokens):
                seen[-1].value = p.inputs["x"][token, op.x.offset + channel]
                terms = (weight * seen[tap * op.dilation].value for tap, weight in enumerate(weights))
                total = b.let(sum(terms, start=bias))
                p.out[token, channel] = total / (f32(1) + tirx.exp(-total)) if op.silu else total
                for age in range(op.history):
                    seen[age].value = seen[age + 1].value
                with b.when(p.stays(tokens, token, slot)):
                    for age in range(op.history):
                        p.pool[slot, age * op.channels + channel] = seen[age].value
    return b.finish()


def scan(gpu: Gpu, op: Scan) -> tirx.PrimFunc:
    """A few adjacent threads take one column of a head's state. A slot is [heads, value_dim, key_dim]."""
    b = GpuBuilder(gpu)
    p, rows = SlotParams(b, op), _Rows(b, op)
    threads = gpu.threads(gpu.schedule.scan.threads)
    columns = threads // rows.lanes
    grid = [p.batch.astype("int32"), op.v.count, ceil_div(op.value_dim, columns)]
    for sequence, head, part in b.launch(grid, threads):
        tokens, own = p.run(sequence), b.let(part * columns + b.thread // rows.lanes, "own")
        ragged = op.value_dim % columns > 0
        column = b.clamped(own, b.index(op.value_dim), ragged)
        output = b.let(head * op.value_dim + column, "output")
        state = b.zeros("state", (rows.count,))
        # A thread past the edge still shuffles, but keeps out of a slot that its neighbor may be writing.
        with b.when(tirx.all(tokens.source != NO_SLOT, own < op.value_dim)):
            rows.read(state, p.pool, tokens.source, output * op.key_dim)
        rates = b.alloc("rates", (rows.count,))
        for i in b.unrolled(rows.count) if op.per_channel and not op.corrects else ():
            rates[i] = p.inputs["decay"][(head * op.key_dim + rows.row(i)) * op.value_dim + column]

        for token, slot in p.each_token(tokens):
            (q, q_factor), (k, k_factor) = (
                rows.head(p.inputs[name], heads, token, head) for name, heads in (("q", op.q), ("k", op.k))
            )
            news = b.let(p.inputs["v"][token, op.v.offset + head * op.v.stride + column])
            beta = b.let(p.inputs["beta"][token, output if op.per_channel and not op.corrects else head])
            decay = _decay(b, op, rows, p.inputs["decay"], rates, token, head, beta)
            for i in b.unrolled(rows.count):
                state[i] = state[i] * decay(i)
            if op.corrects:
                news = news - rows.dot(k, state) * k_factor
            news = b.let(news * beta * k_factor)
            for i in b.unrolled(rows.count):
                state[i] = state[i] + k[i] * news
            result = rows.dot(q, state) * (q_factor * f32(op.scale))
            with b.guard(ragged, own < op.value_dim):
                with b.when(b.thread % rows.lanes == 0):
                    p.out[token, output] = result
                with b.when(p.stays(tokens, token, slot)):
                    for held, stored in rows.vectors(output * op.key_dim):
                        p.pool[slot, stored] = state[held]
    return b.finish()


def _decay(
    b: GpuBuilder, op: Scan, rows: "_Rows", given: Array, rates: Array, token: Expr, head: Expr, beta: Expr
) -> Callable[[Expr], Expr]:
    """Gives the decay of each row that the thread holds."""
    if not op.per_channel:
        shared = b.let(tirx.exp(given[token, head] if op.corrects else given[head] * beta))
        return lambda _: shared
    if not op.corrects:
        return lambda i: tirx.exp(rates[i] * beta)
    rows.read(rates, given, token, head * op.key_dim)
    return lambda i: tirx.exp(rates[i])


class _Rows:
    """The rows of a column that one thread holds. Adjacent threads hold adjacent vectors."""

    def __init__(self, b: GpuBuilder, op: Scan) -> None:
        self._b, self._op = b, op
        wanted = min(power_above(ceil_div(op.key_dim, _HELD_ROWS)), b.gpu.profile.subgroup_size)
        self.lanes = math.gcd(op.key_dim, wanted)
        self.count = op.key_dim // self.lanes
        strides = (size for heads in (op.q, op.k) for size in (heads.width, heads.offset, heads.stride))
        self._vector = math.gcd(QUAD, self.count, *strides)

    def row(self, index: Expr) -> Expr:
        lane, size = self._b.thread % self.lanes, self._vector
        return (index // size * self.lanes + lane) * size + index % size

    def vectors(self, start: Expr) -> Iterator[tuple[run, run]]:
        """Yields each vector's place in the registers, and in an array where the rows begin at `start`."""
        for first in range(0, self.count, self._vector):
            yield run(first, self._vector), run(start + self.row(first), self._vector)

    def read(self, into: Array, source: Array, row: Expr, start: Expr) -> None:
        for held, stored in self.vectors(start):
            into[held] = source[row, stored]

    def head(self, source: Array, heads: Heads, token: Expr, head: Expr) -> tuple[Array, Expr]:
        """Reads a query or a key. Also gives the factor that normalizes it."""
        b, op = self._b, self._op
        values = b.alloc("head", (self.count,))
        self.read(values, source, token, heads.offset + head // (op.v.count // heads.count) * heads.stride)
        if not op.normalize:
            return values, f32(1)
        root = b.let(tirx.sqrt(self.dot(values, values) + f32(L2_EPSILON)))
        # An overflowed sum of squares would scale the head to zeros; root / root makes it NaN instead.
        return values, b.let(root / root / root)

    def dot(self, first: Array, second: Array) -> Expr:
        b, total = self._b, self._b.register(f32(0))
        for i in b.unrolled(self.count):
            total.value = total.value + first[i] * second[i]
        return b.let(b.sum_across(total.value, self.lanes))
