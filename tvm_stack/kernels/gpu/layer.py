"""What all kernels of a linear layer share: its parameters, its epilogue and the norm after it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr
from tvm_stack.kernels.gpu.block import GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.election import Counters
from tvm_stack.kernels.gpu.intrinsics import call
from tvm_stack.kernels.gpu.matrix import Weights
from tvm_stack.kernels.gpu.norm import Normalizer
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.quantized import Quantized
from tvm_stack.ops import SCRATCH, Linear
from tvm_stack.ops.linear import NORM_PREFIX

Scratch = Callable[[Expr], tuple[Sequence[Expr], str]]  # gives its shape and type, for so many tokens


class Addends(NamedTuple):
    """What is added to some adjacent outputs, in registers."""

    bias: list[Array]  # one for each part
    residual: Array | None


class Layer:
    def __init__(
        self,
        b: GpuBuilder,
        op: Linear,
        weights: type[Weights] = Weights,
        scratch: Scratch | None = None,
        counts: bool = False,
    ) -> None:
        """If it `counts`, its kernels may use all the `counters` but the first, which is the norm's."""
        self._scratch_type, self._counts = scratch, counts
        self._b, self.op, self._reader, n = b, op, weights, b.dim("n")
        self._expert: Expr = 0  # which matrix of a stack, and which part of the bias
        self.tokens, self.outputs = n.astype("int32"), op.matrix.outputs
        self.parts = 2 if op.matrix.paired else 1  # rows of the matrix that feed one output
        self._norm: Normalizer | None = None
        self._may_fold = self._folded = False  # these two are of the kernel that is being emitted
        self._folding: list[Expr] = []  # the host's conditions for the kernels that fold the norm in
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
        if op.norm:
            self._norm = Normalizer(b, op.norm, n, NORM_PREFIX)
        self.deterministic = b.deterministic()
        if self._norm or self._counts:
            self.counters = Counters(b)
        if self._scratch_type:
            self.scratch = b.param(SCRATCH, *self._scratch_type(n))
        if self._norm:
            self._norm.declare_outputs("normed")
            few = tirx.all(tirx.Not(self.deterministic), self.tokens <= b.gpu.schedule.fold.norm_tokens)
            self._folds = b.let(few.astype("int32"), "folds") > 0
        self._out = b.param("out", (n, self.outputs), op.out_dtype)

    @contextmanager
    def kernel(self, first: int, condition: Expr) -> Iterator[None]:
        """The host's branch for one kernel, which takes steps of `first` tokens or more."""
        self._may_fold = bool(self._norm) and first <= self._b.gpu.schedule.fold.norm_tokens
        self._folded = False
        with self._b.when(condition):
            yield
        self._folding += [condition] if self._folded else []

    def fold_norm(self, arrivals: Expr | None = None) -> None:
        """A kernel may end with this, and its last block then applies the norm.

        Every thread must get here, of all blocks or of the `arrivals` that write outputs.
        """
        b = self._b
        if self._norm and self._may_fold:
            self._folded = True
            with b.when(self._folds):
                b.wait_for_inputs()  # a warp that only copied weights has not
                for block in self.counters.last(
                    0, b.blocks if arrivals is None else arrivals, self._norm.sums
                ):
                    self._norm.in_block(self._out, block)

    def launch_norm(self) -> None:
        """Follows the kernels, for the steps in which none has folded the norm in."""
        if self._norm:
            folded = tirx.all(self._folds, tirx.any(*self._folding)) if self._folding else None
            with self._b.guard(folded is not None, None if folded is None else tirx.Not(folded)):
                self._norm.launch(self._out)

    def launch(self, output_blocks: int, tokens: int, threads: int) -> Iterator[tuple[Expr, Expr]]:
        """A kernel whose blocks take that many tokens. Yields a block of outputs, and the first token.

        Blocks that need the same weights are adjacent in the grid, so all but one find them in cache.
        """
        for output_block, token_block in self._b.launch([output_blocks, self.token_blocks(tokens)], threads):
            for token in self.first_token(token_block, tokens):
                yield output_block, token

    def token_blocks(self, size: int) -> Expr:
        """On the host, just before a launch: how many blocks of that size the tokens take."""
        return ceil_div(self.tokens, size)

    def first_token(self, token_block: Expr, size: int) -> Iterator[Expr]:
        """Yields it, if the block has any."""
        yield token_block * size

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
