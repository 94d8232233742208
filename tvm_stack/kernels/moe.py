"""What the kernels for mixtures of experts share on every target.

A choice is one token's visit to one expert. Choice c is column c % k of token c // k.
"""

from typing import Any

from tvm import tirx

from tvm_stack.kernels.builder import Array, Builder, Expr, reinterpreted, run

_INFINITY_BITS = 0x7F800000


class Parts(Array):
    """An array [n, parts * width], indexed as [n * parts, width]."""

    def __init__(self, b: Builder, whole: Array, parts: int) -> None:
        rows, width = whole.buffer.shape
        self._whole, self._parts, self._width = whole, parts, int(width) // parts
        shape = [rows * parts, tirx.const(self._width, str(width.ty.dtype))]
        super().__init__(b, tirx.decl_buffer(shape, whole.buffer.dtype, layout=None))  # only its type is used

    def __getitem__(self, index: Any) -> Expr:
        return self._whole[self._place(*index)]

    def __setitem__(self, index: Any, value: Expr) -> None:
        self._whole[self._place(*index)] = value

    def _place(self, row: Expr, column: Any) -> tuple[Expr, Any]:
        if self._parts == 1:
            return row, column
        start = row % self._parts * self._width
        shifted = run(start + column[0], column[1]) if isinstance(column, run) else start + column
        return row // self._parts, shifted


def rank_key(b: Builder, score: Expr) -> Expr:
    """An int32 above -2**31 that orders scores as TopK does: NaN is the largest, and -0 equals 0."""
    bits = b.let(reinterpreted(score, "int32"))
    size = b.let(bits & 0x7FFFFFFF)
    signed = tirx.Select(bits < 0, -size, size)
    return b.let(tirx.Select(size > _INFINITY_BITS, tirx.const(2**31 - 1, "int32"), signed))
