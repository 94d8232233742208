"""Winograd's convolution: transform tiles of the image, multiply at each place of a tile, transform back.

A place's matmul takes a row from each tile. A tile's sums follow one order, so an image's bits depend on
neither its batch nor the thread count.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from tvm import tirx

from tvm_stack.formats import FORMATS, array_types
from tvm_stack.formats.groups import CHUNK
from tvm_stack.kernels.builder import Array, Builder, Expr, kernel_type, run
from tvm_stack.kernels.cpu.layout import Panels
from tvm_stack.kernels.cpu.matmul import Matmul
from tvm_stack.kernels.cpu.schedule import Cpu
from tvm_stack.kernels.cpu.vector import bitcast, cast, fma, formula_functions, like, splat, widen
from tvm_stack.ops import SCRATCH, Filters, Linear, Matrix, Winograd
from tvm_stack.ops.winograd import transforms

_SCRATCH_BYTES = 4 << 20  # tiles take turns in about this much, so that they stay in the last cache
_BLOCK_TILES = 30  # which share one reading of the weights
_TASK_CHANNELS = 64  # the transforms of so many fit in the first cache
_LINE = 16  # floats in a cache line


def winograd(cpu: Cpu, op: Winograd) -> tirx.PrimFunc:
    return _Winograd(cpu, op).build()


def filter_panels(cpu: Cpu, filters: Filters) -> Panels:
    """A matrix for each place of a transformed tile."""
    return Panels(cpu, Matrix(filters.rows, filters.channels, FORMATS["f32"]), filters.side**2)


def pack_filters(cpu: Cpu, filters: Filters) -> tirx.PrimFunc:
    """Transforms in f64, so that each weight is rounded once. Channels past the last row repeat it."""
    b, panels, side = Builder(), filter_panels(cpu, filters), filters.side
    types = map(kernel_type, array_types((filters.rows, filters.columns), filters.format))
    stored = [b.param("stored", array.shape, array.dtype) for array in types]
    packed = panels.param(b)

    def weight(row: Expr, column: Expr) -> Expr:
        if not filters.format.quantized:
            return widen(b, stored[0][row, column], filters.format.dtype, cpu.profile)
        scale = widen(b, stored[1][row, column // CHUNK], "float16", cpu.profile)
        return cast(bitcast(stored[0][row, column], "int8"), "float32") * scale

    weights, lanes = transforms(filters.tile).filters, panels.channels
    taps = b.alloc("taps", (9, lanes), "float64")
    half, whole = b.alloc("half", (side, 3, lanes), "float64"), run(0, lanes)
    for panel in b.loop(panels.count, "panel"):
        for column in b.loop(filters.channels, "column"):
            for channel in b.loop(lanes, "channel"):
                row = b.let(tirx.min(panel * lanes + channel, filters.rows - 1))
                for tap in b.loop(9, "tap"):
                    taps[tap, channel] = cast(weight(row, tap * filters.channels + column), "float64")
            for j in b.loop(3, "j"):
                for i, value in enumerate(_times(b, weights, [taps[3 * i + j, whole] for i in range(3)])):
                    half[i, j, whole] = value
            for i in b.loop(side, "i"):
                for j, value in enumerate(_times(b, weights, [half[i, j, whole] for j in range(3)])):
                    place = panels.element((i * side + j) * panels.count + panel, column, 0)
                    packed[run(b.let(place), lanes)] = cast(value, "float32")
    return b.finish()


def _times(b: Builder, matrix: Any, values: Sequence[Expr]) -> list[Expr]:
    """A matrix of numbers times a column of vectors."""
    values, results = [b.let(value) for value in values], []
    for row in matrix.tolist():
        terms = sorted(((c, x) for c, x in zip(row, values, strict=True) if c), key=lambda term: term[0] != 1)
        (first, total), *rest = terms
        total = total if first == 1 else total * like(first, total)
        for factor, x in rest:
            total = (
                total + x if factor == 1 else total - x if factor == -1 else fma(x, like(factor, x), total)
            )
        results.append(total)
    return results


def _stride(width: int) -> int:
    """Rows lie an odd number of cache lines apart, so that they do not crowd into one set of a cache."""
    return (-(-width // _LINE) | 1) * _LINE


class _Rows(Array):
    """Rows of `width` in a flat array, from `start` on."""

    def __init__(self, b: Builder, flat: Array, start: int, rows: int, width: int) -> None:
        super().__init__(b, tirx.decl_buffer([rows, width], "float32", layout=None))  # only its type is used
        self._flat, self._start, self._stride = flat, start, _stride(width)

    def __getitem__(self, index: Any) -> Expr:
        return self._flat[self._place(*index)]

    def __setitem__(self, index: Any, value: Expr) -> None:
        self._flat[self._place(*index)] = value

    def _place(self, row: Expr, column: Any) -> run:
        start, count = column if isinstance(column, run) else (column, 1)
        return run(row * self._stride + self._start + start, count)


class _Winograd(Matmul):
    def __init__(self, cpu: Cpu, op: Winograd) -> None:
        self._conv, self._filters = op, op.matrix
        self._side, self._transforms = op.matrix.side, transforms(op.tile)
        super().__init__(cpu, Linear(filter_panels(cpu, op.matrix).matrix))

    def declare(self) -> None:
        b, linear, places = self.b, self._conv.linear, self._side**2
        channels, outputs = self._filters.channels, self._filters.rows
        self._batch, self._height, self._width = (b.dim(name) for name in ("batch", "height", "width"))
        self._out_height, self._out_width = b.dim("out_height"), b.dim("out_width")
        shape = self._batch, self._out_height, self._out_width, outputs
        self._image = b.param("x", (self._batch, self._height, self._width, channels))
        self.panels = filter_panels(self.cpu, self._filters)
        self.weights = self.panels.param(b)
        self._bias = b.param("bias", (outputs,)) if linear.bias else None
        self._residual = b.param("residual", shape) if linear.residual else None
        self._room = max(_SCRATCH_BYTES // (4 * places * (channels + outputs)), _BLOCK_TILES) | 1  # tiles
        rows, widths = places * self._room, (channels, outputs)
        scratch = b.param(SCRATCH, (rows * sum(map(_stride, widths)),))
        self.x = _Rows(b, scratch, 0, rows, channels)
        self.out = _Rows(b, scratch, rows * _stride(channels), rows, outputs)
        self.bias = self.residual = None
        self._result = b.param("out", shape)

    def build(self) -> tirx.PrimFunc:
        b, size = self.b, self._conv.tile
        self._down, self._across = (b.let(tirx.ceildiv(x, size)) for x in (self._out_height, self._out_width))
        tiles = b.let(self._batch * self._down * self._across)
        turns = b.let(tirx.ceildiv(tiles, self._room))
        for turn in b.loop(turns, "turn"):
            self._first = b.let(turn * tiles // turns)
            count = b.let((turn + 1) * tiles // turns - self._first)
            self._transform_inputs(count)
            self._multiply_places(count)
            self._transform_outputs(count)
        return b.finish()

    def _multiply_places(self, rows: Expr) -> None:
        """A block's tasks are adjacent, so a thread mostly gets the tiles that it has transformed."""
        b, panels = self.b, self.panels.count
        blocks, tasks = b.let(tirx.ceildiv(rows, _BLOCK_TILES)), self._side**2 * panels
        for task in b.parallel(blocks * tasks):
            self.expert = b.let(task % tasks // panels)
            self.multiply(rows, blocks, b.let(task // tasks), b.let(task % panels))

    def input_row(self, row: Expr) -> Expr:
        return self.expert * self._room + row

    output_row = input_row

    def _pieces(self, count: Expr, channels: int) -> Iterator[tuple[Expr, Expr, Expr, Expr, Expr, int]]:
        """Yields (tile of this turn, image, first row, first column, first channel, vectors) on some thread.

        The last piece of a tile ends at the last channel, and so may repeat some of the one before.
        """
        b, size, lanes = self.b, self._conv.tile, self.cpu.lanes
        width = min(_TASK_CHANNELS, channels // lanes * lanes)
        pieces = -(-channels // width)
        for task in b.parallel(count * pieces):
            tile, start = b.let(task // pieces), b.let(tirx.min(task % pieces * width, channels - width))
            line, column = b.let((self._first + tile) // self._across), (self._first + tile) % self._across
            item, top, left = b.let(line // self._down), b.let(line % self._down * size), b.let(column * size)
            yield tile, item, top, left, start, width // lanes

    def _transform_inputs(self, count: Expr) -> None:
        b, side, lanes, matrix = self.b, self._side, self.cpu.lanes, self._transforms.inputs
        for tile, item, top, left, start, vectors in self._pieces(count, self._filters.channels):
            pixels = b.alloc("pixels", (side, side, vectors * lanes))
            for i in b.loop(side, "i"):
                y = b.let(top + i - self._conv.before[0])
                for j in b.loop(side, "j"):
                    x = b.let(left + j - self._conv.before[1])
                    with b.when(tirx.all(y >= 0, y < self._height, x >= 0, x < self._width)):
                        for at in range(0, vectors * lanes, lanes):
                            pixels[i, j, run(at, lanes)] = self._image[item, y, x, run(start + at, lanes)]
                    with b.otherwise():
                        pixels[i, j, run(0, vectors * lanes)] = splat(0.0, vectors * lanes)
                for vector in b.loop(vectors, "vector"):
                    part = run(vector * lanes, lanes)
                    for j, value in enumerate(_times(b, matrix, [pixels[i, j, part] for j in range(side)])):
                        pixels[i, j, part] = value
            for j in b.loop(side, "j"):
                for vector in b.loop(vectors, "vector"):
                    part = run(vector * lanes, lanes)
                    for i, value in enumerate(_times(b, matrix, [pixels[i, j, part] for i in range(side)])):
                        self.x[(i * side + j) * self._room + tile, run(start + part[0], lanes)] = value

    def _transform_outputs(self, count: Expr) -> None:
        b, side, size, lanes = self.b, self._side, self._conv.tile, self.cpu.lanes
        matrix = self._transforms.outputs
        for tile, item, top, left, start, vectors in self._pieces(count, self._filters.rows):
            pixels = b.alloc("pixels", (size, side, vectors * lanes))
            for j in b.loop(side, "j"):
                for vector in b.loop(vectors, "vector"):
                    part, own = run(vector * lanes, lanes), run(start + vector * lanes, lanes)
                    column = [self.out[(i * side + j) * self._room + tile, own] for i in range(side)]
                    for i, value in enumerate(_times(b, matrix, column)):
                        pixels[i, j, part] = value
            for i in b.loop(tirx.min(self._out_height - top, size), "i"):
                for vector in b.loop(vectors, "vector"):
                    part = run(vector * lanes, lanes)
                    for j, value in enumerate(_times(b, matrix, [pixels[i, j, part] for j in range(side)])):
                        pixels[i, j, part] = value
                for j in b.loop(tirx.min(self._out_width - left, size), "j"):
                    for vector in b.loop(vectors, "vector"):
                        own = run(start + vector * lanes, lanes)
                        self._store((item, top + i, left + j, own), pixels[i, j, run(vector * lanes, lanes)])

    def _store(self, place: tuple[Expr, ...], product: Expr) -> None:
        extras = [
            array[index] for array, index in ((self._bias, place[-1]), (self._residual, place)) if array
        ]
        functions = formula_functions(self.b, self.cpu.lanes)
        self._result[place] = self._conv.linear.epilogue(product, *extras, functions=functions)
