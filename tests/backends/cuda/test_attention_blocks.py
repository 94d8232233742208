"""Which of attention's blocks work, and on how many keys, for Qwen3-8B's heads and the shipped schedules.

The real host function and plan run on the emulator. Only the arithmetic is replaced, by a count of its keys.
"""

import functools
import math
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from tvm import tirx

from tests.backends.cuda.harness import HOPPER, SHIPPED, export_functions
from tests.conformance import on_cuda
from tests.conformance.specs import attention_op
from tests.emulator.process import emulate, scratch
from tools.emulator import call
from tvm_stack.autotune.schedule_records import schedule_variants
from tvm_stack.compiler.functions import signature
from tvm_stack.compiler.tuned.templates import with_changes
from tvm_stack.kernels.gpu import attention
from tvm_stack.kernels.gpu.block import GpuBuilder
from tvm_stack.ops import PAGE_SIZE

OP, CONTEXT = attention_op(32, 8, 128), 40960
WIDTH = OP.q.count * OP.head_dim
on_both = pytest.mark.parametrize("profile", [SHIPPED, HOPPER], ids=lambda profile: profile.name)


class Counting(GpuBuilder):
    def launch(self, grid, *others, **options):
        for place in super().launch(grid, *others, **options):
            self.block = sum(index * math.prod(grid[axis + 1 :]) for axis, index in enumerate(place))
            yield place


def count_keys(b, span):
    """Each block has a place in `out`. The last place gets the number of blocks."""
    with b.when(tirx.EQ(b.thread, b.index(0))):
        own = b.block // WIDTH, b.block % WIDTH
        span.out[own] = span.out[own] + (span.keys[1] - span.keys[0]).astype("float32")
        span.out[span.out.buffer.shape[0] - 1, WIDTH - 1] = b.blocks.astype("float32")


@functools.cache
def counter(profile, decodes, variant):
    def attender(*arguments, usual=attention.attender, **options):
        return SimpleNamespace(shape=usual(*arguments, **options).shape, attend=count_keys)

    templates = (backend := on_cuda.backend(profile)).templates
    if variant:
        templates = with_changes(
            templates, schedule_variants(Path(profile.schedule), templates.schedule)[variant]
        )
    with (
        mock.patch.multiple(attention, attender=attender, GpuBuilder=Counting),
        mock.patch.object(attention._Launches, "_merge" if decodes else "decode"),
        mock.patch.object(attention.warpgroup_attention, "fit", return_value=None),
    ):
        function = templates.kernel(OP)
    folder = Path(tempfile.mkdtemp(dir=scratch()))
    return export_functions(backend, {"kernel": function}, folder), signature(function)


def keys_read(profile, positions, sequences, decodes, variant=""):
    """By each block. The table is as wide as the context, as it is in a recorded step."""
    (library, params), rows = (
        counter(profile, decodes, variant),
        np.zeros((len(positions), WIDTH), np.float32),
    )
    table = np.zeros((max(sequences) + 1, CONTEXT // PAGE_SIZE), np.int32)
    pool, plan = (
        np.zeros((1, OP.page_elements), np.float16),
        [np.int32(positions), np.int32(sequences), table],
    )
    arguments = [rows, *plan, pool, 0, params[-2].array_type(), rows]
    counts = emulate(profile, call.call, library, arguments, False).ravel()
    return counts[: int(counts[-1])]


def decode(profile, lengths, variant=""):
    counts = keys_read(profile, np.subtract(lengths, 1), range(len(lengths)), True, variant)
    assert counts.sum() == OP.k.count * sum(lengths)
    return counts


@on_both
@pytest.mark.parametrize("short", [1, 200, 1000])
@pytest.mark.parametrize("place", [0, 127])
def test_no_block_reads_twice_the_mean_beside_one_long_sequence(profile, short, place):
    counts = decode(profile, np.insert(np.full(127, short), place, 2**15))
    assert counts.max() <= 2 * counts.mean() and (counts == 0).mean() < 0.1


@on_both
@pytest.mark.parametrize(("batch", "context"), [(1, 8192), (16, 1024), (24, 1024), (128, 200)])
def test_under_a_tenth_of_decodes_blocks_are_idle(profile, batch, context):
    ragged = np.random.default_rng(0).integers(context, 2 * context, batch)
    for lengths in ([context] * batch, ragged):
        assert (decode(profile, lengths) == 0).mean() < 0.1


@pytest.mark.parametrize(("batch", "context"), [(1, 1024), (4, 512), (16, 128), (64, 32), (128, 1)])
def test_a_variant_keeps_them_busy_on_shorter_contexts(batch, context):
    """There is a turn of 16 keys for each block. With fewer, only a smaller grid would do."""
    assert (decode(SHIPPED, [context] * batch, "many-blocks") == 0).mean() < 0.1


@pytest.mark.parametrize(("start", "tokens", "prompts"), [(0, 512, 1), (1003, 512, 1), (0, 1024, 2)])
def test_under_a_tenth_of_prefills_blocks_are_idle(start, tokens, prompts):
    """Hopper's own prefill has a block for each multiprocessor, which all draw on one list."""
    positions, sequences = np.tile(start + np.arange(tokens), prompts), np.arange(prompts).repeat(tokens)
    assert (keys_read(SHIPPED, positions, sequences, decodes=False) == 0).mean() < 0.1


@pytest.mark.parametrize(
    "runs", [[1] * 127 + [512], [2048] + [1] * 15, [5] * 128], ids=["512", "2048", "short"]
)
def test_few_of_prefills_blocks_are_idle_in_a_mixed_step(runs):
    """The first and the last look alike to the host. A span has 16 tokens, and reads up to its last."""
    positions = np.concatenate([32 + np.arange(count) for count in runs])
    counts = keys_read(SHIPPED, positions, np.arange(len(runs)).repeat(runs), decodes=False)
    ends = [np.minimum(np.arange(16, count + 16, 16), count) + 32 for count in runs if count > 1]
    assert (counts == 0).mean() < 0.1 and counts.sum() == OP.k.count * np.concatenate(ends).sum()
