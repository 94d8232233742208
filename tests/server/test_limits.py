"""What a request may hold of the server, and for how long."""

import json
import random
import threading
from contextlib import ExitStack

import pytest

from tests.engine.fakes import PATIENCE, FakeRunner, wait_until
from tests.server.serving import connect, held, raw_request, serving
from tvm_stack.engine.settings import EngineSettings
from tvm_stack.errors import RequestError
from tvm_stack.server import connection, parsing
from tvm_stack.server.parsing import MAX_OBJECTS, MAX_VALUES, check_counts, decode_json
from tvm_stack.server.pieces import Later, pieces_of

SMALL = {"prompt": "x", "max_tokens": 1}


def status(server, path="/v1/completions", **fields):
    return server.http.post(path, json=SMALL | fields).status_code


def read_all(client):
    return b"".join(iter(lambda: client.recv(2**20), b""))


def test_values_are_counted_outside_strings_and_before_they_are_made():
    check_counts(json.dumps({"prompt": '[{,"\\' * 10**6, "x": ["\\"] * 1000}).encode())
    for value in ([[]] * MAX_OBJECTS, [""] * MAX_OBJECTS, [0] * MAX_VALUES):
        data = json.dumps({"a": "\\", "x": value})
        for encoding in ("utf-8", "utf-16"):
            with pytest.raises(RequestError, match="values"):
                decode_json(data.encode(encoding))
    assert decode_json('{"a": "é"}'.encode("utf-8-sig")) == {"a": "é"}


def test_json_in_pieces_is_the_json_of_the_whole():
    chance = random.Random(0)

    def pair(depth):
        kind, count, batch = chance.randrange(4 if depth else 1), chance.randrange(5), chance.randint(1, 3)
        if kind == 0:
            texts = chance.choices(["", "\0", 'é"', "\\"], k=count)
            return Later(texts, batch, text=True), "".join(texts)
        ours, plain = zip(*(pair(depth - 1) for _ in range(count)), strict=True) if count else ((), ())
        if kind == 1:
            return dict(zip("abcde", ours, strict=False)), dict(zip("abcde", plain, strict=False))
        return Later(ours, batch) if kind == 2 else ours, list(plain)

    for _ in range(300):
        ours, plain = pair(3)
        assert json.loads(b"".join(pieces_of(ours))) == plain


def test_a_stalled_upload_or_head_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(parsing, "UPLOAD_SECONDS", 0.05)
    monkeypatch.setattr(connection, "IDLE_SECONDS", 0.05)
    with serving(tmp_path) as server:
        request = raw_request(prompt="x")
        with connect(server.address, request[:-3]) as upload, connect(server.address, request[:9]) as head:
            assert read_all(upload).startswith(b"HTTP/1.1 408")
            assert read_all(head) == b""
        assert server.app.gate.memory.taken == 0


def test_uploads_share_one_budget_and_leave_room_for_small_requests(tmp_path):
    with serving(tmp_path) as server, ExitStack() as stack:
        memory = server.app.gate.memory
        memory.capacity = 2**20
        large = raw_request(**SMALL, padding="x" * 400_000)
        stalled = [stack.enter_context(connect(server.address, large[:-1])) for _ in range(2)]
        wait_until(lambda: memory.taken > 800_000)
        assert [status(server, padding="x" * size) for size in (200_000, 10_000, 0)] == [429, 200, 200]
        for client in stalled:
            client.sendall(large[-1:])
            assert client.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: memory.taken == 0)


def test_an_unread_answer_is_counted_and_then_dropped(tmp_path, monkeypatch):
    body = json.dumps({"content": "x" * 10**6, "with_pieces": True}).encode()
    request = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (
        len(body),
        body,
    )
    with serving(tmp_path) as server, connect(server.address, request) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        assert server.app.gate.memory.taken > len(body)
        assert status(server) == 200
        monkeypatch.setattr(connection, "UNREAD_SECONDS", 0)
        wait_until(lambda: server.app.gate.memory.taken == 0)


def test_the_longest_idle_connection_makes_room(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "MAX_CONNECTIONS", 2)
    with serving(tmp_path) as server, ExitStack() as stack:
        server.runner.hold()
        working = stack.enter_context(connect(server.address, raw_request(**SMALL)))
        wait_until(lambda: server.runner.batches)
        idle = stack.enter_context(connect(server.address, b""))
        assert server.http.get("/health").status_code == 200
        assert read_all(idle) == b""
        server.runner.resume()
        assert working.recv(12) == b"HTTP/1.1 200"


def test_a_request_that_could_never_fit_gets_a_400(tmp_path):
    with serving(tmp_path, FakeRunner(max_context=8192)) as server:
        scored = {"prompt": [1] * 8000, "echo": True, "logprobs": 20, "max_tokens": 0, "n": 128}
        assert "Split it" in server.http.post("/v1/completions", json=scored).json()["error"]["message"]
        messages = [{"role": "user", "content": ""}] * 8193
        assert "8193 messages" in server.http.post("/v1/chat/completions", json={"messages": messages}).text
        assert not server.runner.batches


def test_the_largest_answer_ends_when_answers_outgrow_their_memory(tmp_path):
    with serving(tmp_path) as server:
        server.runner.hold()
        long = {"prompt": "x", "max_tokens": 100}
        with (
            connect(server.address, raw_request(**long, n=20)) as large,
            connect(server.address, raw_request(**long)) as small,
        ):
            wait_until(lambda: held(server.http) == 21)
            server.app.service.generation._most_held = 50_000
            assert large.recv(12) == b"HTTP/1.1 429"
            server.runner.resume()
            assert small.recv(12) == b"HTTP/1.1 200"


def test_a_grammar_is_compiled_once_and_holds_up_no_other_request(tmp_path, monkeypatch):
    with serving(tmp_path) as server:
        compiler, calls, go = server.model._processor.grammars, [], threading.Event()
        compile_grammar = compiler.compile
        monkeypatch.setattr(
            compiler,
            "compile",
            lambda *args: calls.append(1) or (go.wait(PATIENCE) and compile_grammar(*args)),
        )
        fields = {"prompt": ["a"] * 32, "max_tokens": 1, "response_format": {"type": "json_object"}}
        with connect(server.address, raw_request(**fields)) as slow:
            wait_until(lambda: calls)
            assert status(server) == 200
            go.set()
            assert slow.recv(12) == b"HTTP/1.1 200"
        assert calls == [1]


def test_a_hang_up_stops_the_work_between_prompts(tmp_path, monkeypatch):
    with serving(tmp_path) as server:
        processor, read, go = server.model._processor, [], threading.Event()
        text_task = processor.text_task
        monkeypatch.setattr(
            processor,
            "text_task",
            lambda *args: read.append(args[0]) or (go.wait(PATIENCE) and text_task(*args)),
        )
        with connect(server.address, raw_request(prompt=["a"] * 200)):
            wait_until(lambda: read)
        wait_until(lambda: server.app.gate.open_requests == 0)
        go.set()
        assert status(server) == 200
        assert read == ["a", "x"]


def test_a_brief_request_is_answered_beside_a_full_queue(tmp_path):
    with serving(tmp_path, engine=EngineSettings(max_batch=2), max_queue=14) as server, ExitStack() as stack:
        server.runner.hold()
        stack.enter_context(connect(server.address, raw_request(prompt="x", max_tokens=100, n=16)))
        wait_until(lambda: held(server.http) == 16)
        brief = stack.enter_context(connect(server.address, raw_request(**SMALL)))
        wait_until(lambda: server.app.service.generation._spare.taken)
        assert [status(server), status(server, max_tokens=17)] == [429, 429]
        server.runner.resume()
        assert brief.recv(12) == b"HTTP/1.1 200"
