"""GEMV: a team of lanes streams a few rows of the matrix straight into registers, 16 bytes at a time."""

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr
from tvm_stack.kernels.gpu.block import GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.layer import Layer
from tvm_stack.kernels.gpu.matrix import OCTET, Piece
from tvm_stack.kernels.gpu.numbers import widened
from tvm_stack.kernels.gpu.schedule import power_above

_WEIGHTS_IN_FLIGHT = 64  # of a row, for each lane; more would cost too many registers


def gemv(b: GpuBuilder, layer: Layer, tokens: int) -> None:
    schedule, weights, parts = b.gpu.schedule.gemv, layer.weights, layer.parts
    threads, rows = b.gpu.threads(schedule.threads), schedule.rows
    lanes = min(schedule.lanes, b.gpu.profile.subgroup_size, power_above(weights.pieces))
    outputs = rows // parts  # of a team
    loads = max(min(schedule.loads, _WEIGHTS_IN_FLIGHT // weights.piece_size) // min(tokens, 2), 1)
    turns, rest = divmod(weights.pieces, loads * lanes)
    grid = [ceil_div(layer.outputs, threads // lanes * outputs), ceil_div(layer.tokens, tokens)]
    for output_block, token_block in b.launch(grid, threads):
        lane, first_token = b.let(b.thread % lanes, "lane"), b.let(token_block * tokens, "first_token")
        first_output = b.let((output_block * (threads // lanes) + b.thread // lanes) * outputs, "first")
        own = [b.let(layer.row(first_output + r // parts, r % parts), "row") for r in range(rows)]
        sums = b.zeros("sums", (tokens, rows))
        for turn in b.loop(turns, "turn"):
            # All the loads come first, so that they wait for memory together.
            places = [b.let((turn * loads + i) * lanes + lane, "piece") for i in range(loads)]
            fetched = [[weights.fetch(row, piece) for row in own] for piece in places]
            for piece, pieces in zip(places, fetched, strict=True):
                _add_products(b, layer, sums, first_token, piece, pieces)
        for item in b.strided(rest, lane, lanes):
            piece = b.let(turns * loads * lanes + item, "piece")
            _add_products(b, layer, sums, first_token, piece, [weights.fetch(row, piece) for row in own])

        for t in b.unrolled(tokens, "t"):
            with b.guard(tokens > 1, first_token + t < layer.tokens):
                for r in b.unrolled(rows, "r"):
                    sums[t, r] = b.sum_across(sums[t, r], lanes)
        for item in b.strided(tokens * outputs, lane, lanes):
            mine = b.zeros("mine", (parts,))
            for i in b.unrolled(tokens * outputs):  # registers cannot be indexed by the lane
                for part in range(parts):
                    total = sums[i // outputs, i % outputs * parts + part]
                    mine[part] = tirx.Select(tirx.EQ(item, i), total, mine[part])
            place = first_token + item // outputs, first_output + item % outputs
            layer.finish(*place, [[mine[part]] for part in range(parts)])


def _add_products(
    b: GpuBuilder, layer: Layer, sums: Array, first_token: Expr, index: Expr, pieces: list[Piece]
) -> None:
    """`pieces` has piece `index` of each row."""
    tokens, rows, weights = int(sums.buffer.shape[0]), len(pieces), layer.weights
    octets = weights.piece_size // OCTET
    unscaled = b.zeros("unscaled", (tokens, rows)) if weights.format.quantized else sums
    for octet in range(octets):
        factors = b.alloc("factors", (rows, OCTET))
        for r, piece in enumerate(pieces):
            for i in range(OCTET):
                factors[r, i] = piece.unscaled(octet * OCTET + i)
        for t in b.unrolled(tokens, "t"):
            with b.guard(tokens > 1, first_token + t < layer.tokens):
                x = b.load(layer.x, first_token + t, index * octets + octet, OCTET, weights.ragged)
                for k in b.unrolled(OCTET, "k"):
                    value = b.let(widened(x[k]))
                    for r in b.unrolled(rows, "r"):
                        unscaled[t, r] = unscaled[t, r] + value * factors[r, k]
    if weights.format.quantized:
        for t in b.unrolled(tokens, "t"):
            for r, piece in enumerate(pieces):
                sums[t, r] = sums[t, r] + unscaled[t, r] * piece.scale
