"""Paged attention: which blocks do what. The query heads of a KV head share each load of K and V.

Prefill takes spans: adjacent tokens of one sequence, cut where the position is a multiple of the tile's
tokens. A first kernel lists them, so the host needs no plan.

Decode takes the tokens that are alone of their sequence in the step. Its blocks take equal shares of their
keys, and a last kernel merges the parts of each token. A step with no more tokens than sequences is all given
to decode.

Such a step may be *folded* into one launch. The blocks then write the pages too, as `fresh_keys.py`
describes, and the last of a token's blocks merges their parts.
"""

import math
import operator
from functools import partial

from tvm import tirx

from tvm_stack.kernels.builder import Expr
from tvm_stack.kernels.gpu import flash_attention, portable_attention
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.election import Counters
from tvm_stack.kernels.gpu.fresh_keys import FreshKeys
from tvm_stack.kernels.gpu.hopper import attention as warpgroup_attention
from tvm_stack.kernels.gpu.intrinsics import exp2
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.pages import Cache, PageWriter
from tvm_stack.kernels.gpu.schedule import Gpu
from tvm_stack.kernels.gpu.shares import ONCE, Part, parts_of
from tvm_stack.kernels.gpu.span import LOWEST, Attender, Fresh, Partial, Shape, Span, with_sink
from tvm_stack.kernels.gpu.work_list import WorkList
from tvm_stack.kernels.paged import first_seen
from tvm_stack.ops import COUNTER_COUNT, PAGE_SIZE, SCRATCH, Attention

# In a large batch decode has a block for each token and block of heads, up to either of these.
_MOST_SHARES, _MOST_BLOCKS = 256, 2048
_LEAST_PREFILL_BLOCKS = 256  # about as many as a large card holds at once
_MERGE_LANES = 8  # threads that share the parts of one vector of the output
_MERGE_BLOCKS = 512  # the number of blocks that a merge aims for
_PARTS_IN_FLIGHT = 8  # in a folded merge, where a thread has all the parts of its vector


def attender(gpu: Gpu, op: Attention, lone: bool) -> Attender:
    return flash_attention.fit(gpu, op, lone) or portable_attention.fit(gpu, op, lone)


def attention(gpu: Gpu, op: Attention) -> tirx.PrimFunc:
    b = GpuBuilder(gpu)
    call = _Launches(b, op)
    call.write_pages()
    with b.when(tirx.any(call.deterministic, call.tokens > call.batch)):
        call.prefill()
    with b.when(tirx.all(tirx.Not(call.deterministic), tirx.any(call.tokens <= call.batch, call.batch > 1))):
        call.decode()
    return b.finish()


class _Launches:
    def __init__(self, b: GpuBuilder, op: Attention) -> None:
        self._b, self._op, n = b, op, b.dim("n")
        self._decode, self._group = attender(b.gpu, op, lone=True), op.q.count // op.k.count
        heads = self._head_blocks(self._decode.shape)
        self._budget = max(b.gpu.schedule.split.blocks // heads, 1)  # the shares that a small batch aims for
        self._most_shares = max(self._budget, min(_MOST_SHARES, _MOST_BLOCKS // heads))
        key_bytes = op.sides * op.head_dim * {"float32": 4, "float16": 2, "int8": 1}[op.pool_dtype]
        self._least_turns = ceil_div(b.gpu.schedule.split.least_bytes, key_bytes * self._decode.shape.keys)

        declare_queries = partial(b.param, "queries", (n, op.q.count * op.head_dim))
        self._writer = PageWriter(b, op, n) if op.writes else None
        if not op.writes:
            self._queries = declare_queries()
        self._cache = Cache.params(b, op, n)
        self.deterministic = b.deterministic()
        self._counters = Counters(b) if op.writes else None
        partials, width = 2 * self._most_shares * op.q.count, Partial.width(op.value_dim)
        self._scratch = b.param(SCRATCH, (partials + WorkList.rows(b.gpu, width), width))
        self._work = WorkList(b, self._scratch, partials)
        if op.writes:
            self._queries = declare_queries()
        self._out = b.param("out", (n, op.q.count * op.value_dim), op.out_dtype)
        self.tokens = b.let(n.astype("int32"), "tokens")
        self.batch, self._width = (size.astype("int32") for size in self._cache.block_table.buffer.shape)
        most = min(b.gpu.schedule.fold.attention_tokens, COUNTER_COUNT // heads)
        self._folds = op.writes and most > 0
        # Without shuffles, the heads' norms would need shared memory, which attention's tiles fill.
        self._folds_write = self._folds and b.gpu.profile.subgroup_size > 1
        few = tirx.all(tirx.Not(self.deterministic), self.tokens <= tirx.min(self.batch, most))
        # Each share then takes rows of the partials' memory, for its queries and its fresh keys.
        self._query_rows = ceil_div(op.q.count * op.head_dim, width)
        if self._folds_write:
            self._most_shares = partials // (3 * op.q.count + self._query_rows)
            self._budget = min(self._budget, self._most_shares)
        self._folded = (b.let(few.astype("int32"), "folded") if self._folds else b.index(0)) > 0

    def write_pages(self) -> None:
        if self._writer:
            with self._b.guard(self._folds_write, tirx.Not(self._folded)):
                self._writer.launch(self._cache, self._queries)

    def _head_blocks(self, shape: Shape) -> int:
        return int(self._op.k.count * ceil_div(self._group, shape.heads))

    def _first_key(self, position: Expr) -> Expr:
        return self._b.let(first_seen(self._op, position) if self._op.window else self._b.index(0), "start")

    def _last_key(self, token: Expr, causal: Expr) -> Expr:
        """The last position that a token sees, given what that would be in causal attention."""
        return self._b.let(self._cache.ends[token], "last") if self._op.takes_ends else causal

    def _span(self, shape: Shape, heads: Expr, member: Expr, **work: Expr) -> Span:
        """`heads` counts the blocks of heads, and `member` is any of the span's tokens."""
        b, each = self._b, ceil_div(self._group, shape.heads)
        queries = self._scratch if work.get("fresh") else self._queries
        arrays, sequence = (self._cache, queries, self._out), b.let(self._cache.sequences[member])
        kv_head, head = b.let(heads // each, "kv_head"), b.let(heads % each * shape.heads, "head")
        return Span(shape, *arrays, sequence, kv_head=kv_head, head=head, **work)

    def prefill(self) -> None:
        b, persistent = self._b, warpgroup_attention.fit(self._b.gpu, self._op)
        tiling = persistent or attender(b.gpu, self._op, lone=False)
        shape, heads = tiling.shape, self._head_blocks(tiling.shape)
        self._work.write(self._cache, self.tokens, shape.tokens, self.deterministic)
        most = b.let(tirx.min(self.tokens, self.tokens // shape.tokens + 2 * self.batch) * heads, "most")

        def count() -> Expr:
            return b.let(self._work.span_count() * heads, "items")

        def span(item: Expr) -> Span:
            """Late tokens have the most keys, so they go first."""
            token, end = self._work.span(self._work.span_count() - 1 - item // heads)
            position = b.let(self._cache.positions[token], "position")
            offset, size = b.let(position % shape.tokens, "offset"), b.let(end - token, "size")
            after = self._cache.ends[end - 1] + 1 if self._op.takes_ends else position + size
            return self._span(
                shape,
                item % heads,
                token,
                token=token - offset,
                position=position - offset,
                tokens=(offset, offset + size),
                keys=(self._first_key(position), b.let(after, "end")),
                first_end=self._last_key(token, position),
            )

        if isinstance(tiling, warpgroup_attention.Tiling):
            tiling.attend_all(b, self._cache, most, count, span)
            return
        # The host cannot tell one prompt beside many lone tokens from many short runs. So it launches a tenth
        # more than the first would take, and for the second each block takes several items.
        fewest = ceil_div(tirx.max(self.tokens - self.batch + 1, 1), shape.tokens)
        likely = tirx.min(tirx.max((fewest + fewest // 10) * heads, _LEAST_PREFILL_BLOCKS), most)
        blocks = b.let(tirx.Select(self.deterministic, most, likely), "blocks")
        for (block,) in b.launch([blocks], shape.threads):
            for turn in b.loop(ceil_div(count() - block, blocks), ONCE):
                tiling.attend(b, span(b.let(turn * blocks + block, "item")))
                b.barrier()  # the next item takes the same shared memory

    def decode(self) -> None:
        b, op, shape = self._b, self._op, self._decode.shape
        slots = b.let(tirx.min(self.tokens, self.batch), "slots")
        longest = tirx.min(self._width * PAGE_SIZE, op.window) if op.window else self._width * PAGE_SIZE
        useful = ceil_div(longest, self._least_turns * shape.keys)
        most = tirx.max(tirx.min(useful, b.gpu.schedule.split.most), 1)  # shares for each token
        wanted = tirx.max(tirx.min(slots, self._most_shares), self._budget)
        shares, head_blocks = b.let(tirx.min(slots * most, wanted), "shares"), self._head_blocks(shape)
        fresh = (
            FreshKeys(b, self._writer, self._cache, self._folded)
            if self._writer and self._folds_write
            else None
        )
        for share, heads in b.launch([shares, head_blocks], shape.threads):
            for part in parts_of(b, share, shares, self._lone_count(slots), self._turns, self._least_turns):
                token = self._lone(part.slot)
                position = b.let(self._cache.positions[token], "position")
                start, last = self._first_key(position), self._last_key(token, position)
                first, end = ((start // shape.keys + turn) * shape.keys for turn in part.turns)
                with b.when(tirx.EQ(part.index + heads + b.thread, b.index(0))):
                    self._work.set_parts(part.slot, part.count, part.first_row)
                keys = b.let(tirx.max(first, start), "first"), b.let(tirx.min(end, last + 1), "end")
                span = self._span(
                    shape,
                    heads,
                    token,
                    token=token,
                    position=position,
                    tokens=(b.index(0), b.index(1)),
                    keys=keys,
                    fresh=Fresh(*fresh.range(token, keys), *self._own_rows(share)) if fresh else None,
                    first_end=last,
                    partial=Partial(
                        self._scratch, (part.first_row + part.index) * op.q.count, part.count > 1
                    ),
                )
                if fresh:
                    fresh.prepare(span, self._own_heads(span))
                self._decode.attend(b, span)
                if self._folds:
                    self._fold_merge(span, part, part.slot * head_blocks + heads)
        with b.when(tirx.all(shares > 1, tirx.Not(self._folded))):
            self._merge(slots)

    def _own_heads(self, span: Span) -> tuple[Expr, Expr]:
        """The range of a block's query heads."""
        b, first = self._b, span.kv_head * self._group
        return b.let(first + span.head), b.let(first + tirx.min(span.head + span.shape.heads, self._group))

    def _own_rows(self, share: Expr) -> tuple[Expr, Expr]:
        """Where a share's queries start in scratch memory, and where its fresh keys' results do."""
        heads = self._op.q.count
        first = self._b.let(2 * self._most_shares * heads + share * (self._query_rows + heads), "own")
        return first, first + self._query_rows

    def _fold_merge(self, span: Span, part: Part, counter: Expr) -> None:
        assert self._counters
        b, per_head = self._b, self._op.value_dim // math.gcd(self._op.value_dim, QUAD)
        with b.when(tirx.all(self._folded, part.count > 1)):
            for _ in self._counters.last(counter, part.count):
                first, end = (head * per_head for head in self._own_heads(span))
                for turn in b.loop(ceil_div(end - first - b.thread, b.threads), "turn"):
                    own = b.let(first + turn * b.threads + b.thread, "own")
                    self._merge_vector(span.token, own, part.count, part.first_row, 1, _PARTS_IN_FLIGHT)

    def _lone_count(self, slots: Expr) -> Expr:
        count = self._b.register(slots)
        with self._b.when(self.tokens > self.batch):
            count.value = self._work.lone_count()
        return self._b.let(count.value, "lones")

    def _lone(self, slot: Expr) -> Expr:
        """The lone token in a slot. No list is written for a step that is all given to decode."""
        token = self._b.register(slot)
        with self._b.when(self.tokens > self.batch):
            token.value = self._work.lone(slot)
        return self._b.let(token.value, "token")

    def _turns(self, slot: Expr) -> Expr:
        b, keys = self._b, self._decode.shape.keys
        token = self._lone(slot)
        position = b.let(self._cache.positions[token], "position")
        return b.let(self._last_key(token, position) // keys - self._first_key(position) // keys + 1, "turns")

    def _merge(self, slots: Expr) -> None:
        b, op = self._b, self._op
        threads, lanes = b.gpu.threads(b.gpu.schedule.threads), min(_MERGE_LANES, b.gpu.profile.subgroup_size)
        runs = ceil_div(op.q.count * op.value_dim // math.gcd(op.value_dim, QUAD), threads // lanes)
        blocks = b.let(tirx.min(ceil_div(_MERGE_BLOCKS, tirx.max(slots, 1)), runs), "blocks")  # per token
        for slot, block in b.launch([slots, blocks], threads):
            with b.when(slot < self._lone_count(slots)):
                parts, first_row = self._work.parts(slot)
                with b.when(parts > 1):
                    token = self._lone(slot)
                    for turn in b.loop(ceil_div(runs - block, blocks), "turn"):
                        own = b.let((turn * blocks + block) * (threads // lanes) + b.thread // lanes, "own")
                        self._merge_vector(token, own, parts, first_row, lanes)

    def _merge_vector(
        self, token: Expr, own: Expr, parts: Expr, first_row: Expr, lanes: int, in_flight: int = 1
    ) -> None:
        """So many `lanes` share the parts, and each loads `in_flight` of them at once."""
        b, op, count = self._b, self._op, math.gcd(self._op.value_dim, QUAD)
        per_head, statistics = op.value_dim // count, Partial.statistics(op.value_dim)
        vector, lane = b.clamped(own, op.q.count * per_head), b.thread % lanes
        peak, sums = b.register(f32(LOWEST)), b.zeros("sums", (count + 1,))  # the last is the total weight
        for turn in b.loop(ceil_div(parts - lane, lanes * in_flight)):
            indices, loaded = [(turn * in_flight + i) * lanes + lane for i in range(in_flight)], []
            for i, index in enumerate(indices):
                index = tirx.min(index, parts - 1) if i else index
                row = b.let((first_row + index) * op.q.count + vector // per_head, "row")
                values = b.load(self._scratch, row, vector % per_head, count)
                loaded.append((values, b.load(self._scratch, row, statistics, 2)))
            for i, (index, (values, part)) in enumerate(zip(indices, loaded, strict=True)):
                higher = b.let(tirx.max(peak.value, part[0]))
                old, new = b.let(exp2(peak.value - higher)), b.let(exp2(part[0] - higher))
                new = tirx.Select(index < parts, new, f32(0)) if i else new
                for k, value in enumerate([*(values[k] for k in range(count)), part[1]]):
                    sums[k] = sums[k] * old + value * new
                peak.value = higher
        highest = b.across(peak.value, lanes, tirx.max)
        decay = b.let(exp2(peak.value - highest))
        totals = [b.across(sums[k] * decay, lanes, operator.add) for k in range(count + 1)]
        with b.when(tirx.all(own < op.q.count * per_head, tirx.EQ(lane, b.index(0)))):
            weight = b.let(with_sink(self._cache.sinks, vector // per_head, highest, totals[-1]))
            b.store(self._out, token, vector, [total / weight for total in totals[:-1]])
