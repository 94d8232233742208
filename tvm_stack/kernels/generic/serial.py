"""Ops whose elements depend on each other along one axis: scans, sorts and scatters.

Each is TIR whose outer loops are parallel. One thread does all that lies within them.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tvm import te, tirx

from tvm_stack.kernels.builder import Array, Builder, Expr, Register
from tvm_stack.kernels.generic.arithmetic import is_float, poison
from tvm_stack.kernels.generic.indices import long, static

Combine = Callable[[Expr, Expr], Expr]
Place = Callable[[Expr], tuple[Expr, ...]]  # all of an element's indices, from the one along the axis


def _program(
    name: str, inputs: list[te.Tensor], outputs: list[tuple[Sequence[Expr], str]], write: Callable[..., None]
) -> list[te.Tensor]:
    """`write(builder, *inputs, *outputs)` emits it."""

    def body(ins: list[Expr], outs: list[Expr]) -> tirx.Stmt:
        b = Builder()
        write(b, *(Array(b, buffer) for buffer in (*ins, *outs)))
        return b.finish().body

    shapes = [list(shape) for shape, _ in outputs]
    ins = [tirx.decl_buffer(x.shape, x.dtype, f"in{i}", layout=None) for i, x in enumerate(inputs)]
    outs = [
        tirx.decl_buffer(shape, dtype, f"out{i}", layout=None) for i, (shape, dtype) in enumerate(outputs)
    ]
    made = te.extern(shapes, inputs, body, name=name, in_buffers=ins, out_buffers=outs)
    return list(made) if len(outputs) > 1 else [made]


def _points(loop: Callable[[Expr], Iterator[Expr]], shape: Sequence[Expr]) -> Iterator[list[Expr]]:
    """Loops over the shape. There is always a loop, even for no axes."""
    for first in loop(shape[0] if shape else 1):
        if len(shape) <= 1:
            yield [first] * len(shape)
        else:
            yield from ([first, *rest] for rest in _points(loop, shape[1:]))


def _parallel_points(b: Builder, shape: Sequence[Expr]) -> Iterator[list[Expr]]:
    """Plain parallel loops, which each target's default schedule then gives to its own threads."""
    return _points(partial(b.loop, name="task", kind=tirx.ForKind.PARALLEL), shape)


def _lines(b: Builder, shape: Sequence[Expr], axis: int) -> Iterator[Place]:
    for point in _parallel_points(b, [size for i, size in enumerate(shape) if i != axis]):
        yield lambda index, point=point: (*point[:axis], index, *point[axis:])  # type: ignore[misc]


def scan(x: te.Tensor, axis: int, dtype: str, exclusive: bool, combine: Combine, first: int) -> te.Tensor:
    def write(b: Builder, source: Array, out: Array) -> None:
        for at in _lines(b, x.shape, axis):
            total = b.register(tirx.const(first, dtype))
            for i in b.loop(x.shape[axis]):
                if exclusive:
                    out[at(i)] = total.value
                total.value = combine(total.value, source[at(i)].astype(dtype))
                if not exclusive:
                    out[at(i)] = total.value

    return _program("scan", [x], [(x.shape, dtype)], write)[0]


def ranked(x: te.Tensor, axis: int, count: Expr, largest: bool, dtype: str) -> list[te.Tensor]:
    """The first `count` values in sorted order, and their indices. It takes them off a heap.

    NaN ranks above every number, and the lower index wins a tie.
    """
    length, shape = x.shape[axis], [count if i == axis else size for i, size in enumerate(x.shape)]
    depth = (static(length) or 2**31 - 1).bit_length()

    def write(b: Builder, source: Array, values: Array, indices: Array, heap: Array) -> None:
        def precedes(at: Place, first: Expr, second: Expr) -> Expr:
            one, other = b.let(source[at(first)]), b.let(source[at(second)])
            high, low = (one, other) if largest else (other, one)
            above, level = high > low, tirx.EQ(high, low)
            if is_float(str(x.dtype)):
                above = tirx.Or(above, tirx.And(tirx.isnan(high), tirx.Not(tirx.isnan(low))))
                level = tirx.Or(level, tirx.And(tirx.isnan(high), tirx.isnan(low)))
            return tirx.Or(above, tirx.And(level, first < second))

        def sink(at: Place, hole: Register, item: Expr, size: Expr) -> None:
            """Puts `item` at the hole or below it, among the heap's first `size` entries."""
            end = b.register(size.astype("int32"))
            for _ in b.loop(depth, "level"):
                with b.when(hole.value * 2 + 1 < end.value):
                    child = b.register(hole.value * 2 + 1)
                    with b.when(child.value + 1 < end.value):
                        right = precedes(at, heap[at(child.value + 1)], heap[at(child.value)])
                        child.value = child.value + right.astype("int32")
                    with b.when(precedes(at, heap[at(child.value)], item)):
                        heap[at(hole.value)] = heap[at(child.value)]
                        hole.value = child.value
                    with b.otherwise():
                        end.value = tirx.const(0, "int32")
            heap[at(hole.value)] = item

        for at in _lines(b, x.shape, axis):
            for i in b.loop(length):
                item = (long(length) - 1 - i).astype("int32")
                sink(at, b.register(item), item, long(length))
            for i in b.loop(count):
                values[at(i)], indices[at(i)] = source[at(heap[at(0)])], heap[at(0)].astype(dtype)
                size = tirx.max(long(length) - 1 - i, 0)
                sink(at, b.register(tirx.const(0, "int32")), b.let(heap[at(size)]), size)

    return _program("ranked", [x], [(shape, str(x.dtype)), (shape, dtype), (x.shape, "int32")], write)[:2]


def scatter_elements(
    data: te.Tensor, indices: te.Tensor, updates: te.Tensor, axis: int, combine: Combine | None
) -> te.Tensor:
    """An index out of range spoils the first element of its line, as a gather's spoils its result."""

    def write(b: Builder, source: Array, chosen: Array, new: Array, out: Array) -> None:
        _copy(b, source, out)
        for at in _lines(b, indices.shape, axis):
            stray = b.register(tirx.const(0, "int32"))
            for i in b.loop(indices.shape[axis]):
                index, inside = _wrapped(b, chosen[at(i)], data.shape[axis])
                with b.when(inside):
                    out[at(index)] = combine(out[at(index)], new[at(i)]) if combine else new[at(i)]
                with b.otherwise():
                    stray.value = tirx.const(1, "int32")
            with b.when(stray.value > 0):
                out[at(stray.value - 1)] = _poison(str(data.dtype))

    return _program("scatter_elements", [data, indices, updates], [(data.shape, str(data.dtype))], write)[0]


def scatter_nd(data: te.Tensor, indices: te.Tensor, updates: te.Tensor, combine: Combine | None) -> te.Tensor:
    """Updates that combine go in order. An index out of range spoils the first element."""
    *listed, depth = indices.shape
    rest = list(data.shape)[int(depth) :]

    def write(b: Builder, source: Array, chosen: Array, new: Array, out: Array) -> None:
        def target(item: list[Expr]) -> tuple[list[Expr], Expr]:
            pairs = [_wrapped(b, chosen[(*item, i)], data.shape[i]) for i in range(int(depth))]
            return [index for index, _ in pairs], tirx.all(*(inside for _, inside in pairs))

        _copy(b, source, out)
        for point in _parallel_points(b, rest if combine else [*listed, *rest]):
            within = point[len(point) - len(rest) :]
            for item in _points(b.loop, listed) if combine else [point[: len(listed)]]:
                (place, inside), update = target(item), new[(*item, *within)]
                with b.when(inside):
                    out[(*place, *within)] = combine(out[(*place, *within)], update) if combine else update
        for item in _parallel_points(b, listed):
            first = b.register(tirx.const(0, "int32")).value  # as data, so that an empty result drops it
            with b.when(tirx.Not(target(item)[1])):
                out[(first,) * len(data.shape)] = _poison(str(data.dtype))

    return _program("scatter_nd", [data, indices, updates], [(data.shape, str(data.dtype))], write)[0]


def _copy(b: Builder, source: Array, out: Array) -> None:
    for point in _parallel_points(b, list(out.buffer.shape)):
        out[tuple(point)] = source[tuple(point)]


def _wrapped(b: Builder, index: Expr, size: Expr) -> tuple[Expr, Expr]:
    """A negative index counts from the end. Also gives whether it is in range."""
    index = b.let(long(index))
    index = b.let(tirx.Select(index < 0, index + long(size), index))
    return index, tirx.all(index >= 0, index < long(size))


def _poison(dtype: str) -> Expr:
    return tirx.const(poison(dtype), dtype)
