"""One launch in a short step: a matmul with the norm after it, and attention with its page write.

The schedules here fold a norm up to 4 tokens, and attention up to 8.
"""

import numpy as np
import pytest
from msgspec.structs import replace

from tests.conformance.rotation import also, in_turns
from tests.conformance.specs import attention_op
from tests.conformance.targets import on_distinct_float_gpus, on_each_gpu_kind
from tests.conformance.test_attention import latent_op, sinks, tolerance
from tests.conformance.test_matmul import random_matrix
from tvm_stack.formats import FORMATS
from tvm_stack.ops import COUNTER_COUNT, PAGE_SIZE, HeadNorm, Linear, Matrix, Narrow, Norm
from tvm_stack.ops.narrow import narrowed


def zeroed(target):
    """Counters for several calls. One that left a count behind would spoil the next."""
    return target.keep(np.zeros(COUNTER_COUNT, np.int32))


def unwritten(target, shape):
    return target.keep(np.full(shape, np.nan, np.float32))


def read(target, kept, shape):
    return target.call("narrow", Narrow(shape[1], "float32"), kept, out=np.zeros(shape, np.float32))


def normalized(x, weight):
    return x / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-6) * weight


WIDTH = 260  # several blocks on every GPU, and no multiple of any
SANDWICH = Norm(
    WIDTH, 1e-6, weight=True, offset=1.0, scaled=True, inner=Norm(WIDTH, 1e-6, weight=True, offset=1.0)
)
NORMS = {
    "rms": (Norm(WIDTH, 1e-6, weight=True), lambda x, weight: {"normed": normalized(x, weight)}),
    "centered": (
        Norm(WIDTH, 1e-6, centered=True, weight=True, bias=True),
        lambda x, weight, bias: {"normed": normalized(x - x.mean(axis=1, keepdims=True), weight) + bias},
    ),
    "sandwich": (
        SANDWICH,
        lambda x, weight, inner, residual, scale: {
            "stream": (stream := (normalized(x, 1 + inner) + residual) * scale),
            "normed": normalized(stream, 1 + weight),
        },
    ),
}


@on_distinct_float_gpus
@pytest.mark.parametrize("case", ["rms", "sandwich", *also("centered")])
@in_turns
def test_a_matmul_applies_the_norm_after_it(target, case):
    rng, matrix, (norm, expect) = np.random.default_rng(0), Matrix(WIDTH, 64, FORMATS["f16"]), NORMS[case]
    op = Linear(matrix, residual=True, x_dtype=target.input_dtype(matrix), norm=norm)
    (packed, values), counters = random_matrix(target, matrix, rng), zeroed(target)
    for n, deterministic in ((1, 0), (4, 0), (5, 0), (2, 1), (2, 0)):
        x, shape = narrowed(rng.standard_normal((n, 64), np.float32), op.x_dtype), (n, WIDTH)
        residual = rng.standard_normal(shape, np.float32)
        residual[0, 7] = 3e6  # a stream's outlier, which f16 could not hold
        own = [rng.standard_normal(norm.shape_of(name, n), np.float32) for name in norm.parameters[1:]]
        sides = {name: unwritten(target, shape) for name in op.side_outputs}
        inputs = x.astype(op.x_dtype), *packed, residual, *own
        out = target.call("linear", op, *inputs, counters=counters, deterministic=deterministic, **sides)
        np.testing.assert_allclose(out, x.astype(np.float64) @ values.T + residual, atol=1e-4, rtol=1e-6)
        for name, wanted in expect(out.astype(np.float64), *own).items():
            np.testing.assert_allclose(read(target, sides[name], shape), wanted, atol=2e-6, rtol=2e-5)


@on_each_gpu_kind
@pytest.mark.parametrize("width", [WIDTH, *also(5376)])  # the second is too wide for registers
def test_a_sandwich_is_one_kernel(target, width):
    rng, shape = np.random.default_rng(0), (3, width)
    op = replace(SANDWICH, width=width, inner=replace(SANDWICH.inner, width=width))
    inputs = [rng.standard_normal(size, np.float32) for size in (shape, width, width, shape, 1)]
    out = target.call("norm", op, *inputs, stream=(stream := unwritten(target, shape)))
    wanted = NORMS["sandwich"][1](*(x.astype(np.float64) for x in inputs))
    np.testing.assert_allclose(out, wanted["normed"], atol=1e-5)
    np.testing.assert_allclose(read(target, stream, shape), wanted["stream"], atol=1e-5)


HEAD_NORMS = {"q_norm": HeadNorm(1e-6, True), "k_norm": HeadNorm(1e-6, True, 1.0), "v_norm": HeadNorm(1e-3)}
ATTENTIONS = {
    "qwen": attention_op(6, 2, 32, rotary_dim=32, **HEAD_NORMS),
    "int8, window": attention_op(19, 1, 16, "int8", rotary_dim=8, window=150, sinks=True),
    "latent": latent_op(4, 192, 128, rotary_dim=64),
    "biases": attention_op(
        3, 1, 17, "float32", rotary_dim=6, softcap=3.0, slopes=(0.1, 0, 0.02), distances=9
    ),
    "two-way": attention_op(2, 2, 32, "e4m3", rotary_dim=32, window=20, two_way=True),
}
PAGES = 12  # of each sequence


class Steps:
    """Runs steps on a GPU and on the reference. A step is a list of (sequence, position)."""

    def __init__(self, target, op, table):
        self.target, self.op, self.table, self.rng = (
            target,
            replace(op, writes=True),
            table,
            np.random.default_rng(0),
        )
        pages = np.full((table.max() + 1, op.page_elements), -1 if op.quantized else np.nan, op.pool_dtype)
        self.pool, self.counters, self.reference = (
            target.keep(pages),
            zeroed(target),
            op.empty_pool(len(pages)),
        )
        self.weights = [
            self.rng.uniform(0.2, 0.6, op.head_dim).astype(np.float32) for _ in range(2 * bool(op.q_norm))
        ]

    def check(self, places):
        op, (sequences, positions) = self.op, np.int32(places).T.copy()
        source = self.rng.standard_normal((len(places), op.q.width), np.float32)
        angles = self.rng.uniform(0, 7, (len(places), op.rotary_dim)).astype(np.float32)
        inputs = [*[source] * len(op.layouts), np.cos(angles), np.sin(angles), *self.weights]
        plan = [positions, sequences, self.table]
        if op.two_way:  # all a sequence's tokens in the step see each other
            plan.append(np.int32([positions[sequences == each].max() for each in sequences]))
        # A second run would find the pages written.
        arguments = *inputs, *plan, self.pool, *sinks(op)
        out = self.target.call("attention", op, *arguments, counters=self.counters, twice=False)
        wanted = op.reference(inputs, plan, self.reference, *sinks(op))
        assert np.isfinite(wanted).all()
        np.testing.assert_allclose(out, wanted, atol=tolerance(self.target, op))


@on_distinct_float_gpus
@pytest.mark.parametrize("case", ["qwen", "int8, window", *also("latent", "biases", "two-way")])
@in_turns
def test_decode_writes_its_pages_and_merges_its_parts(target, case):
    table = np.random.default_rng(1).permutation(4 * PAGES).reshape(4, PAGES).astype(np.int32)
    table[[0, 3], 0] = table[1, 0]  # the prefix cache offers a page in the very step that fills it
    steps = Steps(target, ATTENTIONS[case], table)
    steps.check([(1, at) for at in range(PAGE_SIZE - 1)] + [(2, at) for at in range(175)])
    steps.check([(0, 16), (1, 15), (2, 175), (3, 16)])
    steps.check([(1, 16), (1, 17), (2, 176), (2, 177)])  # no more tokens than rows, so all go to decode
    steps.check([(2, 178)])
    steps.check([(0, 17), (0, 18), (0, 19), (0, 20), (2, 179)])
    steps.check([(1, 14), (0, 21), (2, 0)])  # a key that is made again, far back; and one with no others


@on_distinct_float_gpus
@pytest.mark.parametrize("case", ["qwen"])
@in_turns
def test_a_block_of_prefill_takes_several_of_many_short_runs(target, case):
    count = 140  # times two KV heads, they outnumber the blocks
    steps = Steps(target, ATTENTIONS[case], np.arange(count, dtype=np.int32)[:, None])
    steps.check([(sequence, at) for sequence in range(count) for at in range(2)])
