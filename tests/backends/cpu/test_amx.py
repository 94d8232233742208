"""The AMX variant, with its instructions replaced by their definitions."""

import ctypes

import numpy as np
import pytest
from msgspec.structs import replace

from tests.backends.cpu import assembly, foreign
from tests.backends.cpu.definitions import load_amx
from tests.conformance.local import Cpu as Target
from tests.conformance.test_matmul import GATED, expected, linear_op, random_matrix
from tests.kernels import harness
from tvm_stack.compiler.functions import signature
from tvm_stack.kernels.cpu import amx
from tvm_stack.kernels.cpu.schedule import Cpu
from tvm_stack.measure.device import Kernel

TARGET = Target("cpu-avx512vnni")
BACKEND = harness.backend(TARGET.name)


def with_amx(op):
    cpu = BACKEND.templates.cpu
    tables = {name: replace(getattr(cpu.schedule, name), amx=True, tile_rows=(2,)) for name in ("q4", "q8")}
    cpu = Cpu(cpu.profile, replace(cpu.schedule, **tables))
    assert amx.takes(cpu, op)
    return amx.linear(cpu, op)


@pytest.mark.parametrize(("form", "columns"), [("q4", 172), ("q8", 40)])
def test_it_matches_numpy_and_has_the_bits_of_vnni(form, columns):
    rng, extras = np.random.default_rng(0), {"paired": True, "activation": GATED} if form == "q8" else {}
    op = linear_op(TARGET, form, 86, columns, **extras)
    packed, values = random_matrix(TARGET, op.matrix, rng)
    x = rng.standard_normal((51, columns), np.float32)
    quantized, function = TARGET.call("quantize", op.quantizing, x), with_amx(op)
    kernel = Kernel(signature(function), foreign.compiled(TARGET.name, BACKEND, function))
    refused, products = (ctypes.c_int64.in_dll(load_amx(), f"amx_{name}") for name in ("refused", "products"))
    results, counts = [], []
    for refused.value in (-1, 0):  # where Linux refuses the tiles, it runs only VNNI
        products.value = 0
        results.append(harness.run(kernel, quantized, *packed))
        counts.append(products.value)
    assert counts[0] == 0 < counts[1]
    np.testing.assert_allclose(results[1], expected(op, x, values), atol=3e-5)
    np.testing.assert_array_equal(*results)


def test_the_machine_code_takes_the_tiles_in_turn():
    text = foreign.module(BACKEND, with_amx(linear_op(TARGET, "q8", 64, 576))).inspect_source("s")
    products = {line for line in assembly.instructions(text) if line.startswith("tdpbssd")}
    assert products == {f"tdpbssd %tmm{6 + i % 2}, %tmm{4 + i % 2}, %tmm{i}" for i in range(4)}
