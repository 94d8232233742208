"""TIR's operators as we compute them, on scalars or vectors.

f16 is computed in f32, and rounded only by a cast or a store. A maximum or a minimum keeps NaN. An integer
overflow wraps around, and a division by zero gives zero, where a processor would end the process.
"""

import math
from collections.abc import Callable

import numpy as np
import tvm
from tvm import tirx

from tvm_stack.kernels.builder import Builder, Expr, element_type, lane_count, vector_type
from tvm_stack.kernels.cpu.vector import bitcast, cast, like, splat
from tvm_stack.kernels.generic.nests import NotALoopNest

DIVISIONS = ("Div", "Mod", "FloorDiv", "FloorMod")
Function = Callable[[Builder, str, list[Expr]], Expr]  # computes a math function, given its name
Wrap = Callable[[str, Expr, Expr], Expr]  # Add, Sub or Mul of integers, modulo their range


def is_float(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat"))


def computed_type(dtype: str) -> str:
    if dtype.startswith(("float8", "float6", "float4")) or "x" in dtype:
        raise NotALoopNest(f"the type {dtype}")
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def _storable(dtype: str) -> str:
    if dtype == "bfloat16":
        raise NotALoopNest("a tensor in bfloat16")
    return dtype


def poison(dtype: str) -> float:
    """What an access out of bounds gives. The lowest integer is out of bounds in turn."""
    if is_float(dtype):
        return math.nan
    return 0 if dtype == "bool" else max(int(np.iinfo(dtype).min), 1 - 2**63)


def wrap_in_llvm(node: str, first: Expr, second: Expr) -> Expr:
    """TVM promises LLVM that no integer overflows, signed or not. Twice as wide, none does.

    LLVM narrows it again, to one instruction.
    """
    dtype, bits = element_type(first), tvm.DataType(element_type(first)).bits
    wide = (cast(cast(x, f"int{bits}"), f"int{2 * bits}") for x in (first, second))
    return cast(getattr(tirx, node)(*wide), dtype)


def wrap_in_c(node: str, first: Expr, second: Expr) -> Expr:
    """Computes in the unsigned type, since C defines only unsigned overflow."""
    dtype = element_type(first)
    return cast(getattr(tirx, node)(*(cast(x, "u" + dtype.lstrip("u")) for x in (first, second))), dtype)


class Arithmetic:
    """Each `dtype` is TIR's own type of a value, whatever the value is computed in."""

    def __init__(self, b: Builder, function: Function, wrap: Wrap | None = None) -> None:
        """Sizes and offsets never overflow, and need no `wrap`."""
        self.b, self._function, self._wrap = b, function, wrap

    def keep(self, value: Expr) -> Expr:
        """Computes the value once, here."""
        leaf = value.value if isinstance(value, tirx.Broadcast) else value
        if isinstance(leaf, tirx.Var | tirx.IntImm | tirx.FloatImm):
            return value
        return self.variable(value).value

    def variable(self, value: Expr) -> "Variable":
        return Variable(self.b, value)

    def constant(self, value: float, dtype: str) -> Expr:
        return tirx.const(float(np.float16(value)) if dtype == "float16" else value, computed_type(dtype))

    def from_memory(self, value: Expr) -> Expr:
        return cast(value, computed_type(_storable(element_type(value))))

    def to_memory(self, value: Expr, dtype: str) -> Expr:
        return cast(value, _storable(dtype))

    def from_index(self, value: Expr) -> Expr:
        """Converts an integer that is made of sizes and loop variables."""
        return value

    def to_index(self, value: Expr, dtype: str) -> Expr:
        return cast(value, "int64")

    def select(self, condition: Expr, first: Expr, second: Expr) -> Expr:
        return tirx.Select(*alike(condition, first, second))

    def convert(self, value: Expr, source: str, dtype: str) -> Expr:
        if dtype == "bool" and source != "bool":
            return tirx.Not(tirx.EQ(value, like(0, value)))
        if source == "bool" and dtype != "bool":
            return self.select(value, self.constant(1, dtype), self.constant(0, dtype))
        if dtype == "bfloat16":  # rounds to nearest, with ties to even
            value = self.keep(cast(value, "float32"))
            bits = bitcast(value, "uint32")
            bits = bits + like(0x7FFF, bits) + (bits >> like(16, bits) & like(1, bits))
            return tirx.Select(tirx.isnan(value), value, bitcast(bits & like(0xFFFF0000, bits), "float32"))
        if dtype == "float16":
            value = self.keep(cast(value if source == "float64" else cast(value, "float32"), dtype))
        return cast(value, computed_type(dtype))

    def unary(self, node: str, dtype: str, value: Expr) -> Expr:
        return tirx.Not(value) if dtype == "bool" else getattr(tirx, node)(value)

    def binary(self, node: str, dtype: str, first: Expr, second: Expr) -> Expr:
        """`node` is the name of a TIR node, and `dtype` its operands' type."""
        if dtype == "bool":
            return _logic(node, *alike(first, second))
        if node in DIVISIONS and not is_float(dtype):
            return self._divide(node, dtype, first, second)
        first, second = alike(first, second)
        if self._wrap and node in ("Add", "Sub", "Mul") and dtype.endswith(("int32", "int64")):
            return self._wrap(node, first, second)
        if node == "NE":  # TVM's own NE is false for NaN
            return tirx.Not(tirx.EQ(first, second))
        if is_float(dtype) and node in ("Max", "Min"):
            first, second = self.keep(first), self.keep(second)
            wins = first > second if node == "Max" else first < second
            return tirx.Select(tirx.Or(wins, tirx.isnan(first)), first, second)
        if is_float(dtype) and node in ("Mod", "FloorDiv", "FloorMod"):
            if node == "Mod":
                return self.call("fmod", [first, second])
            whole = self.call("floor", [first / second])
            return whole if node == "FloorDiv" else first - whole * second
        return getattr(tirx, node)(first, second)

    def call(self, name: str, arguments: list[Expr]) -> Expr:
        return self._function(self.b, name, [self.keep(argument) for argument in alike(*arguments)])

    def _divide(self, node: str, dtype: str, first: Expr, second: Expr) -> Expr:
        known = isinstance(second, tirx.IntImm) and second.value > 0
        first, second = map(self.keep, alike(first, second))
        zero, one, signed = like(0, first), like(1, first), not dtype.startswith("u")
        if not known:  # the lowest integer over -1 is as fatal as a division by zero
            by_one = tirx.EQ(second, zero)
            if signed:
                by_one = tirx.Or(by_one, tirx.EQ(second, like(-1, first)))
            first = self.keep(tirx.Select(by_one, tirx.Mul(first, second), first))
            second = self.keep(tirx.Select(by_one, one, second))
        quotient, rest = tirx.Div(first, second), tirx.Mod(first, second)
        if signed and node.startswith("Floor"):
            rest = self.keep(rest)
            down = tirx.And(tirx.NE(rest, zero), tirx.LT(tirx.BitwiseXor(rest, second), zero))
            quotient, rest = quotient - tirx.Select(down, one, zero), rest + tirx.Select(down, second, zero)
        return quotient if node.endswith("Div") else rest


class Variable:
    """A register of any type. TVM can hold no vector of bools, so those are kept as integers."""

    def __init__(self, b: Builder, value: Expr) -> None:
        self._is_bool = element_type(value) == "bool"
        self._register = b.register(self._held(value))

    def _held(self, value: Expr) -> Expr:
        lanes = lane_count(value)
        return (
            tirx.Select(value, splat(1, lanes, "int32"), splat(0, lanes, "int32")) if self._is_bool else value
        )

    @property
    def value(self) -> Expr:
        held = self._register.value
        return tirx.NE(held, like(0, held)) if self._is_bool else held

    @value.setter
    def value(self, value: Expr) -> None:
        self._register.value = self._held(spread(value, lane_count(self._register.value)))


def spread(value: Expr, lanes: int) -> Expr:
    return value if lane_count(value) == lanes else tirx.Broadcast(value, lanes)


def alike(*values: Expr) -> list[Expr]:
    lanes = max(map(lane_count, values))
    return [spread(value, lanes) for value in values]


def builtin(name: str, arguments: list[Expr]) -> Expr:
    """The function as TVM lowers it."""
    dtype = vector_type("bool" if name == "isnan" else element_type(arguments[0]), lane_count(arguments[0]))
    return tirx.call_intrin(dtype, f"{'prim' if name in ('ceil', 'log2') else 'tirx'}.{name}", *arguments)


def _logic(node: str, first: Expr, second: Expr) -> Expr:
    if node in ("And", "BitwiseAnd", "Min", "Mul"):
        return tirx.And(first, second)
    if node in ("Or", "BitwiseOr", "Max", "Add"):
        return tirx.Or(first, second)
    numbers = [
        tirx.Select(x, splat(1, lane_count(x), "int32"), splat(0, lane_count(x), "int32"))
        for x in (first, second)
    ]
    if node in ("BitwiseXor", "Sub"):
        return tirx.NE(*numbers)
    if node not in ("EQ", "NE", "LT", "LE", "GT", "GE"):
        raise NotALoopNest(f"the operator {node} on bools")
    return getattr(tirx, node)(*numbers)
