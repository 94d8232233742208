"""RoPE, fused with the write of K and V to their page.

A page is [kv head]( K as [head_dim][token], then V as [token][head_dim] ), so that neither of
attention's products needs a horizontal sum. In a quantized pool, [kv head][K, V][token] scales follow.
Latent attention has only the second half, whose rows are so long that a horizontal sum costs little.
"""

from collections.abc import Iterator

from tvm import tirx

from tvm_stack.kernels.builder import Array, Builder, Expr, run
from tvm_stack.kernels.cpu.schedule import Cpu
from tvm_stack.kernels.cpu.vector import (
    absolute,
    bitcast,
    cast,
    fma,
    fold,
    like,
    pad,
    round_to_int,
    spans,
    splat,
)
from tvm_stack.kernels.paged import LARGEST_F16, PagedCache, e4m3_code, page_scale
from tvm_stack.ops import PAGE_SIZE, SCALE_BYTES, Attention

KEYS, VALUES = 0, 1


class Cache(PagedCache):
    def key(self, head: Expr, slot: Expr, element: Expr) -> Expr:
        return (head * 2 * self.op.head_dim + element) * PAGE_SIZE + slot

    def value(self, head: Expr, slot: Expr, element: Expr) -> Expr:
        return self._row(head, VALUES, slot) * self.op.head_dim + element

    def scale(self, head: Expr, side: int, slot: Expr) -> Expr:
        data = self.op.sides * self.op.k.count * PAGE_SIZE * self.op.head_dim
        return data + self._row(head, side, slot) * SCALE_BYTES

    def _row(self, head: Expr, side: int, slot: Expr) -> Expr:
        return (head * 2 + side if self.op.v else head) * PAGE_SIZE + slot


def write_pages(cpu: Cpu, op: Attention) -> tirx.PrimFunc:
    assert not (op.q_norm or op.k_norm), "the CPU keeps head norms as ops of their own"
    b, dim, half = Builder(), op.head_dim, op.rotary_dim // 2
    n = b.dim("n")
    sources = {name: b.param(name, (n, heads.width)) for name, heads in op.layouts.items()}
    angles = [b.param(name, (n, op.rotary_dim)) for name in ("cos", "sin") if op.rotary_dim]
    cache = Cache.params(b, op, n)
    queries = b.param("queries", (n, op.q.count * dim)) if "q" in sources else None

    def rotated(source: Array, token: Expr, base: Expr) -> Iterator[tuple[Expr, int, Expr]]:
        """Yields one head after RoPE, as (start, count, values)."""
        for start, count in spans(b, half, cpu.lanes):
            cos, sin = angles
            low, high = (b.let(source[token, run(base + start + shift, count)]) for shift in (0, half))
            first, second = run(start, count), run(start + half, count)
            yield start, count, fma(low, cos[token, first], high * like(-1.0, high) * sin[token, first])
            yield start + half, count, fma(high, cos[token, second], low * sin[token, second])
        for start, count in spans(b, dim - 2 * half, cpu.lanes):
            yield start + 2 * half, count, source[token, run(base + start + 2 * half, count)]

    def stored(head: Array, page: Expr, scale_at: Expr) -> Iterator[tuple[run, Expr]]:
        """Yields one head in the pool's type. This also writes any scale."""
        if op.quantized:
            peak = b.register(splat(0, cpu.lanes, "int32"))
            for start, count in spans(b, dim, cpu.lanes):
                magnitudes = pad(absolute(head[run(start, count)]), cpu.lanes)
                peak.value = tirx.max(peak.value, bitcast(magnitudes, "int32"))
            bits, scale = page_scale(b, fold(b, peak.value, tirx.max), op.kv_dtype)
            cache.pool[page, run(scale_at, SCALE_BYTES)] = bitcast(cast(bits, "uint16"), "int8")
        for start, count in spans(b, dim, cpu.lanes):
            values = head[run(start, count)]
            if op.quantized:
                values = (e4m3_code if op.kv_dtype == "e4m3" else round_to_int)(
                    b, values / splat(scale, count)
                )
            elif op.kv_dtype == "float16":
                # An infinite key can get a weight of zero and go unnoticed; NaN cannot.
                too_large = absolute(values) > like(LARGEST_F16, values)
                values = tirx.Select(too_large, splat(float("nan"), count), values)
            yield run(start, count), cast(values, op.pool_dtype)

    for token in cpu.each_row(b, n, sum(heads.count for heads in op.layouts.values()) * dim):
        if queries:
            for head in b.loop(op.q.count, "head"):
                for start, count, values in rotated(sources["q"], token, op.q.offset + head * op.q.stride):
                    queries[token, run(head * dim + start, count)] = values
        position = b.let(b.index(cache.positions[token]))
        page = b.let(b.index(cache.block_table[cache.sequences[token], position // PAGE_SIZE]))
        slot = b.let(position % PAGE_SIZE)
        for head in b.loop(op.k.count, "head"):
            key = value = b.alloc("key", (dim,))
            for start, count, values in rotated(sources["k"], token, op.k.offset + head * op.k.stride):
                key[run(start, count)] = values
            if op.v:
                value, first = b.alloc("value", (dim,)), op.v.offset + head * op.v.stride
                for start, count in spans(b, dim, cpu.lanes):
                    value[run(start, count)] = sources["v"][token, run(first + start, count)]
                column = b.alloc("column", (dim,), op.pool_dtype)
                for where, values in stored(key, page, cache.scale(head, KEYS, slot)):
                    column[where] = values
                for element in b.loop(dim):
                    cache.pool[page, cache.key(head, slot, element)] = column[element]
            for (start, count), values in stored(value, page, cache.scale(head, VALUES, slot)):
                cache.pool[page, run(cache.value(head, slot, start), count)] = values
    return b.finish()
