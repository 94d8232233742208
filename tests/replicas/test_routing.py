"""The real router in front of two servers whose answers depend on every token of the prompt."""

import asyncio
import json
import re
import socket
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from benchmarks.load_test import Endpoint
from benchmarks.replicas import Chats, hit_rate
from tests.engine.fakes import PATIENCE, FakeRunner, pages_in_use, wait_until
from tests.server.serving import anthropic_client, clients, held, metrics, serving
from tests.server.test_access_log import logging_to
from tvm_stack.replicas.router import configuration, start_router
from tvm_stack.replicas.service import ask
from tvm_stack.server.listen import bind, url_of

KEY = "sesame"
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
TEMPLATE = (
    "{{ mood }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "<start>{{ m.role }}{{ m.name }}:{{ m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}<end>"
    "{% endfor %}{% if add_generation_prompt %}<start>assistant:{% endif %}"
)
HELLO = {"role": "user", "content": "Héllo"}
SCHEMA = {"type": "object", "properties": {"z": {"enum": [1, 2]}, "a": {"type": "boolean"}}}
SCHEMA |= {"required": ["z", "a"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "F", "parameters": SCHEMA}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"z": 1}'}}
LETTERS = {"logit_bias": dict.fromkeys(map(str, range(97, 123)), 50)}  # random bytes are not text
RESULT = {"role": "tool", "tool_call_id": "c1", "name": "f", "content": "4"}


@contextmanager
def server(folder, **settings):
    runner = FakeRunner(max_context=1024, max_step_tokens=256, num_pages=8192)
    with serving(folder, runner, TEMPLATE, max_queue=0, **settings) as served:
        served.http.headers["authorization"] = f"Bearer {KEY}"
        yield served


@contextmanager
def routed(addresses, log=None):
    public = bind("127.0.0.1", 0)
    url, address = url_of(public), public.getsockname()
    router = start_router(public, ["{}:{}".format(*each) for each in addresses], log)
    try:
        wait_until(lambda: ask(address, "/readiness", None)[0] or not router.alive)
        with httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE) as http:
            http.headers["authorization"] = f"Bearer {KEY}"
            yield SimpleNamespace(http=http, address=address, router=router)
    finally:
        router.kill()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """`direct` is a third server, which no router knows."""
    settings = {"api_key": KEY, "served_model_name": "tiny", "cors_origins": ("http://app.test",)}
    with ExitStack() as stack:
        direct, *replicas = (
            stack.enter_context(server(tmp_path_factory.mktemp("replica"), **settings)) for _ in range(3)
        )
        front = stack.enter_context(routed([replica.address for replica in replicas]))
        yield SimpleNamespace(**vars(front), direct=direct, replicas=replicas)


class Recorder(BaseHTTPRequestHandler):
    """A replica that keeps what it is sent, and answers with its port."""

    wbufsize = -1  # each answer in one piece

    def do_GET(self):
        self.send_response(200)
        self.send_header("content-length", "5")
        self.end_headers()
        self.wfile.write(b"%5d" % self.server.server_port)

    def do_POST(self):
        self.server.seen.append(
            (self.path, self.headers, self.rfile.read(int(self.headers["content-length"])))
        )
        self.do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def recorded():
    with ExitStack() as stack:
        replicas = [stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Recorder)) for _ in range(2)]
        seen = []
        for replica in replicas:
            replica.seen = seen
            threading.Thread(target=replica.serve_forever, args=(0.05,), daemon=True).start()
            stack.callback(replica.shutdown)
        front = stack.enter_context(routed([replica.server_address for replica in replicas]))
        yield SimpleNamespace(**vars(front), seen=seen, ports=[replica.server_port for replica in replicas])


@pytest.mark.parametrize(
    "body",
    [
        b'{ "messages": [{"content": "\\u00e9", "role": "user", "x": 1}], "temperature": 0.10000000001 }\n',
        b'{"prompt": "a", "response_format": {"type": "json_object", "schema": {}}, "seed": 1e999}',
        b"",
        b"[" * 60_000,
        json.dumps({"messages": [HELLO | {"content": "long " * 400_000}]}).encode(),
        bytes(range(256)) * 1000,
    ],
    ids=["chat", "completion", "empty", "deep", "long", "binary"],
)
def test_a_request_reaches_a_replica_as_it_was_sent(recorded, body):
    headers = {"host": "llm.test:1", "origin": "http://app.test", "inference-header-content-length": "7"}
    for path in (CHAT, f"{TEXT}?a=%2f", "/v2/models/a%20b/infer"):
        response = recorded.http.post(path, content=body, headers=headers)
        got_path, got_headers, got_body = recorded.seen.pop()
        assert (response.status_code, got_path) == (200, path) and got_body == body
        sent_headers = {
            name: value for name, value in response.request.headers.items() if name != "connection"
        }
        assert dict(got_headers) == sent_headers | {"x-forwarded-for": "127.0.0.1"}


@pytest.mark.parametrize(
    "system", [[], [{"role": "system", "content": "Be brief. " * 200}]], ids=["", "system"]
)
@pytest.mark.parametrize("content", [str, lambda text: [{"type": "text", "text": text}]], ids=["", "parts"])
@pytest.mark.parametrize(
    ("path", "key"), [(CHAT, "messages"), ("/v1/messages", "messages"), ("/v1/responses", "input")]
)
def test_a_conversation_stays_on_one_replica_and_conversations_spread(recorded, system, content, path, key):
    homes = []
    for number in range(20):
        messages, ports = list(system), set()
        for turn in range(3):
            messages.append({"role": "user", "content": content(f"Question {number}.{turn}")})
            ports.add(int(recorded.http.post(path, json={"seed": turn, key: messages}).text))
            messages.append({"role": "assistant", "content": "So."})
        assert len(ports) == 1
        homes += ports
    assert min(map(homes.count, recorded.ports)) >= 4


def test_conversations_that_open_with_a_picture_stay_and_spread(recorded):
    homes = []
    for number in range(20):
        url = f"data:image/jpeg;base64,{'A' * 900}{number}{'B' * 200_000}"
        turns = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        ports = {int(recorded.http.post(CHAT, json={"messages": turns * count}).text) for count in (1, 2)}
        assert len(ports) == 1
        homes += ports
    assert min(map(homes.count, recorded.ports)) >= 4


@pytest.mark.parametrize("path", ["/metrics", "/status", "/version"])
def test_each_replica_s_reports_have_an_address(recorded, path):
    for number, port in [*enumerate(recorded.ports, 1)] * 2:
        assert int(recorded.http.get(f"{path}?replica={number}").text) == port
    assert "no replica of that number" in recorded.http.get(f"{path}?replica=3").json()["error"]["message"]


def test_without_a_replica_the_router_says_so_in_json_and_logs_it(tmp_path):
    with (
        logging_to(path := tmp_path / "log") as log,
        bind("127.0.0.1", 0) as closed,
        routed([closed.getsockname()], log) as front,
    ):
        wait_until(lambda: front.http.get("/readiness").status_code == 503)
        for response in (front.http.get("/health"), front.http.post(TEXT, json={"prompt": "Hi"})):
            assert response.status_code == 503 and "No replica" in response.json()["error"]["message"]
        front.http.get("/a%0Ab?key=hidden", headers={"x-request-id": "trace-1"})
        wait_until(lambda: "trace-1" in path.read_text())
    assert [line.split()[1:5] for line in path.read_text().splitlines()] == [
        ["127.0.0.1", *request.split(), "503"] for request in ("GET /health", f"POST {TEXT}", "GET /a%0Ab")
    ]


def total(fleet, name):
    return sum(metrics(replica.http).get(name, 0) for replica in fleet.replicas)


def answer(http, path, body):
    """Without what differs between any two requests."""
    response = http.post(path, json=body)
    assert response.status_code == 200, response.text
    if body.get("stream"):
        chunks = [json.loads(line[6:]) for line in response.text.split("\n\n")[:-2]]
        text = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])
        return text, chunks[-1]["usage"]["total_tokens"]
    reply = response.json()
    return re.sub(r'"id": "[^"]*"', "", json.dumps(reply["choices"])), reply["usage"]["total_tokens"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (TEXT, {"prompt": "Hi", "response_format": {"type": "json_object", "schema": SCHEMA}}),
        (TEXT, {"prompt": [72, 105], "stream": True, "stream_options": {"include_usage": True}}),
        (CHAT, {"messages": [HELLO], "tools": TOOLS, "tool_choice": "required"}),
        (CHAT, {"messages": [HELLO, {"role": "assistant", "tool_calls": [CALL | {"id": None}]}, RESULT]}),
    ],
)
def test_answers_are_those_of_one_server(fleet, path, body):
    body = body | {"seed": 1, "max_tokens": 40}
    assert answer(fleet.http, path, body) == answer(fleet.direct.http, path, body)


def test_the_official_clients_reach_responses_and_messages_through_the_router(fleet):
    extra = {"seed": 1} | LETTERS
    fields = {"model": "tiny", "extra_body": extra}
    chat = fleet.direct.http.post(CHAT, json={"messages": [HELLO], "max_tokens": 9} | extra).json()
    text = chat["choices"][0]["message"]["content"]
    url = str(fleet.http.base_url).rstrip("/")
    with clients(url, KEY) as (client, _), anthropic_client(url, KEY) as other:
        assert client.responses.create(input=[HELLO], max_output_tokens=9, **fields).output_text == text
        *_, last = client.responses.create(input=[HELLO], max_output_tokens=9, stream=True, **fields)
        assert last.response.output_text == text
        assert other.messages.create(messages=[HELLO], max_tokens=9, **fields).content[0].text == text
        with other.messages.stream(messages=[HELLO], max_tokens=9, **fields) as stream:
            assert stream.get_final_text() == text
        count = other.messages.count_tokens(model="tiny", messages=[HELLO])
        assert count.input_tokens == chat["usage"]["prompt_tokens"]
    refusal = httpx.post(f"{url}/v1/messages", headers={"x-api-key": "wrong"}, trust_env=False)
    assert (refusal.status_code, refusal.json()["type"]) == (401, "error")
    assert refusal.json()["error"]["type"] == "authentication_error"


def test_the_other_routes_pass_through(fleet):
    assert fleet.http.get("/health").status_code == 200
    assert fleet.http.get("/v1/models").json()["data"][0]["id"] == "tiny"
    for path, body in {"/tokenize": {"messages": [HELLO]}, "/detokenize": {"tokens": [72, 105]}}.items():
        assert fleet.http.post(path, json=body).json() == fleet.direct.http.post(path, json=body).json()


def test_render_gives_the_prompt_that_would_run(fleet):
    http, body = fleet.direct.http, {"messages": [HELLO], "tools": TOOLS, "max_tokens": 1}
    ids = http.post(f"{CHAT}/render", json=body).json()["token_ids"]
    assert ids == http.post("/tokenize", json=body).json()["tokens"]
    assert len(ids) == http.post(CHAT, json=body).json()["usage"]["prompt_tokens"]
    rendered = http.post(f"{TEXT}/render", json={"prompt": ["Hi", "!"]}).json()
    assert rendered == [{"token_ids": [72, 105]}, {"token_ids": [33]}]


def test_there_is_no_admin_route_and_the_key_and_origins_hold(fleet):
    admin = [
        "GET /list_workers",
        "POST /add_worker",
        "POST /remove_worker",
        "GET /workers",
        "GET /haproxy?stats",
    ]
    for route in admin:
        assert fleet.http.request(*route.split()).status_code == 404, route
    for route in [
        "GET /v1/models",
        "GET /metrics",
        "GET /metrics?replica=1",
        "POST /tokenize",
        f"POST {TEXT}",
    ]:
        for key in ("", "Bearer wrong"):
            response = fleet.http.request(
                *route.split(), json={"prompt": "Hi"}, headers={"authorization": key}
            )
            assert response.json()["error"]["code"] == "invalid_api_key", route
    assert "over the limit" in fleet.http.post(TEXT, content=b" " * 20_000_000).json()["error"]["message"]
    for origin, allowed in {"http://app.test": "http://app.test", "http://other.test": None}.items():
        response = fleet.http.post(TEXT, json={"prompt": "Hi"}, headers={"origin": origin})
        assert response.headers.get("access-control-allow-origin") == allowed


def sent(address, **fields):
    body, connection = json.dumps(fields), socket.create_connection(address, PATIENCE)
    head = f"POST {TEXT} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Type: application/json"
    connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    return connection


@contextmanager
def paused(fleet):
    for replica in fleet.replicas:
        replica.runner.hold()
    try:
        yield
    finally:
        for replica in fleet.replicas:
            replica.runner.resume()
    wait_until(lambda: not any(held(each.http) or pages_in_use(each.model) for each in fleet.replicas))


def test_refusals_reach_the_client(fleet):
    for fields, status in [({"top_p": 1.5}, 400), ({"suffix": "a"}, 400), ({"model": "other"}, 404)] * 3:
        response = fleet.http.post(TEXT, json={"prompt": "Hi", **fields})
        assert (response.status_code, response.json()["error"]["param"]) == (status, *fields)
    with paused(fleet), ExitStack() as stack:
        for replica in fleet.replicas:
            stack.enter_context(sent(replica.address, prompt="Hi", n=64))
            wait_until(lambda replica=replica: held(replica.http) == 64)
        for stream in (False, True):
            busy = fleet.http.post(TEXT, json={"prompt": "Hi", "max_tokens": 17, "stream": stream})
            assert (busy.status_code, busy.headers["retry-after"]) == (429, "1")
            assert busy.json()["error"]["code"] == "queue_full"
    assert fleet.http.post(TEXT, json={"prompt": "Hi"}).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_frees_the_sequence(fleet, stream):
    before = total(fleet, "sequences_total cancelled")
    with paused(fleet):
        steps = sum(len(replica.runner.batches) for replica in fleet.replicas)
        with sent(fleet.address, prompt="Hi", max_tokens=500, stream=stream):
            wait_until(lambda: sum(len(replica.runner.batches) for replica in fleet.replicas) > steps)
        wait_until(lambda: total(fleet, "sequences_total cancelled") == before + 1)


def test_requests_that_begin_alike_go_by_load(fleet):
    with paused(fleet), ExitStack() as stack:
        for count in range(1, 17):
            stack.enter_context(sent(fleet.address, prompt="Hi", max_tokens=500))
            wait_until(lambda count=count: sum(held(each.http) for each in fleet.replicas) == count)
        assert [held(each.http) for each in fleet.replicas] == [8, 8]


def test_conversations_leave_a_crowded_replica_for_an_idle_one(fleet):
    def counts():
        return [metrics(replica.http).get(f"requests_total {TEXT} 200", 0) for replica in fleet.replicas]

    prompts = []
    for number in range(16):
        before = counts()
        fleet.http.post(TEXT, json={"prompt": f"Story {number}", "max_tokens": 1})
        wait_until(lambda before=before: counts() != before)
        prompts += [f"Story {number}"] * (counts()[0] > before[0])
    with paused(fleet), ExitStack() as stack:
        for count, prompt in enumerate(prompts[:5], 1):
            stack.enter_context(sent(fleet.address, prompt=prompt, max_tokens=500))
            wait_until(lambda count=count: sum(held(each.http) for each in fleet.replicas) == count)
        assert [held(each.http) for each in fleet.replicas] == [4, 1]


def test_conversations_keep_their_prefixes_and_spread_despite_one_system_prompt(fleet):
    chats = Chats(conversations=24, turns=4, words=5, answer_tokens=4)

    def rate(address):
        return asyncio.run(hit_rate(Endpoint("http://{}:{}/v1".format(*address), KEY, None), chats, LETTERS))

    def counts():
        return [metrics(replica.http).get(f"requests_total {CHAT} 200", 0) for replica in fleet.replicas]

    before, alone, routed = counts(), rate(fleet.direct.address), rate(fleet.address)
    shares = [(now - then) / 96 for now, then in zip(counts(), before, strict=True)]
    print(f"hit rates {alone:.3f} and {routed:.3f}; shares {shares}")
    assert alone > 0.5 and routed >= 0.9 * alone
    assert min(shares) >= 0.15


def test_gateways_find_their_gauges(fleet):
    replica = fleet.replicas[0]
    with paused(fleet), sent(replica.address, prompt="Hi" * 20, n=3, max_tokens=500):
        wait_until(lambda: held(replica.http) == 3)
        replica.runner.gate.release()
        wait_until(lambda: metrics(replica.http)["vllm:kv_cache_usage_perc tiny"] > 0)
        found = metrics(replica.http)
    assert found["vllm:num_requests_running tiny"] == found["sequences_running"] > 0
    assert found["vllm:num_requests_running tiny"] + found["vllm:num_requests_waiting tiny"] == 3
    assert found["vllm:kv_cache_usage_perc tiny"] == found["kv_pages_used"] / 8192
    sample = 'vllm:cache_config_info{block_size="4",model_name="tiny",num_gpu_blocks="8192"} 1.0'
    assert sample in replica.http.get("/metrics").text


def test_the_example_is_the_router_s_own_configuration():
    example = (Path(__file__).parents[2] / "examples/haproxy.cfg").read_text().partition("\n\n")[2]
    assert example == configuration("127.0.0.1:8000", ["a:8001", "b:8001"])
