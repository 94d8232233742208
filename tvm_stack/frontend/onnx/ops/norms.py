"""Normalization, with the forms that ONNX Runtime's optimizer fuses."""

import functools

from tvm import relax

from tvm_stack.frontend.onnx import arrays
from tvm_stack.frontend.onnx.arithmetic import add, apply, cast, divide, multiply, reduce, subtract
from tvm_stack.frontend.onnx.node import MICROSOFT, Node, converts
from tvm_stack.frontend.onnx.ops.indexing import gather
from tvm_stack.frontend.onnx.ops.shapes import pad
from tvm_stack.frontend.onnx.refusals import Refused
from tvm_stack.frontend.onnx.values import Value, emit, known


def normalize(
    x: Value, scale: Value | None, bias: Value | None, epsilon: float, axis: int = -1, *, centered: bool
) -> tuple[Value, Value, Value]:
    """Normalizes the axes from `axis` on. Also gives the mean, and the inverse of the deviation."""
    axes = range(arrays.axis_of(axis, x.rank), x.rank)
    mean = reduce("mean", x, axes, keep=True)
    rest = subtract(x, mean) if centered else x
    deviation = apply("sqrt", add(reduce("mean", multiply(rest, rest), axes, keep=True), epsilon))
    scale, bias = (weight and cast(weight, x.dtype) for weight in (scale, bias))
    stored = all(w.constant is not None and w.shape == x.shape[-1:] for w in (scale, bias) if w)
    if scale and stored and len(axes) == 1 and x.constant is None and x.dtype == "float32":
        if centered:
            bias = bias or arrays.full(scale.shape, 0, x.dtype)
            call = relax.op.nn.layer_norm(x.expr, scale.expr, bias.expr, [-1], epsilon)
        else:
            call = relax.op.nn.rms_norm(x.expr, scale.expr, [-1], epsilon)
        result = emit(call, x.shape)
    else:
        result = multiply(divide(rest, deviation), scale or 1)
        result = add(result, bias or 0)
    return result, mean, divide(1, deviation)


@converts("LayerNormalization")
def _layer_norm(node: Node) -> list[Value]:
    node.ignore("stash_type")
    epsilon, axis = node.attribute("epsilon", 1e-5), node.attribute("axis", -1)
    result, *statistics = normalize(node[0], node[1], node.get(2), epsilon, axis, centered=True)
    return [result, *(cast(value, "float32") for value in statistics)]


@converts("RMSNormalization", "SimplifiedLayerNormalization")
@converts("SimplifiedLayerNormalization", domain=MICROSOFT)
def _rms_norm(node: Node) -> list[Value]:
    node.ignore("stash_type")
    epsilon, axis = node.attribute("epsilon", 1e-5), node.attribute("axis", -1)
    result, _, inverse = normalize(node[0], node[1], None, epsilon, axis, centered=False)
    return [cast(result, node[1].dtype), cast(inverse, "float32")]


@converts("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def _skip_norm(node: Node) -> list[Value | None]:
    centered = node.op == "SkipLayerNormalization"
    total = add(add(node[0], node.get(4 if centered else 3) or 0), node[1])
    bias = node.get(3) if centered else None
    result, *_ = normalize(total, node[2], bias, node.attribute("epsilon", 1e-12), centered=centered)
    return [result, None, None, total]


@converts("EmbedLayerNormalization", domain=MICROSOFT)
def _embed_norm(node: Node) -> list[Value]:
    ids, segments, mask = node[0], node.get(1), node.get(7)
    node.ignore(4, "mask_index_type")
    total = add(gather(node[2], ids, 0), gather(node[3], node.get(8) or arrays.arange(ids.shape[1]), 0))
    if segments:
        total = add(total, gather(node[4], segments, 0))
    result, *_ = normalize(total, node[5], node[6], node.attribute("epsilon", 1e-12), centered=True)
    counted = cast(apply("equal", mask, 1), "int32") if mask else arrays.full(ids.shape, 0, "int32")
    return [result, reduce("sum", counted, [1]), total]


@converts("BatchNormalization")
def _batch_norm(node: Node) -> Value:
    node.ignore("momentum", "is_test")
    if node.attribute("training_mode", 0) or (
        node.opset < 14 and len(node.wanted) > 1 and node.wants(1, 2, 3, 4)
    ):
        raise Refused("it is in training mode")
    x = node[0]
    scale, bias, mean, variance = (cast(node[index], x.dtype) for index in range(1, 5))
    scale = divide(scale, apply("sqrt", add(variance, node.attribute("epsilon", 1e-5))))
    bias = subtract(bias, multiply(mean, scale))
    if node.attribute("spatial", 1):
        scale, bias = (arrays.along(weight, min(1, x.rank - 1), x.rank) for weight in (scale, bias))
    return add(multiply(x, scale), bias)


@converts("GroupNormalization")
def _group_norm(node: Node) -> Value:
    node.ignore("stash_type")
    x, groups = node[0], node.attribute("num_groups")
    grouped = arrays.reshape(x, [x.shape[0], groups, -1])
    result, *_ = normalize(grouped, None, None, node.attribute("epsilon", 1e-5), centered=True)
    if node.opset >= 21:  # before it, a group had one scale
        result = arrays.reshape(result, x.shape)
    scale, bias = (arrays.along(node[index], 1, result.rank) for index in (1, 2))
    return arrays.reshape(add(multiply(result, scale), bias), x.shape)


@converts("LRN")
def _local_response(node: Node) -> Value:
    x, size = node[0], node.attribute("size")
    squares = pad(multiply(x, x), 1, (size - 1) // 2, size // 2, known(0, x.dtype))
    total = functools.reduce(add, (arrays.narrow(squares, 1, start, x.shape[1]) for start in range(size)))
    base = add(multiply(total, node.attribute("alpha", 1e-4) / size), node.attribute("bias", 1.0))
    return divide(x, apply("power", base, node.attribute("beta", 0.75)))
