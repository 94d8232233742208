"""What all kernels of a linear layer share: its parameters and its epilogue."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from tvm_stack.kernels.builder import Expr
from tvm_stack.kernels.gpu.block import GpuBuilder
from tvm_stack.kernels.gpu.matrix import Weights
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.quantized import Quantized
from tvm_stack.kernels.ops import Linear


class Layer:
    def __init__(self, b: GpuBuilder, op: Linear) -> None:
        self._b, self.op, n = b, op, b.dim("n")
        self.tokens, self.outputs = n.astype("int32"), op.matrix.outputs
        self.parts = 2 if op.matrix.paired else 1  # rows of the matrix that feed one output
        if op.quantized_input:
            self.x = Quantized.param(b, "x", n, op.matrix.columns).array
        else:
            self.x = b.param("x", (n, op.matrix.columns), op.x_dtype)
        self.weights = Weights(b, op.matrix)
        self._bias = b.param("bias", (op.matrix.rows,)) if op.bias else None
        self._residual = b.param("residual", (n, self.outputs)) if op.residual else None
        self.deterministic = b.deterministic()
        self._out = b.param("out", (n, self.outputs), op.out_dtype)

    def row(self, output: Expr, part: Expr) -> Expr:
        return self._b.clamped(output, self.outputs) + part * self.outputs

    def finish(self, token: Expr, index: Expr, sums: Sequence[Sequence[Expr]]) -> None:
        """Writes outputs [index * count, +count) from their sums [parts][count]. `count` divides a row."""
        b, count, activation = self._b, len(sums[0]), self.op.activation
        with b.when(tirx.all(token < self.tokens, index < self.outputs // count)):
            if self._bias:
                shifts = [
                    b.load(self._bias, None, index + p * self.outputs // count, count)
                    for p in range(self.parts)
                ]
                sums = [[b.let(sums[p][i] + shifts[p][i]) for i in range(count)] for p in range(self.parts)]
            results = [
                activation.evaluate(inputs, _functions(b)) if activation else inputs[0]
                for inputs in zip(*sums, strict=True)
            ]
            if self._residual:
                residual = b.load(self._residual, token, index, count)
                results = [result + residual[i] for i, result in enumerate(results)]
            b.store(self._out, token, index, results)


def _functions(b: GpuBuilder) -> dict[str, Callable[..., Any]]:
    def choose(first_wins: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
        def function(first: Expr, second: Expr) -> Expr:
            # A device's own max and min would drop a NaN.
            first, second = b.let(first), b.let(second)
            return tirx.Select(tirx.any(tirx.isnan(first), first_wins(first, second)), first, second)

        return function

    extremes = {"maximum": choose(tirx.GT), "minimum": choose(tirx.LT)}
    return {"constant": f32, "exp": tirx.exp, "tanh": tirx.tanh, "erf": tirx.erf, **extremes}
