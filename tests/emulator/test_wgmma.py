"""Where wgmma and tensor copies put each element, by the layouts of CuTe's mma_traits_sm90_gmma.hpp."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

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
TENSOR = np.arange(1, 1 + 3 * 20 * 72, dtype=np.uint16).reshape(3, 20, 72)


def indices(shape, stride):
    """Of a layout whose modes are flattened. The first varies fastest."""
    return np.dot(stride, np.unravel_index(np.arange(np.prod(shape)), shape, order="F"))


def swizzle(bits, elements):
    """Swizzle<bits, 4, 3>, which acts on addresses in bytes."""
    return (2 * elements ^ (2 * elements & (2**bits - 1) << 7) >> 3) // 2


def store(image, start, matrix, bits, transposed):
    """As the second 16 columns of a tile of CuTe's atoms. Returns what make_gmma_desc would."""
    rows, width = len(matrix), 8 << bits
    if transposed:  # atoms of (width, 8):(1, width)
        shape, stride = (width, -(-rows // width), 8, 8), (1, 64 * width, width, 8 * width)
    else:  # atoms of (8, width):(width, 1)
        shape, stride = (8, rows // 8, width, 64 // width), (width, 8 * 64, 1, 8 * width)
    places = start + indices(shape, stride).reshape(64, -1).T[:, 16:32]
    image[swizzle(bits, places[:rows])] = matrix
    across, along = stride[1], places[0, 8] - places[0, 0]
    leading, stride = (across, along) if transposed and bits else (along, across)
    return (
        int(places[0, 0]) // 8 | int(leading) // 8 << 16 | int(stride) // 8 << 32 | LAYOUT_TYPES[bits] << 62
    )


def product(n, kind="f16", in_registers=False, transposes=(0, 0), bits=3, adds=1, fault=("", "")):
    random, dtype = np.random.default_rng(n).standard_normal, {"f16": np.float16, "bf16": bfloat16}[kind]
    a, b, c = random((64, 16)).astype(dtype), random((n, 16)).astype(dtype), random((64, n), np.float32)
    of_a = indices((4, 8, 4, 2, 2, 2), (128, 1, 16, 64, 8, 512)).reshape(-1, 128).T
    of_c = indices((4, 8, 4, 2, 2, n // 8), (128, 1, 16, 64, 8, 512)).reshape(-1, 128).T
    image = np.full(24576, np.nan, dtype)
    given = [store(image, 0, a, bits, transposes[0]), store(image, 8192, b, bits, transposes[1]), adds]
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
