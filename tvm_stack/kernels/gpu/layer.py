"""What all kernels of a linear layer share: its parameters and its epilogue."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr
from tvm_stack.kernels.gpu.block import GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.intrinsics import call
from tvm_stack.kernels.gpu.matrix import Weights
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.quantized import Quantized
from tvm_stack.ops import Linear


class Addends(NamedTuple):
    """What is added to some adjacent outputs, in registers."""

    bias: list[Array]  # one for each part
    residual: Array | None


class Layer:
    def __init__(self, b: GpuBuilder, op: Linear, weights: type[Weights] = Weights) -> None:
        self._b, self.op, self._reader, n = b, op, weights, b.dim("n")
        self._expert: Expr = 0  # which matrix of a stack, and which part of the bias
        self.tokens, self.outputs = n.astype("int32"), op.matrix.outputs
        self.parts = 2 if op.matrix.paired else 1  # rows of the matrix that feed one output
        self._declare(n)

    def _declare(self, n: Expr) -> None:
        b, op = self._b, self.op
        if op.quantized_input:
            self.x = Quantized.param(b, "x", n, op.matrix.columns).array
        else:
            self.x = b.param("x", (n, op.matrix.columns), op.x_dtype)
        self.weights = self._reader(b, op.matrix)
        self._bias = b.param("bias", (op.matrix.rows,)) if op.bias else None
        self.residual = b.param("residual", (n, self.outputs)) if op.residual else None
        self.deterministic = b.deterministic()
        self._out = b.param("out", (n, self.outputs), op.out_dtype)

    def launch(self, output_blocks: int, tokens: int, threads: int) -> Iterator[tuple[Expr, Expr]]:
        """A kernel whose blocks take that many tokens. Yields a block of outputs, and the first token.

        Blocks that need the same weights are adjacent in the grid, so all but one find them in cache.
        """
        grid = [output_blocks, ceil_div(self.tokens, tokens)]
        for output_block, token_block in self._b.launch(grid, threads):
            yield output_block, token_block * tokens

    def input_row(self, token: Expr) -> Expr:
        """The token's row of `x`. Tokens past the last repeat it."""
        return self._b.clamped(token, self.tokens)

    def input_rows(self, first: Expr, count: int, stride: int, clamped: bool) -> Callable[[Expr], Expr]:
        """Maps i to the row of token first + i * stride. Unless `clamped`, that token must exist."""
        return lambda i: self.input_row(first + i * stride) if clamped else first + i * stride

    def _output_row(self, token: Expr) -> Expr:
        return token

    def row(self, output: Expr, part: Expr) -> Expr:
        """The matrix row that feeds one part of an output."""
        row = self._b.clamped(output, self.outputs) + part * self.outputs
        return row + self._expert * self.op.matrix.rows

    def addends(self, token: Expr, index: Expr, count: int) -> Addends:
        """Loads what `finish` adds. A place past the edge repeats the last, so the loads need no branch."""
        b, bias = self._b, []
        if self._bias or self.residual:
            index = b.clamped(index, self.outputs // count)
        if self._bias:
            first = index + self._expert * (self.op.matrix.rows // count)
            bias = [
                b.load(self._bias, None, first + p * self.outputs // count, count) for p in range(self.parts)
            ]
        return Addends(
            bias, self.residual and b.load(self.residual, b.clamped(token, self.tokens), index, count)
        )

    def finish(
        self, token: Expr, index: Expr, sums: Sequence[Sequence[Expr]], addends: Addends | None = None
    ) -> None:
        """Writes outputs [index * count, +count) from their sums [parts][count]. `count` divides a row."""
        b, count, activation = self._b, len(sums[0]), self.op.activation
        wanted = tirx.all(token < self.tokens, index < self.outputs // count)
        # With its addends at hand, all but the store needs no branch, and so overlaps with other calls' work.
        with b.guard(not addends, wanted):
            bias, residual = addends or self.addends(token, index, count)
            if bias:
                sums = [[b.let(sums[p][i] + bias[p][i]) for i in range(count)] for p in range(self.parts)]
            results = [
                b.let(activation.evaluate(inputs, formula_functions(b))) if activation else inputs[0]
                for inputs in zip(*sums, strict=True)
            ]
            if residual:
                results = [result + residual[i] for i, result in enumerate(results)]
            with b.guard(bool(addends), wanted):
                b.store(self._out, self._output_row(token), index, results)


def formula_functions(b: GpuBuilder) -> dict[str, Callable[..., Any]]:
    def choose(first_wins: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
        def function(first: Expr, second: Expr) -> Expr:
            # A device's own max and min would drop a NaN.
            first, second = b.let(first), b.let(second)
            return tirx.Select(tirx.any(tirx.isnan(first), first_wins(first, second)), first, second)

        return function

    own: dict[str, Callable[..., Any]] = {"maximum": choose(tirx.GT), "minimum": choose(tirx.LT)}
    if b.gpu.has_warpgroups:
        own["divide"] = partial(call, "float32", "divide")
    return {"constant": f32, "exp": tirx.exp, "tanh": tirx.tanh, "erf": tirx.erf, **own}
