"""The kernels over channels-last images: patches, and grouped convolutions."""

from collections.abc import Iterator
from typing import NamedTuple

from tvm import tirx

from tvm_stack.kernels.builder import Builder, Expr, run
from tvm_stack.kernels.cpu.schedule import Cpu
from tvm_stack.kernels.cpu.vector import fma, formula_functions, spans, splat
from tvm_stack.kernels.dense_params import ImageParams
from tvm_stack.ops import GroupedConv, Patches

_TASK_PIXELS = 16  # a task's part of a row, so that threads share an image of one row too
_ACCUMULATORS = 8


class _Pixel(NamedTuple):
    item: Expr
    row: Expr
    column: Expr


def _pixels(b: Builder, p: ImageParams) -> Iterator[_Pixel]:
    pieces = b.let(tirx.ceildiv(p.out_width, _TASK_PIXELS))
    for task in b.parallel(p.batch * p.out_height * pieces):
        item, row = b.let(task // pieces // p.out_height), b.let(task // pieces % p.out_height)
        first = b.let(task % pieces * _TASK_PIXELS)
        for i in b.loop(tirx.min(p.out_width - first, _TASK_PIXELS), "pixel"):
            yield _Pixel(item, row, b.let(first + i))


def patches(cpu: Cpu, op: Patches) -> tirx.PrimFunc:
    b = Builder()
    p, (height, width), channels = ImageParams(b, op), op.window.size, op.channels

    for pixel in _pixels(b, p):
        for i in b.loop(height, "i"):
            y, left = b.let(p.source(0, pixel.row, i)), b.let(p.source(1, pixel.column, 0))
            inside = tirx.all(y >= 0, y < p.height)
            # Where a row of the window is all in the image, it is one run of memory.
            with b.when(tirx.all(inside, op.window.dilations[1] == 1, left >= 0, left + width <= p.width)):
                for start, count in spans(b, width * channels, cpu.lanes):
                    value = p.x[pixel.item, y, 0, run(left * channels + start, count)]
                    p.out[(*pixel, run(i * width * channels + start, count))] = value
            with b.otherwise():
                for j in b.loop(width, "j"):
                    x, first = b.let(p.source(1, pixel.column, j)), b.let((i * width + j) * channels)
                    with b.when(tirx.all(inside, x >= 0, x < p.width)):
                        for start, count in spans(b, channels, cpu.lanes):
                            value = p.x[pixel.item, y, x, run(start, count)]
                            p.out[(*pixel, run(first + start, count))] = value
                    with b.otherwise():
                        for start, count in spans(b, channels, cpu.lanes):
                            p.out[(*pixel, run(first + start, count))] = splat(0.0, count)
    return b.finish()


class _Vector(NamedTuple):
    """Adjacent outputs: whole groups, or a part of one."""

    group: Expr
    start: Expr  # the first output's place in its group
    lanes: int


def grouped_conv(cpu: Cpu, op: GroupedConv) -> tirx.PrimFunc:
    b = Builder()
    p = ImageParams(b, op)
    for pixel in _pixels(b, p):
        for vectors in _vectors(b, op, cpu.lanes):
            _convolve(b, p, op, pixel, vectors)
        if op.activation:
            for start, count in spans(b, op.outputs, cpu.lanes):
                place = (*pixel, run(start, count))
                p.out[place] = op.activation.evaluate([b.let(p.out[place])], formula_functions(b, count))
    return b.finish()


def _vectors(b: Builder, op: GroupedConv, lanes: int) -> Iterator[list[_Vector]]:
    """Yields all of a pixel's outputs, as many at a time as registers hold."""
    size = op.outputs // op.groups
    if size > lanes:
        for group in b.loop(op.groups, "group"):
            for start, count in spans(b, size, _ACCUMULATORS * lanes):
                yield [_Vector(group, start + i, min(lanes, count - i)) for i in range(0, count, lanes)]
        return
    together = lanes // size
    for start, count in spans(b, op.groups, _ACCUMULATORS * together):
        yield [_Vector(start + i, 0, min(together, count - i) * size) for i in range(0, count, together)]


def _convolve(b: Builder, p: ImageParams, op: GroupedConv, pixel: _Pixel, vectors: list[_Vector]) -> None:
    inputs, size = op.channels // op.groups, op.outputs // op.groups
    runs = [run(vector.group * size + vector.start, vector.lanes) for vector in vectors]
    sums = [b.register(p.bias[part] if p.bias else splat(0.0, part[1])) for part in runs]

    def seen(y: Expr, x: Expr, channel: Expr, vector: _Vector) -> Expr:
        first, groups = vector.group * inputs + channel, vector.lanes // size
        if groups <= 1:
            return splat(p.x[pixel.item, y, x, first], vector.lanes)
        if inputs == 1:
            values = [p.x[pixel.item, y, x, run(first, groups)]]
        else:
            values = [p.x[pixel.item, y, x, first + group * inputs] for group in range(groups)]
        # TVM wants as many lanes to choose from as it gives.
        return tirx.Shuffle(values * size, [tirx.const(i // size, "int32") for i in range(vector.lanes)])

    for i in b.loop(op.window.size[0], "i"):
        for j in b.loop(op.window.size[1], "j"):
            y, x = b.let(p.source(0, pixel.row, i)), b.let(p.source(1, pixel.column, j))
            with b.when(tirx.all(y >= 0, y < p.height, x >= 0, x < p.width)):
                for channel in b.loop(inputs, "channel"):
                    for vector, part, total in zip(vectors, runs, sums, strict=True):
                        weight = p.weight[i, j, channel, part]
                        total.value = fma(seen(y, x, channel, vector), weight, total.value)
    for part, total in zip(runs, sums, strict=True):
        p.out[(*pixel, part)] = total.value
