"""Copies that turn rows into columns, a square of vectors at a time."""

from collections.abc import Callable

from tvm import tirx

from tvm_stack.kernels.builder import Builder, Expr, run


def transposed(b: Builder, rows: list[Expr]) -> list[Expr]:
    """Transposes n vectors of n lanes, where n is a power of two."""
    lanes, rows = len(rows), [b.let(row) for row in rows]
    size = 1
    while size < lanes:  # swap the off-diagonal squares of this size
        low = [lanes + i - size if i & size else i for i in range(lanes)]
        for i in (i for i in range(lanes) if not i & size):
            pair = [rows[i], rows[i + size]]
            rows[i], rows[i + size] = (
                b.let(tirx.Shuffle(pair, [tirx.const(j + shift, "int32") for j in low]))
                for shift in (0, size)
            )
        size *= 2
    return rows


def copy_transposed(
    b: Builder,
    lanes: int,
    count: Expr,
    read: Callable[[Expr, run], Expr],
    write: Callable[[Expr, Expr], None],
) -> None:
    """`read(row, columns)` gives part of one of `lanes` rows; `write(column, vector)` takes a column."""
    for i in b.loop(count // lanes, "square"):
        square = transposed(b, [read(row, run(i * lanes, lanes)) for row in range(lanes)])
        for j, column in enumerate(square):
            write(i * lanes + j, column)
    for i in b.loop(count % lanes, "column"):
        at = b.let(count // lanes * lanes + i)
        items = [read(row, run(at, 1)) for row in range(lanes)]
        write(at, tirx.Shuffle(items, [tirx.const(j, "int32") for j in range(lanes)]))
