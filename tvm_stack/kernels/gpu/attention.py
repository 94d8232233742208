"""Paged attention: which blocks do what. The query heads of a KV head share each load of K and V.

Prefill takes spans: adjacent tokens of one sequence, cut where the position is a multiple of the tile's
tokens. Each token gets blocks, but only those of a span's first token work, so the host needs no plan.

Decode takes the tokens that are alone of their sequence in the step. It splits their keys among blocks, and
a last kernel merges the parts. A step with no more tokens than sequences is all given to decode.
"""

import math
import operator
from dataclasses import dataclass

from tvm import tirx

from tvm_stack.kernels.builder import Expr
from tvm_stack.kernels.gpu import portable_attention, tensor_attention
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.intrinsics import exp2
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.pages import Cache
from tvm_stack.kernels.gpu.schedule import Gpu
from tvm_stack.kernels.gpu.span import LOWEST, Attender, Partial, Span, with_sink
from tvm_stack.kernels.ops import PAGE_SIZE, SCRATCH, Attention

_MERGE_LANES = 8  # threads that share the parts of one vector of the output


def attender(gpu: Gpu, op: Attention, lone: bool) -> Attender:
    return tensor_attention.fit(gpu, op, lone) or portable_attention.fit(gpu, op, lone)


def attention(gpu: Gpu, op: Attention) -> tirx.PrimFunc:
    b = GpuBuilder(gpu)
    step = _Step(b, op)
    with b.when(tirx.any(step.deterministic, step.tokens > step.batch)):
        step.prefill()
    with b.when(tirx.all(tirx.Not(step.deterministic), tirx.any(step.tokens <= step.batch, step.batch > 1))):
        step.decode()
    return b.finish()


@dataclass(frozen=True)
class _Lone:
    """A token for decode, and how its keys are split."""

    token: Expr
    position: Expr
    start: Expr  # the first key that it sees
    origin: Expr  # part i has the keys from origin + i * size
    size: Expr
    parts: Expr  # 0 if there is no such token


class _Step:
    def __init__(self, b: GpuBuilder, op: Attention) -> None:
        self._b, self._op, n = b, op, b.dim("n")
        self._prefill, self._decode = (attender(b.gpu, op, lone) for lone in (False, True))
        self._group = op.q.count // op.k.count
        head_blocks = op.k.count * ceil_div(self._group, self._decode.shape.heads)
        self._most_parts = max(b.gpu.schedule.split.blocks // head_blocks, 1)  # of all tokens together
        key_bytes = 2 * op.head_dim * {"float32": 4, "float16": 2, "int8": 1}[op.kv_dtype]
        self._least_keys = ceil_div(b.gpu.schedule.split.least_bytes, key_bytes)

        self._queries = b.param("queries", (n, op.q.count * op.head_dim))
        self._cache = Cache.params(b, op, n)
        self._sinks = b.param("sinks", (op.q.count,)) if op.sinks else None
        self.deterministic = b.deterministic()
        self._scratch = b.param(SCRATCH, (self._most_parts * op.q.count, Partial.width(op.head_dim)))
        self._out = b.param("out", (n, op.q.count * op.head_dim), op.out_dtype)
        self.tokens = b.let(n.astype("int32"), "tokens")
        self.batch, self._width = (size.astype("int32") for size in self._cache.block_table.buffer.shape)

    def _first_key(self, position: Expr) -> Expr:
        window = self._op.window
        return self._b.let(tirx.max(position + 1 - window, 0) if window else self._b.index(0), "start")

    def _span(self, attender: Attender, sequence: Expr, heads: list[Expr], **work: Expr) -> None:
        shape, (kv_head, head_block) = attender.shape, heads
        arrays = self._cache, self._queries, self._out
        head = head_block * shape.heads
        span = Span(shape, *arrays, sequence, kv_head=kv_head, head=head, sinks=self._sinks, **work)
        attender.attend(self._b, span)

    def prefill(self) -> None:
        b, shape, sequences = self._b, self._prefill.shape, self._cache.sequences
        takes_all = b.let(self.deterministic.astype("int32"), "takes_all")
        grid = [self.tokens, self._op.k.count, ceil_div(self._group, shape.heads)]
        for block, *heads in b.launch(grid, shape.threads):
            token = b.let(
                self.tokens - 1 - block, "token"
            )  # late tokens have the most keys, so they go first
            sequence, position = b.let(sequences[token]), b.let(self._cache.positions[token])
            offset = b.let(position % shape.tokens, "offset")

            def belongs(other: Expr, sequence: Expr = sequence) -> Expr:
                inside = b.let(tirx.max(tirx.min(other, self.tokens - 1), 0), "inside")
                return tirx.all(tirx.EQ(inside, other), tirx.EQ(sequences[inside], sequence))

            follows = belongs(token - 1)
            wanted = tirx.any(takes_all > 0, follows, belongs(token + 1))
            with b.when(tirx.all(wanted, tirx.any(tirx.EQ(offset, b.index(0)), tirx.Not(follows)))):
                count = b.register(b.index(0))
                for i in b.loop(shape.tokens - offset):
                    count.value = count.value + belongs(token + i).astype("int32")
                size = b.let(count.value, "count")
                self._span(
                    self._prefill,
                    sequence,
                    heads,
                    token=token - offset,
                    position=position - offset,
                    tokens=(offset, offset + size),
                    keys=(self._first_key(position), b.let(position + size, "end")),
                )

    def decode(self) -> None:
        b, op, shape = self._b, self._op, self._decode.shape
        slots = b.let(tirx.min(self.tokens, self.batch), "slots")
        longest = tirx.min(self._width * PAGE_SIZE, op.window) if op.window else self._width * PAGE_SIZE
        useful = tirx.min(ceil_div(longest, self._least_keys), b.gpu.schedule.split.most)
        splits = b.let(tirx.max(tirx.min(self._most_parts // tirx.max(slots, 1), useful), 1), "splits")
        grid = [slots, splits, op.k.count, ceil_div(self._group, shape.heads)]
        for slot, part, *heads in b.launch(grid, shape.threads):
            lone = self._lone(slot, slots, splits)
            with b.when(part < lone.parts):
                first = lone.origin + part * lone.size
                keys = tirx.max(first, lone.start), tirx.min(first + lone.size, lone.position + 1)
                self._span(
                    self._decode,
                    b.let(self._cache.sequences[lone.token], "sequence"),
                    heads,
                    token=lone.token,
                    position=lone.position,
                    tokens=(b.index(0), b.index(1)),
                    keys=tuple(b.let(key, "key") for key in keys),
                    partial=Partial(self._scratch, (slot * splits + part) * op.q.count, lone.parts > 1),
                )
        with b.when(splits > 1):
            self._merge(slots, splits)

    def _lone(self, slot: Expr, slots: Expr, splits: Expr) -> _Lone:
        """A slot is a token if decode has them all, and otherwise a sequence, whose tokens are counted."""
        b, lanes, turn = self._b, self._b.gpu.profile.subgroup_size, self._decode.shape.keys
        count, found = b.register(b.index(1)), b.register(slot)
        with b.when(slots < self.tokens):
            count.value = found.value = b.index(0)
            for i in b.loop(ceil_div(self.tokens, lanes)):
                token = b.let(i * lanes + b.thread % lanes, "token")
                with b.when(token < self.tokens), b.when(tirx.EQ(self._cache.sequences[token], slot)):
                    count.value, found.value = count.value + 1, token
            count.value = b.sum_across(count.value, lanes)
            found.value = b.across(found.value, lanes, tirx.max)
        token = b.let(found.value, "token")
        position = b.let(self._cache.positions[token], "position")
        start = self._first_key(position)
        origin = b.let(start // turn * turn, "origin")
        share = tirx.max(ceil_div(position + 1 - origin, splits), self._least_keys)
        size = b.let(ceil_div(share, turn) * turn, "size")
        parts = tirx.Select(
            tirx.EQ(count.value, b.index(1)), ceil_div(position + 1 - origin, size), b.index(0)
        )
        return _Lone(token, position, start, origin, size, b.let(parts, "parts"))

    def _merge(self, slots: Expr, splits: Expr) -> None:
        b, op, count = self._b, self._op, math.gcd(self._op.head_dim, QUAD)
        threads, lanes = b.gpu.threads(b.gpu.schedule.threads), min(_MERGE_LANES, b.gpu.profile.subgroup_size)
        per_head, statistics = op.head_dim // count, Partial.width(op.head_dim) // 2 - 2
        vectors = op.q.count * per_head
        for slot, block in b.launch([slots, ceil_div(vectors, threads // lanes)], threads):
            lone = self._lone(slot, slots, splits)
            with b.when(lone.parts > 1):
                own, lane = b.let(block * (threads // lanes) + b.thread // lanes, "own"), b.thread % lanes
                vector = b.clamped(own, vectors)
                peak, sums = b.register(f32(LOWEST)), b.zeros("sums", (count + 1,))  # then the total weight
                for i in b.loop(ceil_div(lone.parts - lane, lanes)):
                    row = b.let((slot * splits + i * lanes + lane) * op.q.count + vector // per_head, "row")
                    values = b.load(self._scratch, row, vector % per_head, count)
                    part = b.load(self._scratch, row, statistics, 2)
                    higher = b.let(tirx.max(peak.value, part[0]))
                    old, new = b.let(exp2(peak.value - higher)), b.let(exp2(part[0] - higher))
                    for k, value in enumerate([*(values[k] for k in range(count)), part[1]]):
                        sums[k] = sums[k] * old + value * new
                    peak.value = higher
                highest = b.across(peak.value, lanes, tirx.max)
                decay = b.let(exp2(peak.value - highest))
                totals = [b.across(sums[k] * decay, lanes, operator.add) for k in range(count + 1)]
                with b.when(tirx.all(own < vectors, tirx.EQ(lane, b.index(0)))):
                    weight = b.let(with_sink(self._sinks, vector // per_head, highest, totals[-1]))
                    b.store(self._out, lone.token, vector, [total / weight for total in totals[:-1]])
