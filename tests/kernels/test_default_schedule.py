"""Ops that we do not own."""

import numpy as np
import pytest
import tvm
from tvm import relax, tirx

from tests.kernels.generic import is_parallel_and_vectorized, planned
from tests.kernels.harness import VARIANTS, backend

op = relax.op
MATRIX = np.random.default_rng(1).standard_normal((72, 40), np.float32)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


CASES = {
    "elementwise": (lambda x: op.sin(x) * x, lambda x: np.sin(x) * x),
    "centering": (lambda x: x - op.mean(x, -1, keepdims=True), lambda x: x - x.mean(-1, keepdims=True)),
    "row sums": (lambda x: op.sum(op.reshape(x, (-1, 216)), -1), lambda x: x.sum((1, 2))),
    "softmax": (op.nn.softmax, softmax),
    "matmul": (lambda x: op.matmul(x, relax.const(MATRIX)), lambda x: x @ MATRIX),
    "transpose": (lambda x: op.permute_dims(x, [0, 2, 1]), lambda x: x.transpose(0, 2, 1)),
    "prime slice": (lambda x: op.strided_slice(x, [2], [1], [38]), lambda x: x[..., 1:38]),
    "concat": (lambda x: op.concat([x, -x], -1), lambda x: np.concatenate([x, -x], -1)),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_parallel_vectorized_right_and_the_same_in_any_batch(case):
    ours, reference = CASES[case]
    cpu, builder = backend(VARIANTS[0]), relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType((tirx.Var("n", "int64"), 3, 72), "float32"))
    with builder.function("main", [x]):
        with builder.dataflow():
            out = builder.emit_output(ours(x))
        builder.emit_func_output(out)
    mod = cpu.schedule_defaults()(relax.get_pipeline("zero")(builder.get()))
    for function in mod.functions.values():
        if isinstance(function, tirx.PrimFunc):
            assert is_parallel_and_vectorized(function, transposes=case == "transpose")

    built = relax.build(planned(mod), cpu.target, relax_pipeline=None, tir_pipeline=cpu.tir_pipeline)
    run = relax.VirtualMachine(built, tvm.cpu())["main"]
    values = np.random.default_rng(0).standard_normal((37, 3, 72), np.float32)
    result = run(tvm.runtime.tensor(values)).numpy()
    np.testing.assert_allclose(result, reference(values.astype(np.float64)), atol=2e-5)
    np.testing.assert_array_equal(run(tvm.runtime.tensor(values[5:6])).numpy(), result[5:6])
