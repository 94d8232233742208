"""int64 data on a device that has only 32-bit integers: each value is a pair of words, the low one first.

Sizes and offsets stay in the device's own integers. The backend defines the functions named here.
"""

from tvm import tirx

from tvm_stack.kernels.builder import Expr, element_type
from tvm_stack.kernels.generic.arithmetic import Arithmetic, is_float
from tvm_stack.kernels.generic.nests import NotALoopNest
from tvm_stack.kernels.gpu.intrinsics import call, word

_PAIR = "uint32x2"
_WORDWISE = ("BitwiseAnd", "BitwiseOr", "BitwiseXor")
_FUNCTIONS = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Max": "max",
    "Min": "min",
    "Div": "div",
    "Mod": "mod",
    "FloorDiv": "floor_div",
    "FloorMod": "floor_mod",
    "LShift": "shift_left",
    "RShift": "shift_right",
}


def _is_long(dtype: str) -> bool:
    if dtype == "uint64":
        raise NotALoopNest("the type uint64")
    return dtype == "int64"


def _pair(name: str, *arguments: Expr) -> Expr:
    return call(_PAIR, f"long_{name}", *arguments)


class PairedLongs(Arithmetic):
    def constant(self, value: float, dtype: str) -> Expr:
        if not _is_long(dtype):
            return super().constant(value, dtype)
        return _pair("from_words", word(int(value) % 2**32), word((int(value) >> 32) % 2**32))

    def from_memory(self, value: Expr) -> Expr:
        return tirx.reinterpret(_PAIR, value) if _is_long(element_type(value)) else super().from_memory(value)

    def to_memory(self, value: Expr, dtype: str) -> Expr:
        return tirx.reinterpret(dtype, value) if _is_long(dtype) else super().to_memory(value, dtype)

    def from_index(self, value: Expr) -> Expr:
        return _pair("from_int", value.astype("int32")) if _is_long(element_type(value)) else value

    def to_index(self, value: Expr, dtype: str) -> Expr:
        """A value that 32 bits cannot hold is saturated, which leaves it out of bounds."""
        return super().to_index(call("int32", "long_saturated", value) if _is_long(dtype) else value, dtype)

    def convert(self, value: Expr, source: str, dtype: str) -> Expr:
        if _is_long(source) == _is_long(dtype) or source == "bool":
            return value if source == dtype else super().convert(value, source, dtype)
        if _is_long(dtype):
            if is_float(source):
                return _pair("from_float", value)
            if source == "uint32":
                return _pair("from_words", value, word(0))
            return _pair("from_int", value.astype("int32"))
        if dtype == "bool":
            return self.binary("NE", source, value, self.constant(0, source))
        if is_float(dtype):
            return super().convert(call("float32", "long_to_float", value), "float32", dtype)
        return call("int32", "long_low", value).astype(dtype)

    def binary(self, node: str, dtype: str, first: Expr, second: Expr) -> Expr:
        if not _is_long(dtype) or node in _WORDWISE:
            return super().binary(node, dtype, first, second)
        if node in _FUNCTIONS:
            return _pair(_FUNCTIONS[node], first, second)
        return getattr(tirx, node)(call("int32", "long_compare", first, second), tirx.const(0, "int32"))
