"""Clients that hang up, a failing device, and a busy port."""

import asyncio
import json

import httpx
import numpy as np
import openai
import pytest

from tests.engine.fakes import PATIENCE, FakeRunner, hashed_logits, pages_in_use, wait_until
from tests.server.serving import connect, held, metrics, raw_request, serving
from tvm_stack.engine.settings import EngineSettings
from tvm_stack.errors import TvmStackError
from tvm_stack.server.app import App
from tvm_stack.server.generation.exchange import MAX_BACKLOG
from tvm_stack.server.listen import bind
from tvm_stack.server.settings import ServerSettings

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("steps", [1, 5], ids=["prefill", "decode"])
def test_hanging_up_ends_every_choice_and_frees_the_pages(tmp_path, stream, steps):
    runner = FakeRunner(max_step_tokens=8)
    with serving(tmp_path, runner) as server:
        runner.hold()
        with connect(server.address, raw_request(prompt=[1] * 20, max_tokens=100, n=3, stream=stream)):
            for _ in range(steps - 1):
                runner.gate.release()
            wait_until(lambda: len(runner.batches) == steps)
            assert pages_in_use(server.model) > 0
        wait_until(lambda: metrics(server.http).get("sequences_total cancelled") == 3)
        runner.resume()
        wait_until(lambda: pages_in_use(server.model) == 0 and held(server.http) == 0)
        assert len(runner.batches) == steps
        assert metrics(server.http)["requests_total /v1/completions 499"] == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_hangs_up_in_the_queue_never_runs(tmp_path, stream):
    with serving(tmp_path, engine=EngineSettings(max_batch=1)) as server:
        server.runner.hold()
        with connect(server.address, raw_request(prompt=[1], max_tokens=1)) as first:
            wait_until(lambda: server.runner.batches)
            with connect(server.address, raw_request(prompt=[2], stream=stream)):
                wait_until(lambda: held(server.http) == 2)
            wait_until(lambda: held(server.http) == 1)
            server.runner.resume()
            assert first.recv(12) == b"HTTP/1.1 200"
        server.client.completions.create(model="fake", prompt=[3], max_tokens=1)
        assert [batch.tokens.tolist() for batch in server.runner.batches] == [[1], [3]]


@pytest.mark.parametrize(("path", "key"), [("/v1/responses", "input"), ("/v1/messages", "messages")])
def test_the_other_apis_share_the_queue_and_leave_it_on_a_hang_up(tmp_path, path, key):
    fields = {key: [{"role": "user", "content": "hi"}], "stream": True}
    with serving(tmp_path, engine=EngineSettings(max_batch=1), max_queue=0) as server:
        server.runner.hold()
        with connect(server.address, raw_request(path, **fields)):
            wait_until(lambda: server.runner.batches)
            refusals = [
                server.http.post(path, json=fields),
                server.http.post("/v1/completions", json={"prompt": "x"}),
            ]
            assert [(each.status_code, each.json()["error"]["type"]) for each in refusals] == [
                (429, "rate_limit_error")
            ] * 2
        wait_until(lambda: metrics(server.http).get(f"requests_total {path} 499") == 1)
        server.runner.resume()
        wait_until(lambda: pages_in_use(server.model) == 0 and held(server.http) == 0)
        assert len(server.runner.batches) == 1


def test_half_a_body_holds_no_place_and_logs_nothing(tmp_path, capfd):
    with serving(tmp_path, engine=EngineSettings(max_batch=1), max_queue=0) as server:
        with connect(server.address, raw_request(prompt="x")[:-3]):
            wait_until(lambda: server.app.gate.open_requests == 1)
            assert server.client.completions.create(model="fake", prompt="x").usage.total_tokens == 17
        wait_until(lambda: metrics(server.http).get("requests_total /v1/completions 499") == 1)
    assert capfd.readouterr().err == ""


def test_a_reader_that_stalls_holds_no_place_and_loses_no_text(tmp_path):
    """Straight through ASGI, because the kernel's socket buffers would take in the whole answer."""
    fields = {"prompt": "x", "max_tokens": 120, "temperature": 0, "logprobs": 0, "stream": True}
    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": []}
    sent = []

    async def stall(server):
        reading, inbox = asyncio.Event(), asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": json.dumps(fields).encode()})

        async def send(message):
            await reading.wait()
            sent.append(message.get("body", b""))

        app = App(server.model, ServerSettings(max_queue=0))
        exchange = asyncio.create_task(app(scope, inbox.get, send))
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http:
            while 'tvmstack_sequences_total{outcome="length"} 1' not in (await http.get("/metrics")).text:
                await asyncio.sleep(0.002)
            assert (await http.post("/v1/completions", json={"prompt": "y"})).status_code == 200
        reading.set()
        await exchange

    with serving(tmp_path, engine=EngineSettings(max_batch=1)) as server:
        asyncio.run(asyncio.wait_for(stall(server), PATIENCE))
        expected = server.model.generate("x", max_tokens=120)
    choices = [json.loads(line[6:])["choices"][0] for line in b"".join(sent).split(b"\n\n")[:-2]]
    assert len(choices) <= MAX_BACKLOG
    assert "".join(choice["text"] for choice in choices) == expected
    assert sum(len(choice["logprobs"]["tokens"]) for choice in choices) == 120


def test_non_finite_logits_are_an_error_for_that_request_only(tmp_path):
    def logits_of(context):
        return hashed_logits(context) * np.float32("nan" if len(context) > 3 else 1)

    with serving(tmp_path, FakeRunner(logits_of)) as server:
        with pytest.raises(openai.InternalServerError, match="NaN"):
            server.client.completions.create(model="fake", prompt="x", n=2)
        with pytest.raises(openai.APIError, match="NaN"):
            list(server.client.completions.create(model="fake", prompt="x", stream=True))
        assert server.http.get("/health").status_code == 200
        wait_until(lambda: held(server.http) == 0)
        assert (
            server.client.completions.create(model="fake", prompt="x", max_tokens=2).usage.total_tokens == 3
        )


def test_a_lost_device_turns_health_bad(tmp_path):
    def logits_of(context):
        raise RuntimeError("device lost")

    with serving(tmp_path, FakeRunner(logits_of)) as server:
        assert server.http.post("/v1/completions", json={"prompt": "x"}).status_code == 500
        assert server.http.get("/health").status_code == 503
        assert server.http.post("/v1/completions", json={"prompt": "x", "stream": True}).status_code == 503
        assert held(server.http) == 0


def test_a_busy_port_is_one_clear_error():
    with bind("127.0.0.1", 0) as first:
        first.listen()
        port = first.getsockname()[1]
        with pytest.raises(TvmStackError, match=f"127.0.0.1:{port}.*in use.*--port"):
            bind("127.0.0.1", port)
