"""Dense attention whose two products take pairs of int16s, of which x86 multiplies twice as many as floats.

Each query and each key is scaled to a length of `_LENGTH`, so no element and no sum of products overflows.
Each value is scaled by its largest element, and its weight takes that scale. A row's weights in a block are
then scaled to a length too. No scale spans two tokens, so a key that a row does not see changes none of its
bits. Softmax and its total are in f32.

A vector whose squares overflow makes NaN.
"""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr, Register, run
from tvm_stack.kernels.cpu.dense_attention import BLOCK, Attention
from tvm_stack.kernels.cpu.dot_x86 import pinned, word_products
from tvm_stack.kernels.cpu.schedule import Cpu
from tvm_stack.kernels.cpu.transpose import copy_transposed
from tvm_stack.kernels.cpu.vector import (
    absolute,
    bitcast,
    cast,
    exp2_negative,
    fma,
    fold,
    like,
    llvm,
    pad,
    spans,
    splat,
    take,
)
from tvm_stack.ops import DenseAttention

_LENGTH = 32700.0
_LARGEST_VALUE = 2**31 // (_LENGTH * math.sqrt(BLOCK) + BLOCK)  # its product with a block's weights fits
_LEAST_SQUARE = 1e-36  # keeps the inverse of a length finite
_LOG2_E = 1 / math.log(2)
_ROUNDER = 12582912.0  # a sum with it has the nearest int16 in its low half


def takes(cpu: Cpu, op: DenseAttention) -> bool:
    return cpu.profile.int8_dot in ("avx2", "avxvnni", "avx512vnni") and op.head_dim % 2 == 0


def dense_attention(cpu: Cpu, op: DenseAttention) -> tirx.PrimFunc:
    return _IntegerAttention(cpu, op).build()


def _rounded(x: Expr, factor: Expr) -> Expr:
    """Each lane's low half is x * factor, as an int16."""
    return bitcast(fma(x, like(factor, x) if factor.ty != x.ty else factor, like(_ROUNDER, x)), "uint32")


def _paired(low: Expr, high: Expr) -> Expr:
    return bitcast(low & like(0xFFFF, low) | high << 16, "int32")


class _IntegerAttention(Attention):
    dtype, packing = "int32", 2

    def __init__(self, cpu: Cpu, op: DenseAttention) -> None:
        super().__init__(cpu, op)
        self._pins = cpu.profile.int8_dot == "avx2"  # with VNNI, a product and its sum become one instruction

    def _allocate(self) -> None:
        super()._allocate()
        b, padded = self.b, self.block + self.height
        self.query_steps = b.alloc("query_steps", (self.tiles, self.width))
        self.key_steps, self.value_steps = (b.alloc(name, (padded,)) for name in ("key_steps", "value_steps"))
        self.pairs = b.alloc("pairs", (-(-self.block // 2), self.width), "int32")  # of weights

    def _step(self, squares: Expr) -> tuple[Expr, Expr]:
        """For vectors with those sums of squares: the value of one level, and its inverse."""
        length = self.b.let(llvm("llvm.sqrt", str(squares.ty.dtype), squares + like(_LEAST_SQUARE, squares)))
        return self.b.let(length * like(1 / _LENGTH, length)), self.b.let(like(_LENGTH, length) / length)

    def _head(self, source: Array, token: Expr, column: Expr, dim: int) -> Iterator[tuple[run, Expr]]:
        for start, count in spans(self.b, dim, self.lanes):
            yield run(start, count), self.b.let(source[self._at(token, run(column + start, count))])

    def _stage_queries(self, tile: Expr, part: run, read: Callable[[Expr, run], Expr]) -> None:
        b, lanes, dim = self.b, self.lanes, self.op.head_dim
        floats, squares = b.alloc("floats", (dim, lanes)), b.register(splat(0.0, lanes))

        def write(element: Expr, vector: Expr) -> None:
            floats[element, run(0, lanes)] = vector = b.let(vector)
            squares.value = fma(vector, vector, squares.value)

        copy_transposed(b, lanes, dim, read, write)
        step, factor = self._step(squares.value)
        # Scores are powers of two, unless there is a bias, whose lowest float would overflow.
        self.query_steps[tile, part] = step * splat(self.op.scale * (1.0 if self.op.bias else _LOG2_E), lanes)
        for pair in b.loop(dim // 2, "pair"):
            halves = (_rounded(floats[2 * pair + i, run(0, lanes)], factor) for i in range(2))
            self.queries[tile, pair, part] = _paired(*halves)

    def _stage_key(self, key: Expr, token: Expr, column: Expr) -> None:
        b, head = self.b, partial(self._head, self.p.k, token, column, self.op.head_dim)
        squares = b.register(splat(0.0, self.lanes))
        for _, x in head():
            squares.value = fma(pad(x, self.lanes), pad(x, self.lanes), squares.value)
        self.key_steps[key], factor = self._step(fold(b, squares.value, operator.add))
        for (start, count), x in head():
            levels = cast(_rounded(x, factor), "uint16")
            self.keys[key, run(start // 2, count // 2)] = bitcast(levels, "int32")

    def _stage_values(self, start: Expr, count: Expr, column: Expr) -> None:
        """A last value that has no partner is paired with itself, under a weight of 0."""
        b, dim = self.b, self.op.value_dim
        for pair in b.loop(tirx.ceildiv(count, 2), "pair"):
            tokens, factors = [b.let(start + tirx.min(2 * pair + i, count - 1)) for i in range(2)], []
            for i, token in enumerate(tokens):
                # As integers, NaN and infinity are the largest magnitudes, so they reach the scale.
                bits = b.register(bitcast(splat(_LEAST_SQUARE**0.5, self.lanes), "int32"))
                for _, x in self._head(self.p.v, token, column, dim):
                    bits.value = tirx.max(bits.value, bitcast(pad(absolute(x), self.lanes), "int32"))
                self.value_steps[2 * pair + i] = peak = b.let(
                    bitcast(fold(b, bits.value, tirx.max), "float32")
                )
                factors.append(b.let(splat(_LARGEST_VALUE, 1) / peak))
            for at, low in self._head(self.p.v, tokens[0], column, dim):
                high = self.p.v[self._at(tokens[1], run(column + at[0], at[1]))]
                self.values[pair, at] = _paired(*map(_rounded, (low, high), factors))

    def _products(self, sums: list[list[Register]], scalars: list[Expr], vectors: list[Expr]) -> None:
        b = self.b
        pin: Callable[[Expr], Expr] = partial(pinned, b) if self._pins else lambda x: x
        vectors = [b.let(bitcast(vector, "int16")) for vector in vectors]
        for registers, scalar in zip(sums, scalars, strict=True):
            spread = b.let(bitcast(splat(scalar, self.lanes), "int16"))
            products = [b.let(pin(word_products(spread, vector))) for vector in vectors]
            for total, product in zip(registers, products, strict=True):
                total.value = pin(total.value + product)

    def _scaled(self, product: Expr, tile: Expr, key: Expr, part: run) -> Expr:
        return (
            cast(product, "float32") * splat(self.key_steps[key], self.lanes) * self.query_steps[tile, part]
        )

    def _softmax(self, tile: Expr, peaks: list[Register], count: Expr) -> list[Expr]:
        self.squares = self.b.register(splat(0.0, self.width))
        return super()._softmax(tile, peaks, count)

    def _weight(self, x: Expr) -> Expr:
        return exp2_negative(self.b, x * like(_LOG2_E, x) if self.op.bias else x, coarse=True)

    def _note_weights(self, key: Expr) -> None:
        at = key, run(0, self.width)
        self.weights[at] = weights = self.b.let(self.weights[at] * splat(self.value_steps[key], self.width))
        self.squares.value = fma(weights, weights, self.squares.value)

    def _mix(self, tile: Expr, decays: list[Expr], count: Expr) -> None:
        b, lanes, pairs = self.b, self.lanes, self.b.let(tirx.ceildiv(count, 2))
        steps, factors = zip(
            *(self._step(take(self.squares.value, *part)) for part in self.parts), strict=True
        )
        steps = tuple(b.let(step * splat(1 / _LARGEST_VALUE, lanes)) for step in steps)
        self.weights[count, run(0, self.width)] = splat(0.0, self.width)
        for pair in b.loop(pairs, "pair"):
            for part, factor in zip(self.parts, factors, strict=True):
                halves = (_rounded(self.weights[2 * pair + i, part], factor) for i in range(2))
                self.pairs[pair, part] = _paired(*halves)
        for elements in self._value_steps():
            sums = [[b.register(splat(0, lanes, "int32")) for _ in self.parts] for _ in elements]
            for pair in b.loop(pairs, "pair"):
                weights = [self.pairs[pair, part] for part in self.parts]
                self._products(sums, [self.values[pair, element] for element in elements], weights)
            for element, registers in zip(elements, sums, strict=True):
                for part, total, step, decay in zip(self.parts, registers, steps, decays, strict=True):
                    at = tile, element, part
                    self.mixed[at] = fma(cast(total.value, "float32"), step, self.mixed[at] * decay)
