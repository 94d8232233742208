"""A tensor model's large requests: split or refused, taking turns, and dropped when their client goes."""

import json
import math
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace

from tests.engine.fakes import PATIENCE, wait_until
from tests.server.serving import connect, metrics
from tests.server.tensor_fakes import INFO, body_of, make_model, raw_request, sample, serving
from tests.server.test_embeddings import TEXTS, assert_close, checkpoint, encoder, expected
from tests.server.test_tensor_model import assert_answers, queue_behind_a_step
from tvm_stack.artifact.conditions import Term
from tvm_stack.artifact.tensors import Dimension, TensorInfo, TensorSpec
from tvm_stack.engine.tensor.loop import Pace
from tvm_stack.errors import RequestError
from tvm_stack.runtime.tensor.memory import StepMemory
from tvm_stack.server.kserve import json_values as tensor_json
from tvm_stack.server.kserve import protocol as tensor_protocol

INFER = "/v2/models/tiny/infer"
WIDE = replace(INFO, dimensions=(Dimension("batch"), Dimension("n")))
ROW = StepMemory(WIDE).step_bytes(((1, 2, 3), (1, 2)))
# A byte in gives 4 kB out.
GROWING = TensorInfo(
    "onnx",
    0,
    (TensorSpec("x", "int32", ("batch",)),),
    (TensorSpec("y", "float32", ("batch", 1024)), TensorSpec("copy", "int32", ("batch",))),
    batched=True,
)


def grow(x):
    return [np.add.outer(x, np.arange(1024) / 7).astype(np.float32), x.copy()]


def growing(rows, **fields):
    return body_of({"x": np.arange(rows, dtype=np.int32)}, **fields)


def test_a_steps_bytes_follow_the_librarys_buffers_and_the_outputs_formulas():
    sizes = ("batch", "max(n - 1, 1) * 2", "n // 2", "?")
    info = replace(WIDE, outputs=(TensorSpec("y", "bfloat16", sizes),))
    memory, shapes = StepMemory(info, [(3, Term("*", "n", "n")), (1, 8)]), ((2, 5, 3), (2, 5))
    assert (memory.input_bytes(shapes), memory.output_bytes(shapes)) == (160, [2 * 8 * 2 * 5 * 2])
    assert memory.step_bytes(shapes) == 2 * (160 + 320) + 3 * 25 + 8


def test_a_request_is_split_to_fit_and_the_pool_stays_within_the_room():
    model, step = make_model(WIDE, room=4.5 * ROW)
    with model:
        for inputs in (sample(0, 11), sample(1, 1), sample(2, 3, 4), sample(3, 1, 9)):
            assert_answers(inputs, model.run(inputs).values())
            held = {(shape, shape[:2]) for shape in step.shapes[step.pooled :]}
            assert sum(map(model._engine.memory.step_bytes, held)) <= 4.5 * ROW
        assert [shape[0] for shape in step.shapes] == [4, 4, 3, 1, 2, 1, 1]
        with pytest.raises(RequestError, match=r"shapes \[1, 12, 3\], \[1, 12\] and needs.*raise --memory"):
            model.run(sample(0, 2, 12))
    with make_model(replace(WIDE, batched=False), room=4.5 * ROW)[0] as model:
        with pytest.raises(RequestError, match=r"shapes \[5, 2, 3\]"):
            model.run(sample(0, 5))


def test_texts_are_split_to_fit_or_refused(tmp_path):
    model, step = encoder(checkpoint(tmp_path), room=30_000)
    with model:
        texts = [text for text in TEXTS if len(text) < 20] * 9
        assert_close(model.embed(texts), expected(texts))
        assert max(model._engine.memory.step_bytes((shape,) * 3) for shape in step.shapes) <= 30_000
        with pytest.raises(RequestError, match="raise --memory"):
            model.embed("a " * 38)


def test_a_light_request_passes_heavy_ones_and_those_still_end():
    model, step = make_model(WIDE, room=4 * ROW)
    requests = [sample(0, 40), sample(1, 40), sample(2, 1, 3)]
    with model:
        results = queue_behind_a_step(model, step, requests)
        step.open.set()
        for inputs, result in zip(requests, results, strict=True):
            assert_answers(inputs, result.result(PATIENCE))
    assert (1, 3, 3) in step.shapes[1:3]


def test_the_pace_follows_the_steps():
    pace = Pace(0.1)
    pace.observe(10**6, 0.01)
    assert pace.bytes == pytest.approx(10**7)
    pace.observe(10**7, 0.12)
    assert pace.bytes == pytest.approx(10**7)
    pace.observe(10**7, 0.4)
    assert pace.bytes == pytest.approx(2.5 * 10**6)
    slow = Pace(0.1)
    slow.observe(10**6, 1)  # the fastest that this model has run, so two may share a step
    assert slow.bytes == pytest.approx(2 * 10**6)


def test_a_hangup_stops_a_request_between_its_steps():
    with serving(*make_model(WIDE, room=ROW)) as server:
        server.step.open.clear()
        with connect(server.address, raw_request(INFER, body_of(sample(0, 50)))):
            wait_until(lambda: server.step.shapes)
        wait_until(lambda: not metrics(server.http)["requests_held"])
        server.step.open.set()
        assert server.http.post(INFER, json=body_of(sample(1))).status_code == 200
        assert len(server.step.shapes) == 2


def test_a_hangup_stops_the_tokenizing(tmp_path):
    with serving(*encoder(checkpoint(tmp_path))) as server:
        text, seen = server.model._encoder.text, []
        encode = text.encode

        def slowly(*arguments):
            seen.append(arguments)
            assert server.step.open.wait(PATIENCE)
            return encode(*arguments)

        text.encode, body = slowly, {"input": ["a"] * 99}
        server.step.open.clear()
        with connect(server.address, raw_request("/v1/embeddings", body)):
            wait_until(lambda: seen)
        wait_until(lambda: not metrics(server.http)["requests_held"])
        server.step.open.set()
        assert server.http.post("/v1/embeddings", json=body).status_code == 200  # through the same thread
        assert len(seen) == 100


def test_answers_count_against_the_servers_memory_before_they_are_made():
    with serving(*make_model(GROWING, grow)) as server, ThreadPoolExecutor(1) as pool:
        memory = server.server._app.gate.memory
        memory.capacity = 2**22
        refused = server.http.post(INFER, json=growing(1024))
        assert refused.status_code == 400 and "fewer outputs, or raise --max-body" in refused.text
        assert not server.step.shapes
        reply = server.http.post(INFER, json=growing(1024, outputs=[{"name": "copy"}]))
        assert reply.json()["outputs"][0]["data"] == list(range(1024))

        server.step.open.clear()
        waiting = pool.submit(server.http.post, INFER, json=growing(600, outputs=[{"name": "y"}]))
        wait_until(lambda: memory.taken > 2**21)
        assert server.http.post(INFER, json=growing(600)).status_code == 429
        server.step.open.set()
        assert len(waiting.result().json()["outputs"][0]["data"]) == 600 * 1024

        with connect(server.address, raw_request(INFER, growing(900))) as unread:  # 17 MB of JSON
            assert unread.recv(12) == b"HTTP/1.1 200"
            assert 900 * 4096 <= memory.taken < 2**22
            assert server.http.post(INFER, json=growing(1)).status_code == 200
        wait_until(lambda: not memory.taken)


def test_a_large_answer_may_mix_json_and_binary():
    y, x = grow(np.arange(70, dtype=np.int32))
    with serving(*make_model(GROWING, grow)) as server:
        for binary, data, values in (("y", y, x), ("copy", x, y)):
            outputs = [
                {"name": name, "parameters": {"binary_data": name == binary}} for name in ("copy", "y")
            ]
            reply = server.http.post(INFER, json=growing(70, outputs=outputs))
            length = int(reply.headers[tensor_protocol.JSON_LENGTH])
            assert reply.content[length:] == data.tobytes()
            assert json.loads(reply.content[:length])["outputs"][binary == "copy"]["data"] == [*values.flat]


def decoded(text, shape, info=GROWING):
    info = replace(info, inputs=(TensorSpec("x", "float32", shape),))
    body = (
        b'{"inputs": [{"name": "x", "data": %b, "datatype": "FP32", "shape": %b}], "data": [[1], {"a": 1}]}'
    )
    outline = tensor_protocol.read_outline(body % (text, str([*shape]).encode()), None, info)
    return tensor_protocol.read_inputs(outline, info, lambda: None)[0]


@pytest.mark.parametrize("seed", range(20))
def test_values_are_read_in_pieces_as_python_reads_them_whole(monkeypatch, seed):
    monkeypatch.setattr(tensor_json, "_PIECE_BYTES", 90 + seed)
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(1, 6, random.integers(2, 5)).tolist())
    x = random.choice([0, -1.5, 1e-3, np.nan, -np.inf], (2, *shape)).astype(np.float32)
    for values in (x, x.ravel()):
        text = json.dumps(values.tolist(), indent=seed % 2 or None).encode()
        np.testing.assert_array_equal(decoded(text, x.shape), x, strict=True)
    for other in {x.shape[::-1], (1, *x.shape), (x.size, 1)} - {x.shape}:
        with pytest.raises(RequestError, match="neither flat nor nested"):
            decoded(json.dumps(x.reshape(other).tolist()).encode(), x.shape)


@pytest.mark.parametrize("text", [b"[1,,3]", b"[1,2,]", b"[1 2,3,4]", b"[1,2,3]]", b"[1,[2],3]", b'"1,2,3"'])
def test_broken_data_is_refused(text):
    with pytest.raises(RequestError):
        decoded(text, (3,))


def test_reading_takes_little_memory_beside_the_body_and_the_tensor(monkeypatch):
    monkeypatch.setattr(tensor_json, "_PIECE_BYTES", 2**12)
    text = json.dumps([[math.nan, 0.5]] * 20_000).encode()
    tracemalloc.start()
    try:
        x = decoded(text, (20_000, 2))
        assert tracemalloc.get_traced_memory()[1] < len(text) + x.nbytes + 2**18
    finally:
        tracemalloc.stop()
    with pytest.raises(RequestError, match="bytes of JSON that are not an input's array"):
        tensor_protocol.read_outline(b'{"inputs": [%b]}' % (b'{"name": ""},' * 30_000), None, INFO)
