"""Recurrent ops. A task takes some channels through all of a run's tokens, one after another.

Channels never meet, so the bits depend on neither the tasks nor how the tokens are cut into steps.
"""

import operator
from collections.abc import Callable, Iterator

from tvm import tirx

from tvm_stack.kernels.builder import Array, Builder, Expr, run
from tvm_stack.kernels.cpu.schedule import Cpu
from tvm_stack.kernels.cpu.vector import exp, fma, fold, like, llvm, pad, prefetch, spans, splat, unrolled
from tvm_stack.kernels.slots import SlotParams, largest_divisor
from tvm_stack.ops import NO_SLOT, CausalConv, Heads, Scan
from tvm_stack.ops.scan import L2_EPSILON

_LINE = 16  # floats in a cache line
_LEAST_LOG_DECAY = -46.0  # a smaller decay counts as 0, or the state would get subnormals, which are slow


def causal_conv(cpu: Cpu, op: CausalConv) -> tirx.PrimFunc:
    """A slot is [history, channels], oldest first."""
    b = Builder()
    p, lanes = SlotParams(b, op), largest_divisor(op.channels, cpu.lanes)
    vectors = largest_divisor(op.channels // lanes, max(cpu.schedule.scan.conv_channels // lanes, 1))
    size, parts = vectors * lanes, op.channels // (vectors * lanes)

    for task in b.parallel(p.batch * parts):
        tokens, start = p.run(task // parts), b.let(task % parts * size)
        weights, seen = b.alloc("weights", (op.taps, size)), b.alloc("seen", (op.history, size))

        def state_vectors(start: Expr = start) -> Iterator[tuple[tuple[int, run], run]]:
            for age in range(op.history):
                for i in b.loop(vectors):
                    yield (age, run(i * lanes, lanes)), run(age * op.channels + start + i * lanes, lanes)

        for i in b.loop(vectors):
            mixed = b.let(p.inputs["weight"][run((start + i * lanes) * op.taps, lanes * op.taps)])
            for tap in range(op.taps):
                places = [tirx.const(lane * op.taps + tap, "int32") for lane in range(lanes)]
                weights[tap, run(i * lanes, lanes)] = tirx.Shuffle([mixed], places)
        with b.when(tokens.source == NO_SLOT):
            for own, _ in state_vectors():
                seen[own] = splat(0.0, lanes)
        with b.otherwise():
            for own, stored in state_vectors():
                seen[own] = p.pool[tokens.source, stored]
        for token, slot in p.each_token(tokens):
            for i in b.loop(vectors):
                here, channels = run(i * lanes, lanes), run(start + i * lanes, lanes)
                window = [b.let(seen[age, here]) for age in range(op.history)]
                window.append(b.let(p.inputs["x"][token, run(op.x.offset + start + i * lanes, lanes)]))
                total = p.inputs["bias"][channels] if op.bias else splat(0.0, lanes)
                for tap in range(op.taps):
                    total = b.let(fma(weights[tap, here], window[tap * op.dilation], total))
                if op.silu:
                    total = total / (like(1.0, total) + exp(b, total * like(-1.0, total)))
                p.out[token, channels] = total
                for age in range(op.history):
                    seen[age, here] = window[age + 1]
            with b.when(p.stays(tokens, token, slot)):
                for own, stored in state_vectors():
                    p.pool[slot, stored] = seen[own]
    return b.finish()


def scan(cpu: Cpu, op: Scan) -> tirx.PrimFunc:
    """A slot is [heads, panels, key_dim, a panel's columns], and a task takes adjacent panels of one head.

    Each token reads the state from the last token's slot and writes it to its own, so nothing is copied.
    """
    b = Builder()
    p, width = SlotParams(b, op), largest_divisor(op.value_dim, _LINE)
    panels = largest_divisor(op.value_dim // width, max(cpu.schedule.scan.vectors * cpu.lanes // width, 1))
    parts = op.value_dim // (panels * width)
    for task in b.parallel(p.batch * op.v.count * parts):
        tokens = p.run(task // (op.v.count * parts))
        own = _ScanTask(b, cpu, op, p, b.let(task // parts % op.v.count), b.let(task % parts), panels, width)
        source = b.register(tokens.source)
        for token, slot in p.each_token(tokens):
            with b.when(source.value == NO_SLOT):
                own.clear(slot)
                source.value = slot
            own.advance(token, b.let(source.value), slot)
            source.value = slot
    return b.finish()


class _ScanTask:
    def __init__(
        self, b: Builder, cpu: Cpu, op: Scan, p: SlotParams, head: Expr, part: Expr, panels: int, width: int
    ) -> None:
        self._b, self._op, self._p, self._head, self._width = b, op, p, head, width
        self._columns = [b.let((part * panels + panel) * width) for panel in range(panels)]
        self._unroll = largest_divisor(op.key_dim, cpu.schedule.scan.unroll)
        self._ahead = cpu.schedule.scan.prefetch_bytes // 4
        self._q, self._k, self._decays, self._decayed_k = (
            b.alloc(name, (op.key_dim,)) for name in ("q", "k", "decays", "decayed_k")
        )

    def clear(self, slot: Expr) -> None:
        for row in self._b.loop(self._op.key_dim):
            for column in self._columns:
                self._p.pool[slot, self._place(row, column)] = splat(0.0, self._width)

    def advance(self, token: Expr, source: Expr, slot: Expr) -> None:
        b, op, p, width = self._b, self._op, self._p, self._width
        self._read_head(self._q, "q", op.q, token, op.scale)
        self._read_head(self._k, "k", op.k, token, 1.0)
        first = op.v.offset + self._head * op.v.stride
        news = [b.let(p.inputs["v"][token, run(first + column, width)]) for column in self._columns]
        if op.per_channel and not op.corrects:
            betas = [b.let(p.inputs["beta"][token, self._output(column)]) for column in self._columns]
        else:
            betas = [b.let(splat(p.inputs["beta"][token, self._head], width))] * len(news)
        decay = self._decay(token, betas)
        if op.corrects:
            known = [b.register(splat(0.0, width)) for _ in news]
            for row in unrolled(b, op.key_dim, self._unroll):
                key = b.let(splat(self._decayed_k[row], width))
                for total, column in zip(known, self._columns, strict=True):
                    total.value = fma(key, self._load(source, row, column, first=True), total.value)
            news = [value - total.value for value, total in zip(news, known, strict=True)]
        news = [b.let(value * beta) for value, beta in zip(news, betas, strict=True)]
        totals = [b.register(splat(0.0, width)) for _ in news]
        for row in unrolled(b, op.key_dim, self._unroll):
            key, query = b.let(splat(self._k[row], width)), b.let(splat(self._q[row], width))
            for panel, (total, column) in enumerate(zip(totals, self._columns, strict=True)):
                before = self._load(source, row, column, first=not op.corrects)
                state = b.let(fma(key, news[panel], before * decay(row, panel)))
                p.pool[slot, self._place(row, column)] = state
                total.value = fma(query, state, total.value)
        for total, column in zip(totals, self._columns, strict=True):
            p.out[token, self._output(column)] = total.value

    def _decay(self, token: Expr, betas: list[Expr]) -> Callable[[Expr, int], Expr]:
        """Gives the decay as a function of a row and a panel. For the delta rule, it also decays the key."""
        b, op, width, given = self._b, self._op, self._width, self._p.inputs["decay"]
        if op.per_channel and op.corrects:
            for start, count in spans(b, op.key_dim, _LINE):
                rows = run(start, count)
                self._decays[rows] = _exp(b, given[token, run(self._head * op.key_dim + start, count)])
                self._decayed_k[rows] = self._k[rows] * self._decays[rows]
            return lambda row, _: splat(self._decays[row], width)
        if op.per_channel:

            def own(row: Expr, panel: int) -> Expr:
                start = (self._head * op.key_dim + row) * op.value_dim + self._columns[panel]
                return _exp(b, given[run(start, width)] * betas[panel])

            return own
        if not op.corrects:
            shared = _exp(b, given[self._head] * self._p.inputs["beta"][token, self._head])
            return lambda *_: splat(shared, width)
        shared = _exp(b, given[token, self._head])
        for start, count in spans(b, op.key_dim, _LINE):
            self._decayed_k[run(start, count)] = self._k[run(start, count)] * splat(shared, count)
        return lambda *_: splat(shared, width)

    def _read_head(self, into: Array, name: str, heads: Heads, token: Expr, scale: float) -> None:
        b, op, source = self._b, self._op, self._p.inputs[name]
        first = b.let(heads.offset + self._head // (op.v.count // heads.count) * heads.stride)
        factor = splat(scale, 1)
        if op.normalize:
            squares = b.register(splat(0.0, _LINE))
            for start, count in spans(b, op.key_dim, _LINE):
                part = b.let(pad(source[token, run(first + start, count)], _LINE))
                squares.value = fma(part, part, squares.value)
            total = fold(b, squares.value, operator.add) + splat(L2_EPSILON, 1)
            root = b.let(llvm("llvm.sqrt", "float32", total))
            # An overflowed sum of squares would scale the head to zeros; root / root makes it NaN instead.
            factor = b.let(factor * (root / root) / root)
        for start, count in spans(b, op.key_dim, _LINE):
            into[run(start, count)] = source[token, run(first + start, count)] * splat(factor, count)

    def _load(self, slot: Expr, row: Expr, column: Expr, first: bool) -> Expr:
        """A run's first pass over the state finds it in memory, and not in a cache."""
        place = self._place(row, column)
        if first and self._ahead:
            prefetch(self._b, self._p.pool[slot, place[0] + self._ahead])
        return self._p.pool[slot, place]

    def _place(self, row: Expr, column: Expr) -> run:
        op = self._op
        return run((self._head * op.value_dim + column) * op.key_dim + row * self._width, self._width)

    def _output(self, column: Expr) -> run:
        return run(self._head * self._op.value_dim + column, self._width)


def _exp(b: Builder, x: Expr) -> Expr:
    x = b.let(x)
    return b.let(tirx.Select(x < like(_LEAST_LOG_DECAY, x), like(0.0, x), exp(b, x)))
