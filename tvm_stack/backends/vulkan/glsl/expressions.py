"""TIR expressions as GLSL. An expression may first emit statements, such as a vector's load."""

from typing import Any

import tvm
from tvm import tirx

from tvm_stack.backends.vulkan.glsl.memory import Global, Memory
from tvm_stack.backends.vulkan.glsl.source import Source, Unsupported
from tvm_stack.backends.vulkan.glsl.values import WORD_BITS, Lanes, Type, parse
from tvm_stack.kernels.builder import Expr
from tvm_stack.kernels.gpu.intrinsics import PREFIX

_COMPARISONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
_BINARY = {name: f"({{}} {sign} {{}})" for name, sign in _COMPARISONS.items()} | {
    "Add": "({} + {})",
    "Sub": "({} - {})",
    "Mul": "({} * {})",
    "Div": "({} / {})",
    "Mod": "truncated_mod({}, {})",  # GLSL's % is undefined for negative operands
    "FloorDiv": "floor_div({}, {})",
    "FloorMod": "floor_mod({}, {})",
    "Min": "min({}, {})",
    "Max": "max({}, {})",
    "LShift": "({} << {})",
    "RShift": "({} >> {})",
    "BitwiseAnd": "({} & {})",
    "BitwiseOr": "({} | {})",
    "BitwiseXor": "({} ^ {})",
}
_BY_KIND = {
    "float": _BINARY | {"Sub": "exact_sub({}, {})", "Div": "exact_div({}, {})"},
    "int": _BINARY,
    "uint": _BINARY | {"Mod": "({} % {})", "FloorMod": "({} % {})", "FloorDiv": "({} / {})"},
    "bool": _BINARY
    | dict.fromkeys(("And", "BitwiseAnd", "Min", "Mul"), "({} && {})")
    | dict.fromkeys(("Or", "BitwiseOr", "Max", "Add"), "({} || {})")
    | {"BitwiseXor": "({} != {})"},
}
# Functions that GLSL lacks, or leaves too coarse, are in library.glsl.
_FUNCTIONS = (
    {name: name for name in ("exp2", "log", "log2", "sqrt", "floor", "ceil", "trunc", "fma", "atan")}
    | {name: f"accurate_{name}" for name in ("exp", "pow", "log1p", "sigmoid")}
    | {"fabs": "abs", "rsqrt": "inversesqrt", "round": "roundEven", "nearbyint": "roundEven"}
    | {"isnan": "is_nan", "fmod": "truncated_mod"}
)
# The functions of `kernels/gpu/intrinsics.py`, and the extension that each needs.
_OWN = {
    "exp2": ("exp2({})", None),
    "mask_and_flip": ("({} & {} ^ {})", None),
    "permute": ("permute({}, {}, {})", None),
    "dot4": ("(packed_dot({}, {}, 0) + {})", "dot"),
    "pack_f16": ("packFloat2x16(f16vec2({}, {}))", "matrices"),  # only that header rounds to nearest
    "shuffle_xor": ("subgroupShuffleXor({}, uint({}))", "subgroups"),
}


def type_of(value: Expr) -> Type:
    return parse(str(value.ty.dtype))


def callee(call: Expr) -> tuple[str, list[Expr]]:
    """Returns the call's name and arguments. Our own intrinsics keep their prefix."""
    name, arguments = str(call.op.name).rpartition(".")[2], list(call.args)
    return (str(arguments[0].value), arguments[1:]) if name.endswith("_extern") else (name, arguments)


class Expressions:
    def __init__(self, source: Source) -> None:
        self._source = source
        self.variables: dict[Any, Lanes] = {}
        self.arrays: dict[Any, Memory] = {}  # keyed by buffer and by pointer

    def scalar(self, value: Expr) -> str:
        (lane,) = self.lanes(value)
        return lane

    def bind(self, variable: Expr, value: Expr) -> None:
        kind = type_of(variable).kind
        self.variables[variable] = [self._source.let(kind, x, variable.name) for x in self.lanes(value)]

    def first_index(self, indices: Any) -> str:
        """The first index of a scalar access, or of one to adjacent elements."""
        (index,) = indices
        if isinstance(index, tirx.Ramp) and isinstance(index.stride, tirx.IntImm) and index.stride.value == 1:
            index = index.base
        of = type_of(index)
        if of.lanes > 1:
            raise Unsupported("a vector access to elements that are not adjacent")
        return self.scalar(index) if of.kind == "int" else f"int({self.scalar(index)})"

    def lanes(self, value: Expr) -> Lanes:
        node = type(value).__name__
        if node == "Var":
            return self.variables[value]
        of = type_of(value)
        match node:
            case "IntImm" | "FloatImm":
                return [of.constant(value.value)]
            case "TensorLoad":
                return self.arrays[value.source].read(self.first_index(value.indices), of)
            case "Call":
                return self._call(of, *callee(value))
            case "Cast":
                return self._cast(of, value.value)
            case "Select":
                return self._map("({} ? {} : {})", value.condition, value.true_value, value.false_value)
            case "Not" | "BitwiseNot":
                return [of.rounded(x) for x in self._map("(!{})" if of.kind == "bool" else "(~{})", value.a)]
            case "Let":
                self.bind(value.var, value.value)
                return self.lanes(value.body)
            case "Broadcast":
                return [self._source.let(of.kind, self.scalar(value.value))] * of.lanes
        operands = type_of(value.a) if node in _COMPARISONS else of
        if node not in _BY_KIND[operands.kind]:
            raise Unsupported(f"the expression {node}")
        return [of.rounded(x) for x in self._map(_BY_KIND[operands.kind][node], value.a, value.b)]

    def _map(self, template: str, *operands: Expr) -> Lanes:
        return [template.format(*lane) for lane in zip(*map(self.lanes, operands), strict=True)]

    def _cast(self, to: Type, value: Expr) -> Lanes:
        source = type_of(value)
        if source.kind == to.kind and min(source.bits, WORD_BITS) <= to.bits:
            return self.lanes(value)
        return [to.rounded(lane) for lane in self._map(f"{to.kind}({{}})", value)]

    def _call(self, of: Type, name: str, arguments: list[Expr]) -> Lanes:
        if name.startswith(PREFIX) and name.removeprefix(PREFIX) in _OWN:
            template, extension = _OWN[name.removeprefix(PREFIX)]
            self._source.needs.update(filter(None, [extension]))
            lanes = self._map(template, *arguments)
            # The whole subgroup must make a shuffle, so it cannot wait for a use that may be conditional.
            return [self._source.let(of.kind, x) for x in lanes] if extension == "subgroups" else lanes
        if name == PREFIX + "count_arrival":
            place = arguments[0].args[0]
            counters = self.arrays[place.source]
            assert isinstance(counters, Global)
            return [counters.count(self.first_index(place.indices), of)]
        if name.startswith(PREFIX + "long_"):
            return self._on_longs(of, name.removeprefix(PREFIX), arguments)
        if name in _FUNCTIONS:
            template = f"{_FUNCTIONS[name]}({', '.join(['{}'] * len(arguments))})"
            return [of.rounded(lane) for lane in self._map(template, *arguments)]
        match name:
            case "reinterpret" if (
                of.is_half and of.lanes == 1
            ):  # such as an FP8 number, which may be subnormal
                return [f"widen_f16(uint({self.scalar(arguments[0])}))"]
            case "reinterpret":
                return of.unpack(type_of(arguments[0]).pack(self.lanes(arguments[0])))
            case "if_then_else":
                return self._branch(of, *arguments)
            case "likely" | "tvm_thread_invariant":
                return self.lanes(arguments[0])
        raise Unsupported(f"the function {name}")

    def _on_longs(self, of: Type, name: str, arguments: list[Expr]) -> Lanes:
        """A function of longs.glsl, which takes and gives a pair of words as one value."""
        self._source.needs.add("longs")
        whole = (x[0] if len(x) == 1 else f"uvec2({', '.join(x)})" for x in map(self.lanes, arguments))
        call = f"{name}({', '.join(whole)})"
        if of.lanes == 1:
            return [call]
        pair = self._source.let("uvec2", call)
        return [f"{pair}.x", f"{pair}.y"]

    def _branch(self, of: Type, condition: Expr, first: Expr, second: Expr) -> Lanes:
        """The side that is not taken may read out of bounds."""
        names = [self._source.name("chosen") for _ in range(of.lanes)]
        self._source.emit(f"{of.kind} {', '.join(names)};")
        for head, side in ((f"if ({self.scalar(condition)})", first), ("else", second)):
            with self._source.block(head):
                for name, lane in zip(names, self.lanes(side), strict=True):
                    self._source.emit(f"{name} = {lane};")
        return names


def pointed(pointer: Expr) -> Expr:
    """The buffer or the variable behind a pointer."""
    return pointer.args[0] if isinstance(pointer, tvm.ir.Call) else pointer
