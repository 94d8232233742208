"""The lists of a step's attention work, which one block writes into scratch memory.

A span is its first token and its end. A lone token also has the count and the place of its parts, which
decode fills in. Scratch memory holds floats, which are exact for numbers this small.
"""

from collections.abc import Iterator

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr
from tvm_stack.kernels.gpu.block import GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.pages import Cache
from tvm_stack.kernels.gpu.schedule import Gpu

_SPAN_COUNT, _LONE_COUNT = range(2)  # the header's fields
_FIRST, _END, _TOKEN, _PARTS, _FIRST_ROW = _FIELDS = range(5)  # entry i has span i and lone token i


class WorkList:
    def __init__(self, b: GpuBuilder, scratch: Array, first_row: int) -> None:
        self._b, self._scratch, self._first_row = b, scratch, first_row

    @staticmethod
    def rows(gpu: Gpu, width: int) -> int:
        return int(ceil_div((1 + gpu.profile.max_step_tokens) * len(_FIELDS), width))

    def _place(self, entry: Expr, field: int) -> tuple[Expr, Expr]:
        """Entry -1 is the header."""
        at, width = self._b.index((entry + 1) * len(_FIELDS) + field), int(self._scratch.buffer.shape[1])
        return self._first_row + at // width, at % width

    def _get(self, entry: Expr, field: int) -> Expr:
        return self._b.let(self._scratch[self._place(entry, field)].astype("int32"), "listed")

    def _set(self, entry: Expr, field: int, value: Expr) -> None:
        self._scratch[self._place(entry, field)] = value.astype("float32")

    def span_count(self) -> Expr:
        return self._get(-1, _SPAN_COUNT)

    def lone_count(self) -> Expr:
        return self._get(-1, _LONE_COUNT)

    def span(self, index: Expr) -> tuple[Expr, Expr]:
        return self._get(index, _FIRST), self._get(index, _END)

    def lone(self, index: Expr) -> Expr:
        return self._get(index, _TOKEN)

    def parts(self, index: Expr) -> tuple[Expr, Expr]:
        return self._get(index, _PARTS), self._get(index, _FIRST_ROW)

    def set_parts(self, index: Expr, count: Expr, first_row: Expr) -> None:
        self._set(index, _PARTS, count)
        self._set(index, _FIRST_ROW, first_row)

    def write(self, cache: Cache, tokens: Expr, size: int, deterministic: Expr) -> None:
        """Spans have up to `size` tokens. A deterministic call makes spans of the lone tokens too."""
        b, threads = self._b, self._b.gpu.threads(self._b.gpu.schedule.threads)
        each, only_spans = b.let(ceil_div(tokens, threads), "each"), b.let(deterministic.astype("int32"))

        def counted() -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
            """Yields this thread's tokens. Each is lone or in a span, and may start or end that."""
            for i in b.loop(tirx.min(each, tokens - b.thread * each)):
                token = b.let(b.thread * each + i, "token")
                sequence, offset = b.let(cache.sequences[token]), b.let(cache.positions[token] % size)
                before = b.let(cache.sequences[tirx.max(token - 1, 0)], "before")
                after = b.let(cache.sequences[tirx.min(token + 1, tokens - 1)], "after")
                first = tirx.any(token < 1, tirx.NE(before, sequence))
                last = tirx.any(token + 1 >= tokens, tirx.NE(after, sequence))
                lone = tirx.all(first, last, only_spans < 1)
                starts = tirx.all(tirx.Not(lone), tirx.any(first, offset < 1))
                spans.value = spans.value + starts.astype("int32")
                lones.value = lones.value + lone.astype("int32")
                yield token, lone, starts, tirx.any(last, offset + 1 >= size)

        for _ in b.launch([1], threads):
            spans, lones = b.register(b.index(0)), b.register(b.index(0))
            list(counted())
            spans.value, lones.value = (b.prefix_sum(x.value, threads) for x in (spans, lones))
            for token, lone, starts, ends in counted():
                with b.when(lone):
                    self._set(lones.value - 1, _TOKEN, token)
                with b.otherwise():
                    with b.when(starts):
                        self._set(spans.value - 1, _FIRST, token)
                    with b.when(ends):
                        self._set(spans.value - 1, _END, token + 1)
            with b.when(tirx.EQ(b.thread, b.index(threads - 1))):
                self._set(-1, _SPAN_COUNT, spans.value)
                self._set(-1, _LONE_COUNT, lones.value)
