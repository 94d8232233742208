"""The portable GEMM: tiles are unpacked into shared memory, as f32 or for cooperative matrices as f16."""

from tvm_stack.kernels.gpu.block import VECTOR_BYTES, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.cooperative import tiles_for
from tvm_stack.kernels.gpu.layer import Layer
from tvm_stack.kernels.gpu.matrix import FloatPiece


def gemm(b: GpuBuilder, layer: Layer) -> None:
    schedule, weights, parts = b.gpu.schedule.gemm, layer.weights, layer.parts
    depth, pieces = schedule.depth, schedule.depth // weights.piece_size
    tiles, threads = tiles_for(b.gpu, layer.op.x_dtype == "float16"), b.gpu.threads(schedule.threads)
    count = VECTOR_BYTES * 8 // layer.x.bits

    def needed(tokens: int, rows: int) -> int:
        return tiles.tile_bytes(tokens, depth) + parts * (
            tiles.tile_bytes(rows // parts, depth) + tiles.sums_bytes(threads)
        )

    least = tiles.least, tiles.least * parts
    tokens, rows = b.gpu.shrink((max(schedule.tokens, least[0]), max(schedule.rows, least[1])), least, needed)
    outputs = rows // parts
    overhangs = weights.pieces % pieces > 0
    for output_block, first_token in layer.launch(ceil_div(layer.outputs, outputs), tokens, threads):
        x_tile = tiles.tile(b, "x_tile", tokens, depth)
        weight_tiles = [tiles.tile(b, "weight_tile", outputs, depth) for _ in range(parts)]
        sums = [tiles.sums(b, tokens, outputs, transposed=True) for _ in range(parts)]
        first_output = output_block * outputs
        for stage in b.loop(ceil_div(weights.pieces, pieces), "stage"):
            for t, index in b.spread(tokens, depth // count):
                token = layer.input_row(first_token + t)
                x = b.load(
                    layer.x, token, stage * (depth // count) + index, count, weights.ragged or overhangs
                )
                if x_tile.takes_as_is(layer.op.x_dtype):
                    x_tile.copy(t, index, x)
                else:
                    b.store(x_tile.array, t, index, [x[k] for k in range(count)])
            for part, tile in enumerate(weight_tiles):
                for output, piece in b.spread(outputs, pieces):
                    # Weights are finite, so those repeated past the row's end vanish against x's zeros.
                    source = b.clamped(stage * pieces + piece, weights.pieces, overhangs)
                    row = layer.row(first_output + output, part)
                    if tile.takes_as_is(str(weights.data.buffer.dtype)):
                        fetched = weights.fetch(row, source)
                        assert isinstance(fetched, FloatPiece)
                        tile.copy(output, piece, fetched.stored)
                    else:
                        b.store(tile.array, output, piece, weights.read(row, source))
            b.barrier()
            for accumulator, tile in zip(sums, weight_tiles, strict=True):
                accumulator.add_product(x_tile, tile)
            b.barrier()
        for accumulator in sums:
            accumulator.settle()
        for t, output, cell in sums[0].cells():
            layer.finish(first_token + t, first_output + output, [[part.values[cell]] for part in sums])
