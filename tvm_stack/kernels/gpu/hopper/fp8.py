"""The GEMM's products of FP8 weights with FP8 activations, which `wgmma` takes at twice the rate of f16.

A first launch rounds each token's activations under one scale. They are then [tokens, columns] bytes, and
after those [tokens] f32 scales. The weights keep the layout that the unpacking kernel reads, in which a
thread has two adjacent columns of each octet. `wgmma` wants four adjacent ones, so within each run of 16 the
activations are put in the weights' order.
"""

from collections.abc import Callable

from tvm import tirx

from tvm_stack.formats.factors import LARGEST_E4M3
from tvm_stack.kernels.builder import Array, Expr, reinterpreted, run
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.hopper import warpgroup
from tvm_stack.kernels.gpu.hopper.tiling import OCTET, Tiling
from tvm_stack.kernels.gpu.hopper.warpgroup import PANEL_WORDS, WARP, Operand
from tvm_stack.kernels.gpu.intrinsics import call
from tvm_stack.kernels.gpu.layer import Layer, Scratch
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.schedule import power_above
from tvm_stack.ops import Linear
from tvm_stack.ops.narrow import LEAST_PEAK

_RUN = 16  # columns, which become one vector
_LOADS_IN_FLIGHT = 4
_STEPS = 4  # products of 32 columns, in a stage


def scratch(op: Linear) -> Scratch | None:
    """All variants have it, whether or not they round."""
    return (lambda n: ((n, op.matrix.columns // 4 + 1), "uint32")) if op.rounds_to == "e4m3" else None


def _at(layer: Layer, token: Expr, index: Expr) -> Expr:
    return token.astype("int64") * (layer.op.matrix.columns // 4) + index


def round_activations(b: GpuBuilder, layer: Layer) -> None:
    """A block for each token, which reads its row twice. A value that is not finite becomes NaN."""
    runs = layer.op.matrix.columns // _RUN
    threads = b.gpu.threads(min(b.gpu.schedule.threads, power_above(runs)))
    for (token,) in b.launch([layer.tokens], threads):
        bits = b.register(
            reinterpreted(b.let(f32(LEAST_PEAK)), "int32")
        )  # where NaN is larger than any number
        for index in b.strided(runs, b.thread, threads, _LOADS_IN_FLIGHT):
            values = b.load(layer.x, token, index, _RUN)
            for i in range(_RUN):
                size = reinterpreted(b.let(values[i].astype("float32")), "int32") & 0x7FFFFFFF
                bits.value = tirx.max(bits.value, size)
        peak = b.let(reinterpreted(b.across(bits.value, threads, tirx.max), "float32"))
        factor = b.let(f32(LARGEST_E4M3) / peak)
        for index in b.strided(runs, b.thread, threads, _LOADS_IN_FLIGHT):
            values, words = b.load(layer.x, token, index, _RUN), b.alloc("codes", (QUAD,), "uint32")
            for i in range(QUAD):
                four = (values[2 * i + j].astype("float32") * factor for j in (0, 1, OCTET, OCTET + 1))
                words[i] = call("uint32", "pack_e4m3", *four)
            layer.scratch[0, run(_at(layer, token, index * QUAD), QUAD)] = words[run(0, QUAD)]
        with b.when(tirx.EQ(b.thread, b.index(0))):
            scale = b.let(peak / f32(LARGEST_E4M3))
            layer.scratch[0, _at(layer, layer.tokens, token)] = reinterpreted(scale, "uint32")


class Products:
    """Hopper sums FP8 products in 14 bits. So a stage's sums start from zero, and are then added in f32."""

    def __init__(self, b: GpuBuilder, tiling: Tiling, pool: Array, sums: Array) -> None:
        self._b, self._tiling, self._pool, self._sums = b, tiling, pool, sums
        self._octets = tiling.part_tokens // OCTET
        self._part = b.zeros("part", (self._octets, QUAD))

    def add_stage(self, x_at: Expr, weights_at: Expr, release: Callable[[], None]) -> None:
        """A stage is one group of weights. One warpgroup adds its sums while the other's products run."""
        b, tiling, slab = self._b, self._tiling, self._tiling.layout.factored
        assert slab
        left, scales = slab.e4m3_operands(b, self._pool, weights_at, _STEPS)
        warpgroup.pin(b, left)
        firsts = range(0, tiling.tile.tokens, tiling.part_tokens)
        for first in firsts:
            warpgroup.pin(b, self._part)
            b.do("start_products")
            for step in range(_STEPS):
                right = Operand(self._pool, x_at, first * PANEL_WORDS + step * 8)
                warpgroup.multiply(b, "e4m3", self._part, (left, step), right, adds=step > 0)
            b.do("commit_products")
            b.do("wait_for_products", 0)
            warpgroup.pin(b, self._part)
            if first == firsts[-1]:
                release()
            for octet in b.unrolled(self._octets, "octet"):
                for cell in range(QUAD):
                    own = first // OCTET + octet, cell
                    self._sums[own] = self._sums[own] + self._part[octet, cell] * scales[cell // 2]

    def scale(self, layer: Layer, first_token: Expr) -> None:
        """Multiplies the finished sums by their tokens' scales, which the lanes of a warp load together."""
        b, tokens = self._b, self._tiling.tile.tokens
        held = b.alloc("held", (ceil_div(tokens, WARP),), "uint32")
        for i in b.unrolled(ceil_div(tokens, WARP)):
            token = layer.input_row(first_token + i * WARP + b.thread % WARP)
            held[i] = layer.scratch[0, _at(layer, layer.tokens, token)]
        for octet in b.unrolled(tokens // OCTET, "octet"):
            for t in range(2):
                lane = octet * OCTET % WARP + b.thread % 4 * 2 + t
                scale = b.let(call("uint32", "shuffle", held[octet * OCTET // WARP], lane))
                for cell in (t, t + 2):
                    self._sums[octet, cell] = self._sums[octet, cell] * reinterpreted(scale, "float32")
