"""One attention block's work: a span of tokens, some query heads of one KV head, and a range of keys."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.intrinsics import exp2
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.pages import Cache
from tvm_stack.kernels.paged import first_seen, head_slope

LOWEST = -3e38  # finite, so that a row that has seen no key yet makes no NaN
_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Shape:
    """Row r of a block is query head r % heads of token r // heads."""

    threads: int
    tokens: int
    heads: int
    keys: int  # keys taken in each turn

    @classmethod
    def of(cls, threads: int, rows: int, keys: int, group: int, lone: bool) -> "Shape":
        heads = ceil_div(group, ceil_div(group, rows))
        return cls(threads, 1 if lone else rows // heads, heads, keys)


def with_sink(sinks: Array | None, head: Expr, peak: Expr, total: Expr) -> Expr:
    """The total weight of all a row's keys, each 2 ** (score - peak), and of its head's sink."""
    return total if sinks is None else total + exp2(sinks[head] * f32(_LOG2_E) - peak)


class Attender(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def rounds(self) -> bool:
        """Whether it multiplies f16 values, and not f32."""

    def attend(self, b: GpuBuilder, span: "Span") -> None: ...


@dataclass(frozen=True)
class Partial:
    """Where a block that has only some of the keys leaves its result: a row of `scratch` for each head.

    The row holds the weighted sum of values, and in its last quad the peak score and the total weight.
    """

    scratch: Array
    first_row: Expr
    needed: Expr  # false if the block has all the keys after all

    @staticmethod
    def width(value_dim: int) -> int:
        return int(ceil_div(value_dim, QUAD) + 1) * QUAD

    @staticmethod
    def statistics(value_dim: int) -> int:
        """Where the peak and the total lie, in pairs."""
        return Partial.width(value_dim) // 2 - 2


@dataclass(frozen=True)
class Fresh:
    """A range of keys that a block has taken apart from its tiles, as `fresh_keys.py` describes.

    Its span's `queries` are then scratch memory, which also has those keys' partial results.
    """

    first: Expr
    end: Expr
    query_row: Expr  # the queries of all heads run on from here
    first_row: Expr


@dataclass(frozen=True)
class Span:
    """Rows and turns start at multiples of their sizes, so a token's sums do not depend on its neighbours."""

    shape: Shape
    cache: Cache
    queries: Array
    out: Array
    sequence: Expr
    token: Expr  # the token of row 0
    position: Expr
    tokens: tuple[Expr, Expr]  # the range, counted from row 0's, that is this block's to do
    kv_head: Expr
    head: Expr  # the first query head, among those of the KV head
    keys: tuple[Expr, Expr]  # the range of positions that it may read
    first_end: Expr  # the last position that its first token sees, in an op that takes ends
    partial: Partial | None = None
    fresh: Fresh | None = None

    @property
    def query_factor(self) -> Expr:
        """Scores are kept as powers of two. With a softcap, `capped` takes them there."""
        op = self.cache.op
        return f32(op.scale if op.softcap else op.scale * _LOG2_E)

    def capped(self, product: Expr) -> Expr:
        cap = self.cache.op.softcap
        return tirx.tanh(product * f32(1 / cap)) * f32(cap * _LOG2_E) if cap else product

    @property
    def turns(self) -> Expr:
        return ceil_div(self.keys[1], self.shape.keys) - self.keys[0] // self.shape.keys

    def first_key(self, turn: Expr) -> Expr:
        return (self.keys[0] // self.shape.keys + turn) * self.shape.keys

    def readable(self, key: Expr, offset: int) -> Expr:
        """Whether key + offset may be read. Other slots may hold NaN, which a zero weight passes on."""
        before_end = self.keys[1] - key > offset
        before_end = tirx.all(before_end, self.in_pool(key + offset)) if self.fresh else before_end
        return tirx.all(before_end, self.keys[0] - key <= offset) if self.cache.op.window else before_end

    def in_pool(self, key: Expr) -> Expr:
        """Whether it is not fresh."""
        return tirx.any(key < self.fresh.first, key >= self.fresh.end) if self.fresh else None

    def nearest_readable(self, key: Expr) -> Expr:
        """It may be fresh."""
        return tirx.max(tirx.min(key, self.keys[1] - 1), self.keys[0])

    def visible(self, row: Expr, key: Expr) -> Expr:
        op, age = self.cache.op, self.age(row, key)
        reached = key <= self.cache.ends[self.token + self._offset(row)] if op.takes_ends else age >= 0
        reached = tirx.all(reached, self.in_pool(key)) if self.fresh else reached
        if op.chunked:
            return tirx.all(reached, key >= first_seen(op, self.position + row // self.shape.heads))
        return tirx.all(reached, age < op.window) if op.window else reached

    def age(self, row: Expr, key: Expr) -> Expr:
        """How many positions a key lies before a row's token."""
        return self.position + row // self.shape.heads - key

    def slope(self, b: GpuBuilder, row: Expr) -> Expr:
        """What a row's score loses for each position of a key's age."""
        return head_slope(b, self.cache.op, self.query(b, row)[1])

    def bias(self, head: Expr, age: Expr) -> Expr:
        """What a score gains from its head's learned table."""
        assert self.cache.biases
        distance = tirx.min(tirx.max(age, 0), self.cache.op.distances - 1)
        return self.cache.biases[head, distance] * f32(_LOG2_E)

    def hides_any(self, first_key: Expr) -> Expr:
        """Whether some row cannot see some key of a turn."""
        op, last = self.cache.op, self.position + self.tokens[1] - 1
        end = self.first_end if op.takes_ends else self.position + self.tokens[0]
        if self.fresh:
            end = tirx.Select(self.fresh.first < self.fresh.end, self.fresh.first - 1, end)
        ahead = first_key + (self.shape.keys - 1) > end
        if op.chunked:
            return tirx.any(ahead, first_key < first_seen(op, last))
        return tirx.any(ahead, last - first_key >= op.window) if op.window else ahead

    def _offset(self, row: Expr) -> Expr:
        return tirx.max(tirx.min(row // self.shape.heads, self.tokens[1] - 1), self.tokens[0])

    def query(self, b: GpuBuilder, row: Expr) -> tuple[Expr, Expr]:
        """A row's place in `queries`, and its head. A row without work repeats another's."""
        token, head = self._place(b, row)
        return self.fresh.query_row if self.fresh else token, head

    def _place(self, b: GpuBuilder, row: Expr) -> tuple[Expr, Expr]:
        offset, head = self._offset(row), b.clamped(self.head + row % self.shape.heads, self._group)
        return b.let(self.token + offset, "token"), b.let(self.kv_head * self._group + head, "head")

    def writer(
        self, b: GpuBuilder, row: Expr, peak: Expr, total: Expr
    ) -> Iterator[Callable[[Expr, Sequence[Expr]], None]]:
        """Yields write(index, sums), for columns [index * len(sums), +len(sums)) of a row that has work."""
        offset, dim = row // self.shape.heads, self.cache.op.value_dim
        in_group = self.head + row % self.shape.heads < self._group
        with b.when(tirx.all(offset >= self.tokens[0], offset < self.tokens[1], in_group)):
            token, head = self._place(b, row)
            peak, total, joined = self._with_fresh(b, head, peak, total)

            def finish(index: Expr, sums: Sequence[Expr]) -> None:
                b.store(
                    self.out,
                    token,
                    head * (dim // len(sums)) + index,
                    [s * inverse for s in joined(index, sums)],
                )

            def leave(index: Expr, sums: Sequence[Expr]) -> None:
                assert self.partial
                scratch, place = self.partial.scratch, self.partial.first_row + head
                b.store(scratch, place, index, joined(index, sums))
                with b.when(tirx.EQ(b.index(index), b.index(0))):
                    b.store(scratch, place, Partial.statistics(dim), [peak, total])

            if self.partial:
                with b.when(self.partial.needed):
                    yield leave
            with b.otherwise() if self.partial else b.guard(False, None):
                inverse = b.let(f32(1) / with_sink(self.cache.sinks, head, peak, total))
                yield finish

    def _with_fresh(
        self, b: GpuBuilder, head: Expr, peak: Expr, total: Expr
    ) -> tuple[Expr, Expr, Callable[[Expr, Sequence[Expr]], Sequence[Expr]]]:
        """Gives a row's peak and total with its fresh keys', and what adds their values to its sums."""
        if not (fresh := self.fresh):
            return peak, total, lambda _, sums: sums

        def loaded(index: Expr, otherwise: list[float]) -> list[Expr]:
            registers = [b.register(f32(value)) for value in otherwise]
            with b.when(fresh.first < fresh.end):
                values = b.load(self.queries, fresh.first_row + head, index, len(registers))
                for i, register in enumerate(registers):
                    register.value = values[i]
            return [register.value for register in registers]

        def joined(index: Expr, sums: Sequence[Expr]) -> list[Expr]:
            return [x * old + y * new for x, y in zip(sums, loaded(index, [0] * len(sums)), strict=True)]

        its_peak, its_total = loaded(Partial.statistics(self.cache.op.value_dim), [LOWEST, 0])
        higher = b.let(tirx.max(peak, its_peak))
        old, new = b.let(exp2(peak - higher)), b.let(exp2(its_peak - higher))
        return higher, b.let(total * old + its_total * new), joined

    @property
    def _group(self) -> int:
        return self.cache.op.q.count // self.cache.op.k.count
