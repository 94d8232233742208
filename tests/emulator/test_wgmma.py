"""Where wgmma and tensor copies put each element, by the layouts of CuTe's mma_traits_sm90_gmma.hpp.

Those in shared memory are also derived from the PTX ISA's table of canonical layouts.
"""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

from tests.emulator import raw
from tests.emulator.hopper_kernels import planted, run, wgmma
from tests.emulator.test_matrix import fragments

# The image of shared memory has A in its first 16 KiB, and B after that.
PRODUCT = r"""
extern "C" __global__ void kernel(const uint4* image, const u64* given, const uint4* fragments, float* sums) {
  int i = threadIdx.x;
  for (int j = i; j < 3072; j += 128) pool[j] = image[j];
  ASM("fence.proxy.async.shared::cta");
  __syncthreads();
  float d[COUNT];
  for (int j = 0; j < COUNT; ++j) d[j] = sums[i * COUNT + j];
  auto a = OPERAND;
  ASM("wgmma.fence.sync.aligned");
  multiply(d, a, given[1], given[2]);
  ASM("wgmma.commit_group.sync.aligned");
  ASM("wgmma.wait_group.sync.aligned 0"); pin(d);
  for (int j = 0; j < COUNT; ++j) sums[i * COUNT + j] = d[j];
}
"""
BOX = r"""
extern "C" __global__ void kernel(const int* corner, MAP map, uint4* out) {
  ASM("prefetch.tensormap [%0]", "l"(&map));
  init(at(8192), 1);
  expect(at(8192), corner[3]);
  ASM("cp.async.bulk.tensor.3d" COPY ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6",
      "r"(at(0)), "l"(&map), "r"(corner[2]), "r"(corner[1]), "r"(corner[0]),
      "r"(at(8192)), "l"(0x12f0000000000000));
  wait(at(8192), 0);
  for (int j = 0; j < corner[3] / 16; ++j) out[j] = pool[j];
}
"""
LAYOUT_TYPES = [0, 3, 2, 1]  # by the bits of the swizzle
TYPES = {"f16": np.float16, "bf16": bfloat16, "e4m3": float8_e4m3fn}
# ALayout_64x16 and ALayout_64x32, by an element's bytes
A_LAYOUTS = {
    2: ((4, 8, 4, 2, 2, 2), (128, 1, 16, 64, 8, 512)),
    1: ((4, 8, 4, 4, 2, 2), (256, 1, 16, 64, 8, 1024)),
}
TENSOR = np.arange(1, 1 + 3 * 20 * 72, dtype=np.uint16).reshape(3, 20, 72)


def indices(shape, stride):
    """Of a layout whose modes are flattened. The first varies fastest."""
    return np.dot(stride, np.unravel_index(np.arange(np.prod(shape)), shape, order="F"))


def swizzle(bits, elements, size=2):
    """Swizzle<bits, 4, 3>, which acts on addresses in bytes."""
    return (size * elements ^ (size * elements & (2**bits - 1) << 7) >> 3) // size


def store(image, start, matrix, bits, transposed):
    """As the second 32 bytes of each row in a tile of CuTe's atoms. Returns what make_gmma_desc would."""
    rows, chunk = len(matrix), 16 // matrix.itemsize
    width, columns = chunk << bits, 8 * chunk
    if transposed:  # atoms of (width, 8):(1, width)
        shape, stride = (width, -(-rows // width), 8, 8), (1, 64 * width, width, 8 * width)
    else:  # atoms of (8, width):(width, 1)
        shape, stride = (8, rows // 8, width, columns // width), (width, 8 * columns, 1, 8 * width)
    places = start + indices(shape, stride).reshape(columns, -1).T[:, 2 * chunk : 4 * chunk]
    image[swizzle(bits, places[:rows], matrix.itemsize)] = matrix
    across, along = stride[1], places[0, chunk] - places[0, 0]
    leading, stride = (across, along) if transposed and bits else (along, across)
    fields = (int(each) // chunk << 16 * i for i, each in enumerate((places[0, 0], leading, stride)))
    return sum(fields) | LAYOUT_TYPES[bits] << 62


def canonical(descriptor, rows, size, transposed):
    """The places [rows, K] that a descriptor names, by the PTX ISA alone."""
    t, bits = 16 // size, {0: 0, 1: 3, 2: 2, 3: 1}[descriptor >> 62]
    start, lbo, sbo = ((descriptor >> at & 0x3FFF) * t for at in (0, 16, 32))
    span = 1 << bits
    if transposed:  # ((T, span, m), (8, k))
        shape = t, span, -(-rows // (t * span)), 8, 2
        stride = (1, t, lbo, span * t, sbo) if bits else (1, t, sbo, t, lbo)
    else:  # ((8, m), (T, 2k))
        shape, stride = (8, rows // 8, t, 2), (span * t, sbo, 1, t if bits else lbo)
    return swizzle(bits, start + indices(shape, stride).reshape(2 * t, -1).T[:rows], size)


@pytest.mark.parametrize(("size", "transposed"), [(2, False), (2, True), (1, False)])
def test_cutes_atoms_are_the_isas_canonical_layouts(size, transposed):
    for bits, rows in itertools.product(range(4), (8, 64, 104, 256)):
        matrix = np.random.default_rng(rows).integers(1, 256**size, (rows, 32 // size), f"u{size}")
        image = np.zeros(49152, matrix.dtype)
        descriptor = store(image, 1024, matrix, bits, transposed)
        np.testing.assert_array_equal(image[canonical(descriptor, rows, size, transposed)], matrix)


def product(
    n, kind="f16", in_registers=False, transposes=(0, 0), bits=3, adds=1, fault=("", ""), operands=None
):
    random, dtype = np.random.default_rng(n).standard_normal, np.dtype(TYPES[kind])
    size = dtype.itemsize
    a, b, c = operands or (random((64, 32 // size)), random((n, 32 // size)), random((64, n), np.float32))
    a, b, of_a = a.astype(dtype), b.astype(dtype), indices(*A_LAYOUTS[size]).reshape(-1, 128).T
    of_c = indices((4, 8, 4, 2, 2, n // 8), (128, 1, 16, 64, 8, 512)).reshape(-1, 128).T
    image = np.full(49152 // size, np.nan, dtype)
    given = [
        store(image, 0, a, bits, transposes[0]),
        store(image, 16384 // size, b, bits, transposes[1]),
        adds,
    ]
    source = PRODUCT.replace("COUNT", str(n // 2)).replace(
        "OPERAND", "fragments[i]" if in_registers else "given[0]"
    )
    source = planted(wgmma(n, kind, in_registers, transposes) + source, *fault)
    arrays = [image.view(np.uint16), np.uint64(given), fragments(a, of_a).view(np.uint16), fragments(c, of_c)]
    expected = a.astype(np.float64) @ b.astype(np.float64).T + adds * c
    return run(source, arrays, 128), fragments(expected, of_c)


@pytest.mark.parametrize(
    ("n", "kind", "in_registers", "transposes"),
    [
        (8, "f16", True, (0, 0)),
        (256, "bf16", False, (0, 0)),
        (128, "bf16", True, (0, 1)),
        (72, "f16", False, (1, 1)),
    ],
)
def test_wgmma(n, kind, in_registers, transposes):
    for bits, adds in ((3, 1), (3, 0), (2, 1), (1, 1), (0, 1)):
        np.testing.assert_allclose(*product(n, kind, in_registers, transposes, bits, adds), rtol=1e-6)


@pytest.mark.parametrize(("n", "in_registers"), [(8, True), (104, False)])
def test_fp8_wgmma(n, in_registers):
    """Small whole numbers lose nothing in the short accumulator."""
    rng = np.random.default_rng(n)
    given = [rng.integers(-8, 9, shape).astype(np.float32) for shape in ((64, 32), (n, 32), (64, n))]
    for bits, adds in ((3, 1), (3, 0), (2, 1), (1, 1), (0, 1)):
        np.testing.assert_array_equal(*product(n, "e4m3", in_registers, bits=bits, adds=adds, operands=given))


SHORT_SUMS = [  # pairs of factors, the old sum, and the new one
    ([(1, 1), (2**-6, 2**-7)], 0, 1 + 2**-13),  # the last bit that is kept
    ([(1, 1), *[(2**-7, 2**-7)] * 31], 0, 1),  # each term is cut, and not only their sum
    ([(1, 1), (-(2**-7), 3 * 2**-7)], 0, 1 - 2**-13),  # towards zero
    ([(1.5, 1.5), (-1.5, 1.5), (2**-6, 2**-7)], 0, 2**-13),  # a product's carry does not move the cut
    ([(1, 1), (1, 1), (2**-6, 2**-7)], 0, 2),  # the result is cut too
    ([(1, 1)] * 32, 2**14, 2**14),  # a large old sum swallows the products
    ([], 1 + 2**-13 + 2**-14, 1 + 2**-13),
    ([(448, 0), (2**-9, 2**-9)], 0, 2**-18),  # a zero has no exponent
    ([(np.nan, 0)], 0, np.nan),
]


def test_fp8_sums_keep_14_bits():
    """By the rules that Microsoft's MMA-Sim gives for Hopper."""
    count = len(SHORT_SUMS)
    a, b, c = np.zeros((64, 32)), np.zeros((16, 32)), np.zeros((64, 16), np.float32)
    for i, (pairs, old, _) in enumerate(SHORT_SUMS):
        (a[i, : len(pairs)], b[i, : len(pairs)]), c[i, i] = np.reshape(pairs, (-1, 2)).T, old
    found, _ = product(16, "e4m3", True, operands=(a, b, c))
    diagonal = [found[4 * (i % 8) + i % 8 // 2, i // 8 * 6 + i % 2] for i in range(count)]
    np.testing.assert_array_equal(diagonal, [new for *_, new in SHORT_SUMS])


def test_a_conversion_to_e4m3_rounds_to_even_and_saturates():
    source = r"""
    extern "C" __global__ void kernel(const float2* in, unsigned short* out) {
      int i = blockIdx.x * 128 + threadIdx.x;
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(out[i]) : "f"(in[i].y), "f"(in[i].x));
    }"""
    values = (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32)
    found = run(source, [values, np.zeros(2**15, np.uint16)], 128, 256).view(float8_e4m3fn)
    with np.errstate(invalid="ignore"):
        expected = values.clip(-448, 448).astype(float8_e4m3fn)
    np.testing.assert_array_equal(np.float32(found), np.float32(expected))


def test_a_scale_may_be_a_number_and_may_negate():
    found, expected = product(8, adds=0, fault=("p, 1, 1,", "0, 1, -1,"))
    np.testing.assert_allclose(found, -expected, rtol=1e-6)


FENCE, BARRIER = 'ASM("fence.proxy.async.shared::cta");', "__syncthreads();"
COMMIT = 'ASM("wgmma.commit_group.sync.aligned");'
FAULTS = {
    "no proxy fence": (FENCE, "", "no fence.proxy.async between a store and a shared wgmma"),
    "a fence in one thread": (FENCE, f"if (!i) {FENCE}", "no fence.proxy.async"),
    "no barrier": (BARRIER, "", "race in a shared wgmma"),
    "no wgmma.fence": ('ASM("wgmma.fence.sync.aligned");', "", "no wgmma.fence"),
    "no commit": (COMMIT, "", "a read of an accumulator with a wgmma in flight"),
    "a wait for too few groups": ("aligned 0", "aligned 1", "a read of an accumulator"),
    "a store under it": (COMMIT, f"{COMMIT} pool[1026].x = 1;", "race with a wgmma in a shared write"),
    "a new A in flight": (
        "multiply(d, a, given[1], given[2]);",
        '_Pragma("unroll 1") for (int j = 0; j <= given[2]; ++j) multiply(d, fragments[i ^ j], given[1], 1);',
        "a write to a register of a wgmma in flight",
    ),
    "a warp stays out": (
        "multiply(d, a",
        "if (i < 96) multiply(d, a",
        "deadlock.*at a wgmma for its warpgroup",
    ),
    "unequal descriptors": ("given[1]", "given[1] + i / 32", "different descriptors"),
    "a tile off its boundary": ("given[1]", "given[1] + 8", "a swizzle pattern off its boundary"),
    "a tile out of bounds": ("given[1]", "given[1] + 2048", "out-of-bounds shared wgmma"),
    "an unknown type": (".f16.f16", ".e4m3.e4m3", "unknown PTX instruction wgmma"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_reported(fault):
    *change, message = FAULTS[fault]
    with pytest.raises(RuntimeError, match=message):
        product(8, in_registers=True, fault=change)


def test_the_reader_may_make_the_proxy_fence():
    change = f"{FENCE}\n  {BARRIER}", BARRIER + FENCE
    np.testing.assert_allclose(*product(8, fault=change), rtol=1e-6)


def box_at(corner, box, bits, tensor=TENSOR):
    size = int(np.prod(box))
    return run(
        BOX, [np.int32([*corner, 2 * size]), raw.TensorMap(tensor, box, bits), np.zeros(size, np.uint16)], 1
    )


@pytest.mark.parametrize("bits", range(4))
def test_a_tensor_copy_makes_k_major_atoms_and_fills_with_zeros(bits):
    box, padded = (2, 16, 8 << bits), np.pad(TENSOR, 128)
    for corner in ((0, 0, 0), (2, 9, 64), (-1, -3, -8), (0, 0, 72)):
        expected = padded[
            tuple(slice(128 + at, 128 + at + side) for at, side in zip(corner, box, strict=True))
        ]
        places = swizzle(bits, np.arange(expected.size))
        np.testing.assert_array_equal(box_at(corner, box, bits)[places], expected.ravel())


@pytest.mark.parametrize(
    ("corner", "box", "tensor", "message"),
    [
        ((0, 0, 0), (1, 8, 128), TENSOR, "wider than the swizzle"),
        ((0, 0, 0), (1, 257, 64), TENSOR, "not from 1 to 256"),
        ((0, 0, 0), (1, 8, 60), TENSOR, "not a multiple of 16 bytes"),
        ((0, 0, 0), (1, 8, 64), TENSOR[..., :68].copy(), "a stride is not a multiple of 16"),
        ((0, 0, 0), (8, 64), TENSOR[0], "another rank"),
        ((0, 0, 4), (1, 8, 64), TENSOR, "rows are not aligned"),
    ],
)
def test_a_bad_tensor_map_is_refused(corner, box, tensor, message):
    with pytest.raises(RuntimeError, match=message):
        box_at(corner, box, 3, tensor)
