"""Vector arithmetic for the CPU templates. Nothing here calls libm, or lets LLVM reorder a sum."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import tvm
from tvm import tirx

from tvm_stack.artifact.profiles import CpuProfile
from tvm_stack.kernels.builder import Array, Builder, Expr, element_type, lane_count, vector_type
from tvm_stack.kernels.levels import e4m3_as_f16

# Adding 1.5 * 2**23 to a small float rounds it, and leaves the integer in the low bits.
_ROUNDER, _ROUNDER_BITS = 12582912.0, 0x4B400000
_EXP2 = [1, 0.693146978, 0.24022242, 0.0555073377, 0.00967151753, 0.00132647352]  # minimax, within 0.5 of 0
_COARSE_EXP2 = [1, 0.69328293, 0.24221096, 0.05500893]
_ERF_ABOVE = [1.12837903, 0.191825653, 0.0529585339, 0.00383318779, 0.000287645338, 2.05584259e-06]
_ERF_BELOW = [1, 0.503332848, 0.114716655, 0.0151023822, 0.00118127648, 3.8293615e-05]


_VOLATILE = """
define linkonce_odr hidden <8 x float> @tvmstack_load(ptr %place) alwaysinline nounwind {
  %value = load volatile <8 x float>, ptr %place, align 4
  ret <8 x float> %value
}
define linkonce_odr hidden i32 @tvmstack_store(ptr %place, <8 x float> %value) alwaysinline nounwind {
  store volatile <8 x float> %value, ptr %place, align 4
  ret i32 0
}
"""
_HIDDEN = """
define linkonce_odr hidden ptr @tvmstack_hide(ptr %place) alwaysinline nounwind {
  %same = call ptr asm "", "=r,0"(ptr %place) nounwind memory(none)
  ret ptr %same
}
"""


def view(b: Builder, array: Array, *index: Expr) -> Array:
    """The part of a local array at those first indices, behind an address of its own.

    LLVM would add an index register in each access, which takes a tenth more time on a Zen 3.
    """
    b.import_llvm(_HIDDEN)
    shape = list(array.buffer.shape)[len(index) :]
    part = tirx.decl_buffer(shape, array.buffer.dtype, "view", data_alignment=4, layout=None)
    first = tirx.address_of(array[(*index, *[0] * len(shape))])
    b.emit(tirx.DeclBuffer(part, data=tirx.call_extern(part.data.ty, "tvmstack_hide", first)))
    return Array(b, part)


class InMemory:
    """Like a `Register` of 8 floats, but kept in an array. LLVM's own spills take more instructions."""

    def __init__(self, b: Builder, first: Expr, value: Expr) -> None:
        b.import_llvm(_VOLATILE)
        self._b, self._place = b, tirx.address_of(first)
        self.value = value

    @property
    def value(self) -> Expr:
        return tirx.call_extern("float32x8", "tvmstack_load", self._place)

    @value.setter
    def value(self, value: Expr) -> None:
        self._b.call(tirx.call_extern("int32", "tvmstack_store", self._place, value))


def splat(value: Expr, lanes: int, dtype: str = "float32") -> Expr:
    scalar = tirx.const(value, dtype) if isinstance(value, int | float) else value
    return scalar if lanes == 1 else tirx.Broadcast(scalar, lanes)


def like(value: Expr, model: Expr) -> Expr:
    return splat(value, lane_count(model), element_type(model))


def cast(value: Expr, dtype: str) -> Expr:
    return value if element_type(value) == dtype else tirx.Cast(vector_type(dtype, lane_count(value)), value)


def bitcast(value: Expr, dtype: str) -> Expr:
    bits = tvm.DataType(element_type(value)).bits * lane_count(value)
    return tirx.reinterpret(vector_type(dtype, bits // tvm.DataType(dtype).bits), value)


def llvm(name: str, dtype: str, *args: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype, name, *args)


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    """a * b + c. It is fused where the processor can, and alike everywhere in one library."""
    dtype = str(a.ty.dtype)
    if lane_count(a) == 1:  # on Arm, LLVM may vectorize a loop of scalar sums, and then fuses none of them
        c = llvm("llvm.arithmetic.fence", dtype, c)
    return llvm("llvm.fmuladd", dtype, a, b, c)


def absolute(x: Expr) -> Expr:
    return llvm("llvm.fabs", str(x.ty.dtype), x)


def take(value: Expr, start: int, count: int) -> Expr:
    if count == lane_count(value):
        return value
    return tirx.Shuffle([value], [tirx.const(i, "int32") for i in range(start, start + count)])


def pad(value: Expr, lanes: int) -> Expr:
    """Append zeros."""
    if lane_count(value) == lanes:
        return value
    zeros = splat(0, lanes - lane_count(value), element_type(value))
    return tirx.Shuffle([value, zeros], [tirx.const(i, "int32") for i in range(lanes)])


def fold(b: Builder, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """Reduce a power of two of lanes to a scalar, as a fixed tree."""
    value = b.let(value)
    while (half := lane_count(value) // 2) > 0:
        value = b.let(combine(take(value, 0, half), take(value, half, half)))
    return value


def spans(b: Builder, width: int, lanes: int) -> Iterator[tuple[Expr, int]]:
    """(start, count) for a loop over whole vectors, then for what is left."""
    for i in b.loop(width // lanes):
        yield i * lanes, lanes
    if width % lanes:
        yield width - width % lanes, width % lanes


def unrolled(b: Builder, count: int, together: int) -> Iterator[Expr]:
    """A loop with that many turns unrolled. LLVM would unroll more, so it is not told the count."""
    if together >= count:
        yield from range(count)
        return
    hidden = llvm("llvm.arithmetic.fence", "float32", splat(float(count // together), 1)).astype("int32")
    for outer in b.loop(hidden, "step"):
        for inner in range(together):
            yield outer * together + inner


def prefetch(b: Builder, element: Expr) -> None:
    b.call(tirx.call_intrin("void", "tirx.prefetch", tirx.address_of(element), 0, 3, 1))


def widen(b: Builder, value: Expr, kind: str, profile: CpuProfile) -> Expr:
    """Converts to f32 from f32, a page's int8 or e4m3 code, f16 or bf16. The last two may come as bits."""
    if kind == "e4m3":
        value, kind = e4m3_as_f16(b.let(cast(bitcast(value, "uint8"), "uint16"))), "float16"
    if kind in ("float32", "int8"):
        return cast(value, "float32")
    if kind == "float16" and profile.converts_f16:
        return cast(bitcast(value, "float16"), "float32")
    high = b.let(cast(bitcast(value, "uint16"), "uint32") << 16)
    if kind == "bfloat16":
        return bitcast(high, "float32")
    # LLVM would call a function for each lane. Subnormals go through integers: multiplying them is slow.
    size = b.let(bitcast((high & like(0x7FFF0000, high)) >> 3, "int32"))
    bias = tirx.Select(size >= like(0x0F800000, size), like(224 << 23, size), like(112 << 23, size))
    small = cast(size, "float32") * splat(2.0**-37, lane_count(size))
    bits = tirx.Select(size < like(0x00800000, size), bitcast(small, "int32"), size + bias)
    return bitcast(bitcast(bits, "uint32") | (high & like(0x80000000, high)), "float32")


def round_to_int(b: Builder, x: Expr) -> Expr:
    """Rounds to nearest, ties to even, for |x| < 2**22. Unlike a cast, it is defined for NaN."""
    bits = bitcast(b.let(x) + like(_ROUNDER, x), "int32")
    return b.let(bits - like(_ROUNDER_BITS, bits))


def exp(b: Builder, x: Expr) -> Expr:
    """e**x, within 2 ulp from -87 to 88 and constant outside. exp(0) is exactly 1, and NaN stays NaN."""
    x = _clipped(b, x, -87.0, 88.0)
    power = round_to_int(b, x * like(1 / math.log(2), x))
    whole = b.let(cast(power, "float32"))
    log2_high = 0.693359375  # few enough bits for an exact product
    rest = b.let(fma(whole, like(log2_high - math.log(2), x), fma(whole, like(-log2_high, x), x)))
    series = _polynomial([1 / math.factorial(i) for i in range(8)], rest)
    return b.let(series * bitcast((power + like(127, power)) << 23, "float32"))


def exp2_negative(b: Builder, x: Expr, coarse: bool = False) -> Expr:
    """2**x for x <= 0, within 3 ulp, or if `coarse` within 1.1e-4.

    It is exactly 1 at 0 and exactly 0 from -127 down. NaN stays NaN.
    """
    x = b.let(x)
    x = b.let(tirx.Select(x < like(-127.0, x), like(-127.0, x), x))
    rounder = like(_ROUNDER + 127, x)  # leaves the biased exponent in the low bits
    rounded = b.let(x + rounder)
    series = _polynomial(_COARSE_EXP2 if coarse else _EXP2, b.let(x - (rounded - rounder)))
    return b.let(series * bitcast(bitcast(rounded, "uint32") << 23, "float32"))


def formula_functions(b: Builder, lanes: int) -> dict[str, Callable[..., Any]]:
    """An epilogue's functions. Its tanh and erf are faster than `Composed`'s, and a little less exact."""
    one = splat(1.0, lanes)

    def tanh(x: Expr) -> Expr:
        return one - (one + one) / (exp(b, x * like(2.0, x)) + one)

    def erf(x: Expr) -> Expr:
        """A minimax ratio of polynomials, within 5e-7. It passes 1 before 3.9, so beyond it is exact."""
        x = _clipped(b, x, -3.9, 3.9)
        square = b.let(x * x)
        return _clipped(b, x * _polynomial(_ERF_ABOVE, square) / _polynomial(_ERF_BELOW, square), -1.0, 1.0)

    return {
        "constant": lambda value: splat(float(value), lanes),
        "maximum": lambda x, y: llvm("llvm.maximum", str(x.ty.dtype), x, y),
        "minimum": lambda x, y: llvm("llvm.minimum", str(x.ty.dtype), x, y),
        "exp": lambda x: exp(b, x),
        "tanh": tanh,
        "erf": erf,
    }


def _clipped(b: Builder, x: Expr, low: float, high: float) -> Expr:
    """NaN stays NaN."""
    x = b.let(x)
    x = b.let(tirx.Select(x < like(low, x), like(low, x), x))
    return b.let(tirx.Select(x > like(high, x), like(high, x), x))


def _polynomial(coefficients: list[float], x: Expr) -> Expr:
    total = like(float(coefficients[-1]), x)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, like(float(coefficient), x))
    return total
