"""What ONNX Runtime computes for a model, or ONNX's own evaluator where it cannot load it."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tvm_stack.errors import SourceError
from tvm_stack.frontend.onnx.files import ModelFile
from tvm_stack.frontend.onnx.node import numpy_type
from tvm_stack.frontend.onnx.protos import subgraphs
from tvm_stack.frontend.onnx.values import HALVES, Array, widened
from tvm_stack.frontend.tensor_source import Tensors

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "softmax_precision", "precision")
# The places of the input's zero point, of the weight, and of the weight's zero point.
_INTEGER_OPS = {"MatMulInteger": (2, 1, 3), "QLinearMatMul": (2, 3, 5), "QLinearConv": (2, 3, 5)}
_FED_FROM = 4096  # bytes


class Reference:
    """Runs the model with 16-bit floats widened, as the import does, so that the check can be tight."""

    def __init__(self, file: ModelFile) -> None:
        self._path = file.path
        self._run: Callable[[dict[str, Array]], list[Array]] | None = None
        self._weights: dict[str, Array] = {}
        self._types = {output.name: output.type.tensor_type.elem_type for output in file.model.graph.output}

    def __call__(self, inputs: Tensors) -> Tensors:
        feeds = {name: np.asarray(array, widened(array.dtype), order="C") for name, array in inputs.items()}
        self._run = self._run or self._start()
        results = self._run(feeds | self._weights)
        with np.errstate(over="ignore"):
            return {
                name: np.asarray(array).astype(numpy_type(kind)) if kind in _HALVES else np.asarray(array)
                for (name, kind), array in zip(self._types.items(), results, strict=True)
            }

    def _start(self) -> Callable[[dict[str, Array]], list[Array]]:
        model, reasons = self._prepare(), []
        for start in (_onnx_runtime, _onnx_evaluator):
            try:
                return start(model, list(self._types))
            except Exception as error:  # each has error classes of its own
                reasons.append(" ".join(str(error).split())[:300])
        raise SourceError(
            f"{self._path} cannot be checked, since neither ONNX Runtime ({reasons[0]}) nor ONNX's evaluator "
            f"({reasons[1]}) loads it. Check that the model is valid, and that onnxruntime is recent."
        )

    def _prepare(self) -> onnx.ModelProto:
        """Large weights become inputs: so the model stays under 2 GB, and ONNX Runtime opens no file."""
        file = ModelFile(self._path)
        graph = file.model.graph
        stored = {tensor.name for tensor in graph.initializer}
        for index in reversed(range(len(graph.input))):
            if graph.input[index].name in stored:
                del graph.input[index]
        _unsign_weights(graph, file)
        for index in reversed(range(len(graph.initializer))):
            tensor = graph.initializer[index]
            if tensor.data_location != TensorProto.EXTERNAL and tensor.data_type not in _HALVES:
                continue
            array = file.read(tensor)
            if array.nbytes >= _FED_FROM and (array.dtype.isbuiltin == 1 or array.dtype.name in HALVES):
                self._weights[tensor.name] = array.astype(widened(array.dtype), copy=False)
                graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, array.shape))
                del graph.initializer[index]
        for body in (graph, *file.model.functions):
            _widen(body, file)
        file.model.ir_version = max(file.model.ir_version, 4)  # before it, every weight had to be an input
        return file.model


def _unsign_weights(graph: onnx.GraphProto, file: ModelFile) -> None:
    """On processors without VNNI, ONNX Runtime's products of unsigned and signed bytes saturate."""
    signed = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == TensorProto.INT8}
    for number, node in enumerate(graph.node):
        if node.op_type not in _INTEGER_OPS:
            continue
        other, *places = _INTEGER_OPS[node.op_type]
        names = [*node.input, "", ""]
        weight, zero = (names[place] for place in places)
        if names[other] in signed or weight not in signed or (zero and zero not in signed):
            continue
        node.input.extend([""] * (places[1] + 1 - len(node.input)))
        for place, name in zip(places, (weight, zero), strict=True):
            values = file.read(signed[name]).astype(np.int16) if name else np.int16(0)
            node.input[place] = f"{name} unsigned for node {number}"
            graph.initializer.append(
                numpy_helper.from_array(np.asarray(values + 128, np.uint8), node.input[place])
            )


def _tensors(body: Any) -> Iterator[TensorProto]:
    yield from getattr(body, "initializer", ())
    yield from (a.t for node in body.node for a in node.attribute if a.HasField("t"))


def _keep_round_trips(body: Any) -> list[onnx.NodeProto]:
    """A cast from 16 bits that follows a cast to them gets a copy of that one. Gives all but the copies."""
    narrowing: dict[str, onnx.NodeProto] = {}
    nodes, shift = list(body.node), 0
    for place, node in enumerate(nodes):
        if node.op_type != "Cast":
            continue
        if any(attribute.name == "to" and attribute.i in _HALVES for attribute in node.attribute):
            narrowing[node.output[0]] = node
        elif first := narrowing.get(node.input[0]):
            copy = helper.make_node("Cast", [node.input[0]], [f"{node.output[0]} rounded"])
            copy.attribute.extend(first.attribute)
            node.input[0] = copy.output[0]
            body.node.insert(place + shift, copy)
            shift += 1
    return nodes


def _widen(body: Any, file: ModelFile) -> None:
    del body.value_info[:]
    for entry in (*body.input, *body.output):
        if not isinstance(entry, str) and entry.type.tensor_type.elem_type in _HALVES:
            entry.type.tensor_type.elem_type = TensorProto.FLOAT
    for tensor in _tensors(body):
        if tensor.data_type in _HALVES or tensor.data_location == TensorProto.EXTERNAL:
            array = file.read(tensor)
            tensor.CopyFrom(numpy_helper.from_array(array.astype(widened(array.dtype)), tensor.name))
    for node in _keep_round_trips(body):
        for attribute in node.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i in _HALVES:
                attribute.i = TensorProto.FLOAT
            elif attribute.name == "accuracy_level":  # lets MatMulNBits round its input
                attribute.i = 0
        for graph in subgraphs(node):
            _widen(graph, file)


def _onnx_runtime(model: onnx.ModelProto, outputs: list[str]) -> Callable[[dict[str, Array]], list[Array]]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it would leave its files in TMPDIR
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # its outputs are stored, and must not depend on the cores
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
    )
    return lambda feeds: session.run(outputs, feeds)


def _onnx_evaluator(model: onnx.ModelProto, outputs: list[str]) -> Callable[[dict[str, Array]], list[Array]]:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(model)
    return np.errstate(all="ignore")(lambda feeds: evaluator.run(outputs, feeds))
