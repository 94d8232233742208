"""Small ONNX models, and ONNX Runtime's answers for them."""

import functools
import itertools

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tvm_stack

END = 2**63 - 1
MICROSOFT = "com.microsoft"


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    """`graph.Add(x, 1.0)` adds a node and gives its output's name. Any argument but a name is stored."""

    _numbers = itertools.count()

    def __init__(self, opset=21):
        self.opset, self.random = opset, np.random.default_rng(0)
        self.nodes, self.weights, self.inputs, self.outputs, self.functions = [], [], {}, {}, []

    def input(self, name, *shape, dtype="float32"):
        self.inputs[name] = (dtype, shape)
        return name

    def normal(self, *shape, dtype="float32"):
        return self.random.standard_normal(shape).astype(dtype)

    def weight(self, data):
        array = np.asarray(data)
        if array.dtype == np.float64 and not isinstance(data, np.ndarray | np.generic):
            array = array.astype(np.float32)
        self.weights.append(numpy_helper.from_array(array, f"w{next(self._numbers)}"))
        return self.weights[-1].name

    def node(self, op, *inputs, outputs=1, **attributes):
        names = [x if isinstance(x, str) else "" if x is None else self.weight(x) for x in inputs]
        made = [f"t{next(self._numbers)}" for _ in range(outputs)]
        self.nodes.append(helper.make_node(op, names, made, **attributes))
        return made[0] if outputs == 1 else made

    def __getattr__(self, op):
        return functools.partial(self.node, op)

    def size(self, x, axis):
        """As a vector of one element, the way that PyTorch exports it."""
        return self.Unsqueeze(self.Gather(self.Shape(x), axis), [0])

    def output(self, dtype=None, **named):
        for name, tensors in named.items():
            listed = [tensors] if isinstance(tensors, str) else tensors
            for index, tensor in enumerate(listed):
                full = f"{name}.{index}" if index else name
                self.nodes.append(helper.make_node("Identity", [tensor], [full]))
                self.outputs[full] = (dtype,)

    def graph(self):
        def declared(name, dtype, shape=None):
            if dtype is None:
                return helper.make_empty_tensor_value_info(name)
            return helper.make_tensor_value_info(name, element_type(dtype), shape)

        inputs, outputs = (
            [declared(name, *kind) for name, kind in side.items()] for side in (self.inputs, self.outputs)
        )
        return helper.make_graph(self.nodes, "g", inputs, outputs, self.weights)

    def model(self):
        domains = {"": self.opset, MICROSOFT: 1, "local": 1}
        opsets = [helper.make_opsetid(*pair) for pair in domains.items()]
        return helper.make_model(self.graph(), opset_imports=opsets, functions=self.functions, ir_version=10)

    def save(self, folder, **options):
        onnx.save(self.model(), folder / "model.onnx", **options)
        return folder / "model.onnx"

    def feeds(self, sizes=(), **given):
        """Random floats, and integers of 0 or 1."""
        made = {}
        for name, (dtype, shape) in self.inputs.items():
            shape = [dict(sizes).get(size, size) for size in shape]
            fresh = self.normal(*shape) if "float" in dtype else self.random.integers(2, size=shape)
            made[name] = np.asarray(given.get(name, fresh), dtype)
        return made


class Built:
    """A model, compiled and in ONNX Runtime."""

    def __init__(self, graph, folder):
        self.graph, path = graph, graph.save(folder)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options)
        self.model = tvm_stack.load(
            tvm_stack.build(path, "cpu-portable", output=folder / "artifact"), threads=1
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.model.close()

    def mismatches(self, feeds, tolerance=2e-5):
        ours, theirs = self.model.run(feeds), self.session.run(list(self.graph.outputs), feeds)
        return [
            name
            for name, expected in zip(self.graph.outputs, theirs, strict=True)
            if (ours[name].shape, ours[name].dtype) != (expected.shape, expected.dtype)
            or not np.allclose(ours[name], expected, *[tolerance * (expected.dtype.kind == "f")] * 2, True)
        ]
