"""The gate, in this process."""

import tempfile
from pathlib import Path

import pytest

from tests.tuning.helpers import PROFILE, spoiled
from tvm_stack.artifact.manifest import Library, Requirements
from tvm_stack.autotune.schedule_records import Record
from tvm_stack.compiler.tuned.store import write_kernel
from tvm_stack.formats import FORMATS
from tvm_stack.measure.subjects import Limits, Subject
from tvm_stack.measure.verdict import Rejected
from tvm_stack.ops import Attention, GroupedLinear, Heads, Linear, Matrix
from tvm_stack.runtime.devices import Choice
from tvm_stack.tuning.bench import CompilingBench, Setting

LINEAR, EXPERTS, ATTENTION = "matrix_f32_20x8", "matrix_q4_3x20x40", "attention_int8_2x1x8"
LATENT, CROSS, TWO_WAY = "attention_float16_4x1x24x16", "attention_float16_1x1x8", "attention_float32_1x1x8"
OPS = {
    LINEAR: Linear(Matrix(20, 8, FORMATS["f32"]), bias=True, residual=True),
    EXPERTS: GroupedLinear(Linear(Matrix(20, 40, FORMATS["q4"]), True, quantized_input=True), 3, 2, False),
    ATTENTION: Attention(Heads(2, 16, 0, 8), *[Heads(1, 8, 0, 8)] * 2, 8, 0.3, "int8", 40, 8, sinks=True),
    LATENT: Attention(Heads(4, 96, 0, 24), Heads(1, 24, 0, 24), None, 24, 0.3, "float16", latent_dim=16),
    CROSS: Attention(*[Heads(1, 8, 0, 8)] * 3, 8, 0.3, "float16", cross=True),
    TWO_WAY: Attention(*[Heads(1, 8, 0, 8)] * 3, 8, 0.3, "float32", window=30, two_way=True),
}


@pytest.fixture(scope="module")
def bench():
    subjects = {name: Subject(name, (op,), (), 1, 0, Limits(32, 8, 80)) for name, op in OPS.items()}
    library = Library(PROFILE.name, "", Requirements("cpu", "", ""), 32, 8, 0, (), ())
    with tempfile.TemporaryDirectory() as scratch:
        setting = Setting(Path(), PROFILE, Choice(library, 0), 1, subjects, dict.fromkeys(OPS, Record()))
        yield CompilingBench(setting, Path(scratch))


def check(bench, records, name, source):
    (folder := records / PROFILE.name).mkdir(parents=True)
    (path := folder / "candidate.py").write_text(source)
    bench.check(name, write_kernel(folder, "candidate", Record(), bench.write(name, path)), Record(), False)


@pytest.mark.parametrize(
    ("statement", "status", "detail"),
    [
        ("with b.when(n == 13): out[12, 19] = out[12, 19] + 0.1", "wrong", "13 rows, row 12, column 19"),
        ("with b.when(n > 4): out[0, 0] = out[0, 0] * 1.0000002", "reordered", "other bits"),
        ("out[n, 0] = out[0, 0]", "wrong", "outside its parameter `out`"),
        ("x[0, 0] = out[0, 0]", "wrong", "changes its input `x`"),
        ("arrays[1][-1] = out[0, 0]", "wrong", "outside its parameter `matrix`"),
        ("b = Builder()", "wrong", "is nan"),
    ],
)
def test_a_faulty_kernel_is_rejected(bench, records, statement, status, detail):
    with pytest.raises(Rejected, match=detail) as caught:
        check(bench, records, LINEAR, spoiled(statement))
    assert caught.value.status == status


def test_attention_is_checked_at_the_longest_context(bench, records):
    statement = "with b.when(arrays[1][n - 1] == 79): out[n - 1, 0] = out[n - 1, 0] + 1.0"
    with pytest.raises(Rejected, match="column 0"):
        check(bench, records, ATTENTION, spoiled(statement, "attention"))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (EXPERTS, {"q4": {"vectors": 4, "tile_rows": [2]}}),
        *((name, {"attention": {"tile_rows": 2}}) for name in (ATTENTION, LATENT, CROSS, TWO_WAY)),
    ],
)
def test_another_schedule_passes_and_is_timed_in_each_bucket(bench, name, changes):
    bench.check(name, Record(changes), Record(), True)
    samples = bench.time(name, Record(), Record(changes), 2)
    assert list(samples)[-1] == ("32 rows" if name == EXPERTS else "1x32 of 80")
    assert all(len(pairs) == 2 for pairs in samples.values())
    with pytest.raises(Rejected, match="the same code"):
        bench.check(name, Record({"floats": {"tile_rows": [3]}}), Record(), False)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "defines none of"),
        ("def linear(op, templates): return 3", "not a PrimFunc"),
        ("def linear(op, templates): return templates.pack(op.matrix)", r"must take \(float32\[\?, 8\]"),
    ],
)
def test_a_file_that_breaks_the_contract(bench, records, source, message):
    with pytest.raises(Rejected, match=message):
        check(bench, records, LINEAR, source)
