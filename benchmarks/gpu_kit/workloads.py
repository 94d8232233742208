"""The arguments of a timed kernel, a check of its result at that size, and its counterpart in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.gpu_kit.contents import Case, Kernel, quantize_key
from benchmarks.gpu_kit.gpu import view
from benchmarks.gpu_kit.random_weights import RandomTensors
from tvm_stack.artifact.weights import ArrayType, array_types
from tvm_stack.kernels import reference
from tvm_stack.kernels.ops import PAGE_SIZE, Attention, Linear
from tvm_stack.quant.quantize import dequantize
from tvm_stack.runtime.memory import byte_size

_CHECKED_OUTPUTS = 48
_TOLERANCE = 0.01  # of results near 1: far above rounding, and far below a wrong term


@dataclass(frozen=True)
class Workload:
    arguments: Callable[[], list[Any]]  # each time with a new copy of the large input
    check: Callable[[list[Any]], None]  # once the kernel has run on them
    large_bytes: int
    operations: int
    torch_request: dict[str, Any]  # empty where PyTorch has no counterpart


def workload(case: Case, kernel: Kernel, random: RandomTensors) -> Workload:
    if isinstance(kernel.op, Linear):
        return _linear(case, kernel, kernel.op, random)
    assert isinstance(kernel.op, Attention)
    return _attention(case, kernel, kernel.op, random)


def _linear(case: Case, kernel: Kernel, op: Linear, random: RandomTensors) -> Workload:
    matrix, sizes = op.matrix, {"n": case.tokens}
    count = len(array_types((matrix.rows, matrix.columns), matrix.format))
    kinds = [param.array_type(sizes) for param in kernel.params[1 : 1 + count]]
    x, values = _activations(kernel, op, case.tokens, random)
    rest: list[Any] = [
        random.normal(p.array_type(sizes)) if p.shape else 0 for p in kernel.params[1 + count :]
    ]

    def check(arguments: list[Any]) -> None:
        """Some outputs of every token, against NumPy."""
        outputs = np.unique(np.linspace(0, matrix.outputs - 1, _CHECKED_OUTPUTS).astype(int))
        rows = np.concatenate([outputs, outputs + matrix.outputs]) if matrix.paired else outputs
        stored = [
            np.stack([view(array, int(row) * array.shape[1], (array.shape[1],)).numpy() for row in rows])
            for array in arguments[1 : 1 + count]
        ]
        product = values @ dequantize(stored, matrix.format, matrix.columns).T
        extras = [rest[0].numpy()[rows]] if op.bias else []
        extras += [rest[op.bias].numpy()[:, outputs]] if op.residual else []
        result = rest[-1].numpy()[:, outputs].astype(np.float32)
        expected = reference.linear_epilogue(op, product, *extras)
        np.testing.assert_allclose(result, expected, _TOLERANCE, _TOLERANCE, equal_nan=False)

    shape = {"tokens": case.tokens, "rows": matrix.rows, "columns": matrix.columns}
    return Workload(
        lambda: [x, *random.matrix(kinds, matrix.format, matrix.columns), *rest],
        check,
        sum(map(byte_size, kinds)),
        2 * case.tokens * matrix.rows * matrix.columns,
        {} if matrix.format.quantized else {"op": "linear", "dtype": matrix.format.dtype, **shape},
    )


def _activations(
    kernel: Kernel, op: Linear, tokens: int, random: RandomTensors
) -> tuple[Any, NDArray[np.float32]]:
    """As the matmul takes them, and the floats that they stand for."""
    gpu, kind, columns = random.gpu, kernel.params[0].array_type({"n": tokens}), op.matrix.columns
    if not op.quantized_input:
        x = random.normal(kind)
        return x, x.numpy().astype(np.float32)
    floats, x = random.normal(ArrayType((tokens, columns), "float32")), gpu.empty(kind.shape, kind.dtype)
    gpu.function(gpu.timed_kernels[quantize_key(columns)])(floats, x)
    return x, reference.round_activations(floats.numpy())


def _attention(case: Case, kernel: Kernel, op: Attention, random: RandomTensors) -> Workload:
    width = -(-case.context // PAGE_SIZE)
    pages = case.sequences * width
    sizes = {"n": case.sequences * case.tokens, "batch": case.sequences, "width": width, "pages": pages}
    positions = np.tile(np.arange(case.context - case.tokens, case.context), case.sequences)
    plan = [
        positions,
        np.repeat(np.arange(case.sequences), case.tokens),
        np.random.default_rng(0).permutation(pages).reshape(case.sequences, width),
    ]
    first = [random.normal(kernel.params[0].array_type(sizes))]
    first += [random.gpu.upload(array.astype(np.int32)) for array in plan]
    pool, *others = kernel.params[len(first) :]
    rest: list[Any] = [random.normal(p.array_type(sizes)) if p.shape else 0 for p in others]

    def check(arguments: list[Any]) -> None:
        """A page's layout is the target's own, so only the conformance tests can compare values."""
        assert np.isfinite(rest[-1].numpy()).all(), "The result is not finite."

    shape = {"heads": op.q.count, "kv_heads": op.k.count, "head_dim": op.head_dim}
    shape |= {"sequences": case.sequences, "tokens": case.tokens, "context": case.context}
    return Workload(
        lambda: [*first, random.pool(pool.array_type(sizes)), *rest],
        check,
        byte_size(pool.array_type(sizes)),
        4 * op.q.count * op.head_dim * int((positions + 1).sum()),
        {} if op.quantized else {"op": "attention", "dtype": op.kv_dtype, **shape},
    )
