"""GEMV: a team of lanes streams a few rows of the matrix straight into registers, 16 bytes at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr
from tvm_stack.kernels.gpu.block import GpuBuilder, ceil_div, shared_bytes
from tvm_stack.kernels.gpu.layer import Layer
from tvm_stack.kernels.gpu.limbs import Limbs
from tvm_stack.kernels.gpu.matrix import OCTET, Piece, int8_words
from tvm_stack.kernels.gpu.numbers import widened
from tvm_stack.kernels.gpu.quantized import Quantized, add_dot_products
from tvm_stack.kernels.gpu.schedule import power_above
from tvm_stack.ops import GROUP

_WEIGHTS_IN_FLIGHT = 64  # a lane loads this many of a row at once; more would cost too many registers

Totals = Iterator[tuple[Expr, Expr, Array]]  # a token and an output, within the team's, and their sums


class _Inputs(NamedTuple):
    first_token: Expr
    row: Callable[[Expr], Expr]  # gives the row of x for a token counted from the first


def gemv(b: GpuBuilder, layer: Layer, tokens: int) -> None:
    schedule, weights, parts = b.gpu.schedule.gemv, layer.weights, layer.parts
    threads, subgroup = b.gpu.threads(schedule.threads), b.gpu.profile.subgroup_size
    lanes = min(schedule.lanes, threads, power_above(weights.pieces))

    def needed(tokens: int, rows: int) -> int:
        return shared_bytes((tokens * rows, threads // subgroup | 1)) if lanes > subgroup else 0

    tokens, rows = b.gpu.shrink((tokens, schedule.rows), (1, parts), needed)
    outputs = rows // parts  # a team's outputs
    loads = max(min(schedule.loads, _WEIGHTS_IN_FLIGHT // weights.piece_size) // min(tokens, 2), 1)
    turns, rest = divmod(weights.pieces, loads * lanes)
    add_products = _add_integer_products if layer.op.quantized_input else _add_products
    if schedule.dots and layer.op.x_dtype != "float32" and weights.format.integer:
        add_products = _add_limb_products
    output_blocks = ceil_div(layer.outputs, threads // lanes * outputs)
    for output_block, first in layer.launch(output_blocks, tokens, threads):
        lane, first_token = b.let(b.thread % lanes, "lane"), b.let(first, "first_token")
        inputs = _Inputs(first_token, layer.input_rows(first_token, tokens, 1, clamped=False))
        first_output = b.let((output_block * (threads // lanes) + b.thread // lanes) * outputs, "first")
        own = [b.let(layer.row(first_output + r // parts, r % parts), "row") for r in range(rows)]
        sums = b.zeros("sums", (tokens, rows))
        for turn in b.loop(turns, "turn"):
            # All the loads come first, so that they wait for memory together.
            places = [b.let((turn * loads + i) * lanes + lane, "piece") for i in range(loads)]
            fetched = [[weights.fetch(row, piece) for row in own] for piece in places]
            for piece, pieces in zip(places, fetched, strict=True):
                add_products(b, layer, sums, inputs, piece, pieces)
        for item in b.strided(rest, lane, lanes):
            piece = b.let(turns * loads * lanes + item, "piece")
            add_products(b, layer, sums, inputs, piece, [weights.fetch(row, piece) for row in own])

        for t in _tokens(b, layer, sums, first_token):
            for r in b.unrolled(rows, "r"):
                sums[t, r] = b.sum_across(sums[t, r], min(lanes, subgroup))
        for t, output, totals in (_gather if lanes > subgroup else _pick)(b, sums, parts, lane, lanes):
            layer.finish(first_token + t, first_output + output, [[totals[part]] for part in range(parts)])
        layer.fold_norm()


def _tokens(b: GpuBuilder, layer: Layer, sums: Array, first_token: Expr) -> Iterator[Expr]:
    """The rows of `sums` that have a token."""
    count = int(sums.buffer.shape[0])
    for t in b.unrolled(count, "t"):
        with b.guard(count > 1, first_token + t < layer.tokens):
            yield t


def _pick(b: GpuBuilder, sums: Array, parts: int, lane: Expr, lanes: int) -> Totals:
    """Every lane has every total, and keeps one."""
    tokens, outputs = int(sums.buffer.shape[0]), int(sums.buffer.shape[1]) // parts
    for item in b.strided(tokens * outputs, lane, lanes):
        mine = b.zeros("mine", (parts,))
        for i in b.unrolled(tokens * outputs):  # registers cannot be indexed by the lane
            for part in range(parts):
                total = sums[i // outputs, i % outputs * parts + part]
                mine[part] = tirx.Select(tirx.EQ(item, i), total, mine[part])
        yield item // outputs, item % outputs, mine


def _gather(b: GpuBuilder, sums: Array, parts: int, lane: Expr, lanes: int) -> Totals:
    """Each of the team's subgroups has its own totals, which meet in shared memory."""
    (tokens, rows), subgroup = map(int, sums.buffer.shape), b.gpu.profile.subgroup_size
    partial = b.shared("partial", (tokens * rows, b.threads // subgroup | 1))  # odd, to avoid bank conflicts
    with b.guard(subgroup > 1, tirx.EQ(b.thread % subgroup, b.index(0))):
        for i in b.unrolled(tokens * rows):
            partial[i, b.thread // subgroup] = sums[i // rows, i % rows]
    b.barrier()
    for item in b.strided(tokens * rows // parts, lane, lanes):
        mine = b.zeros("mine", (parts,))
        for source in b.loop(lanes // subgroup, "source"):
            for part in range(parts):
                mine[part] = mine[part] + partial[item * parts + part, (b.thread - lane) // subgroup + source]
        yield item // (rows // parts), item % (rows // parts), mine


def _add_products(
    b: GpuBuilder, layer: Layer, sums: Array, inputs: _Inputs, index: Expr, pieces: list[Piece]
) -> None:
    """`pieces` has piece `index` of each row."""
    tokens, rows, weights = int(sums.buffer.shape[0]), len(pieces), layer.weights
    octets, scalings = weights.piece_size // OCTET, pieces[0].scalings
    runs = len(scalings) or 1
    for run in range(runs):
        unscaled = b.zeros("unscaled", (tokens, rows)) if scalings else sums
        x_sums = b.zeros("x_sums", (tokens,)) if scalings and scalings[0].offset is not None else None
        for octet in range(run * octets // runs, (run + 1) * octets // runs):
            factors = b.alloc("factors", (rows, OCTET))
            for r, piece in enumerate(pieces):
                for i, level in enumerate(piece.levels(octet * OCTET, OCTET)):
                    factors[r, i] = level
            for t in _tokens(b, layer, sums, inputs.first_token):
                x = b.load(layer.x, inputs.row(t), index * octets + octet, OCTET, weights.ragged)
                for k in b.unrolled(OCTET, "k"):
                    value = b.let(widened(x[k]))
                    for r in b.unrolled(rows, "r"):
                        unscaled[t, r] = unscaled[t, r] + value * factors[r, k]
                    if x_sums:
                        x_sums[t] = x_sums[t] + value
        if scalings:
            for t in b.unrolled(tokens, "t"):
                for r, piece in enumerate(pieces):
                    sums[t, r] = sums[t, r] + unscaled[t, r] * piece.scalings[run].scale
                    if x_sums:
                        sums[t, r] = sums[t, r] - x_sums[t] * piece.scalings[run].offset


def _add_integer_products(
    b: GpuBuilder, layer: Layer, sums: Array, inputs: _Inputs, index: Expr, pieces: list[Piece]
) -> None:
    x, size = Quantized(layer.x, layer.op.matrix.columns), layer.weights.piece_size
    factors = [[b.let(value) for value in int8_words(piece)] for piece in pieces]
    for t in _tokens(b, layer, sums, inputs.first_token):
        words = x.words(b, inputs.row(t), index, size // 4)
        scale = b.let(x.scale(inputs.row(t), index // (GROUP // size)))
        for r, piece in enumerate(pieces):
            sums[t, r] = add_dot_products(sums[t, r], words, scale, factors[r], piece.scalings)


def _add_limb_products(
    b: GpuBuilder, layer: Layer, sums: Array, inputs: _Inputs, index: Expr, pieces: list[Piece]
) -> None:
    size = layer.weights.piece_size
    factors = [[b.let(value) for value in int8_words(piece)] for piece in pieces]
    for t in _tokens(b, layer, sums, inputs.first_token):
        x = b.load(layer.x, inputs.row(t), index, size, layer.weights.ragged)
        limbs = Limbs(b, [widened(x[i]) for i in range(size)])
        for r, piece in enumerate(pieces):
            sums[t, r] = sums[t, r] + limbs.product(factors[r], piece.scalings)
