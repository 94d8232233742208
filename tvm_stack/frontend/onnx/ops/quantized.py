"""Quantized tensors. Stored weights become floats at import, and `--quant` then applies to them."""

import numpy as np

from tvm_stack.frontend.onnx import arrays
from tvm_stack.frontend.onnx.arithmetic import (
    add,
    apply,
    cast,
    clip,
    divide,
    matmul,
    multiply,
    reduce,
    subtract,
    where,
)
from tvm_stack.frontend.onnx.node import MICROSOFT, Node, converts, numpy_type
from tvm_stack.frontend.onnx.ops.images import convolve
from tvm_stack.frontend.onnx.ops.indexing import gather
from tvm_stack.frontend.onnx.refusals import Refused
from tvm_stack.frontend.onnx.values import Array, Value, known


def _spread(table: Value, x: Value, axis: int, block: int = 0) -> Value:
    """A scale or zero point, as f32 that broadcasts to `x`: one in all, or one for each slice or block."""
    table = cast(table, "float32")
    if table.shape in ((), (1,)):
        return arrays.reshape(table, [])
    axis = arrays.axis_of(axis, x.rank)
    if not block:
        return arrays.along(table, axis, x.rank)
    return arrays.narrow(arrays.repeat(table, axis, block, each=True), axis, 0, x.shape[axis])


def _dequantize(x: Value, scale: Value, zero: Value | None, axis: int, block: int = 0) -> Value:
    centered = subtract(cast(x, "float32"), _spread(zero, x, axis, block) if zero else 0)
    return multiply(centered, _spread(scale, x, axis, block))


def _saturate(steps: Value, zero: Value | int, dtype: np.dtype[np.generic]) -> Value:
    if dtype.kind not in "iu":
        raise Refused(f"it needs {dtype.name} tensors at run time")
    limits = np.iinfo(dtype.name)
    return cast(clip(add(apply("round", steps), zero), limits.min, limits.max), dtype)


@converts("DequantizeLinear")
@converts("DequantizeLinear", domain=MICROSOFT)
def _dequantize_linear(node: Node) -> Value:
    node.ignore("output_dtype")
    return _dequantize(
        node[0], node[1], node.get(2), node.attribute("axis", 1), node.attribute("block_size", 0)
    )


@converts("QuantizeLinear")
@converts("QuantizeLinear", domain=MICROSOFT)
def _quantize_linear(node: Node) -> Value:
    node.ignore("saturate")
    x, zero, stated = cast(node[0], "float32"), node.get(2), node.attribute("output_dtype", 0)
    layout = x, node.attribute("axis", 1), node.attribute("block_size", 0)
    dtype = zero.dtype if zero else numpy_type(stated) if stated else np.dtype("uint8")
    return _saturate(divide(x, _spread(node[1], *layout)), _spread(zero, *layout) if zero else 0, dtype)


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(node: Node) -> list[Value]:
    x, axes, byte = node[0], range(node[0].rank), np.dtype("uint8")
    least, most = apply("minimum", reduce("min", x, axes), 0), apply("maximum", reduce("max", x, axes), 0)
    scale = where(apply("equal", least, most), 1, divide(subtract(most, least), 255))
    zero = _saturate(apply("negative", divide(least, scale)), 0, byte)
    return [_saturate(divide(x, scale), cast(zero, "float32"), byte), scale, zero]


def _centered(x: Value, zero: Value | None, axis: int) -> Value:
    if zero and zero.rank == 1:
        zero = arrays.along(zero, axis % x.rank, x.rank)
    return subtract(cast(x, "int32"), cast(zero, "int32") if zero else 0)


def _exact_in_floats(weight: Value, summed: tuple[int, ...]) -> bool:
    """Whether f32, and so our kernels, add up its products with any bytes without rounding."""
    stored = weight.constant
    return stored is not None and 255 * int(np.abs(stored).sum(summed).max(initial=0)) <= 2**24


def _integer_matmul(a: Value, b: Value) -> Value:
    if b.constant is None or b.rank != 2:
        return matmul(a, b)
    if _exact_in_floats(b, (0,)):
        return cast(matmul(cast(a, "float32"), cast(b, "float32")), "int32")
    halves = [b.shape[0] // 2, b.shape[0] - b.shape[0] // 2]
    return add(*map(_integer_matmul, arrays.split(a, a.rank - 1, halves), arrays.split(b, 0, halves)))


def _integer_conv(node: Node, x: Value, weight: Value) -> Value:
    if _exact_in_floats(weight, tuple(range(1, weight.rank))):
        return cast(convolve(node, cast(x, "float32"), cast(weight, "float32")), "int32")
    return convolve(node, x, weight)


@converts("MatMulInteger")
def _matmul_integer(node: Node) -> Value:
    return _integer_matmul(_centered(node[0], node.get(2), -2), _centered(node[1], node.get(3), -1))


@converts("QLinearMatMul")
def _qlinear_matmul(node: Node) -> Value:
    total = _integer_matmul(_centered(node[0], node[2], -2), _centered(node[3], node[5], -1))
    rows = arrays.unsqueeze(node[1], 1) if node[1].rank == 1 else node[1]
    steps = multiply(cast(total, "float32"), divide(multiply(rows, node[4]), node[6]))
    return _saturate(steps, cast(node[7], "float32"), node[7].dtype)


@converts("ConvInteger", folds=False)
def _conv_integer(node: Node) -> Value:
    return _integer_conv(node, _centered(node[0], node.get(2), 1), _centered(node[1], node.get(3), 0))


@converts("QLinearConv", folds=False)
def _qlinear_conv(node: Node) -> Value:
    total = _integer_conv(node, _centered(node[0], node[2], 1), _centered(node[3], node[5], 0))
    if bias := node.get(8):
        total = add(total, arrays.along(bias, 1, total.rank))
    scale = _spread(divide(multiply(node[1], node[4]), node[6]), total, 1)
    return _saturate(multiply(cast(total, "float32"), scale), cast(node[7], "float32"), node[7].dtype)


def _unpacked(packed: Array, bits: int) -> Array:
    """Along the last axis, low bits first."""
    if bits not in (2, 4, 8):
        raise Refused(f"its weights have {bits} bits, where 2, 4 and 8 are supported")
    fields = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return fields.reshape(*packed.shape[:-1], -1)


@converts("MatMulNBits", domain=MICROSOFT)
def _matmul_n_bits(node: Node) -> Value:
    node.ignore("accuracy_level")  # the least that the input may be rounded to
    depth, count, block = (node.attribute(name) for name in ("K", "N", "block_size"))
    bits, blocks = node.attribute("bits", 4), -(-depth // block)
    steps = _unpacked(node.constant(1, "weights").reshape(count, -1), bits)[:, :depth].astype(np.float32)
    scales = node.constant(2, "scales").reshape(count, blocks)
    zeros = np.full((count, blocks), 2 ** (bits - 1), np.uint8)
    if node.get(3):
        zeros = node.constant(3, "zero points").reshape(count, -1)
        zeros = _unpacked(zeros, bits) if zeros.dtype == np.uint8 else zeros
    groups = node.constant(4, "groups")[:depth] if node.get(4) else np.arange(depth) // block
    steps -= zeros[:, groups]
    steps *= scales[:, groups]
    return add(matmul(node[0], known(steps.T)), node.get(5) or 0)


@converts("GatherBlockQuantized", domain=MICROSOFT)
def _gather_block_quantized(node: Node) -> Value:
    table, scales, bits = node.constant(0, "table"), node[2], node.attribute("bits", 4)
    axis, zeros = node.attribute("quantize_axis", 1), node.get(3)
    if table.dtype == np.uint8:
        table, stored = _unpacked(table, bits), node.constant(3, "zero points") if zeros else None
        zeros = known(2 ** (bits - 1) if stored is None else _unpacked(stored, bits)[..., : scales.shape[-1]])
    rows = _dequantize(known(table), scales, zeros, axis, node.attribute("block_size", 128))
    return gather(rows, node[1], arrays.axis_of(node.attribute("gather_axis", 0), rows.rank))
