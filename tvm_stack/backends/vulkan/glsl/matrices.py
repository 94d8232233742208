"""Cooperative matrices: the `matrix_*` calls of `kernels/gpu/intrinsics.py`."""

from typing import Any

from tvm_stack.backends.vulkan.glsl.expressions import Expressions, type_of
from tvm_stack.backends.vulkan.glsl.memory import QUAD_BITS, Shared
from tvm_stack.backends.vulkan.glsl.source import Source, Unsupported
from tvm_stack.kernels.builder import Expr
from tvm_stack.kernels.gpu.intrinsics import LEFT_MATRIX, RIGHT_MATRIX, SUMS_MATRIX

_WORK = 16  # a call takes about as long as this many plain operations


class Matrices:
    def __init__(self, source: Source, expressions: Expressions, shape: tuple[int, int, int]) -> None:
        self._source, self._expressions = source, expressions
        m, n, k = shape
        self.types = {  # keyed by scope
            LEFT_MATRIX: f"coopmat<float16_t, gl_ScopeSubgroup, {m}, {k}, gl_MatrixUseA>",
            RIGHT_MATRIX: f"coopmat<float16_t, gl_ScopeSubgroup, {k}, {n}, gl_MatrixUseB>",
            SUMS_MATRIX: f"coopmat<float, gl_ScopeSubgroup, {m}, {n}, gl_MatrixUseAccumulator>",
        }
        self._names: dict[Any, str] = {}

    def allocate(self, buffer: Expr, name: str, size: int) -> None:
        self._source.needs.update(("matrices", "subgroups"))
        self._source.emit(f"{self.types[buffer.ty.storage_scope]} {name}[{size}];")
        self._names[buffer] = name

    def call(self, name: str, arguments: list[Expr]) -> None:
        matrix = self._matrix(arguments[0])
        match name:
            case "matrix_zero":
                line = f"{matrix} = {self.types[SUMS_MATRIX]}(0.0);"
            case "matrix_multiply":
                left, right = map(self._matrix, arguments[1:])
                line = f"{matrix} = coopMatMulAdd({left}, {right}, {matrix});"
            case "matrix_scale":
                line = f"{matrix} = {matrix} * {self._matrix(arguments[1])};"
            case "matrix_load":
                line = f"coopMatLoad({matrix}, {self._tile(*arguments[1:])});"
            case "matrix_store":
                line = f"coopMatStore({matrix}, {self._tile(*arguments[1:])});"
            case _:
                raise Unsupported(f"the function {name}")
        self._source.emit(line, _WORK)

    def _matrix(self, address: Expr) -> str:
        element = address.args[0]
        return f"{self._names[element.source]}[{self._expressions.first_index(element.indices)}]"

    def _tile(self, address: Expr, stride: Expr, column_major: Expr = 0) -> str:
        """The address is counted in quads, which makes every row as aligned as a device may need."""
        element = address.args[0]
        array, of = self._expressions.arrays[element.source], type_of(element)
        quads, rest = divmod(int(stride) * of.bits, QUAD_BITS)
        if rest or not isinstance(array, Shared):
            raise Unsupported("a matrix whose rows are not whole quads of shared memory")
        first = array.quad_index(self._expressions.first_index(element.indices), of)
        order = "Column" if int(column_major) else "Row"
        return f"{array.name}, uint({first}), {quads}u, gl_CooperativeMatrixLayout{order}Major"
