"""Resize, one axis at a time: a table of source positions and their weights, which folds where sizes do."""

import math
from fractions import Fraction

import numpy as np

from tvm_stack.frontend.onnx import arrays, sizes
from tvm_stack.frontend.onnx.arithmetic import (
    add,
    apply,
    cast,
    clip,
    divide,
    multiply,
    reduce,
    subtract,
    where,
)
from tvm_stack.frontend.onnx.node import Node, converts
from tvm_stack.frontend.onnx.refusals import Refused
from tvm_stack.frontend.onnx.sizes import Dim
from tvm_stack.frontend.onnx.values import Value, known, require_at_most, require_equal, static


def _real(size: Dim | float) -> Value:
    return known(size, "float32")  # as ONNX Runtime rounds positions


def _scaled(size: Dim, scale: float) -> Dim:
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    if not (scale * 1024).is_integer():
        raise Refused(f"its scale {scale:g} needs the size {size} to be fixed")
    return sizes.floor(size * Fraction(scale))  # type: ignore[operator]


def _targets(node: Node, axes: list[int]) -> list[tuple[Dim, Value]]:
    """The new size and the scale of each axis."""
    shape = [node[0].shape[axis] for axis in axes]
    place = 2 if node.op == "Resize" and node.opset > 10 else 1
    scales = node.attribute("scales", None) or (
        node.constant(place, "scales").tolist() if node.get(place) else []
    )
    policy = node.attribute("keep_aspect_ratio_policy", "stretch")
    if not scales:
        wanted = node.sizes(3, "sizes") or []
        if policy == "stretch":
            return [(new, divide(_real(new), _real(old))) for new, old in zip(wanted, shape, strict=True)]
        ratios = np.divide(static(wanted), static(shape), dtype=np.float32)
        scale = float({"not_larger": min, "not_smaller": max}[policy](ratios))
        return [(int(size * scale + 0.5), _real(scale)) for size in static(shape)]
    targets = [(_scaled(size, scale), _real(scale)) for size, scale in zip(shape, scales, strict=True)]
    if node.attribute("coordinate_transformation_mode", "") in ("align_corners", "tf_crop_and_resize"):
        for size, scale, (new, _) in zip(shape, scales, targets, strict=True):
            ratio = Fraction(scale)
            if not isinstance(size, int):
                require_equal(size * ratio.numerator, new * ratio.denominator)
            elif np.float32(size) * np.float32(scale) != new:
                raise Refused(
                    "ONNX and ONNX Runtime place its corners differently where a scale leaves a fraction"
                )
    return targets


def _positions(mode: str, old: Dim, new: Dim, scale: Value, region: tuple[Value, Value] | None) -> Value:
    """Where each output element lies in the input."""
    places = cast(arrays.arange(new), "float32")
    steps, single = _real(sizes.maximum(new - 1, 1)), apply("equal", known(new, "int64"), 1)
    if mode == "asymmetric":
        return divide(places, scale)
    if mode == "align_corners":
        return divide(multiply(places, _real(old - 1)), steps)
    if mode == "tf_crop_and_resize" and region:
        start, end = (multiply(cast(edge, "float32"), _real(old - 1)) for edge in region)
        spread = add(start, divide(multiply(places, subtract(end, start)), steps))
        return where(single, multiply(add(start, end), 0.5), spread)
    centers = divide(add(places, 0.5), scale)
    if mode == "tf_half_pixel_for_nn":
        return centers
    if mode == "half_pixel_symmetric":
        kept = divide(_real(new), multiply(scale, _real(old)))
        centers = add(centers, multiply(subtract(1, kept), divide(_real(old), 2)))
    elif mode not in ("half_pixel", "pytorch_half_pixel"):
        raise Refused(f"its coordinate transformation {mode} is not supported")
    return (
        where(single, 0, subtract(centers, 0.5)) if mode == "pytorch_half_pixel" else subtract(centers, 0.5)
    )


def _nearest(node: Node, positions: Value, scale: Value) -> Value:
    if node.op == "Upsample" or node.opset < 11:
        return where(apply("less", scale, 1), apply("ceil", positions), apply("floor", positions))
    rounding, offset = {
        "round_prefer_floor": ("ceil", -0.5),
        "round_prefer_ceil": ("floor", 0.5),
        "floor": ("floor", 0),
        "ceil": ("ceil", 0),
    }[node.attribute("nearest_mode", "round_prefer_floor")]
    return apply(rounding, add(positions, offset))


def _cubic(distance: Value, a: float) -> Value:
    near = add(multiply(multiply(subtract(multiply(distance, a + 2), a + 3), distance), distance), 1)
    far = multiply(subtract(multiply(add(multiply(subtract(distance, 5), distance), 8), distance), 4), a)
    return where(apply("less_equal", distance, 1), near, where(apply("less", distance, 2), far, 0))


def _taps(node: Node, positions: Value, scale: Value, size: Dim) -> tuple[Value, Value]:
    """The places [outputs, taps] that each output reads, and their weights."""
    cubic, squeeze = node.attribute("mode") == "cubic", 1.0
    if node.attribute("antialias", 0):
        if scale.constant is None:
            raise Refused("its antialiasing needs a fixed scale")
        squeeze = min(scale.constant.item(), 1.0)
    reach = math.ceil((2 if cubic else 1) / squeeze)
    positions = arrays.unsqueeze(positions, 1)
    places = add(apply("floor", positions), known(np.arange(1 - reach, reach + 1), "float32"))
    distance = multiply(apply("abs", subtract(places, positions)), squeeze)
    if cubic:
        weights = _cubic(distance, node.attribute("cubic_coeff_a", -0.75))
    else:
        weights = apply("maximum", subtract(1, distance), 0)
    if excluded := node.attribute("exclude_outside", 0):
        weights = where(apply("equal", places, clip(places, 0, _real(size - 1))), weights, 0)
    if excluded or squeeze < 1:
        weights = divide(weights, reduce("sum", weights, [1], keep=True))
    return places, weights


@converts("Resize", "Upsample")
def _resize(node: Node) -> Value:
    x, old_form = node[0], node.op == "Upsample" or node.opset < 11
    node.ignore(1, "antialias", "cubic_coeff_a", "exclude_outside", "extrapolation_value", "nearest_mode")
    axes = [arrays.axis_of(axis, x.rank) for axis in node.attribute("axes", range(x.rank))]
    mode = node.attribute("coordinate_transformation_mode", "asymmetric" if old_form else "half_pixel")
    method = node.attribute("mode", "nearest")
    if method != "nearest" and not (x.is_float and method in ("linear", "bilinear", "cubic")):
        raise Refused(f"its mode {method} is not supported for {x.dtype}")
    edges = arrays.split(node[1], 0, [1] * 2 * len(axes)) if mode == "tf_crop_and_resize" else []
    outside = []
    for index, (axis, (new, scale)) in enumerate(zip(axes, _targets(node, axes), strict=True)):
        old, region = x.shape[axis], (edges[index], edges[index + len(axes)]) if edges else None
        if new == old and not region and (scale.constant is None or scale.constant == 1):
            continue
        require_at_most(1, old)
        positions = _positions(mode, old, new, scale, region)
        if region:
            beyond = apply("not_equal", positions, clip(positions, 0, _real(old - 1)))
            outside.append(arrays.along(beyond, axis, x.rank))
        if method == "nearest":
            x = arrays.take(x, clip(cast(_nearest(node, positions, scale), "int64"), 0, old - 1), axis)
            continue
        places, weights = _taps(node, positions, scale, old)
        taps = arrays.take(x, clip(cast(places, "int64"), 0, old - 1), axis)
        weights = arrays.reshape(cast(weights, x.dtype), [*weights.shape, *[1] * (x.rank - axis - 1)])
        x = reduce("sum", multiply(taps, weights), [axis + 1])
    for beyond in outside:
        x = where(beyond, node.attribute("extrapolation_value", 0.0), x)
    return x
