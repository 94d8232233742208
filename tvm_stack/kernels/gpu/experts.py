"""Mixtures of experts: TopK, and a grouped GEMM on the kernels of a linear layer.

A few tokens take a GEMV for each choice. More are first sorted by expert, on the device, into tiles that each
have one expert. The host launches blocks for as many tiles as there can be, and those left over do nothing.
"""

import math
from collections.abc import Callable, Iterator

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr, reinterpreted, run
from tvm_stack.kernels.gpu import matmul, split_k
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.election import Counters
from tvm_stack.kernels.gpu.layer import Layer
from tvm_stack.kernels.gpu.matrix import Weights
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.quantized import Quantized
from tvm_stack.kernels.gpu.schedule import Gpu, power_above
from tvm_stack.kernels.moe import Parts, rank_key
from tvm_stack.ops import SCRATCH, GroupedLinear, TopK

_EXPERT, _FIRST, _END = range(3)  # a tile's record: its expert, and its places among the sorted choices


def top_k(gpu: Gpu, op: TopK) -> tirx.PrimFunc:
    """A block for each row. A column's place in the result is the number of columns that beat it."""
    b = GpuBuilder(gpu)
    n = b.dim("n")
    scores, out = b.param("scores", (n, op.width)), b.param("out", (n, op.k), "int32")
    threads = gpu.threads(min(gpu.schedule.threads, power_above(op.width)))
    turns = ceil_div(op.width, threads)

    def key(row: Expr, column: Expr) -> Expr:
        own = rank_key(b, scores[row, b.clamped(column, op.width)])
        return b.let(tirx.Select(column < op.width, own, b.index(1 - 2**31)), "key")

    for (row,) in b.launch([n.astype("int32")], threads):
        keys = b.shared("keys", (threads,), "int32")
        for turn in b.loop(turns, "turn"):
            column = b.let(turn * threads + b.thread, "column")
            mine, place = key(row, column), b.register(b.index(0))
            for part in b.loop(turns, "part"):
                b.barrier()
                keys[b.thread] = key(row, part * threads + b.thread)
                b.barrier()
                for i in b.loop(min(threads, op.width)):
                    place.value = place.value + _beats(keys[i], part * threads + i, mine, column)
            with b.when(tirx.all(column < op.width, place.value < op.k)):
                out[row, place.value] = column
    return b.finish()


def top_k_in_block(b: GpuBuilder, op: TopK, scores: Array, out: Array, token: Expr, rows: int) -> None:
    """All the `rows` of one token, whose keys fit in shared memory together."""
    keys = b.shared("keys", (rows, op.width), "int32")
    for row, column in b.spread(rows, op.width):
        keys[row, column] = rank_key(b, scores[token * rows + row, column])
    b.barrier()
    for row, column in b.spread(rows, op.width, unroll=1):
        mine, place = b.let(keys[row, column], "key"), b.register(b.index(0))
        for i in b.loop(op.width):
            place.value = place.value + _beats(keys[row, i], i, mine, column)
        with b.when(place.value < op.k):
            out[token * rows + row, place.value] = column


def _beats(key: Expr, column: Expr, other_key: Expr, other_column: Expr) -> Expr:
    """1 or 0. A lower column wins a tie."""
    return (key > other_key - (column < other_column).astype("int32")).astype("int32")


def grouped_linear(gpu: Gpu, op: GroupedLinear) -> tirx.PrimFunc:
    b = GpuBuilder(gpu)
    layer = _Experts(b, op)
    kernels = matmul.grouped_kernels(gpu, op)
    # No step is too long to sort. Any other caller's gets the GEMV, which needs no scratch memory.
    tokens = matmul.ordered_tokens(b, layer, kernels, layer.n)
    matmul.choose(b, layer, kernels, tirx.Select(layer.n <= layer.most_tokens, tokens, b.index(1)))
    return b.finish()


class _Floats(Array):
    """So many f32 values in an array of int32, from the word `start` on. It is indexed by runs."""

    def __init__(self, b: GpuBuilder, words: Array, start: int, count: int) -> None:
        self._words, self._start = words, start
        super().__init__(b, tirx.decl_buffer([count], "float32", layout=None))  # only its type is used

    def __getitem__(self, index: run) -> Expr:
        return reinterpreted(self._words[run(self._start + index[0], index[1])], "float32")

    def __setitem__(self, index: run, value: Expr) -> None:
        self._words[run(self._start + index[0], index[1])] = reinterpreted(value, "int32")


class _Experts(Layer):
    """Within a block, its tokens are places among the choices, and `tokens` is the end of its expert's."""

    def __init__(self, b: GpuBuilder, op: GroupedLinear) -> None:
        self._grouped = op
        self.most_tokens = max(b.gpu.profile.max_step_tokens, b.gpu.profile.max_head_rows)
        self._sorted = False
        super().__init__(b, op.linear)

    def _declare(self, n: Expr) -> None:
        b, op, linear = self._b, self._grouped, self.op
        self.n = n.astype("int32")
        if linear.quantized_input:
            self.x = Quantized.param(b, "x", n, linear.matrix.columns, op.inputs).array
        else:
            self.x = Parts(b, b.param("x", (n, op.inputs * linear.matrix.columns), linear.x_dtype), op.inputs)
        self.weights = Weights(b, op.matrix)
        self._chosen = b.param("chosen", (n, op.k), "int32")
        self._bias = b.param("bias", (op.matrix.rows,)) if linear.bias else None
        self.residual = None
        self.deterministic = b.deterministic()
        # The sorted choices; the records of tiles, which hold two or more; and the parts of split tiles.
        self._records = self.most_tokens * op.k
        tiles = self._records // 2 + op.experts + 1
        words, floats = self._records + 3 * tiles, split_k.scratch_floats(b.gpu, linear.matrix)
        if floats:
            self.counters, words = Counters(b), ceil_div(words, QUAD) * QUAD
        self._scratch = b.param(SCRATCH, (words + floats,), "int32")
        if floats:
            self.scratch = _Floats(b, self._scratch, words, floats)
        self._out = Parts(b, b.param("out", (n, op.k * self.outputs), linear.out_dtype), op.k)

    def launch(self, output_blocks: int, tokens: int, threads: int) -> Iterator[tuple[Expr, Expr]]:
        self._sorted = tokens > 1
        if self._sorted:
            return super().launch(output_blocks, tokens, threads)
        return self._each_choice(output_blocks, threads)

    def token_blocks(self, size: int) -> Expr:
        self._sorted = True
        self._sort(size)
        return self.n * self._grouped.k // size + self._grouped.experts

    def first_token(self, token_block: Expr, size: int) -> Iterator[Expr]:
        b = self._b
        self._expert, first, self.tokens = (
            b.let(self._scratch[self._record(token_block, field)], "tile")
            for field in (_EXPERT, _FIRST, _END)
        )
        with b.when(first < self.tokens):
            yield first

    def _each_choice(self, output_blocks: int, threads: int) -> Iterator[tuple[Expr, Expr]]:
        b, op = self._b, self._grouped
        for output_block, choice in b.launch([output_blocks, self.n * op.k], threads):
            self._expert, self.tokens = self._bucket(choice), choice + 1
            with b.when(self._expert < op.experts):
                yield output_block, choice
            with b.otherwise(), b.when(tirx.EQ(output_block + b.thread, b.index(0))):
                self._spoil(choice)

    def _sort(self, size: int) -> None:
        """A block for each expert, and one for the choices out of range. Each counts all the choices.

        An expert whose choices start at place p has the tiles from p // size + expert on. That leaves
        it enough, whatever the others' counts, so no block waits for another.
        """
        b, op = self._b, self._grouped
        threads = b.gpu.threads(b.gpu.schedule.threads)

        def dealt(count: Expr) -> Iterator[Expr]:
            for turn in b.loop(ceil_div(count, threads), "turn"):
                item = b.let(turn * threads + b.thread, "item")
                with b.when(item < count):
                    yield item

        for (expert,) in b.launch([op.experts + 1], threads):
            earlier, own = b.register(b.index(0)), b.register(b.index(0))
            for choice in dealt(self.n * op.k):
                bucket = self._bucket(choice)
                earlier.value = earlier.value + (bucket < expert).astype("int32")
                own.value = own.value + tirx.EQ(bucket, expert).astype("int32")
            counts = b.shared("counts", (2, threads), "int32")
            counts[0, b.thread], counts[1, b.thread] = earlier.value, own.value
            b.barrier()
            start, count, place = (b.register(b.index(0)) for _ in range(3))
            for other in b.loop(threads, "other"):
                start.value, count.value = start.value + counts[0, other], count.value + counts[1, other]
                place.value = tirx.Select(other < b.thread, count.value, place.value)
            for choice in dealt(self.n * op.k):
                with b.when(tirx.EQ(self._bucket(choice), expert)):
                    with b.when(expert < op.experts):
                        self._scratch[start.value + place.value] = choice
                        place.value = place.value + 1
                    with b.otherwise():
                        self._spoil(choice)
            first, end = b.let(start.value, "first"), b.let(start.value + count.value, "end")
            tiles = b.let(end // size - first // size + 1, "tiles")
            last = tirx.Select(expert < op.experts, end, b.index(0))  # choices out of range leave empty tiles
            for i in dealt(tiles):
                for field, value in {_EXPERT: expert, _FIRST: first + i * size, _END: last}.items():
                    self._scratch[self._record(first // size + expert + i, field)] = value

    def _record(self, tile: Expr, field: int) -> Expr:
        return tile * 3 + (self._records + field)

    def _bucket(self, choice: Expr) -> Expr:
        """The choice's expert, or the number of experts if it is out of range."""
        b, op = self._b, self._grouped
        expert = b.let(self._chosen[choice // op.k, choice % op.k], "expert")
        return b.let(tirx.Select(tirx.all(expert >= 0, expert < op.experts), expert, b.index(op.experts)))

    def _spoil(self, choice: Expr) -> None:
        for column in self._b.loop(self.outputs, "column"):
            self._b.store(self._out, choice, column, [f32(math.nan)])

    def _output_row(self, token: Expr) -> Expr:
        return self._b.let(self._scratch[token], "choice") if self._sorted else token

    def input_row(self, token: Expr) -> Expr:
        choice = self._output_row(self._b.clamped(token, self.tokens))
        return self._b.let(choice // (self._grouped.k // self._grouped.inputs), "input")

    def input_rows(self, first: Expr, count: int, stride: int, clamped: bool) -> Callable[[Expr], Expr]:
        """The rows are looked up once, and kept in registers."""
        rows = self._b.alloc("inputs", (count,), "int32")
        for i in self._b.unrolled(count):
            rows[i] = self.input_row(first + i * stride)
        return rows.__getitem__
