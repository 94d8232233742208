"""The integer matmuls as they ship, for the variants whose speed nobody has measured here."""

import functools
import re

import numpy as np
import pytest
import tvm

from tests.backends.cpu import assembly, foreign, qemu
from tests.kernels.harness import backend
from tvm_stack.formats import FORMATS
from tvm_stack.ops import Linear, Matrix

# The instruction of a tile of several rows, and that of a single row.
PRODUCTS = {
    "cpu-avx512vnni": [r"vpdpbusd .*%zmm\d+$"] * 2,
    "cpu-avxvnni": [r"\{vex\} vpdpbusd .*%ymm\d+$"] * 2,  # without the prefix it is AVX-512's
    "cpu-neon-i8mm": [r"smmla ", r"sdot "],
    "cpu-neon-dot": [r"sdot .*\[\d\]$"] * 2,  # by lane, which needs no broadcast
}
AVX512 = r"%zmm|%k[0-7]|%[xy]mm(1[6-9]|[23]\d)|\{1to|^vpdpbusd|^vpternlog|^vmovdq[au](8|16|32|64)"


@functools.cache
def shipped(variant, form):
    function = backend(variant).templates.kernel(Linear(Matrix(64, 576, FORMATS[form]), quantized_input=True))
    return function, foreign.module(backend(variant), function)


@pytest.mark.parametrize("form", ["q4", "q8"])
@pytest.mark.parametrize("variant", PRODUCTS)
def test_inner_loops_take_the_variants_instruction_and_spill_nothing(variant, form):
    text = shipped(variant, form)[1].inspect_source("s")
    loops = [loop for loop in assembly.inner_loops(text) if re.search("dpbusd|sdot|smmla", " ".join(loop))]
    assert len(loops) >= 2
    assert [assembly.vector_spills(loop) for loop in loops] == [[]] * len(loops)
    for pattern in PRODUCTS[variant]:
        assert any(re.match(pattern, line) for loop in loops for line in loop), pattern
    if variant == "cpu-avxvnni":
        assert not [line for line in assembly.instructions(text) if re.search(AVX512, line)]


@pytest.mark.parametrize(
    "line",
    [
        "vmovdqa %ymm3, -64(%rbp)",
        "vpand 96(%rsp), %ymm1, %ymm2",
        "str q3, [sp, #32]",
        "ldp q0, q1, [sp, #64]",
    ],
)
def test_a_spill_is_seen(line):
    text = f".LBB0_1:\n\t{line}\n\tldr\tq0, [x2]\n\tvmovdqa\t-32(%rbp), %ymm0\n\tjne\t.LBB0_1\n"
    assert [assembly.vector_spills(loop) for loop in assembly.inner_loops(text)] == [[line]]


@pytest.mark.parametrize(
    ("newer", "older"), [("cpu-neon-i8mm", "cpu-neon-dot"), ("cpu-neon-dot", "cpu-neon")]
)
def test_each_emulated_processor_lacks_the_next_variants_instructions(newer, older):
    function, module = shipped(newer, "q8")
    tensors = [
        tvm.runtime.tensor(np.zeros([getattr(size, "value", 4) for size in ty.shape], str(ty.dtype.dtype)))
        for ty in (param.ty for param in function.params)
    ]
    with pytest.raises(RuntimeError, match=r"crashed.*Illegal instruction"):
        qemu.Kernel(module, qemu.PROCESSORS[older])(*tensors)
