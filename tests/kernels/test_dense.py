"""The kernels that tensor models add."""

import math

import numpy as np
import pytest
from msgspec.structs import replace

from tests.conformance import on_rocm
from tests.kernels.dense import call
from tests.kernels.harness import VARIANTS
from tvm_stack.ops import (
    BatchMatmul,
    BiasAxes,
    ConvWindow,
    DenseAttention,
    GroupedConv,
    Heads,
    Patches,
    formula,
)
from tvm_stack.runtime.tensor.packing import packed_inputs

CPU, PORTABLE = VARIANTS[0], VARIANTS[-1]
CUDA, SMALL, ROCM, VULKAN = "ordinary", "small", on_rocm.COMPLETE[0], "vulkan-baseline"
GELU = formula.gelu(formula.Formula("input"))
LOWEST = np.finfo(np.float32).min


def cases(named):
    """Each case runs on the best CPU variant, and on the targets that it lists."""
    return pytest.mark.parametrize(
        ("target", "op"),
        [
            pytest.param(target, op, id=f"{name}-{target}")
            for name, (op, *others) in named.items()
            for target in dict.fromkeys([CPU, *others])
        ],
    )


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def check(target, op, inputs, **options):
    expected = op.reference(*inputs, **options)
    result = call(target, op, inputs, expected.shape)
    np.testing.assert_allclose(result, expected, atol=1e-4 if isinstance(op, BatchMatmul) else 2e-5)
    if target.startswith("cpu") and len(expected):
        alone = [x[-1:] if len(x) == len(expected) and x.ndim > 2 else x for x in inputs]
        if isinstance(op, GroupedConv):
            alone[1:] = inputs[1:]
        np.testing.assert_array_equal(call(target, op, alone, expected[-1:].shape), result[-1:])
    return result


def attention(heads, kv_heads, dim, value_dim, **options):
    """Q, K and V lie side by side in sources of one width, as after a fused projection."""
    width = (heads + kv_heads) * dim + kv_heads * value_dim
    q, k = Heads(heads, width, 0, dim), Heads(kv_heads, width, heads * dim, dim)
    v = Heads(kv_heads, width, (heads + kv_heads) * dim, value_dim)
    return DenseAttention(q, k, v, dim, value_dim, dim**-0.5, **options)


def attention_inputs(op, batch, queries, keys):
    inputs = [normal(batch, queries, op.q.width), *[normal(batch, keys, op.k.width)] * 2]
    if axes := op.bias:
        spans = zip((batch, op.q.count, queries), (axes.batch, axes.heads, axes.queries), strict=True)
        bias = normal(*(size if has else 1 for size, has in spans), keys)
        bias[bias > 1], bias[bias < -1] = LOWEST, -np.inf
        bias[:1, :, :, :98] = -np.inf  # a whole block, or every key
        if axes.queries:
            bias[:, :, 1:2], bias[:, :, 2:3] = LOWEST, -np.inf
        inputs.append(bias)
    return inputs


@cases(
    {
        "padding": (attention(2, 2, 32, 32, bias=BiasAxes(True, False, False)), CUDA),
        "mask": (
            attention(2, 1, 13, 7, bias=BiasAxes(True, False, True), zero_empty_rows=True),
            PORTABLE,
            VULKAN,
        ),
        "causal": (attention(4, 2, 8, 20, bias=BiasAxes(False, True, True), causal=True), ROCM),
        "wide": (attention(1, 1, 600, 520),),
        "slabs": (attention(1, 1, 70, 67), SMALL),
    }
)
def test_attention(target, op):
    sizes = [(2, 70, 101), (1, 1, 1), (3, 19, 5), (0, 4, 4), (1, 3, 0)]
    for batch, queries, keys in sizes + [(1, 300, 250)] * (target in VARIANTS):
        check(target, op, attention_inputs(op, batch, queries, keys))
    q, kv = normal(1, 3, op.q.width), normal(1, 2, op.k.width)
    q[0, 1] = np.nan
    bias = [np.zeros((1, *attention_inputs(op, 1, 3, 2)[3].shape[1:]), np.float32)] if op.bias else []
    assert np.isnan(check(target, op, [q, kv, kv, *bias])[0, 1]).all()


@cases(
    {
        "causal": (attention(2, 1, 13, 7, bias=BiasAxes(False, True, True), causal=True, packed=True),),
        "masked": (attention(2, 2, 32, 32, bias=BiasAxes(True, False, False), packed=True),),
    }
)
def test_packed_attention_gives_each_text_the_bits_that_it_has_alone(target, op):
    lengths = np.array([3, 130, 1, 64])
    spans = packed_inputs(lengths, 133)[1]
    x, bias = normal(lengths.sum(), op.q.width), normal(*((4, 1, 1) if op.bias.batch else (1, 2, 133)), 133)
    x[0] = np.nan
    result = call(target, op, [x, x, x, spans, bias], (len(x), op.q.count * op.value_dim))
    np.testing.assert_allclose(result, op.reference(x, x, x, bias, spans), atol=2e-5)
    for item, (start, length) in enumerate(spans):
        own, own_bias = x[None, start : start + length], bias[None, item % len(bias), :, :length, :length]
        alone = check(target, replace(op, packed=False), [own, own, own, own_bias.copy()])
        np.testing.assert_array_equal(result[start : start + length], alone[0])


@cases(
    {
        "dynamic": (BatchMatmul(), PORTABLE, CUDA),
        "transposed": (BatchMatmul(transposed=True), VULKAN),
        "static": (BatchMatmul(40, 20, transposed=True), ROCM),
    }
)
def test_batch_matmul(target, op):
    for batch, rows, depth, columns in [(2, 153, 35, 67), (1, 1, 300, 1), (3, 4, 0, 2), (2, 0, 3, 3)]:
        depth, columns = op.depth or depth, op.columns or columns
        right = normal(batch, columns, depth) if op.transposed else normal(batch, depth, columns)
        check(target, op, [normal(batch, rows, depth), right])


SAME, STEM = ConvWindow((3, 3), before=(1, 1)), ConvWindow((7, 7), (2, 2), before=(3, 3))
SKEWED = ConvWindow((2, 3), (1, 2), (3, 2), (0, 4))
IMAGES = [((2, 9, 37), (5, 19)), ((1, 1, 1), (2, 3))]  # the output may reach past any edge


@cases(
    {
        "stem": (Patches(STEM, 3), VULKAN),
        "same": (Patches(SAME, 12), CUDA),
        "skewed": (Patches(SKEWED, 10), PORTABLE, ROCM),
    }
)
def test_patches(target, op):
    for shape, size in IMAGES:
        check(target, op, [normal(*shape, op.channels)], out_size=size)


@cases(
    {
        "depthwise": (GroupedConv(SAME, 76, 76, 76, bias=True, activation=GELU), PORTABLE, VULKAN),
        "multiplier": (GroupedConv(SKEWED, 5, 15, 5), ROCM),
        "small groups": (GroupedConv(SAME, 9, 12, 3, bias=True), CUDA),
        "large groups": (GroupedConv(SKEWED, 6, 150, 2),),
    }
)
def test_grouped_conv(target, op):
    weights = [normal(*op.window.size, op.channels // op.groups, op.outputs), *[normal(op.outputs)] * op.bias]
    for shape, size in IMAGES:
        check(target, op, [normal(*shape, op.channels), *weights], out_size=size)


def test_an_epilogues_erf_is_close_everywhere_and_exact_in_its_tails():
    op = GroupedConv(ConvWindow((1, 1)), 8, 8, 8, activation=formula.apply("erf", formula.Formula("input")))
    x = np.float32([*np.linspace(-5, 5, 40_000), 1e-20, -1e-4, 3.9, -1e4, 3e38, np.inf, -np.inf, np.nan])
    result = call(
        CPU, op, [x.reshape(1, 1, -1, 8), np.ones((1, 1, 1, 8), np.float32)], (1, 1, len(x) // 8, 8)
    )
    np.testing.assert_allclose(result.ravel(), list(map(math.erf, x)), rtol=5e-7)
    np.testing.assert_array_equal(result.ravel()[-6:], [1, -1, 1, 1, -1, np.nan])
