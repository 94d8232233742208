"""Kernels that work on whole rows: RMSNorm, LayerNorm, narrowing and quantizing."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.election import Elected
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.quantized import Quantized
from tvm_stack.kernels.gpu.schedule import Gpu, power_above
from tvm_stack.kernels.moe import Parts
from tvm_stack.ops import GROUP, Narrow, Norm, Quantize

_LOADS_IN_FLIGHT = 4
_HELD_VECTORS = 5  # the most that a thread holds; a longer row is read again for each pass

_Element = dict[str, Expr]  # of each of a norm's inputs, by name


def norm(gpu: Gpu, op: Norm) -> tirx.PrimFunc:
    b = GpuBuilder(gpu)
    n = b.dim("n")
    x = b.param("x", (n, op.width))
    rows = Normalizer(b, op, n)
    rows.declare_outputs("out")
    rows.launch(x)
    return b.finish()


def norm_in_block(b: GpuBuilder, op: Norm, arrays: Mapping[str, Array], row: Expr) -> None:
    """One row, on the arrays that have the names of the op's parameters."""
    rows = Normalizer(b, op, row, declare=lambda name, *_: arrays[name])
    rows.declare_outputs("out")
    lanes = min(b.threads, power_above(op.width // math.gcd(op.width, QUAD)))
    team = _Team(lanes, partial(b.sum_across, lanes=lanes), _HELD_VECTORS)
    rows.row(arrays["x"], row, b.thread < lanes, team)


class Normalizer:
    """A norm within any host function. It declares the inputs that follow `x`, under a prefix."""

    def __init__(
        self, b: GpuBuilder, op: Norm, n: Expr, prefix: str = "", declare: Callable[..., Array] | None = None
    ) -> None:
        self._declare = declare or b.param
        self._b, self._op, self._n, self._count = b, op, n, math.gcd(op.width, QUAD)
        self._inputs = {
            name: self._declare(prefix + name, op.shape_of(name, n)) for name in op.parameters[1:]
        }
        self._scale = self._inputs.pop("scale", None)
        self.sums = 1 + op.centered + bool(op.inner)  # over a row

    def declare_outputs(self, name: str) -> None:
        b, op, n = self._b, self._op, self._n
        self._stream = self._declare("stream", (n, op.width)) if op.inner else None
        self._quantized = Quantized.param(b, name, n, op.width) if op.quantize else None
        self._out = (
            self._quantized.array if self._quantized else self._declare(name, (n, op.width), op.out_dtype)
        )

    def launch(self, x: Array) -> None:
        """A row is shared by as many threads as it can use, so short rows share a block."""
        b, rows = self._b, self._n.astype("int32")
        threads = b.gpu.threads(b.gpu.schedule.threads)
        lanes = min(threads, power_above(self._op.width // self._count))
        for (block,) in b.launch([ceil_div(rows, threads // lanes)], threads):
            own = b.let(block * (threads // lanes) + b.thread // lanes, "own")
            team = _Team(lanes, partial(b.sum_across, lanes=lanes), _HELD_VECTORS)
            self.row(x, b.clamped(own, rows), own < rows, team)

    def in_block(self, x: Array, block: Elected) -> None:
        """One block takes every row. It holds little, since the kernel's other work shares its registers."""
        b = self._b
        team = _Team(block.lanes, block.total, 2 * _HELD_VECTORS // (1 + len(self._inputs)))
        for row in b.loop(self._n.astype("int32"), "row"):
            self.row(x, row, b.thread < block.lanes, team)
            b.barrier()

    def row(self, x: Array, row: Expr, writes: Expr, team: "_Team") -> None:
        b, op, count, inner = self._b, self._op, self._count, self._op.inner
        summed = ["x", *(name for name in ("inner_weight", "residual") if name in self._inputs)]
        rows = {
            name: (array, row if name in ("x", "residual") else None) for name, array in self._inputs.items()
        }
        held = not op.quantize and op.width // count <= team.held * team.lanes
        pieces = _Pieces(b, {"x": (x, row), **rows}, team, count if held else 0)

        def factor(norm: Norm, names: list[str], term: Callable[[_Element], Expr]) -> Expr:
            variance = pieces.average(count, names, lambda element: term(element) * term(element))
            root = b.let(tirx.sqrt(variance + f32(norm.epsilon)))
            # An overflowed sum of squares would scale the row to zeros; root / root makes it NaN instead.
            return b.let(root / root / root)

        inner_factor = factor(inner, ["x"], operator.itemgetter("x")) if inner else None

        scale = self._scale and b.let(self._scale[0])

        def stream(element: _Element) -> Expr:
            if not inner:
                return element["x"]
            update = _weighted(inner, element["x"] * inner_factor, element.get("inner_weight"))
            return update + element["residual"] if scale is None else (update + element["residual"]) * scale

        mean = pieces.average(count, summed, stream) if op.centered else None

        def centered(element: _Element) -> Expr:
            return stream(element) if mean is None else stream(element) - mean

        outer_factor = factor(op, summed, centered)
        size = GROUP if self._quantized else count  # elements in each piece that is written
        with b.when(writes):
            for index, elements in pieces.each(size, ["x", *rows]):
                result = [
                    _weighted(op, centered(each) * outer_factor, each.get("weight")) for each in elements
                ]
                if op.bias:
                    result = [value + each["bias"] for value, each in zip(result, elements, strict=True)]
                if op.width % size:
                    result = [
                        tirx.Select(index * size + i < op.width, v, f32(0)) for i, v in enumerate(result)
                    ]
                if self._stream:
                    b.store(self._stream, row, index, list(map(stream, elements)), op.width % size > 0)
                if self._quantized:
                    self._quantized.store(b, row, index, result)
                else:
                    b.store(self._out, row, index, result)


def _weighted(op: Norm, value: Expr, weight: Expr | None) -> Expr:
    return value if weight is None else value * (weight + f32(op.offset) if op.offset else weight)


class _Team(NamedTuple):
    """The threads that share a row."""

    lanes: int
    total: Callable[[Expr], Expr]  # sums over them
    held: int  # the most vectors of each array that a thread holds


class _Pieces:
    """A thread's pieces of some rows. With a `held` size above 0, all are loaded once, and together."""

    def __init__(
        self, b: GpuBuilder, rows: dict[str, tuple[Array, Expr | None]], team: _Team, held: int
    ) -> None:
        self._b, self._rows, self._team, self._width = b, rows, team, int(rows["x"][0].buffer.shape[1])
        self._held, lanes = [], team.lanes
        for first in range(0, self._width // held, lanes) if held else ():
            index, last = b.let(first + b.thread % lanes, "index"), (first + lanes) * held > self._width
            source = b.clamped(index, b.index(self._width // held), last)
            self._held.append((index, last, {name: b.load(*row, source, held) for name, row in rows.items()}))

    def each(self, size: int, names: list[str]) -> Iterator[tuple[Expr, list[_Element]]]:
        """Yields an index, and the elements of that piece of the named rows."""
        b, count, lanes = self._b, ceil_div(self._width, size), self._team.lanes

        def elements(loaded: dict[str, Array]) -> list[_Element]:
            return [{name: loaded[name][i] for name in names} for i in range(size)]

        for index, last, loaded in self._held:
            with b.guard(last, index < count):
                yield index, elements(loaded)
        if not self._held:
            in_flight = 1 if size > QUAD else _LOADS_IN_FLIGHT // (2 if len(names) > 3 else 1)
            for index in b.strided(count, b.thread % lanes, lanes, in_flight):
                ragged = self._width % size > 0
                yield (
                    index,
                    elements({name: b.load(*self._rows[name], index, size, ragged) for name in names}),
                )

    def average(self, size: int, names: list[str], term: Callable[[_Element], Expr]) -> Expr:
        """The mean of `term` over the whole row."""
        total = self._b.register(f32(0))
        for _, elements in self.each(size, names):
            for element in elements:
                total.value = total.value + term(element)
        return self._b.let(self._team.total(total.value) / f32(self._width))


def row_pieces(b: GpuBuilder, rows: Expr, count: int) -> Iterator[tuple[Expr, Expr]]:
    """Gives each thread a row, and one of its `count` pieces. Short rows share a block."""
    threads = b.gpu.threads(b.gpu.schedule.threads)
    lanes = min(threads, power_above(count))
    for block, part in b.launch([ceil_div(rows, threads // lanes), ceil_div(count, lanes)], threads):
        row = b.let(block * (threads // lanes) + b.thread // lanes, "row")
        piece = b.let(part * lanes + b.thread % lanes, "piece")
        with b.when(tirx.all(row < rows, piece < count)):
            yield row, piece


def narrow(gpu: Gpu, op: Narrow) -> tirx.PrimFunc:
    b = GpuBuilder(gpu)
    n = b.dim("n")
    x, out = b.param("x", (n, op.width)), b.param("out", (n, op.width), op.out_dtype)
    count = math.gcd(op.width, QUAD)
    for row, vector in row_pieces(b, n.astype("int32"), op.width // count):
        _copy(b, x, out, row, vector, count)
    return b.finish()


def narrow_in_block(b: GpuBuilder, op: Narrow, x: Array, out: Array, row: Expr) -> None:
    count = math.gcd(op.width, QUAD)
    for vector in b.strided(op.width // count, b.thread, b.threads):
        _copy(b, x, out, row, vector, count)


def _copy(b: GpuBuilder, x: Array, out: Array, row: Expr, vector: Expr, count: int) -> None:
    values = b.load(x, row, vector, count)
    b.store(out, row, vector, [values[i] for i in range(count)])


def quantize(gpu: Gpu, op: Quantize) -> tirx.PrimFunc:
    """Each thread quantizes one group."""
    b = GpuBuilder(gpu)
    n = b.dim("n")
    x = Parts(b, b.param("x", (n, op.parts * op.width)), op.parts)
    out = Quantized.param(b, "out", n, op.width, op.parts)
    for row, group in row_pieces(b, n.astype("int32") * op.parts, out.groups):
        values = b.load(x, row, group, GROUP, op.width % GROUP > 0)
        out.store(b, row, group, [values[i] for i in range(GROUP)])
    return b.finish()
