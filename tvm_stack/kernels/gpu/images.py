"""The kernels over channels-last images: patches, and grouped convolutions."""

import math
from collections.abc import Iterator

from tvm import tirx

from tvm_stack.kernels.builder import Expr, run
from tvm_stack.kernels.dense_params import ImageParams
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder
from tvm_stack.kernels.gpu.layer import formula_functions
from tvm_stack.kernels.gpu.norm import row_pieces
from tvm_stack.kernels.gpu.schedule import Gpu
from tvm_stack.ops import GroupedConv, Patches


def _outputs(b: GpuBuilder, p: ImageParams, count: int) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
    """Gives a thread the (item, row, column, channel) of `count` outputs."""
    batch, height, width = (size.astype("int32") for size in (p.batch, p.out_height, p.out_width))
    for pixel, vector in row_pieces(b, batch * height * width, p.outputs // count):
        line = b.let(pixel // width, "line")
        yield b.let(line // height), b.let(line % height), b.let(pixel % width), vector * count


def _inside(p: ImageParams, y: Expr, x: Expr) -> Expr:
    return tirx.all(y >= 0, y < p.height.astype("int32"), x >= 0, x < p.width.astype("int32"))


def patches(gpu: Gpu, op: Patches) -> tirx.PrimFunc:
    b = GpuBuilder(gpu)
    p, count, width = ImageParams(b, op), math.gcd(op.channels, QUAD), op.window.size[1]
    for item, row, column, output in _outputs(b, p, count):
        tap, values = b.let(output // op.channels, "tap"), b.zeros("values", (count,))
        y, x = b.let(p.source(0, row, tap // width), "y"), b.let(p.source(1, column, tap % width), "x")
        with b.when(_inside(p, y, x)):
            values[run(0, count)] = p.x[item, y, x, run(output % op.channels, count)]
        p.out[item, row, column, run(output, count)] = values[run(0, count)]
    return b.finish()


def grouped_conv(gpu: Gpu, op: GroupedConv) -> tirx.PrimFunc:
    b = GpuBuilder(gpu)
    p, inputs, size = ImageParams(b, op), op.channels // op.groups, op.outputs // op.groups
    depthwise = inputs == size == 1
    count = math.gcd(op.outputs if depthwise else size, QUAD)
    whole, seen = run(0, count), count if depthwise else 1
    for item, row, column, output in _outputs(b, p, count):
        sums, first = b.zeros("sums", (count,)), b.let(output // size * inputs, "first")
        if p.bias:
            sums[whole] = p.bias[run(output, count)]
        for i in b.loop(op.window.size[0], "i"):
            for j in b.loop(op.window.size[1], "j"):
                y, x = b.let(p.source(0, row, i), "y"), b.let(p.source(1, column, j), "x")
                with b.when(_inside(p, y, x)):
                    for channel in b.loop(inputs, "channel"):
                        values, weights = b.alloc("values", (seen,)), b.alloc("weights", (count,))
                        values[run(0, seen)] = p.x[item, y, x, run(first + channel, seen)]
                        weights[whole] = p.weight[i, j, channel, run(output, count)]
                        for k in range(count):
                            sums[k] = sums[k] + values[k % seen] * weights[k]
        if op.activation:
            for k in range(count):
                sums[k] = op.activation.evaluate([sums[k]], formula_functions(b))
        p.out[item, row, column, run(output, count)] = sums[whole]
    return b.finish()
