"""The emulator's cross-lane and matrix instructions, against AMD's descriptions of them."""

import ml_dtypes
import numpy as np
import pytest

from tests.backends.rocm import raw
from tvm_stack.formats import ArrayType

# The lanes and the place within a lane of A[i][k] and B[k][i], and then of D[i][j]. These are the "element to
# register" formulas of AMD's matrix instruction calculator; the emulator is written from their inverses.
LAYOUTS = {
    "mfma": (lambda i, k: ([16 * (k // 4) + i], k % 4), lambda i, j: (16 * (i // 4) + j, i % 4)),
    "wmma11": (lambda i, k: ([i, i + 16], k), lambda i, j: (16 * i % 32 + j, i // 2)),
    "wmma12": (
        lambda i, k: ([16 * (k // 4 % 2) + i], 2 * (2 * (k // 8) + k // 2 % 2) + k % 2),
        lambda i, j: (16 * (i // 8) + j, i % 8),
    ),
}
CHIPS = {"mfma": ("gfx90a", 64, 4), "wmma11": ("gfx1100", 32, 16), "wmma12": ("gfx1201", 32, 8)}
DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}


def apply(chip, function, result, operands, constants=""):
    """An operand is an LLVM type, and an array with a row for each thread. `result` has an ArrayType."""
    kinds, arrays = zip(*operands, result, strict=True)
    last = len(operands)
    lines = [f"%p{n} = getelementptr {kind}, ptr addrspace(1) %a{n}, i32 %i" for n, kind in enumerate(kinds)]
    lines += [f"%v{n} = load {kinds[n]}, ptr addrspace(1) %p{n}" for n in range(last)]
    values = ", ".join(f"{kinds[n]} %v{n}" for n in range(last))
    lines += [
        f"%r = call {kinds[-1]} @{function}({values}{constants})",
        f"store {kinds[-1]} %r, ptr addrspace(1) %p{last}",
    ]
    types = ", ".join([*kinds[:-1], *["i32"] * constants.count(",")])
    declaration = "" if function.startswith("llvm.") else f"declare {kinds[-1]} @{function}({types})"
    params = ", ".join(f"ptr addrspace(1) %a{n}" for n in range(len(kinds)))
    code = raw.code_object(chip, params, "\n".join(lines), declaration)
    return raw.run(chip, code, list(arrays), len(arrays[0]))


def multiply(unit, dtype, damage=lambda left: None):
    (chip, lanes, elements), (operand, sums) = CHIPS[unit], LAYOUTS[unit]
    a, b, c = np.random.default_rng(0).integers(-9, 9, (3, 16, 16))
    left, right = np.zeros((2, lanes, elements), DTYPES[dtype])
    start, result = np.zeros((lanes, 256 // lanes), np.float32), np.zeros((16, 16))
    for i, k in np.ndindex(16, 16):
        left[operand(i, k)], right[operand(i, k)], start[sums(i, k)] = a[i, k], b[k, i], c[i, k]
    damage(left)
    words, floats = f"<{elements // 2} x i32>", f"<{256 // lanes} x float>"
    operands = [(words, left.view(np.int32)), (words, right.view(np.int32)), (floats, start)]
    function = f"tvmstack_multiply_fragments_{dtype}.{unit}"
    registers = apply(chip, function, (floats, ArrayType(start.shape, "float32")), operands)
    for i, j in np.ndindex(16, 16):
        result[i, j] = registers[sums(i, j)]
    return result, a @ b + c


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("unit", LAYOUTS)
def test_a_matrix_instruction_has_amds_layout(unit, dtype):
    np.testing.assert_array_equal(*multiply(unit, dtype))


# For int8: the chip, the unit whose sums it has, and the lanes and the byte of A[i][k]. Where an instruction
# has 16 values of k, the backend's function takes the second 16 from the second half of a lane's bytes.
BYTE_LAYOUTS = {
    "mfma": ("gfx90a", "mfma", lambda i, k: ([16 * (k % 16 // 4) + i], k // 16 * 4 + k % 4)),
    "cdna3": ("gfx942", "mfma", lambda i, k: ([16 * (k // 8) + i], 4 * (k // 4 % 2) + k % 4)),
    "wmma11": ("gfx1100", "wmma11", lambda i, k: ([i, i + 16], k)),
    "wmma12": ("gfx1201", "wmma12", lambda i, k: ([16 * (k % 16 // 8) + i], k // 16 * 8 + k % 8)),
}


@pytest.mark.parametrize("variant", BYTE_LAYOUTS)
def test_a_matrix_instruction_on_signed_bytes_has_amds_layout(variant):
    chip, unit, operand = BYTE_LAYOUTS[variant]
    (_, lanes, elements), sums, random = CHIPS[unit], LAYOUTS[unit][1], np.random.default_rng(0).integers
    (a, b), c = random(-128, 128, (2, 16, 32)), random(-(2**30), 2**30, (16, 16))
    left, right = np.zeros((2, lanes, 2 * elements), np.int8)
    start, expected = np.zeros((2, lanes, 256 // lanes), np.int32)
    for i, k in np.ndindex(16, 32):
        left[operand(i, k)], right[operand(i, k)] = a[i, k], b[i, k]
    for i, j in np.ndindex(16, 16):
        start[sums(i, j)], expected[sums(i, j)] = c[i, j], a[i] @ b[j] + c[i, j]
    words, cells = f"<{elements // 2} x i32>", f"<{256 // lanes} x i32>"
    operands = [(words, left.view(np.int32)), (words, right.view(np.int32)), (cells, start)]
    function, result = f"tvmstack_multiply_fragments_s8.{variant}", ArrayType(start.shape, "int32")
    np.testing.assert_array_equal(apply(chip, function, (cells, result), operands), expected)


def test_the_halves_of_a_wave_must_give_gfx11_the_same_operands():
    with pytest.raises(RuntimeError, match="the halves of a wave give WMMA different operands"):
        multiply("wmma11", "f16", lambda left: left[21].fill(100))


def words(function, *operands, chip="gfx90a", constants=""):
    arrays = [("i32", np.uint32(each)) for each in operands]
    return apply(chip, function, ("i32", ArrayType((len(operands[0]),), "uint32")), arrays, constants)


@pytest.mark.parametrize(
    ("chip", "mask"), [*(("gfx90a", mask) for mask in (1, 2, 4, 8, 16, 32)), ("gfx1100", 16), ("gfx1100", 5)]
)
def test_the_backends_shuffles_reach_the_right_lanes(chip, mask):
    threads = np.arange(128)
    found = words("tvmstack_shuffle_xor", threads, chip=chip, constants=f", i32 {mask}")
    np.testing.assert_array_equal(found, threads ^ mask)


def test_a_shuffle_beyond_a_partial_wave_is_refused():
    with pytest.raises(RuntimeError, match="a read of the inactive lane 32"):
        words("tvmstack_shuffle_xor", np.arange(32), constants=", i32 32")


def test_perm_picks_bytes_signs_and_constants():
    selectors = [0x03020100, 0x04050607, 0x0B0A0908, 0xFF0D0C00]
    found = words("llvm.amdgcn.perm", [0x77668544] * 4, [0x93221100] * 4, selectors)
    assert found.tolist() == [0x93221100, 0x44856677, 0x00FFFF00, 0xFFFF0000]


@pytest.mark.parametrize(("chip", "variant"), [("gfx90a", "signed"), ("gfx1100", "mixed")])
def test_dot_products_take_signed_bytes(chip, variant):
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 64, 4), np.int8)
    found = words(f"tvmstack_dot4.{variant}", *(x.view(np.uint32)[:, 0] for x in (a, b)), [7] * 64, chip=chip)
    np.testing.assert_array_equal(found.view(np.int32), (np.int32(a) * b).sum(1) + 7)
