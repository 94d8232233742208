"""The portable GEMM: tiles are unpacked into shared memory as f32, and need no matrix unit."""

from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div, shared_bytes
from tvm_stack.kernels.gpu.layer import Layer
from tvm_stack.kernels.gpu.tile import Accumulator, Tile, tile_shape


def gemm(b: GpuBuilder, layer: Layer) -> None:
    """Blocks that need the same weights are adjacent in the grid, so all but one find them in cache."""
    schedule, weights, parts = b.gpu.schedule.gemm, layer.weights, layer.parts
    depth, pieces = schedule.depth, schedule.depth // weights.piece_size

    def needed(tokens: int, rows: int) -> int:
        return shared_bytes(tile_shape(tokens, depth), *[tile_shape(rows // parts, depth)] * parts)

    tokens, rows = b.gpu.shrink((schedule.tokens, schedule.rows), (1, parts), needed)
    outputs = rows // parts
    overhangs = weights.pieces % pieces > 0
    grid = [ceil_div(layer.outputs, outputs), ceil_div(layer.tokens, tokens)]
    for output_block, token_block in b.launch(grid, b.gpu.threads(schedule.threads)):
        x_tile = Tile.shared(b, "x_tile", tokens, depth)
        weight_tiles = [Tile.shared(b, "weight_tile", outputs, depth) for _ in range(parts)]
        sums = [Accumulator(b, tokens, outputs, transposed=True) for _ in range(parts)]
        first_token, first_output = token_block * tokens, output_block * outputs
        for stage in b.loop(ceil_div(weights.pieces, pieces), "stage"):
            for t, quad in b.spread(tokens, depth // QUAD):
                token = b.clamped(first_token + t, layer.tokens)
                x = b.load(layer.x, token, stage * (depth // QUAD) + quad, QUAD, weights.ragged or overhangs)
                b.store(x_tile.array, t, quad, [x[k] for k in range(QUAD)])
            for part, tile in enumerate(weight_tiles):
                for output, piece in b.spread(outputs, pieces):
                    # Weights are finite, so those repeated past the row's end vanish against x's zeros.
                    source = b.clamped(stage * pieces + piece, weights.pieces, overhangs)
                    row = layer.row(first_output + output, part)
                    b.store(tile.array, output, piece, weights.read(row, source))
            b.barrier()
            for accumulator, tile in zip(sums, weight_tiles, strict=True):
                accumulator.add_product(x_tile, tile)
            b.barrier()
        for t, output, cell in sums[0].cells():
            layer.finish(first_token + t, first_output + output, [[part.values[cell]] for part in sums])
