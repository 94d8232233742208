"""Products of two activations, through tiles in shared memory."""

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr
from tvm_stack.kernels.dense_params import MatmulParams
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div, shared_bytes
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.schedule import Gpu, power_above
from tvm_stack.kernels.gpu.tile import Accumulator, Tile, tile_shape
from tvm_stack.ops import BatchMatmul


def batch_matmul(gpu: Gpu, op: BatchMatmul) -> tirx.PrimFunc:
    b = GpuBuilder(gpu)
    p, schedule = MatmulParams(b, op), gpu.schedule.gemm
    batch, rows, depth, columns = (size.astype("int32") for size in (p.batch, p.rows, p.depth, p.columns))
    slab = min(schedule.depth, ceil_div(op.depth, QUAD) * QUAD or schedule.depth)
    widest = min(schedule.rows, max(power_above(op.columns or schedule.rows), QUAD))

    def right_shape(width: int) -> tuple[int, int]:
        return (width, slab) if op.transposed else (slab, width)

    def needed(height: int, width: int) -> int:
        return shared_bytes(tile_shape(height, slab), tile_shape(*right_shape(width)))

    height, width = gpu.shrink((schedule.tokens, widest), (1, QUAD), needed)
    grid = [batch, ceil_div(rows, height), ceil_div(columns, width)]
    for item, row_block, column_block in b.launch(grid, gpu.threads(schedule.threads)):
        left, right = Tile.shared(b, "left", height, slab), Tile.shared(b, "right", *right_shape(width))
        sums = Accumulator(b, height, width, op.transposed)
        top, side = row_block * height, column_block * width
        for stage in b.loop(ceil_div(depth, slab), "stage"):
            _fill(b, left, p.a, item, top, stage * slab)
            _fill(b, right, p.b, item, *((side, stage * slab) if op.transposed else (stage * slab, side)))
            b.barrier()
            sums.add_product(left, right)
            b.barrier()
        for row, column, cell in sums.cells():
            with b.when(tirx.all(top + row < rows, side + column < columns)):
                p.out[item, top + row, side + column] = sums.values[cell]
    return b.finish()


def _fill(b: GpuBuilder, tile: Tile, source: Array, item: Expr, top: Expr, side: Expr) -> None:
    """Zeros lie past the matrix's edges."""
    _, rows, columns = (size.astype("int32") for size in source.buffer.shape)
    for row, column in b.spread(tile.rows, tile.columns):
        value = b.register(f32(0))
        with b.when(tirx.all(top + row < rows, side + column < columns)):
            value.value = source[item, top + row, side + column]
        tile.array[row, column] = value.value
