"""Single instructions against NumPy, and against the PTX ISA's definitions done bit by bit."""

import functools
import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.emulator.raw import run

KERNEL = r"""
extern "C" __global__ void kernel(const uint4* in, unsigned* out) {
  int i = blockIdx.x * 32 + threadIdx.x;
  uint4 x = in[i];
  asm volatile("{.reg .b32 a,b,c,d; .reg .b16 h,l; .reg .b64 w; .reg .pred p;"
      "mov.b32 a,%1; mov.b32 b,%2; mov.b32 c,%3; CODE; mov.b32 %0,d;}"
      : "=r"(out[i]) : "r"(x.x), "r"(x.y), "r"(x.z));
}
"""
EDGES = [0, 1, 5, 31, 32, 33, 255, 260, 0x7FFFFFFF, 0x80000000, 0x9ABCDEF0, 0xFFFFFFFF]
TRIPLES = np.array(list(itertools.product(EDGES, repeat=3)), np.uint32)
LANES = np.arange(32, dtype=np.uint32)
HALVES = [("f16", np.float16), ("bf16", bfloat16)]


def compute(code, *operands):
    """Runs PTX that sets d from a, b and c, in one thread for each 32 bits of the operands."""
    words = [np.ascontiguousarray(operand).view(np.uint32) for operand in operands]
    count = len(words[0])
    rows = np.ones((count + -count % 32, 4), np.uint32)
    rows[:count, : len(words)] = np.stack(words, 1)
    arrays = [rows, np.zeros(len(rows), np.uint32)]
    return run(KERNEL.replace("CODE", code), arrays, 32, len(rows) // 32)[:count]


def assert_same_floats(bits, expected):
    """Zeros keep their signs, and any NaN will do."""
    found, expected = bits.view(expected.dtype).astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))


def signed(word):
    return word - (word >> 31 << 32)


def word(bit):
    return sum(bit(i) << i for i in range(32))


def extract(a, start, length, is_signed):
    start, length = start & 255, length & 255
    sign = a >> min(start + length - 1, 31) & 1 if is_signed and length else 0
    return word(lambda i: a >> start + i & 1 if i < length and start + i < 32 else sign)


INTEGERS = {
    "bfe.u32 d,a,b,c": functools.partial(extract, is_signed=False),
    "bfe.s32 d,a,b,c": functools.partial(extract, is_signed=True),
    "bfi.b32 d,a,0,b,c": lambda a, b, c: word(
        lambda i: 0 <= i - (b & 255) < c & 255 and a >> i - (b & 255) & 1
    ),
    "bfi.b32 d,a,b,8,4": lambda a, b, c: b & ~0xF00 | (a & 15) << 8,
    "lop3.b32 d,a,b,c,0xEA": lambda a, b, c: a & b | c,
    "lop3.b32 d,a,b,c,0x1A": lambda a, b, c: (a & b | c) ^ a,
    "shf.l.clamp.b32 d,a,b,c": lambda a, b, c: b << min(c, 32) | a >> 32 - min(c, 32),
    "shf.r.wrap.b32 d,a,b,c": lambda a, b, c: b << 32 - c % 32 | a >> c % 32,
    "shl.b32 d,a,b": lambda a, b, c: a << min(b, 32),
    "shr.s32 d,a,b": lambda a, b, c: signed(a) >> b,
    "shr.u32 d,a,b": lambda a, b, c: a >> b,
    "mad.hi.s32 d,a,b,c": lambda a, b, c: (signed(a) * signed(b) >> 32) + c,
    "mul.wide.u32 w,a,b; mov.b64 {_,d},w": lambda a, b, c: a * b >> 32,
    "min.s32 d,a,b": lambda a, b, c: min(signed(a), signed(b)),
    "clz.b32 d,a": lambda a, b, c: 32 - a.bit_length(),
    "popc.b32 d,a": lambda a, b, c: a.bit_count(),
    "cvt.s32.s8 d,a": lambda a, b, c: (a & 127) - (a & 128),
    "mov.b32 {l,h},a; mov.b32 d,{h,l}": lambda a, b, c: a << 16 | a >> 16,
}


@pytest.mark.parametrize("code", INTEGERS)
def test_integers(code):
    expected = [INTEGERS[code](*triple) % 2**32 for triple in TRIPLES.tolist()]
    assert compute(code, *TRIPLES.T).tolist() == expected


@pytest.mark.parametrize(("kind", "dtype"), HALVES)
def test_conversions_of_every_half_and_around_every_tie(kind, dtype):
    halves = np.arange(2**16, dtype=np.uint16)
    exact = halves.view(dtype).astype(np.float32)
    assert_same_floats(compute(f"mov.b32 {{l,h}},a; cvt.f32.{kind} d,l", halves.astype(np.uint32)), exact)
    with np.errstate(all="ignore"):
        ties = exact[:-1] / 2 + exact[1:] / 2
        extremes = np.float32([65519.996, 65520, 3.39e38, 3.4e38, 1e-45])
        values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), extremes])
        expected = values.astype(dtype)
    assert_same_floats(compute(f"cvt.rn.{kind}x2.f32 d,a,b", values[1::2], values[::2]), expected)
    single = f"cvt.rn.{kind}.f32 h,a; cvt.rn.{kind}.f32 l,b; mov.b32 d,{{l,h}}"
    assert_same_floats(compute(single, values[1::2], values[::2]), expected)


PACKED = {
    "add.f16x2 d,a,b": lambda a, b, c: a + b,
    "sub.rn.f16x2 d,a,b": lambda a, b, c: a - b,
    "mul.f16x2 d,a,b": lambda a, b, c: a * b,
    "fma.rn.f16x2 d,a,b,c": lambda a, b, c: a * b + c,
}


@pytest.mark.parametrize("code", PACKED)
def test_packed_bfloats(code):
    operands = np.random.default_rng(0).standard_normal((3, 4096)).astype(bfloat16)
    mantissas, exponents = np.frexp(PACKED[code](*operands.astype(np.float64)))
    expected = np.ldexp(np.rint(256 * mantissas), exponents - 8).astype(bfloat16)
    assert_same_floats(compute(code.replace(".f16", ".bf16"), *operands), expected)


@pytest.mark.parametrize("code", PACKED)
@pytest.mark.parametrize("ftz", [False, True])
def test_packed_halves_round_once(code, ftz):
    def flush(x):
        return np.where(ftz & (abs(x) < 2**-14), np.copysign(0, x), x).astype(np.float16)

    operands = np.random.default_rng(0).integers(2**16, size=(3, 2**15), dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        expected = flush(PACKED[code](*flush(operands).astype(np.float64)).astype(np.float16))
    assert_same_floats(compute(code.replace(".f16", ".ftz" * ftz + ".f16"), *operands), expected)


FLOATS = {  # operands, and the result
    "ex2.approx.f32 d,a": [(3, 8), (-130, 2.0**-130), (-np.inf, 0)],
    "ex2.approx.ftz.f32 d,a": [(3, 8), (-126, 2.0**-126), (-130, 0)],
    "rcp.approx.ftz.f32 d,a": [(4, 0.25), (-(2.0**-127), -np.inf), (2.0**127, 0)],
    "max.f32 d,a,b": [(np.nan, 1, 1), (1, np.nan, 1), (-0.0, 0, 0), (0, -0.0, 0), (1, 2, 2)],
    "min.f32 d,a,b": [(np.nan, 1, 1), (1, np.nan, 1), (-0.0, 0, -0.0), (0, -0.0, -0.0), (1, 2, 1)],
    "fma.rn.f32 d,a,b,c": [(1 + 2**-12, 1 + 2**-12, 2.0**-80, 1 + 2**-11 + 2**-23)],
    "fma.rm.f32 d,a,b,c": [(1, 1, -(2.0**-80), 1 - 2**-24), (1, 1, 2**-24, 1), (1, 1, -1, -0.0)],
    "setp.ltu.f32 p,a,b; selp.b32 d,a,b,p": [(1, np.nan, 1), (1, 2, 1), (3, 2, 2)],
    "setp.ne.f32 p,a,b; selp.b32 d,a,b,p": [(np.nan, 2, 2), (1, 2, 1)],
    "cvt.rni.s32.f32 c,a; cvt.rn.f32.s32 d,c": [(2.5, 2), (-3.5, -4), (np.nan, 0), (1e20, 2**31)],
    "cvt.rzi.s64.f32 w,a; cvt.rn.f32.s64 d,w": [(-2.7, -2), (1e20, 2.0**63), (np.nan, -(2.0**63))],
}


@pytest.mark.parametrize("code", FLOATS)
def test_floats_at_their_edges(code):
    *operands, expected = np.array(FLOATS[code], np.float32).T
    assert_same_floats(compute(code, *operands), expected)


WARP = {  # of the lane's number. The last operand but one makes segments of 8 lanes.
    "shfl.sync.up.b32 d,a,3,0x1800,-1": np.where(LANES % 8 >= 3, LANES - 3, LANES),
    "shfl.sync.down.b32 d,a,3,0x181f,-1": np.where(LANES % 8 < 5, LANES + 3, LANES),
    "shfl.sync.bfly.b32 d,a,5,0x181f,-1": LANES ^ 5,
    "shfl.sync.idx.b32 d,a,11,0x181f,-1": LANES // 8 * 8 + 3,
    "shfl.sync.down.b32 c|p,a,3,31,-1; selp.b32 d,1,0,p": LANES < 29,
    "setp.lt.u32 p,a,5; vote.sync.ballot.b32 d,!p,-1": 2**32 - 32,
    "setp.lt.u32 p,a,5; vote.sync.any.pred p,p,-1; selp.b32 d,1,0,p": 1,
    "setp.lt.u32 p,a,5; vote.sync.all.pred p,p,-1; selp.b32 d,1,0,p": 0,
    "setp.lt.u32 p,a,0; vote.sync.uni.pred p,p,-1; selp.b32 d,1,0,p": 1,
}


@pytest.mark.parametrize("code", WARP)
def test_across_a_warp(code):
    np.testing.assert_array_equal(compute(code, LANES), WARP[code])


@pytest.mark.parametrize(
    "code",
    [
        "ld.global.nc.L1::no_allocate.L2::128B.v4.b32 {a,b,c,d},[%0]; st.global.cs.v4.b32 [%1],{a,b,c,d}",
        "ld.global.cs.v2.b64 {v,w},[%0]; st.global.L1::no_allocate.v2.b64 [%1],{v,w}",
        "cp.async.cg.shared.global.L2::128B [%2],[%0],16,no; cp.async.wait_all;"
        "ld.volatile.shared.v2.b64 {v,w},[%2]; st.global.wt.v2.b64 [%1],{v,w}",
    ],
)
def test_cache_modifiers_and_vectors_move_the_same_bytes(code):
    source = r"""
    extern "C" __global__ void kernel(const uint4* in, uint4* out) {
      __shared__ uint4 tile;
      asm volatile("{.reg .b32 a,b,c,d; .reg .b64 v,w; .reg .pred no; setp.eq.u64 no,%0,0; CODE;}"
          :: "l"(in), "l"(out), "r"((unsigned)__cvta_generic_to_shared(&tile)) : "memory");
    }"""
    words = np.uint32(EDGES[-4:])
    np.testing.assert_array_equal(run(source.replace("CODE", code), [words, 0 * words], 1), words)
