"""Tensor models in NumPy, and a server for them."""

import json
import math
import threading
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tests.engine.fakes import PATIENCE
from tests.server.serving import clients
from tvm_stack.artifact.tensors import Dimension, IndexRange, TensorInfo, TensorSpec
from tvm_stack.engine.settings import EngineSettings
from tvm_stack.engine.tensor.model import TensorModel
from tvm_stack.runtime.tensor.memory import StepMemory
from tvm_stack.server.app import App
from tvm_stack.server.listen import Server, bind, url_of
from tvm_stack.server.settings import ServerSettings

TABLE = np.arange(30, dtype=np.float32).reshape(10, 3) / 4
POISON = 666.0  # in x, it fails the step
INFO = TensorInfo(
    "pytorch",
    TABLE.size,
    inputs=(TensorSpec("x", "float32", ("batch", "n", 3)), TensorSpec("ids", "int32", ("batch", "n"))),
    outputs=(TensorSpec("y", "float32", ("batch", "n", 3)), TensorSpec("total", "int64", ("batch",))),
    dimensions=(Dimension("batch", 1, 8), Dimension("n", 2, 6)),
    batched=True,
    indices=(IndexRange("ids", 0, 9),),
)


def lookup(x, ids):
    if (x == POISON).any():
        raise RuntimeError("poisoned")
    return [x + TABLE[ids], ids.sum(axis=1, dtype=np.int64)]


def sample(seed, batch=1, n=2):
    random = np.random.default_rng(seed)
    x = random.standard_normal((batch, n, 3), np.float32)
    return {"x": x, "ids": random.integers(0, 10, (batch, n), np.int32)}


class Step:
    """Checks what the protocol promises it. While `open` is cleared, a step waits."""

    summary, packs, on_any_thread = "NumPy", False, False

    def __init__(self, info, function):
        self.info, self.function = info, function
        self.shapes, self.pauses, self.threads, self.closed = [], [], set(), False
        self.pooled = 0  # the first of `shapes` whose buffers a device would still hold
        self.open = threading.Event()
        self.open.set()

    def run(self, inputs, pause=None):
        self.pauses.append(pause)
        self.threads.add(threading.get_ident())
        self.shapes.append(inputs[0].shape)
        assert self.open.wait(PATIENCE)
        for spec, array in zip(self.info.inputs, inputs, strict=True):
            assert array.dtype == np.dtype(spec.dtype) and array.ndim == len(spec.shape)
            assert array.flags.c_contiguous and array.flags.aligned and array.flags.writeable
        return self.function(*inputs)

    def empty_pool(self):
        self.pooled = len(self.shapes)

    def close(self):
        self.closed = True


def make_model(info=INFO, function=lookup, folder=Path(), room=math.inf, **settings):
    step = Step(info, function)
    return TensorModel(
        step, info, folder, "tiny", EngineSettings(**settings), StepMemory(info, room=room)
    ), step


def echo_model(dtype, shape=("n",)):
    info = TensorInfo(
        "onnx", 0, (TensorSpec("x", dtype, shape),), (TensorSpec("y", dtype, shape),), (Dimension("n", 0),)
    )
    return make_model(info, lambda x: [x.copy()])


@contextmanager
def serving(model, step=None, log=None, **settings):
    """The caller closes a list of models."""
    with nullcontext() if isinstance(model, list) else model, bind("127.0.0.1", 0) as listener:
        app = App(model, ServerSettings(**settings), log)
        server = Server(app, listener)
        url, address = url_of(listener), listener.getsockname()
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with clients(url) as (client, http):
                yield SimpleNamespace(
                    model=model, step=step, client=client, http=http, address=address, server=server
                )
        finally:
            if step:
                step.open.set()
            server.drain()
            thread.join(PATIENCE)
        assert not thread.is_alive()


def body_of(inputs, **fields):
    kinds = {"float32": "FP32", "int32": "INT32", "int64": "INT64"}
    tensors = [
        {"name": name, "datatype": kinds[a.dtype.name], "shape": list(a.shape), "data": a.ravel().tolist()}
        for name, a in inputs.items()
    ]
    return {"inputs": tensors, **fields}


def raw_request(path, body):
    data = json.dumps(body).encode()
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
