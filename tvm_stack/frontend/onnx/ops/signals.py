"""Fourier transforms of a fixed, short length, as products with a matrix."""

import numpy as np

from tvm_stack.frontend.onnx import arrays, sizes
from tvm_stack.frontend.onnx.arithmetic import add, matmul, multiply
from tvm_stack.frontend.onnx.node import Node, converts
from tvm_stack.frontend.onnx.ops.shapes import pad
from tvm_stack.frontend.onnx.refusals import Refused
from tvm_stack.frontend.onnx.sizes import Dim
from tvm_stack.frontend.onnx.values import Value, known, require_at_most, static

_LONGEST = 4096  # its matrix then has up to 256 MB


def _transform(x: Value, length: Dim, onesided: bool, inverse: bool = False) -> Value:
    """[..., samples, 1 or 2] to [..., bins, 2]. The last axis holds real and imaginary parts."""
    size, parts = static([length, x.shape[-1]], "its length")
    if size > _LONGEST:
        raise Refused(f"its length is {size}, and up to {_LONGEST} is supported")
    x = arrays.narrow(x, -2, 0, sizes.minimum(size, x.shape[-2]))
    x = pad(x, x.rank - 2, 0, size - x.shape[-2], known(0, x.dtype))
    bins = size // 2 + 1 if onesided else size
    turns = np.outer(np.arange(size), np.arange(bins)) % size / size
    waves = np.exp(2j * np.pi * turns) / size if inverse else np.exp(-2j * np.pi * turns)
    rows = np.stack([waves, 1j * waves][:parts], 1)
    matrix = np.stack([rows.real, rows.imag], -1).reshape(size * parts, 2 * bins)
    result = matmul(arrays.reshape(x, [*x.shape[:-2], size * parts]), known(matrix, x.dtype))
    return arrays.reshape(result, [*x.shape[:-2], bins, 2])


@converts("DFT")
def _dft(node: Node) -> Value:
    (axis,) = node.integers(2, "axis") or [-2 if node.opset >= 20 else 1]
    onesided, inverse = (bool(node.attribute(name, 0)) for name in ("onesided", "inverse"))
    if onesided and inverse:
        raise Refused("its one-sided inverse is not supported")
    x = arrays.move_axis(node[0], axis, -2)
    (length,) = node.sizes(1, "length") or x.shape[-2:-1]
    return arrays.move_axis(_transform(x, length, onesided, inverse), -2, axis)


@converts("STFT")
def _stft(node: Node) -> Value:
    signal, window, step = node[0], node.get(2), int(node.constant(1, "step").item())
    signal = arrays.unsqueeze(signal, 2) if signal.rank == 2 else signal
    (length,) = node.sizes(3, "frame length") or (window.shape if window else signal.shape[1:2])
    if step < 1:
        raise Refused(f"its step is {step}")
    require_at_most(length, signal.shape[1])
    starts = arrays.arange((signal.shape[1] - length) // step + 1, 0, step)
    frames = arrays.take(signal, add(arrays.unsqueeze(starts, 1), arrays.arange(length)), 1)
    frames = multiply(frames, arrays.unsqueeze(window, 1)) if window else frames
    return _transform(frames, length, bool(node.attribute("onesided", 1)))
