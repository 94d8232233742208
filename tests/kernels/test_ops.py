"""What an op's file says must agree with its kernels, and with the specs that artifacts store."""

import subprocess
import sys
from typing import get_args

import msgspec
import numpy as np
import pytest

from tests.conformance.specs import attention_op, scan_op
from tvm_stack import ops
from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.errors import BuildError
from tvm_stack.formats import FORMATS
from tvm_stack.kernels import ops as for_candidates
from tvm_stack.kernels.cpu.templates import CpuTemplates
from tvm_stack.kernels.gpu.templates import GpuTemplates

MATRIX, HEADS, WINDOW = ops.Matrix(32, 64, FORMATS["f16"]), ops.Heads(2, 32, 0, 16), ops.ConvWindow((3, 3))
ATTENTION = attention_op(2, 1, 16, rotary_dim=16, sinks=True)
EXAMPLES = [
    ops.Embed(MATRIX),
    ops.Norm(64, 1e-5, bias=True),
    ops.Quantize(64),
    ops.Narrow(64, "float16"),
    ops.Linear(MATRIX, bias=True, residual=True),
    ops.TopK(8, 2),
    ops.GroupedLinear(ops.Linear(MATRIX, bias=True), 4, 2, shared_input=True),
    ATTENTION,
    ATTENTION.for_writing,
    attention_op(2, 1, 16, cross=True).for_writing,
    ops.CausalConv(HEADS, 16, 4, bias=True),
    scan_op(ops.DeltaRule, 2, 1, 16, 16),
    scan_op(ops.SelectiveScan, 2, 1, 16, 16),
    ops.DenseAttention(HEADS, HEADS, HEADS, 16, 16, 0.25, ops.BiasAxes(True, False, True)),
    ops.BatchMatmul(8, 8),
    ops.Patches(WINDOW, 4),
    ops.GroupedConv(WINDOW, 4, 4, 4, bias=True),
    ops.Winograd(ops.Linear(ops.Matrix(16, 144, FORMATS["f32"]), bias=True, residual=True), (1, 1), 2),
]
LACKED = {CpuTemplates: ops.Narrow, GpuTemplates: ops.Winograd}  # a CPU's matmuls take no 16-bit inputs


def test_every_op_has_an_example_and_its_kernels():
    kinds = {*get_args(ops.AnyOp), ops.WritePages} - {ops.Load}
    assert set(map(type, EXAMPLES)) == kinds
    assert all(set(family.table) == kinds - {lacked, ops.WriteSource} for family, lacked in LACKED.items())


@pytest.mark.parametrize("op", EXAMPLES, ids=lambda op: op.name)
@pytest.mark.parametrize(("family", "target"), [(CpuTemplates, "cpu-avx2"), (GpuTemplates, "vulkan-dot")])
def test_a_kernel_takes_the_parameters_that_its_op_names(family, target, op):
    if isinstance(op, LACKED[family]):
        with pytest.raises(BuildError, match=f"{target} has no kernel for {type(op).__name__}"):
            family(*resolve_target(target)).kernel(op)
        return
    params = [param.name for param in family(*resolve_target(target)).kernel(op).params]
    inputs = params if isinstance(op, ops.WriteSource) else params[:-1]
    names = [
        name.replace("weights", "matrix") for name in inputs if name not in (ops.DETERMINISTIC, ops.SCRATCH)
    ]
    assert names == op.parameters


def test_a_page_write_is_stored_as_its_attention():
    op = attention_op(2, 1, 16, rotary_dim=16)
    assert msgspec.json.encode(op.for_writing) == msgspec.json.encode(op)


@pytest.mark.parametrize("kind", ["two_way", "cross", "distances"])
def test_the_reference_of_attention_is_a_masked_softmax(kind):
    rng, at, ends = np.random.default_rng(0), np.arange(9), np.array([0, 6, 6, 6, 6, 6, 6, 7, 8])
    options = {"two_way": {"two_way": True, "window": 3}, "cross": {"cross": True}, "distances": {kind: 4}}
    op = ops.Attention(*[HEADS] * 3, 16, 0.25, "float32", **options[kind])
    q, k, v = inputs = list(rng.standard_normal((3, 9, 32), np.float32))
    biases, pool, distance = rng.standard_normal((2, 4)), op.empty_pool(1), at[:, None] - at
    plan = [at, 0 * at, np.zeros((1, 1), int), 0 * at + 8 if op.cross else ends][: len(op.plan)]
    if op.cross:
        op.for_writing.reference([k, v], plan, pool)
    masks = {
        "two_way": np.where((at <= ends[:, None]) & (distance < 3), 0, -np.inf),
        "cross": 0,
        "distances": np.where(distance >= 0, biases[:, distance.clip(0, 3)], -np.inf),
    }
    q, k, v = (x.reshape(9, 2, 16).swapaxes(0, 1) for x in inputs)
    weights = np.exp(q @ k.swapaxes(1, 2) * 0.25 + masks[kind])
    expected = (weights / weights.sum(axis=2, keepdims=True) @ v).swapaxes(0, 1).reshape(9, 32)
    np.testing.assert_allclose(
        op.reference(inputs[: len(op.sources)], plan, pool, biases), expected, atol=1e-5
    )


def test_candidates_find_the_specs():
    assert for_candidates.Linear is ops.Linear and for_candidates.PAGE_SIZE == ops.PAGE_SIZE


@pytest.mark.parametrize(("module", "absent"), [("ops", "tvm"), ("cli.main", "numpy")])
def test_light_modules_stay_light(module, absent):
    code = f"import sys, tvm_stack.{module}; print({absent!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
