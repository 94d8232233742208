"""The shaders for matrix shapes that lavapipe lacks, with plain GLSL in place of the matrix operations.

A subgroup's first thread holds the whole matrix. That checks the tiles' indices, and says nothing of a
driver's matrices.
"""

import dataclasses
import re

import numpy as np
import pytest

from tests.backends.cuda import harness
from tests.backends.vulkan import building, lavapipe
from tests.conformance.rotation import also
from tests.conformance.specs import attention_op, make_kernel
from tests.conformance.test_matmul import GATED
from tests.kernels.test_dense import attention, attention_inputs
from tvm_stack.backends.vulkan import backend as vulkan
from tvm_stack.compiler.functions import signature
from tvm_stack.formats import FORMATS, ArrayType, dequantize, quantize
from tvm_stack.ops import Linear, Matrix
from tvm_stack.ops.narrow import narrowed

# Offsets and strides count quads, as the arrays' elements are. All work in place, since lavapipe takes
# seconds to compile the copy of a matrix.
_STAND_INS = """
struct MatrixA { float at[M][K]; };
struct MatrixB { float at[K][N]; };
struct MatrixAccumulator { float at[M][N]; };
#define ROWS(m) (gl_LocalInvocationID.x % WIDTH == 0 ? m.at.length() : 0)
#define EACH(m) for (int r = 0; r < ROWS(m); ++r) [[dont_unroll]] for (int c = 0; c < m.at[0].length(); ++c)
#define plain_Fill(m, x) [[dont_unroll]] EACH(m) m.at[r][c] = x
#define plain_MulAdd(a, b, m) [[dont_unroll]] EACH(m) [[dont_unroll]] for (int k = 0; k < K; ++k) \\
  m.at[r][c] += a.at[r][k] * b.at[k][c]
#define plain_Load(m, tile, first, stride, by_rows) [[dont_unroll]] EACH(m) { \\
  int i = int(first + (by_rows ? r : c) * stride) * 8 + (by_rows ? c : r); \\
  m.at[r][c] = unpackHalf2x16(tile[i / 8][i / 2 % 4])[i % 2]; }
#define plain_LoadSums(m, tile, first, stride, by_rows) [[dont_unroll]] EACH(m) \\
  m.at[r][c] = uintBitsToFloat(tile[first + r * stride + c / 4][c % 4])
#define plain_Scale(m, factors) [[dont_unroll]] EACH(m) m.at[r][c] *= factors.at[r][c]
#define plain_Store(m, tile, first, stride, by_rows) [[dont_unroll]] EACH(m) \\
  tile[first + r * stride + c / 4][c % 4] = floatBitsToUint(m.at[r][c])
"""


def with_plain_matrices(kernel, profile):
    """A subgroup becomes several of lavapipe's. These kernels shuffle nothing, and all settle at once."""
    if "matrices" not in kernel.needs:
        return dataclasses.replace(kernel, needs=frozenset())
    assert "subgroupShuffle" not in kernel.glsl
    sides = dict(zip("MNK", profile.matrix_shape, strict=True), WIDTH=profile.subgroup_size)
    glsl = kernel.glsl
    for use, rows, columns in (("A", "M", "K"), ("B", "K", "N"), ("Accumulator", "M", "N")):
        declared = rf"coopmat<\w+, gl_ScopeSubgroup, {sides[rows]}, {sides[columns]}, gl_MatrixUse{use}>"
        glsl = re.sub(declared, f"Matrix{use}", glsl)
    for old, new in (
        (r"(?m)^ *(.+) = MatrixAccumulator\(", r"plain_Fill(\1, "),
        (r"(?m)^ *(.+) = (coopMatMulAdd\(.*, \1\);)", r"\2"),
        (r"(?m)^ *(.+) = \1 \* (scales_.*);", r"plain_Scale(\1, \2);"),
        (r"coopMatLoad\(scales_", "plain_LoadSums(scales_"),
        ("coopMat", "plain_"),
        ("gl_CooperativeMatrixLayoutRowMajor", "true"),
        ("gl_CooperativeMatrixLayoutColumnMajor", "false"),
        (r"controlBarrier\(.*", "barrier();"),
        (r"gl_SubgroupID \* gl_SubgroupSize \+ gl_SubgroupInvocationID", "gl_LocalInvocationID.x"),
    ):
        glsl = re.sub(old, new, glsl)
    constants = "".join(f"const int {name} = {size};\n" for name, size in sides.items())
    glsl = glsl.replace("void main", f"{constants}{_STAND_INS}void main")
    return dataclasses.replace(kernel, glsl=glsl, needs=frozenset())


@pytest.fixture(params=["vulkan-matrix", "vulkan-arc-a", "vulkan-arc-b"])
def call(request, tmp_path, monkeypatch):
    """Runs a template with `deterministic` set, which takes the GEMM or the prefill kernel."""
    profile, translate, replaced = building.profile(request.param), vulkan.translate, []
    backend = building.backend(profile)

    def substitute(*arguments):
        kernel = translate(*arguments)
        replaced.append("matrices" in kernel.needs)
        return with_plain_matrices(kernel, profile)

    def run(template, spec, *inputs, width=8):
        function, folder = make_kernel(backend.templates, template, spec), tmp_path / template
        folder.mkdir()
        with building.with_tools():
            library = harness.export_functions(backend, {"kernel": function}, folder)
        rest = signature(function)[len(inputs) :]
        rest = [1 if param.shape is None else param.array_type(len(inputs[0])) for param in rest]
        arguments = backend.runtime(), library, [*inputs, *rest]
        return lavapipe.on_lavapipe(lavapipe.run_kernel, *arguments, width=width)

    monkeypatch.setattr(vulkan, "translate", substitute)
    run.lanes = profile.subgroup_size
    run.keep = lambda rows: lavapipe.on_lavapipe(lavapipe.keep, backend.runtime(), rows)
    yield run
    assert sum(replaced) == 1


def test_the_gemm_matches_numpy(call):
    rng, matrix = np.random.default_rng(0), Matrix(2 * 43, 96, FORMATS["q4"], paired=True)
    op = Linear(matrix, x_dtype="float16", activation=GATED)
    stored = quantize(rng.standard_normal((matrix.rows, 96), np.float32) / 10, matrix.format)
    values = narrowed(dequantize(stored, matrix.format, 96), "float16")
    x = rng.standard_normal((70, 96)).astype(np.float16)
    expected = op.epilogue(x.astype(np.float64) @ values.T)
    np.testing.assert_allclose(call("linear", op, x, *stored), expected, atol=3e-5)


def test_prefill_attention_matches_numpy(call):
    op, tokens = attention_op(3, 1, 40), 37
    inputs = [np.random.default_rng(0).standard_normal((tokens, op.q.width), np.float32)] * 3
    plan = [np.arange(tokens, dtype=np.int32), np.zeros(tokens, np.int32), np.int32([[2, 0, 1]])]
    pool = call.keep(np.full((3, op.page_elements), np.nan, np.float16))
    result = call("attention", op, call("write_pages", op, *inputs, *plan, pool), *plan, pool)
    expected = op.reference(inputs, plan, op.empty_pool(3))
    np.testing.assert_allclose(result, expected, atol=2**-8)


@pytest.mark.parametrize("call", ["vulkan-arc-b", *also("vulkan-arc-a")], indirect=True)
def test_flash_attention_matches_numpy(call):
    """Up to 16 lanes have whole rows, and so shuffle nothing."""
    op = attention(1, 1, 32, 32, causal=True, operand_dtype="float16")
    inputs = attention_inputs(op, 1, 20, 40)
    expected = op.reference(*inputs)
    result = call("dense", op, *inputs, ArrayType(expected.shape, "float32"), width=call.lanes)
    assert 1e-5 < np.abs(result - expected).max() < 2**-8
