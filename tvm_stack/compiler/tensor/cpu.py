"""The fusions that only a CPU's kernels take."""

import math

from msgspec.structs import replace
from tvm import relax

from tvm_stack.artifact.profiles import CpuProfile
from tvm_stack.compiler.tensor.producers import Producer, any_producer, through_reshapes
from tvm_stack.ir.calls import shape_of
from tvm_stack.ir.formulas import formula_roots, read_formula
from tvm_stack.ir.sizes import Size, is_static
from tvm_stack.ir.tensor_graph import TensorGraph
from tvm_stack.ops import ConvWindow, Linear, Patches, Winograd
from tvm_stack.ops.winograd import FILTER_FORMATS, TILES

_LEAST_CHANNELS = 16  # with fewer, the transforms cost more than they save
_STREAMED_ROWS = 12  # a matmul of fewer rows takes as long, as it waits for its weights
_USUAL_SIDE = 28  # pixels, for an image whose size is dynamic
# Times, as shares of that of a matmul's product in f32
_WITH_TRANSFORMS = 1.3
_INT8_TIME, _DOT_PRODUCT_TIME = {"portable": 1.0, "avx2": 0.6}, 0.3


def fuse_after_residuals(graph: TensorGraph) -> None:
    """Fuses an elementwise formula of a matmul that has a residual, such as the ReLU that ends a block."""
    absorbed: set[relax.Var] = set()
    for var in formula_roots(graph, absorbed):
        leaves: list[Producer] = []

        def index(x: relax.Expr, root: relax.Var = var, leaves: list[Producer] = leaves) -> int | None:
            if not (found := any_producer(graph, x, root)) or not getattr(found.op, "residual", False):
                return None
            leaves.append(found)
            return 0 if found.chain[-1].same_as(leaves[0].chain[-1]) else None

        inner: list[relax.Var] = []
        formula = read_formula(graph, var, index, inner)
        passed = {*inner, *(step for leaf in leaves for step in leaf.chain)} - {var}
        if formula and leaves and graph.only_feeds(passed, var):
            graph.define(var, leaves[0].redone(graph, var, leaves[0].inputs, after=formula))
            absorbed |= passed


def winograd(profile: CpuProfile, graph: TensorGraph, var: relax.Var) -> relax.Expr | None:
    if not (match := graph.match_op(var, Linear)):
        return None
    linear, call, (x, *extras) = match
    chain, matrix = through_reshapes(graph, x), linear.matrix
    if not (found := graph.match_op(chain[-1], Patches)) or matrix.format.name not in FILTER_FORMATS:
        return None
    (patches, _, (image,)), (*pixels, width) = found, shape_of(chain[-1])
    if not patches.inexact or patches.window != ConvWindow((3, 3), before=patches.window.before):
        return None
    if matrix.paired or width != matrix.columns or min(patches.channels, matrix.rows) < _LEAST_CHANNELS:
        return None
    product_time = _INT8_TIME.get(profile.int8_dot, _DOT_PRODUCT_TIME) if matrix.format.integer else 1
    if not (tile := _best_tile(pixels[1:], product_time)):
        return None
    shape = [*pixels, matrix.rows]
    if linear.residual:
        extras[-1] = graph.reshape(extras[-1], shape)
    op = Winograd(linear, patches.window.before, tile)
    return graph.reshape(graph.call(replace(call, op=op), [image, *extras], shape), shape_of(var))


def _best_tile(sides: list[Size], product_time: float) -> int | None:
    """The fastest for one image, or None if that is the plain convolution."""
    known = [side if is_static(side) else _USUAL_SIDE for side in sides]

    def time(tile: int | None) -> float:
        rows = max(math.prod(-(-side // (tile or 1)) for side in known), _STREAMED_ROWS)
        return rows * ((tile + 2) ** 2 * _WITH_TRANSFORMS if tile else 9 * product_time)

    return min((None, *TILES), key=time)
