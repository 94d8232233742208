"""write_pages with the norms of Q's and K's heads, which GPUs fuse into it."""

import numpy as np
import pytest
from msgspec.structs import replace

from tests.conformance.rotation import in_turns
from tests.conformance.specs import attention_op
from tests.conformance.targets import on_float_gpus, on_gpus
from tvm_stack.ops import HeadNorm, Heads

QWEN, GEMMA, BARE = HeadNorm(1e-6, weight=True), HeadNorm(0.5, weight=True, offset=1.0), HeadNorm(1e-3)
CASES = {
    "qwen3": attention_op(4, 2, 128, rotary_dim=128, q_norm=QWEN, k_norm=QWEN),
    "gemma3, int8": attention_op(2, 1, 256, "int8", rotary_dim=256, q_norm=GEMMA, k_norm=GEMMA),
    "partial rope": attention_op(3, 3, 80, "float32", rotary_dim=20, q_norm=BARE, k_norm=QWEN),
    "odd head, no rope": attention_op(2, 1, 17, "float32", k_norm=GEMMA),
    "interleaved": replace(  # Q, K and V of each head lie side by side, in rows of an odd width
        attention_op(3, 3, 24, "float32", rotary_dim=24, q_norm=QWEN),
        **{name: Heads(3, 217, 24 * i, 72) for i, name in enumerate("qkv")},
    ),
}
PLAN = [np.int32([0, 1, 2, 3, 0, 1, 0]), np.int32([0, 0, 0, 0, 1, 1, 2]), np.int32([[2], [0], [1]])]


def random_inputs(op):
    rng, tokens = np.random.default_rng(0), len(PLAN[0])
    source = rng.standard_normal((tokens, op.q.width), np.float32) * 3
    angles = rng.uniform(0, 7, (tokens, op.rotary_dim)).astype(np.float32)
    rope = [np.cos(angles), np.sin(angles)] if op.rotary_dim else []
    norms = [norm for norm in (op.q_norm, op.k_norm) if norm and norm.weight]
    return [source] * 3 + rope + [rng.uniform(-1, 1, op.head_dim).astype(np.float32) for _ in norms]


def write_pages(target, op, inputs):
    pool = target.keep(np.full((3, op.page_elements), -1 if op.quantized else np.nan, op.kv_dtype))
    return target.call("write_pages", op, *inputs, *PLAN, pool), pool


def attend(target, op, inputs):
    queries, pool = write_pages(target, op, inputs)
    return target.call("attention", op, queries, *PLAN, pool)


@on_float_gpus
@pytest.mark.parametrize("case", CASES)
@in_turns
def test_normed_heads_match_numpy(target, case):
    op, inputs = CASES[case], random_inputs(CASES[case])
    expected = op.reference(inputs, PLAN, op.empty_pool(3))
    result = attend(target, op, inputs)
    np.testing.assert_allclose(result, expected, atol=2e-5 if op.kv_dtype == "float32" else 1e-2)


@on_gpus
def test_queries_are_normed_and_then_rotated(target):
    op = CASES["qwen3"]
    inputs = random_inputs(op)
    source, cos, sin, weight, _ = (x.astype(np.float64) for x in inputs[2:])
    q = source[:, :512].reshape(-1, 4, 128)
    q = q / np.sqrt((q * q).mean(-1, keepdims=True) + 1e-6) * weight
    expected = q * cos[:, None] + np.concatenate([-q[..., 64:], q[..., :64]], -1) * sin[:, None]
    np.testing.assert_allclose(write_pages(target, op, inputs)[0].reshape(q.shape), expected, atol=2e-6)


@on_float_gpus
@pytest.mark.parametrize("case", ["qwen3", "gemma3, int8"])
@pytest.mark.parametrize("side", "qk")
@pytest.mark.parametrize("value", [1e20, -np.inf, np.nan])
@in_turns
def test_a_head_whose_norm_overflows_is_not_silent(target, case, side, value):
    op = CASES[case]
    inputs = random_inputs(op)
    inputs[0][1, getattr(op, side).offset + 77] = value
    result = attend(target, op, inputs)
    assert np.isnan(result[1, : op.head_dim]).all()
    assert np.isfinite(result[PLAN[1] != 0]).all()
