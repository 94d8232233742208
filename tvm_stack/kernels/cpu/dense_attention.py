"""Attention over whole sequences, with online softmax.

Each lane of a vector is one query. Softmax then needs no sum across lanes, any head size and any number of
keys fill the vectors, and a row's bits depend on no other row. A task takes some tiles of queries of one
head, and copies each block of keys and values once for all of them.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
from tvm import tirx

from tvm_stack.kernels.builder import Array, Builder, Expr, Register, run
from tvm_stack.kernels.cpu.schedule import Cpu
from tvm_stack.kernels.cpu.transpose import copy_transposed, transposed
from tvm_stack.kernels.cpu.vector import cast, exp2_negative, fma, like, spans, splat, take
from tvm_stack.kernels.dense_params import AttentionParams
from tvm_stack.ops import DenseAttention

BLOCK = 96  # keys; it fixes the order of the sums
_TASK_QUERIES = 64  # a thread joins its adjacent tasks of one head, as far as they fit
_STACK_FLOATS = 65536  # a task's queries and results, and again its keys and values, shrink to fit in this
_TOGETHER = 2  # keys
_LOWEST = float(np.finfo(np.float32).min)


def dense_attention(cpu: Cpu, op: DenseAttention) -> tirx.PrimFunc:
    return Attention(cpu, op).build()


class Attention:
    """A subclass may multiply another type, of which a lane then holds several elements."""

    dtype, packing = "float32", 1

    def __init__(self, cpu: Cpu, op: DenseAttention) -> None:
        self.op, self.lanes = op, cpu.lanes
        self.b = Builder()
        self.p = AttentionParams(self.b, op)
        self.height = cpu.schedule.floats.tile_rows[0]  # keys, or elements of a value, in registers at once
        self.width = cpu.schedule.floats.vectors * cpu.lanes  # queries in a tile
        self.parts = [run(start, cpu.lanes) for start in range(0, self.width, cpu.lanes)]
        fit = max(_STACK_FLOATS // (op.head_dim + op.value_dim), 1)
        self.task_tiles = max(min(_TASK_QUERIES, fit) // self.width, 1)
        self.joined = 1 if op.causal else max(fit // self.width // self.task_tiles, 1)
        self.tiles = self.joined * self.task_tiles
        self.block = min(BLOCK, fit)

    def build(self) -> tirx.PrimFunc:
        b, p, heads = self.b, self.p, self.op.q.count
        longest = b.register(b.index(0) if self.op.packed else p.queries)
        for item in b.loop(p.batch if self.op.packed else 0, "item"):
            longest.value = tirx.max(longest.value, b.index(p.spans[item, 1]))
        groups = b.let(tirx.ceildiv(longest.value, self.task_tiles * self.width))
        for row, group, count in b.parallel_runs(p.batch * heads, groups, self.joined):
            if self.op.causal:  # threads get equal ranges of tasks, and late queries cost more
                group = b.let(tirx.Select(group % 2 == 0, group // 2, groups - 1 - group // 2))
            self._tasks(row, b.let(group * self.task_tiles * self.width), count)
        return b.finish()

    def _tasks(self, row: Expr, first: Expr, count: Expr) -> None:
        """`row` counts the heads of all items, and `first` is a query."""
        b, p = self.b, self.p
        self.item, self.head = b.let(row // self.op.q.count), b.let(row % self.op.q.count)
        self.query_count, self.key_count = p.queries, p.keys
        if self.op.packed:
            self.offset, self.key_count = (b.let(b.index(p.spans[self.item, i])) for i in range(2))
            self.query_count = self.key_count
        with b.when(first < self.query_count):
            self._allocate()
            left = tirx.ceildiv(self.query_count - first, self.width)
            self._attend(first, b.let(tirx.min(left, count * self.task_tiles)))

    def _at(self, token: Expr, columns: run) -> tuple[Expr, ...]:
        """An index into q, k, v or out, for one of this task's tokens."""
        return (self.offset + token, columns) if self.op.packed else (self.item, token, columns)

    def _allocate(self) -> None:
        b, op = self.b, self.op
        padded, depth = self.block + self.height, op.head_dim // self.packing
        self.queries = b.alloc("queries", (self.tiles, depth, self.width), self.dtype)
        self.mixed = b.alloc("mixed", (self.tiles, op.value_dim, self.width))
        self.peak, self.total = (b.alloc(name, (self.tiles, self.width)) for name in ("peak", "total"))
        self.keys = b.alloc("keys", (padded, depth), self.dtype)
        self.values = b.alloc("values", (-(-self.block // self.packing), op.value_dim), self.dtype)
        self.weights = b.alloc("weights", (padded, self.width))  # holds the bias at first, then scores

    def _attend(self, first: Expr, tiles: Expr) -> None:
        b, op = self.b, self.op
        q_column, k_column, v_column = (b.let(column) for column in self.p.columns(self.head))
        for tile in b.loop(tiles, "tile"):
            self._start(tile, b.let(first + tile * self.width), q_column)
        seen = b.let(tirx.min(first + tiles * self.width, self.key_count)) if op.causal else self.key_count
        for block in b.loop(tirx.ceildiv(seen, self.block), "block"):
            start = b.let(block * self.block)
            count = b.let(tirx.min(seen - start, self.block))
            # Copies of the last key fill the last tile: they raise no peak, and reach no sum.
            for key in b.loop(tirx.ceildiv(count, self.height) * self.height, "key"):
                self._stage_key(key, b.let(start + tirx.min(key, count - 1)), k_column)
            self._stage_values(start, count, v_column)
            for tile in b.loop(tiles, "tile"):
                query = b.let(first + tile * self.width)
                own = b.let(tirx.min(query + self.width - start, count)) if op.causal else count
                with b.when(own > 0):
                    decays = self._softmax(tile, self._score(tile, query, start, own), own)
                    self._mix(tile, decays, own)
        for tile in b.loop(tiles, "tile"):
            self._finish(tile, b.let(first + tile * self.width))

    def _stage_key(self, key: Expr, token: Expr, column: Expr) -> None:
        self._copy(self.keys, key, self.p.k, token, column)

    def _stage_values(self, start: Expr, count: Expr, column: Expr) -> None:
        for key in self.b.loop(count, "key"):
            self._copy(self.values, key, self.p.v, start + key, column)

    def _copy(self, to: Array, row: Expr, source: Array, token: Expr, column: Expr) -> None:
        token = self.b.let(token)
        for start, count in spans(self.b, int(to.buffer.shape[1]), self.lanes):
            to[row, run(start, count)] = source[self._at(token, run(column + start, count))]

    def _row(self, query: Expr) -> Expr:
        return tirx.min(query, self.query_count - 1)

    def _start(self, tile: Expr, query: Expr, column: Expr) -> None:
        b, lanes = self.b, self.lanes
        for vector in b.loop(len(self.parts), "vector"):
            self._start_vector(tile, run(vector * lanes, lanes), query, column)

    def _start_vector(self, tile: Expr, part: run, query: Expr, column: Expr) -> None:
        b, op, lanes = self.b, self.op, self.lanes

        def read(row: Expr, at: run) -> Expr:
            return self.p.q[self._at(self._row(query + part[0] + row), run(column + at[0], at[1]))]

        self._stage_queries(tile, part, read)
        self.peak[tile, part], self.total[tile, part] = splat(_LOWEST, lanes), splat(0.0, lanes)
        for element in b.loop(op.value_dim, "element"):
            self.mixed[tile, element, part] = splat(0.0, lanes)

    def _stage_queries(self, tile: Expr, part: run, read: Callable[[Expr, run], Expr]) -> None:
        def write(element: Expr, vector: Expr) -> None:
            self.queries[tile, element, part] = vector * splat(float(self.op.scale), self.lanes)

        copy_transposed(self.b, self.lanes, self.op.head_dim, read, write)

    def _stage_bias(self, part: run, query: Expr, start: Expr, count: Expr) -> None:
        p = self.p

        def read(row: Expr, at: run) -> Expr:
            place = p.bias_row(self.item, self.head, self._row(query + part[0] + row))
            return p.bias[(*place, run(start + at[0], at[1]))]

        def write(key: Expr, vector: Expr) -> None:
            self.weights[key, part] = vector

        copy_transposed(self.b, self.lanes, count, read, write)
        for extra in range(self.height - 1):
            write(count + extra, self.weights[count - 1, part])

    def _products(self, sums: list[list[Register]], scalars: list[Expr], vectors: list[Expr]) -> None:
        vectors = [self.b.let(vector) for vector in vectors]
        for registers, scalar in zip(sums, scalars, strict=True):
            spread = self.b.let(splat(scalar, self.lanes))
            for total, vector in zip(registers, vectors, strict=True):
                total.value = fma(spread, vector, total.value)

    def _scaled(self, product: Expr, tile: Expr, key: Expr, part: run) -> Expr:
        """The score that a sum of products stands for."""
        return product

    def _score(self, tile: Expr, query: Expr, start: Expr, count: Expr) -> list[Register]:
        """Fills `weights`, and returns the new peaks."""
        b, p, op, lanes = self.b, self.p, self.op, self.lanes
        if op.bias and op.bias.queries:
            for vector in b.loop(len(self.parts), "vector"):
                self._stage_bias(run(vector * lanes, lanes), query, start, count)
        peaks = [b.register(self.peak[tile, part]) for part in self.parts]
        for turn in b.loop(tirx.ceildiv(count, self.height), "step"):
            keys = [turn * self.height + i for i in range(self.height)]
            sums = [[b.register(splat(0, lanes, self.dtype)) for _ in self.parts] for _ in keys]
            for element in b.loop(op.head_dim // self.packing, "element"):
                queries = [self.queries[tile, element, part] for part in self.parts]
                self._products(sums, [self.keys[key, element] for key in keys], queries)
            for key, registers in zip(keys, sums, strict=True):
                for part, total, peak in zip(self.parts, registers, peaks, strict=True):
                    score = self._scaled(total.value, tile, key, part)
                    if op.bias and op.bias.queries:
                        score = score + self.weights[key, part]
                    elif op.bias:
                        place = p.bias_row(self.item, self.head, 0)
                        score = score + splat(p.bias[(*place, start + tirx.min(key, count - 1))], lanes)
                    if op.causal:
                        own = tirx.Ramp(tirx.const(part[0], "int32"), tirx.const(1, "int32"), lanes)
                        visible = own >= splat(cast(start + key - query, "int32"), lanes)
                        score = tirx.Select(visible, score, splat(-math.inf, lanes))
                    self.weights[key, part] = score = b.let(score)
                    peak.value = tirx.max(score, peak.value)
        return peaks

    def _softmax(self, tile: Expr, peaks: list[Register], count: Expr) -> list[Expr]:
        """Turns scores into weights, and returns what the earlier sums shrink by."""
        b, row = self.b, run(0, self.width)
        before = b.let(self.peak[tile, row])
        for part, own in zip(self.parts, peaks, strict=True):
            self.peak[tile, part] = own.value
        peak, total = b.let(self.peak[tile, row]), b.register(splat(0.0, self.width))
        decay = self._weight(before - peak)
        # The weights of several keys are made side by side, as each step waits for the one before.
        peaks_beside = b.let(tirx.Shuffle([peak] * _TOGETHER, [*range(self.width * _TOGETHER)]))
        for turn in b.loop(tirx.ceildiv(count, _TOGETHER), "step"):
            at = turn * _TOGETHER, run(0, _TOGETHER * self.width)
            self.weights[at] = self._weight(self.weights[at] - peaks_beside)
        for key in b.loop(count, "key"):
            total.value = total.value + self.weights[key, row]
            self._note_weights(key)
        self.total[tile, row] = fma(self.total[tile, row], decay, total.value)
        return [b.let(take(decay, *part)) for part in self.parts]

    def _weight(self, x: Expr) -> Expr:
        """exp(x) for x <= 0."""
        return exp2_negative(self.b, x * like(1 / math.log(2), x))

    def _note_weights(self, key: Expr) -> None:
        """Follows the making of a key's weights."""

    def _value_steps(self) -> Iterator[list[Expr]]:
        """Yields some elements of a value at a time."""
        dim = self.op.value_dim
        turns = math.ceil(dim / self.height)  # of nearly one size: a short one would wait on its own sums
        size, longer = divmod(dim, turns)
        for first, times, height in ((0, longer, size + 1), (longer * (size + 1), turns - longer, size)):
            for turn in self.b.loop(times, "step"):
                yield [first + turn * height + i for i in range(height)]

    def _mix(self, tile: Expr, decays: list[Expr], count: Expr) -> None:
        b = self.b
        for elements in self._value_steps():
            sums = [
                [b.register(self.mixed[tile, e, part] * decays[i]) for i, part in enumerate(self.parts)]
                for e in elements
            ]
            for key in b.loop(count, "key"):
                weights = [self.weights[key, part] for part in self.parts]
                self._products(sums, [self.values[key, element] for element in elements], weights)
            for element, registers in zip(elements, sums, strict=True):
                for part, total in zip(self.parts, registers, strict=True):
                    self.mixed[tile, element, part] = total.value

    def _finish(self, tile: Expr, query: Expr) -> None:
        b, p, op, lanes = self.b, self.p, self.op, self.lanes
        zero = splat(0.0, lanes)
        square = b.alloc("square", (lanes, lanes))
        for vector in b.loop(len(self.parts), "vector"):
            part = run(vector * lanes, lanes)
            total = b.let(self.total[tile, part])
            factor = b.let(splat(1.0, lanes) / total)
            for start, count in spans(b, op.value_dim, lanes):
                results = [self.mixed[tile, start + i, part] * factor for i in range(count)]
                if op.zero_empty_rows:
                    results = [tirx.Select(tirx.EQ(total, zero), zero, result) for result in results]
                for row, result in enumerate(transposed(b, results + [zero] * (lanes - count))):
                    square[row, run(0, lanes)] = result
                for row in b.loop(tirx.min(self.query_count - query - part[0], lanes), "row"):
                    where = run(self.head * op.value_dim + start, count)
                    p.out[self._at(query + part[0] + row, where)] = square[row, run(0, count)]
