"""The Open Inference Protocol, over HTTP."""

import gzip
import json
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from starlette.responses import Response

from tests.engine.fakes import wait_until
from tests.server import serving as language
from tests.server.serving import connect, metrics
from tests.server.tensor_fakes import (
    POISON,
    body_of,
    echo_model,
    lookup,
    make_model,
    raw_request,
    sample,
    serving,
)
from tvm_stack.server.kserve import protocol as tensor_protocol

INFER = "/v2/models/tiny/infer"
LENGTH = "Inference-Header-Content-Length"
LIMIT = 2**16
INPUTS = sample(0, 2, 2)


@pytest.fixture(scope="module")
def server():
    with serving(*make_model(), max_body=LIMIT) as found:
        yield found


def strict_json(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def assert_answers(inputs, response):
    assert response.status_code == 200, response.text
    for found, expected in zip(response.json()["outputs"], lookup(**inputs), strict=True):
        assert (found["shape"], found["data"]) == (list(expected.shape), expected.ravel().tolist())


def changed(**fields):
    """A body in which the input `ids` has these fields."""
    body = body_of(INPUTS)
    body["inputs"][1] = {key: value for key, value in (body["inputs"][1] | fields).items() if value != ...}
    return body


def post_binary(http, body, data, length=None):
    head = json.dumps(body).encode()
    return http.post(INFER, content=head + data, headers={LENGTH: length or str(len(head))})


def test_metadata_and_health(server):
    get = server.http.get
    assert get("/v2").json()["extensions"] == ["binary_tensor_data"]
    assert get("/v2/health/live").json() == {"live": True}
    assert get("/v2/health/ready").json()["ready"] is True
    assert get("/health").json() == {"status": "ok"}
    assert (
        [model.id for model in server.client.models.list()] == get("/v2/models").json()["models"] == ["tiny"]
    )
    for path in ("/v2/models/tiny", "/v2/models/tiny/versions/1", "/v2/models/any", "/v2/models/org/tiny"):
        assert get(f"{path}/ready").json() == {"name": "tiny", "ready": True}
        assert get(path).json() == {
            "name": "tiny",
            "versions": ["1"],
            "platform": "tvmstack",
            "inputs": [
                {"name": "x", "datatype": "FP32", "shape": [-1, -1, 3]},
                {"name": "ids", "datatype": "INT32", "shape": [-1, -1]},
            ],
            "outputs": [
                {"name": "y", "datatype": "FP32", "shape": [-1, -1, 3]},
                {"name": "total", "datatype": "INT64", "shape": [-1]},
            ],
        }
        assert_answers(INPUTS, server.http.post(f"{path}/infer", json=body_of(INPUTS)))
    for path in ("/v2/models/tiny/versions/2/ready", "/v2/models/tiny/config", "/v2/other"):
        assert get(path).status_code == 404
        assert isinstance(get(path).json()["error"], str)
    assert get(INFER).status_code == 405
    assert metrics(server.http)["requests_total /v2/models/{name}/versions/{version}/infer 200"] == 1


def test_nested_data_chosen_outputs_and_the_id(server):
    body = body_of(INPUTS, id='NaN " Infinity', outputs=[{"name": "total"}], parameters={"priority": 1})
    for tensor in body["inputs"]:
        tensor["data"] = INPUTS[tensor["name"]].tolist()
    body["inputs"].reverse()
    total = {"name": "total", "datatype": "INT64", "shape": [2], "data": INPUTS["ids"].sum(1).tolist()}
    assert server.http.post(INFER, content=json.dumps(body, indent=1)).json() == {
        "model_name": "tiny",
        "model_version": "1",
        "id": body["id"],
        "outputs": [total],
    }


def test_binary_data_follows_the_order_of_the_request(server):
    body = body_of(dict(reversed(INPUTS.items())), parameters={"binary_data_output": True})
    for tensor in body["inputs"]:
        del tensor["data"]
        tensor["parameters"] = {"binary_data_size": INPUTS[tensor["name"]].nbytes}
    data = INPUTS["ids"].tobytes() + INPUTS["x"].tobytes()
    y, total = lookup(**INPUTS)

    response = post_binary(server.http, body, data)
    length = int(response.headers[LENGTH])
    sizes = [
        output["parameters"]["binary_data_size"]
        for output in json.loads(response.content[:length])["outputs"]
    ]
    assert (sizes, response.content[length:]) == ([48, 16], y.tobytes() + total.tobytes())

    body["outputs"] = [{"name": "total", "parameters": {"binary_data": False}}, {"name": "y"}]
    response = post_binary(server.http, body, data)
    length = int(response.headers[LENGTH])
    assert json.loads(response.content[:length])["outputs"][0]["data"] == total.tolist()
    assert response.content[length:] == y.tobytes()

    for wrong, length, words in (
        (data[:-1], None, "'x' needs 48 bytes, but the body has 47"),
        (data + b"!", None, "1 bytes that no input"),
        (data, "-1", LENGTH),
        (data, "99999", LENGTH),
    ):
        response = post_binary(server.http, body, wrong, length)
        assert response.status_code == 400
        assert words in response.json()["error"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (changed(name="idz"), "no input 'idz'"),
        (changed(name="x"), "'x' is listed twice"),
        (body_of({"x": INPUTS["x"]}), "'ids' is missing"),
        (changed(datatype="INT64"), "'ids' has the datatype 'INT64', but the model takes INT32"),
        (changed(datatype=...), "'ids' has no datatype"),
        (changed(shape=[4]), "'ids' has the shape [4]"),
        (changed(shape=[2, 10**30]), "'ids' has the shape"),
        (changed(shape=[2, -1]), "'ids' has invalid shape"),
        (changed(shape=[1, 4]), "'ids' has the shape [1, 4]"),
        (changed(data=[1, 2, 3]), "'ids' has 3 values, but its shape [2, 2] needs 4"),
        (changed(data=[[1, 2, 3], [4]]), "'ids' has data that is neither"),
        (changed(data=[[1, 2, 3, 4]]), "'ids' has data that is neither"),
        (changed(data=[[[1, 2, 3, 4]]]), "'ids' has data that is neither"),
        (changed(data=[1, 2, 3, 4.5]), "'ids' has invalid data"),
        (changed(data=[1, 2, 3, "4"]), "'ids' has invalid data"),
        (changed(data=[1, 2, 3, None]), "'ids' has invalid data"),
        (changed(data=[1, 2, 3, 2**32]), "'ids' has a value that INT32 cannot hold"),
        (changed(data=[1, 2, 3, 10]), "'ids' has the int32 value 10 at [1, 1]"),
        (changed(data=...), "'ids' must have either"),
        (changed(parameters={"binary_data_size": 16}), "'ids' must have either"),
        (changed(data=..., parameters={"binary_data_size": 15}), "'ids' has a binary_data_size of 15"),
        (changed(parameters={"shared_memory_region": "a"}), "'ids' has the parameter shared_memory_region"),
        (body_of(INPUTS, outputs=[{"name": "z"}]), "no output 'z'"),
        (body_of(INPUTS, outputs=[{"name": "y", "parameters": {"classification": 3}}]), "classification"),
        ({"instances": []}, "`inputs`"),
        (b'{"inputs": [', "not valid JSON"),
        (b'{"inputs": [{"name": "\xff"}]}', "not valid JSON"),
        (b'{"other": ' + b"[" * 20_000, "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_a_400_that_names_its_fault(server, body, words):
    steps = len(server.step.shapes)
    response = server.http.post(INFER, content=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == 400
    assert words in response.json()["error"]
    assert len(server.step.shapes) == steps


def test_nan_and_infinity_travel_as_valid_json(server):
    body = body_of(INPUTS)
    body["inputs"][0]["data"][:6] = [np.nan, np.inf, -np.inf, "NaN", "Infinity", "-Infinity"]
    data = strict_json(server.http.post(INFER, content=json.dumps(body)).text)["outputs"][0]["data"]
    assert data[:6] == ["NaN", "Infinity", "-Infinity"] * 2
    np.testing.assert_array_equal(np.array(data, np.float32)[:3], [np.nan, np.inf, -np.inf])
    body["inputs"][0]["data"][:3] = [1e39, 0, 0]
    assert "'x' must hold float32" in server.http.post(INFER, json=body).json()["error"]


@pytest.mark.parametrize(
    ("dtype", "datatype", "shape", "values"),
    [
        ("bool", "BOOL", [2], [True, False]),
        ("uint8", "UINT8", [2], [0, 255]),
        ("uint64", "UINT64", [2], [1, 2**64 - 1]),
        ("int64", "INT64", [2], [-(2**63), 2**53 + 1]),
        ("float16", "FP16", [2], [0.5, -65504]),
        ("bfloat16", "BF16", [2], [0.5, 2.0**100]),
        ("float64", "FP64", [2], [0.1, 1e300]),
        ("float32", "FP32", [], [3]),
        ("float32", "FP32", [0], []),
    ],
)
def test_every_type_comes_back_as_it_went(dtype, datatype, shape, values):
    data = np.array(values, dtype).tobytes()
    tensor = {"name": "x", "datatype": datatype, "shape": shape}

    def exchange(model, tensor, tail, binary):
        head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": binary}}).encode()
        outline = tensor_protocol.read_outline(head + tail, str(len(head)), model.info)
        (x,) = tensor_protocol.read_inputs(outline, model.info, lambda: None)
        answer = tensor_protocol.write_response(
            "tiny", outline.wanted, [model.run({"x": x})["y"]], lambda: None
        )
        return Response(b"".join(answer.pieces), headers=answer.headers)

    with echo_model(dtype, ("n",) if shape else ())[0] as model:
        response = exchange(model, tensor | {"data": values}, b"", True)
        assert response.body[int(response.headers[LENGTH]) :] == data
        response = exchange(model, tensor | {"parameters": {"binary_data_size": len(data)}}, data, False)
        assert json.loads(response.body)["outputs"] == [tensor | {"name": "y", "data": values}]


def test_compressed_and_oversized_bodies(server):
    def post(data, encoding):
        return server.http.post(INFER, content=data, headers={"Content-Encoding": encoding})

    data = json.dumps(body_of(INPUTS)).encode()
    assert_answers(INPUTS, post(gzip.compress(data), "gzip"))
    assert_answers(INPUTS, post(zlib.compress(data), "deflate"))
    assert "past the limit" in post(gzip.compress(data + b" " * LIMIT), "gzip").json()["error"]
    assert post(gzip.compress(data)[:-1], "gzip").status_code == post(data, "br").status_code == 400
    head = f"POST {INFER} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {LIMIT + 1}\r\n\r\n"
    with connect(server.address, head.encode()) as client:  # refused before any of the body is sent
        assert client.recv(4096).startswith(b"HTTP/1.1 400")


def test_paths_of_the_other_kind_of_model_say_so(server, tmp_path):
    with pytest.raises(openai.NotFoundError, match=f"needs a language model. Use POST {INFER}"):
        server.client.completions.create(model="tiny", prompt="a")
    with pytest.raises(openai.NotFoundError, match="not a sentence encoder"):
        server.client.embeddings.create(model="tiny", input="a")
    with language.serving(tmp_path) as other:
        assert "is a language model" in other.http.post(INFER, json={}).json()["error"]
        with pytest.raises(openai.NotFoundError, match="is a language model"):
            other.client.embeddings.create(model="tiny", input="a")


def test_the_key_and_the_served_name():
    with serving(*make_model(), api_key="sesame", served_model_name="team/net") as server:
        get, key = server.http.get, {"Authorization": "Bearer sesame"}
        for path in ("/health", "/v2/health/live", "/v2/health/ready"):
            assert get(path).status_code == 200
        for path in ("/v2", "/metrics", "/v2/models/team/net", "/v2/models/team/net/ready"):
            assert (get(path).status_code, get(path, headers=key).status_code) == (401, 200)
        assert "API key" in server.http.post(INFER, json=body_of(INPUTS)).json()["error"]
        assert get("/v2/models/other/ready", headers=key).status_code == 404
        response = server.http.post("/v2/models/team/net/infer", json=body_of(INPUTS), headers=key)
        assert response.json()["model_name"] == "team/net"


def test_a_batch_survives_a_hangup_a_failure_and_a_full_queue():
    requests = [sample(seed) for seed in range(4)]
    requests[2]["x"][0, 0, 0] = POISON
    with serving(*make_model(max_batch=4), max_queue=1) as server, ThreadPoolExecutor(4) as pool:

        def hold(count):
            wait_until(lambda: metrics(server.http)["requests_held"] == count)

        server.step.open.clear()
        replies = [pool.submit(server.http.post, INFER, json=body_of(requests[0]))]
        wait_until(lambda: server.step.shapes)
        with connect(server.address, raw_request(INFER, body_of(sample(9)))):
            replies += [pool.submit(server.http.post, INFER, json=body_of(one)) for one in requests[1:]]
            hold(5)
            refused = server.http.post(INFER, json=body_of(INPUTS))
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        hold(4)
        server.step.open.set()
        for index in (0, 1, 3):
            assert_answers(requests[index], replies[index].result())
        assert replies[2].result().status_code == 500
        assert server.step.shapes[1][0] == 3
        found = metrics(server.http)
        assert (found["requests_held"], found["batch_rows_total"]) == (0, 3)
        assert found["requests_total /v2/models/{name}/infer 499"] == 1


def test_a_lost_device_makes_the_server_unhealthy():
    with serving(*make_model()) as server:
        assert_answers(INPUTS, server.http.post(INFER, json=body_of(INPUTS)))
        server.step.function = lambda *_: 1 / 0
        assert server.http.post(INFER, json=body_of(INPUTS)).status_code == 503
        for path in ("/health", "/v2/health/live", "/v2/health/ready", "/v2/models/tiny/ready"):
            assert server.http.get(path).status_code == 503


@pytest.mark.parametrize("patient", [True, False])
def test_a_drain_finishes_open_requests_or_ends_them(patient):
    with serving(*make_model()) as server, ThreadPoolExecutor(1) as pool:
        server.step.open.clear()
        reply = pool.submit(server.http.post, INFER, json=body_of(INPUTS))
        wait_until(lambda: server.step.shapes)
        server.server.drain()
        assert [server.http.get(f"/v2/health/{kind}").status_code for kind in ("live", "ready")] == [200, 503]
        assert "shutting down" in server.http.post(INFER, json=body_of(INPUTS)).json()["error"]
        if patient:
            server.step.open.set()
            assert_answers(INPUTS, reply.result())
        else:
            server.server.drain()
            assert reply.result().status_code == 503
            assert "shut down" in reply.result().json()["error"]
