"""What a CPU schedule may change."""

from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from tests.kernels import harness
from tests.kernels.harness import VARIANTS, backend, compiled
from tvm_stack.artifact.profiles import read_schedule
from tvm_stack.autotune.schedule_records import Record
from tvm_stack.compiler.functions import signature
from tvm_stack.formats import FORMATS, dequantize, quantize
from tvm_stack.kernels.builder import Builder, run
from tvm_stack.kernels.cpu import layout, matmul, norm
from tvm_stack.kernels.cpu.schedule import Cpu, CpuSchedule
from tvm_stack.kernels.cpu.vector import exp2_negative
from tvm_stack.measure.device import Kernel
from tvm_stack.ops import Linear, Matrix, Quantize

BEST = VARIANTS[0]


def call(variant, function, *inputs):
    return harness.run(Kernel(signature(function), compiled(variant, function)), *inputs)


def multiply(variant, matrix, stored, x, **fields):
    cpu = backend(variant).templates.cpu
    tables = {name: replace(getattr(cpu.schedule, name), **fields) for name in ("q4", "q8", "floats")}
    cpu, integers = Cpu(cpu.profile, replace(cpu.schedule, **tables)), matrix.format.quantized
    if integers:
        x = call(variant, norm.quantize(cpu, Quantize(matrix.columns)), x)
    packed = call(variant, layout.pack(cpu, matrix), *stored)
    return call(variant, matmul.linear(cpu, Linear(matrix, quantized_input=integers)), x, packed)


def test_a_released_schedule_and_record_still_open(tmp_path):
    profile, path = backend(BEST).templates.cpu.profile, tmp_path / "old.toml"
    path.write_text(Path(profile.schedule).read_text().replace("[q8]\n", "[q8]\ntask_bytes = 16384\n"))
    schedule = read_schedule(replace(profile, schedule=str(path)), CpuSchedule)
    assert schedule == backend(BEST).templates.cpu.schedule
    changed = Record({"q4": {"task_bytes": 0, "streams": 8}}).applied(schedule)
    assert changed == replace(schedule, q4=replace(schedule.q4, streams=8))


@pytest.mark.parametrize("form", ["q4", "f16"])
def test_no_choice_changes_a_bit(form):
    rng, matrix = np.random.default_rng(0), Matrix(77, 203, FORMATS[form])
    stored = quantize(rng.standard_normal((77, 203), np.float32), matrix.format)
    x = rng.standard_normal((23, 203), np.float32)
    # The first is a schedule that names none of the optional fields.
    plain = multiply(BEST, matrix, stored, x, tile_rows=(3,), streams=1, unroll=None)
    np.testing.assert_allclose(plain, x @ dequantize(stored, matrix.format, 203).T, atol=0.5)
    other = {"tile_rows": (2,), "vectors": 4, "streams": 8, "unroll": 2, "block_bytes": 4000}
    np.testing.assert_array_equal(multiply(BEST, matrix, stored, x, **other), plain)


@pytest.mark.parametrize("variant", VARIANTS)
def test_sums_of_int16_hold_the_largest_groups(variant):
    """Each half of a word of activations has its own sum, and one of them starts at the whole offset."""
    halves = [np.tile([a, a, b, b], 8) for a in (-1, 0, 1) for b in (-1, 0, 1)]
    x, levels = np.float32(halves) * 127, np.where(np.array(halves) > 0, 15, 0).astype(np.uint8)
    stored = [levels[:, :16] | levels[:, 16:] << 4, np.ones((9, 1), np.float16)]
    result = multiply(variant, Matrix(9, 32, FORMATS["q4"]), stored, x, tile_rows=(2,))
    np.testing.assert_array_equal(result, x @ (levels - 8.0).T)


def test_powers_of_two():
    b = Builder()
    n = b.dim("n")
    x, out = b.param("x", (n, 8)), b.param("out", (n, 8))
    for row in b.loop(n):
        out[row, run(0, 8)] = exp2_negative(b, x[row, run(0, 8)])
    edges = [0, -1, -126, -127, -1e38, -np.inf, np.nan, -0.0]
    values = np.float32([*edges, *np.linspace(-125, 0, 80_000)]).reshape(-1, 8)
    result = call(BEST, b.finish(), values)
    np.testing.assert_array_equal(result[0], [1, 0.5, 2.0**-126, 0, 0, 0, np.nan, 1])
    np.testing.assert_allclose(result[1:], np.exp2(values[1:].astype(np.float64)), rtol=3 * 2.0**-23)
