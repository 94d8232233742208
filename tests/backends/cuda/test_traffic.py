"""What the main kernels ask of memory, as the emulator counts it, with the shipped schedule."""

import numpy as np
import pytest

from tests.backends.cuda.harness import PROFILES, export_functions, ptx_backend
from tests.backends.test_split_gemm import of_variant
from tests.conformance.rotation import also
from tests.conformance.specs import attention_op, make_kernel
from tests.conformance.test_matmul import GATED
from tests.emulator.process import emulate
from tools.emulator import traffic
from tvm_stack.compiler.functions import signature
from tvm_stack.formats import FORMATS, quantize
from tvm_stack.ops import COUNTERS, PAGE_SIZE, SCRATCH, Linear, Matrix


def counter(template, spec, folder, variant=None):
    """A function from a kernel's inputs to its launches."""
    templates = of_variant(ptx_backend().templates, variant) if variant else ptx_backend().templates
    function = make_kernel(templates, template, spec)
    library = export_functions(ptx_backend(), {"kernel": function}, folder)
    counters = [np.zeros(p.shape, p.dtype) for p in signature(function) if p.name == COUNTERS]
    scratch = [(tuple(map(int, p.shape)), "float32") for p in function.params if p.name == SCRATCH]
    width, dtype = int(function.params[-1].shape[1]), str(function.params[-1].dtype)

    def count(*inputs):
        outputs = [*scratch, ((len(inputs[0]), width), dtype)]
        return emulate(PROFILES["ordinary"], traffic.of_kernel, library, [*inputs, 0, *counters], outputs)

    return count


@pytest.mark.parametrize("form", ["f16", "q8", "q4"])
def test_decode_reads_each_weight_once(form, tmp_path):
    op = Linear(Matrix(128, 4096, FORMATS[form], paired=True), activation=GATED, x_dtype="float16")
    stored, count = (
        quantize(np.ones((128, 4096), np.float32), op.matrix.format),
        counter("linear", op, tmp_path),
    )
    for tokens in (1, 2, 8, 16):
        x = np.ones((tokens, 4096), np.float16)
        (launch,) = count(x, *stored)
        least = sum(array.nbytes for array in stored)
        weights = sum(a.traffic.read for a in launch.allocations[1:])
        assert weights == least  # by one block each; x is small, and all blocks find it in L2
        assert launch.traffic.distinct_read == least + x.nbytes
        assert launch.bank_conflicts == 0


@pytest.mark.parametrize(
    ("form", "variant"),
    [("f16", None), ("q8", None), ("q4", None), ("q4", "deep"), *also(("q8", "deep"), ("q4", "many-blocks"))],
)
def test_no_gemm_tile_has_a_bank_conflict(form, variant, tmp_path):
    rows, columns = (2048, 256) if variant else (12288, 128)
    op = Linear(Matrix(rows, columns, FORMATS[form]), x_dtype="float16", rounds_to="int8" * (form != "f16"))
    stored, count = (
        quantize(np.ones((rows, columns), np.float32), op.matrix.format),
        counter("linear", op, tmp_path, variant),
    )
    launches = [count(np.ones((tokens, columns), np.float16), *stored)[0] for tokens in (16, 33, 65)]
    assert len({launch.kernel for launch in launches}) == 3
    assert all(launch.wavefronts for launch in launches)
    assert [launch.bank_conflicts for launch in launches] == [0, 0, 0]


@pytest.mark.parametrize(("kv_dtype", "dim"), [("float16", 128), ("int8", 128), ("float16", 80)])
def test_attention_reads_each_page_once_for_its_query_heads(kv_dtype, dim, tmp_path):
    op, length = attention_op(8, 2, dim, kv_dtype, out_dtype="float16"), 2048
    table = np.arange(length // PAGE_SIZE, dtype=np.int32)[None]
    pool, count = np.zeros((table.size, op.page_elements), kv_dtype), counter("attention", op, tmp_path)

    def step(positions):
        queries = np.ones((len(positions), 8 * dim), np.float32)
        return count(queries, np.int32(positions), np.zeros(len(positions), np.int32), table, pool)

    split, merge = step([length - 1])
    assert split.grid[0] >= 8
    assert 1 <= (split.traffic.read + merge.traffic.read) / pool.nbytes <= 1.1
    _, prefill = step(range(100, 140))
    assert all(launch.wavefronts and not launch.bank_conflicts for launch in (split, prefill))


def test_attention_blocks_are_busy_and_a_long_sequence_is_split_in_a_large_batch(tmp_path):
    op = attention_op(4, 1, 16)
    pool, count = np.zeros((1, op.page_elements), op.kv_dtype), counter("attention", op, tmp_path)

    def step(positions, sequences):
        table = np.zeros((max(sequences) + 1, max(positions) // PAGE_SIZE + 1), np.int32)
        queries = np.ones((len(positions), 64), np.float32)
        return count(queries, np.int32(positions), np.int32(sequences), table, pool)

    _, prefill = step(range(512), [0] * 512)
    assert prefill.grid[0] <= 1.1 * 512 // 16  # a span has 16 tokens of 4 heads
    split, _ = step([2**15 - 1, *[200] * 127], range(128))
    # A part's result is 4 rows of 16 sums. Its keys and values have at least `least_bytes`.
    assert split.traffic.written >= (127 * 4 * 16 * 4) + 2**15 * 64 // 65536 * 4 * 16 * 4
