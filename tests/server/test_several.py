"""Several models behind one address, on stand-ins that each give answers of their own."""

import json
from contextlib import ExitStack

import numpy as np
import pytest

from tests.engine import fakes
from tests.server import tensor_fakes
from tests.server.serving import metrics
from tests.server.test_access_log import logging_to
from tests.server.test_embeddings import checkpoint, encoder, expected
from tvm_stack.server import parsing
from tvm_stack.server.routing import name_in_json

NAMES = ("base", "embedder", "chat", "team/net", "double")
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "temperature": 0}
TEXT = {"prompt": "Hi", "max_tokens": 4, "temperature": 0}


def models_in(folder):
    for name in NAMES:
        (folder / name).mkdir(parents=True)
    backwards = fakes.FakeRunner(lambda context: fakes.hashed_logits(context)[::-1].copy())
    return [
        fakes.make_model(folder / "base", template=None),
        encoder(checkpoint(folder / "embedder"))[0],
        fakes.make_model(folder / "chat", backwards),
        tensor_fakes.make_model()[0],
        tensor_fakes.make_model(function=lambda x, ids: [2 * x, ids.sum(axis=1, dtype=np.int64)])[0],
    ]


def serving(folder, stack, **settings):
    models = [stack.enter_context(model) for model in models_in(folder)]
    return stack.enter_context(tensor_fakes.serving(models, served_model_name=NAMES, **settings))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ExitStack() as stack:
        yield serving(tmp_path_factory.mktemp("several"), stack)


def test_they_are_listed_in_order(server):
    cards = server.http.get("/v1/models").json()["data"]
    assert tuple(card["id"] for card in cards) == NAMES
    assert cards[1]["paths"] == ["/v1/embeddings", "/v2/models/embedder/infer"]
    assert server.http.get("/v1/models/team/net").json() == cards[3]
    assert server.http.get("/v2/models").json() == {"models": ["embedder", "team/net", "double"]}
    assert server.http.get("/status", params={"model": "chat"}).json()["model"] == cards[2]
    assert server.http.get("/status").json()["model"] == cards[0]


@pytest.mark.parametrize("padding", [0, 2**17])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_chooses_its_model(server, encoding, padding):
    base, _, chat, *_ = server.model
    texts = {"base": base.generate("Hi", max_tokens=4), "chat": chat.generate("Hi", max_tokens=4)}
    assert texts["base"] != texts["chat"]
    for name, text in texts.items():
        body = {"metadata": {"model": "double", "more": "a" * padding}, **TEXT, "model": name}
        answer = server.http.post("/v1/completions", content=json.dumps(body).encode(encoding)).json()
        assert (answer["model"], answer["choices"][0]["text"]) == (name, text)


def test_a_body_is_parsed_once_and_scanned_only_if_two_models_serve_its_path(server, monkeypatch):
    parsed, decode = [], parsing.decode_json
    monkeypatch.setattr(parsing, "decode_json", lambda data: parsed.append(data) or decode(data))
    assert server.http.post("/v1/completions", json=TEXT | {"model": "chat"}).status_code == 200
    assert len(parsed) == 1
    monkeypatch.setattr("tvm_stack.server.routing.read_body", None)
    assert server.http.post("/v1/embeddings", json={"input": "a"}).status_code == 200


@pytest.mark.parametrize("data", [b"", b"[]", b'{"model": 1}', b"\xff\xfe\x00", b'{"a":' + b"[" * 10**5])
def test_a_bad_body_gets_a_models_own_error(server, data):
    assert name_in_json(data, "") == ""
    assert server.http.post("/v1/completions", content=data).status_code == 400


def test_without_a_name_the_first_that_can_answers(server):
    assert server.http.post("/v1/completions", json=TEXT).json()["model"] == "base"
    for path in ("/v1/chat/completions", "/v1/messages"):
        assert server.http.post(path, json=CHAT | {"model": None}).json()["model"] == "chat"
    answer = server.http.post("/v1/embeddings", json={"input": "a b"}).json()
    np.testing.assert_allclose(answer["data"][0]["embedding"], expected(["a b"])[0], atol=1e-5)


def test_a_path_chooses_its_tensor_model(server):
    inputs = tensor_fakes.sample(0)
    for name, wanted in (
        ("double", 2 * inputs["x"]),
        ("team/net/versions/1", tensor_fakes.lookup(**inputs)[0]),
    ):
        answer = server.http.post(f"/v2/models/{name}/infer", json=tensor_fakes.body_of(inputs)).json()
        assert answer["outputs"][0]["data"] == pytest.approx(wanted.ravel().tolist())
    assert server.http.get("/v2/models/embedder").json()["inputs"][0]["name"] == "input_ids"


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (
            "/v1/completions",
            TEXT | {"model": "gpt"},
            "'gpt' is not served here. Use 'base' (a language model) or",
        ),
        ("/v1/completions", TEXT | {"model": "fake"}, "'fake' is not served"),  # two artifacts' own name
        ("/v1/embeddings", {"input": "a", "model": "gpt"}, "'gpt' is not served here"),
        ("/v1/embeddings", {"input": "a", "model": "chat"}, "chat is a language model, which does not serve"),
        ("/v1/messages", CHAT | {"model": "embedder"}, "for embedder use POST /v1/embeddings"),
        ("/v2/models/chat/infer", {}, "chat is a language model, which does not serve"),
        ("/v2/models/gpt/infer", {}, "'gpt' is not served here"),
        ("/v1/audio/transcriptions", {}, "needs a speech model, and none is served here"),
    ],
)
def test_a_wrong_name_or_kind_is_refused(server, path, body, words):
    response = server.http.post(path, json=body)
    assert response.status_code == 404 and words in response.text


@pytest.mark.parametrize("key", [None, "k"])
def test_reports_tell_them_apart_and_one_may_stop(tmp_path, key):
    with logging_to(path := tmp_path / "log") as log, ExitStack() as stack:
        server = serving(tmp_path, stack, log=log, api_key=key)
        http = server.http
        http.headers["authorization"] = "Bearer k"
        for name in ("chat", "chat", "base", "gpt"):
            http.post("/v1/completions", json=TEXT | {"model": name})
        found = metrics(http)
        assert (found["generated_tokens_total chat"], found["generated_tokens_total base"]) == (8, 4)
        assert found["requests_total chat /v1/completions 200"] == 2 and found["batches_total double"] == 0
        assert http.get("/metrics").text.count("# TYPE tvmstack_prompt_tokens_total") == 1

        server.model[2].close()
        health = http.get("/health")
        assert health.status_code == http.get("/v2/health/ready").status_code == 503
        assert health.json()["error"]["message"].startswith("Model 3: " if key else "chat: ")
        for name, status in (("chat", 503), ("base", 200)):
            assert http.get("/status", params={"model": name}).status_code == status
            assert http.post("/v1/completions", json=TEXT | {"model": name}).status_code == status
    logged = [line.partition(" model=")[2] for line in path.read_text().splitlines()]
    assert logged[:4] == ["chat", "chat", "base", ""]
