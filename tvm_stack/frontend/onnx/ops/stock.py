"""The ops that TVM's own converters get right, once they are told the result's shape."""

from collections.abc import Sequence

from tvm.relax.frontend.onnx import onnx_frontend

from tvm_stack.frontend.onnx.node import MICROSOFT, Node, converts
from tvm_stack.frontend.onnx.refusals import Refused
from tvm_stack.frontend.onnx.sizes import Dim
from tvm_stack.frontend.onnx.values import Value, emit, require_equal, static


def _by_tvm(node: Node, shape: Sequence[Dim], *attributes: str) -> Value:
    converter = getattr(onnx_frontend, node.op).get_converter(node.opset)
    given = {name: node.attribute(name) for name in attributes if name in node.attributes}
    given = {name: value.encode() if isinstance(value, str) else value for name, value in given.items()}
    inputs = onnx_frontend.onnx_input(value.expr for value in node.rest())
    return emit(converter(None, inputs, given, [{}, {}]), shape)  # these use no block builder


@converts("HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Relu", "Softplus", "Softsign", folds=False)
@converts("InstanceNormalization", "Gelu", folds=False)
def _same_shape(node: Node) -> Value:
    return _by_tvm(node, node[0].shape, "alpha", "beta", "epsilon", "approximate")


@converts("Gelu", "BiasGelu", domain=MICROSOFT)
def _fused_gelu(node: Node) -> Value:
    return _by_tvm(node, node[0].shape)


@converts("DepthToSpace", folds=False)
def _depth_to_space(node: Node) -> Value:
    (batch, channels, height, width), block = node[0].shape, node.attribute("blocksize")
    if static([channels], "its channels")[0] % block**2:
        raise Refused(f"its {channels} channels do not divide into blocks of {block} by {block}")
    return _by_tvm(node, [batch, channels // block**2, height * block, width * block], "blocksize", "mode")


@converts("GridSample", folds=False)
def _grid_sample(node: Node) -> Value:
    shape = [*node[0].shape[:2], *node[1].shape[1:-1]]
    require_equal(node[0].shape[0], node[1].shape[0])
    require_equal(node[0].rank - 2, node[1].shape[-1])
    return _by_tvm(node, shape, "mode", "padding_mode", "align_corners")
