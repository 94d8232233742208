"""What CPU and GPU kernels share about the paged cache."""

import math
from dataclasses import dataclass
from typing import Self

from tvm import tirx

from tvm_stack.kernels.builder import Array, Builder, Expr, lane_count, reinterpreted
from tvm_stack.ops import Attention
from tvm_stack.ops.narrow import LARGEST_LEVELS

LARGEST_F16 = 65504.0
_TINY_BITS, _INFINITY_BITS, _NAN_HIGH_BITS = 0x0DA24260, 0x7F800000, 0x7FC0  # the first is 1e-30
_LEAST_F16_EXPONENT = 127 - 14  # of a normal number, with f32's bias


@dataclass(frozen=True)
class PagedCache:
    """The plan, the pool and the op's weight, as kernel parameters. Each target adds its pages' layout."""

    op: Attention
    positions: Array
    sequences: Array
    block_table: Array
    ends: Array  # the positions, in causal attention
    pool: Array
    sinks: Array | None
    biases: Array | None

    @classmethod
    def params(cls, b: Builder, op: Attention, n: Expr) -> Self:
        positions = b.param("positions", (n,), "int32")
        return cls(
            op,
            positions,
            b.param("sequences", (n,), "int32"),
            b.param("block_table", (b.dim("batch"), b.dim("width")), "int32"),
            b.param("ends", (n,), "int32") if op.takes_ends else positions,
            b.param("pool", (b.dim("pages"), op.page_elements), op.pool_dtype),
            b.param("sinks", (op.q.count,)) if op.sinks else None,
            b.param("biases", (op.q.count, op.distances)) if op.distances else None,
        )


def first_seen(op: Attention, position: Expr) -> Expr:
    """The first position that a token attends to, in an op with a window."""
    return position // op.window * op.window if op.chunked else tirx.max(position + 1 - op.window, 0)


def head_slope(b: Builder, op: Attention, head: Expr) -> Expr:
    """A query head's ALiBi slope, for scores that are powers of two."""
    first, *others = (tirx.const(slope * math.log2(math.e), "float32") for slope in op.slopes)
    head, found = b.let(head, "head"), b.register(first)
    for index, slope in enumerate(others):
        found.value = tirx.Select(head > index, slope, found.value)
    return found.value


def page_scale(b: Builder, peak_bits: Expr, kv_dtype: str) -> tuple[Expr, Expr]:
    """Gives a quantized pool's scale as (bf16 bits, value), from the bits of a head's largest magnitude."""
    peak_bits = b.let(tirx.max(peak_bits, _TINY_BITS))
    finite = tirx.reinterpret("float32", tirx.min(peak_bits, _INFINITY_BITS))
    exact = tirx.reinterpret("int32", finite / tirx.const(LARGEST_LEVELS[kv_dtype], "float32"))
    bits = b.let(
        tirx.Select(peak_bits < _INFINITY_BITS, (exact + 0xFFFF) >> 16, tirx.const(_NAN_HIGH_BITS, "int32"))
    )
    return bits, b.let(tirx.reinterpret("float32", bits << 16))


def e4m3_code(b: Builder, level: Expr) -> Expr:
    """The byte of an e4m3 page that is nearest to an f32 level, as an int32. It takes vectors too.

    Adding a power of two leaves the rounded mantissa, with its leading one, in the sum's low bits.
    """

    def whole(number: int) -> Expr:
        scalar = tirx.const(number, "int32")
        return scalar if lane_count(level) == 1 else tirx.Broadcast(scalar, lane_count(level))

    bits = b.let(reinterpreted(b.let(level), "int32"))
    size = b.let(bits & whole(0x7FFFFFFF))
    exponent = b.let(tirx.max(size >> 23, whole(_LEAST_F16_EXPONENT)))
    power = b.let(exponent + whole(20) << 23)
    total = reinterpreted(size, "float32") + reinterpreted(power, "float32")
    mantissa = reinterpreted(total, "int32") - power
    return mantissa + (exponent - whole(_LEAST_F16_EXPONENT) << 3) | bits >> 24 & whole(0x80)
