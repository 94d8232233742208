"""A grouped GEMM on the CPU beside a Linear with the same arithmetic, in CPU time of one thread.

At one token the two also read the same bytes. The shapes are those of Qwen3-30B-A3B's experts.
"""

import os
import time
from typing import Any

import click
import numpy as np
import tvm

from tvm_stack.artifact.profiles import CpuProfile, resolve_target
from tvm_stack.backends.cpu.backend import CpuBackend
from tvm_stack.formats import FORMATS
from tvm_stack.ops import GroupedLinear, Linear, Matrix, Quantize, formula
from tvm_stack.ops.formula import Formula
from tvm_stack.support.host import cpu_flags

_HIDDEN, _INNER, _EXPERTS, _K = 2048, 768, 64, 8
_TURNS = _EXPERTS // _K  # calls before a weight is read again, so that none is still in cache
_GATE = formula.apply("multiply", formula.silu(Formula("input", value=0)), Formula("input", value=1))


class _Projection:
    """Gate and up, or down."""

    def __init__(self, backend: CpuBackend, quant: str, gated: bool) -> None:
        def linear(copies: int) -> Linear:
            rows, columns = (2 * _INNER, _HIDDEN) if gated else (_HIDDEN, _INNER)
            matrix = Matrix(copies * rows, columns, FORMATS[quant], gated)
            return Linear(matrix, activation=_GATE if gated else None, quantized_input=True)

        self._backend, self._rng = backend, np.random.default_rng(0)
        self._grouped, self._dense = GroupedLinear(linear(1), _EXPERTS, _K, gated), linear(_K)
        self._kernels = self._compile(self._grouped), self._compile(self._dense)
        self._stack = self._weights(self._grouped.matrix)
        self._matrices = [self._weights(self._dense.matrix) for _ in range(_TURNS)]

    def _compile(self, op: Any) -> Any:
        function = self._backend.templates.kernel(op).with_attr("global_symbol", "kernel")
        return tvm.tirx.build(function, self._backend.target, pipeline=self._backend.tir_pipeline)["kernel"]

    def _weights(self, matrix: Matrix) -> Any:
        (array,) = self._backend.templates.matrix_arrays(matrix)
        return tvm.runtime.tensor(np.full(array.shape, 0x11111111, array.dtype))

    def _activations(self, tokens: int, parts: int) -> Any:
        op = Quantize(self._dense.matrix.columns, parts)
        words = int(self._backend.templates.kernel(op).params[-1].shape[1])
        x = self._rng.standard_normal((tokens, parts * op.width), np.float32)
        out = tvm.runtime.empty((tokens, words), "int32")
        self._compile(op)(tvm.runtime.tensor(x), out)
        return out

    def seconds(self, tokens: int, runs: int) -> Any:
        """The medians of the grouped GEMM and of the Linear, which take turns."""
        ours, theirs = self._activations(tokens, self._grouped.inputs), self._activations(tokens, 1)
        out, times = tvm.runtime.empty((tokens, self._dense.matrix.outputs), "float32"), []
        for run in range(runs):
            chosen = np.stack([self._rng.permutation(_EXPERTS)[:_K] for _ in range(tokens)])
            chosen[0] = np.arange(_K) * _TURNS + run % _TURNS
            choices, start = tvm.runtime.tensor(chosen.astype(np.int32)), time.thread_time()
            self._kernels[0](ours, self._stack, choices, out)
            middle = time.thread_time()
            self._kernels[1](theirs, self._matrices[run % _TURNS], out)
            times.append((middle - start, time.thread_time() - middle))
        return np.median(times, axis=0)


@click.command(help=__doc__)
def main() -> None:
    os.environ["TVM_NUM_THREADS"] = "1"
    profile = next(
        p for p in resolve_target("cpu") if isinstance(p, CpuProfile) and {*p.requires} <= cpu_flags()
    )
    for quant in ("q4", "q8"):
        projections = [_Projection(CpuBackend(profile), quant, gated) for gated in (True, False)]
        for tokens, runs in ((1, 48), (256, 5)):
            grouped, dense = 1e3 * np.sum([each.seconds(tokens, runs) for each in projections], axis=0)
            click.echo(
                f"{profile.name}, {quant}, {tokens:3} tokens: experts {grouped:.2f} ms, Linear {dense:.2f} ms"
            )


if __name__ == "__main__":
    main()
