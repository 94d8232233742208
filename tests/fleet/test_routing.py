"""The real router in front of two servers whose answers depend on every token of the prompt."""

import argparse
import asyncio
import json
import re
import shlex
import socket
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from vllm_router.router_args import RouterArgs

from benchmarks.load_test import Endpoint
from benchmarks.replicas import Chats, hit_rate
from tests.engine.fakes import PATIENCE, FakeRunner, pages_in_use, wait_until
from tests.server.serving import held, metrics, serving
from tvm_stack.fleet.router import Router, routing
from tvm_stack.server.listen import bind, url_of
from tvm_stack.server.settings import ServerSettings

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


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """`direct` is a third server, which no router knows."""
    settings = {"api_key": KEY, "served_model_name": "tiny"}
    with ExitStack() as stack:
        direct, *replicas = (
            stack.enter_context(server(tmp_path_factory.mktemp("replica"), behind_router=routed, **settings))
            for routed in (False, True, True)
        )
        public, other = (stack.enter_context(bind("127.0.0.1", 0)) for _ in range(2))
        urls = ["http://{}:{}".format(*replica.address) for replica in replicas]
        router = Router(public, other, urls, ServerSettings(cors_origins=("http://app.test",), **settings))
        stack.callback(router.child.kill)
        wait_until(lambda: router.replicas() == set(urls))
        http = stack.enter_context(httpx.Client(base_url=url_of(public), trust_env=False, timeout=PATIENCE))
        http.headers["authorization"] = f"Bearer {KEY}"
        yield SimpleNamespace(http=http, direct=direct, replicas=replicas, address=public.getsockname())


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


SHARED = [
    {"seed": 2**62 + 1},
    {"temperature": 0.3},
    {"top_k": 2},
    {"top_p": 0.3},
    {"min_p": 0.6},
    {"presence_penalty": -2, "temperature": 0.5, "max_tokens": 40},
    {"frequency_penalty": -2, "temperature": 0.5, "max_tokens": 40},
    {"repetition_penalty": 0.2},
    {"logit_bias": {"65": 100}},
    {"logit_bias": {"259": 100}, "min_tokens": 3},
    {"logit_bias": {"259": 100}, "ignore_eos": True},
    {"logit_bias": {"65": 100}, "stop": ["AAA"]},
    {"n": 2},
    {"max_tokens": 3},
    {"response_format": {"type": "json_object"}},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}},
]
OF_TEXT = [
    {"prompt": [72, 106]},
    {"prompt": [[72], [105, 33]]},
    {"prompt": ["a", "b"]},
    {"echo": True},
    {"logprobs": 2},
    {"echo": True, "logprobs": 0, "max_tokens": 0},
    {"stream": True, "stream_options": {"include_usage": True}},
]
OF_CHAT = [
    {"max_completion_tokens": 2},
    {"logprobs": True, "top_logprobs": 2},
    {"chat_template_kwargs": {"mood": "calm"}},
    {"add_generation_prompt": False},
    {"tools": TOOLS, **LETTERS},
    {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200},
    {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}, "max_tokens": 200},
    {"messages": [{"role": "developer", "content": "Be brief"}, HELLO | {"name": "Ann"}]},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}] * 2}]},
    {"messages": [HELLO, {"role": "assistant", "content": "Hi", "reasoning_content": "Hm"}, HELLO]},
    {"messages": [HELLO, {"role": "assistant", "content": None, "tool_calls": [CALL]}, RESULT]},
]


@pytest.mark.parametrize(
    ("path", "start", "cases"), [(TEXT, {"prompt": "Hi"}, OF_TEXT), (CHAT, {"messages": [HELLO]}, OF_CHAT)]
)
def test_each_field_changes_the_answer_as_it_does_without_a_router(fleet, path, start, cases):
    """No request names a model. One that leaves out the temperature shows that none is filled in."""
    start = start | {"seed": 1, "max_tokens": 8}
    plain = answer(fleet.direct.http, path, start)
    assert answer(fleet.http, path, start) == plain
    for fields in [*SHARED, *cases]:
        routed = answer(fleet.http, path, start | fields)
        assert plain != answer(fleet.direct.http, path, start | fields) == routed, fields


def test_a_strict_function_stays_strict(fleet):
    """The router drops the word, and only a grammar refuses a schema that it cannot hold an answer to."""
    listed = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": listed, "strict": True}}]
    body = {"messages": [HELLO], "tools": tools, "max_tokens": 1}
    refusal = fleet.direct.http.post(CHAT, json=body)
    assert refusal.status_code == 400
    assert fleet.http.post(CHAT, json=body).json() == refusal.json()


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "user", "content": {"type": "text", "text": "Hi"}}],
        [HELLO, {"role": "assistant", "content": "Let me see", "tool_calls": [CALL | {"id": None}]}, RESULT],
        [HELLO, {"role": "assistant", "tool_calls": [CALL | {"function": {"name": "f", "arguments": {}}}]}],
    ],
)
def test_a_chat_that_the_router_has_emptied_is_refused(fleet, messages):
    response = fleet.http.post(CHAT, json={"messages": messages, "max_tokens": 1})
    assert response.status_code == 400
    assert "router" in response.json()["error"]["message"]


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


def test_the_key_guards_every_route_and_only_the_given_origin_may_call(fleet):
    routes = ["GET /list_workers", "GET /v1/models", "GET /metrics", "POST /tokenize", f"POST {TEXT}"]
    url = "http://{}:{}".format(*fleet.direct.address)
    routes += [f"POST /add_worker?url={url}", f"POST /remove_worker?url={url}", "POST /workers"]
    for route in routes:
        for key in ("", "Bearer wrong"):
            body, headers = {"prompt": "Hi", "url": url}, {"authorization": key, "connection": "close"}
            assert fleet.http.request(*route.split(), json=body, headers=headers).status_code == 401, route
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


def test_refusals_reach_the_client_and_open_no_circuit(fleet):
    for fields, status in [({"top_p": 1.5}, 400), ({"suffix": "a"}, 400), ({"model": "other"}, 404)] * 3:
        response = fleet.http.post(TEXT, json={"prompt": "Hi", **fields})
        assert (response.status_code, response.json()["error"]["param"]) == (status, *fields)
    with paused(fleet), ExitStack() as stack:
        for replica in fleet.replicas:
            stack.enter_context(sent(replica.address, prompt="Hi", n=64))
            wait_until(lambda replica=replica: held(replica.http) == 64)
        for stream in (False, True):
            busy = fleet.http.post(TEXT, json={"prompt": "Hi", "stream": stream})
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
    assert min(shares) >= 0.15  # common openings draw conversations, so it is seldom a half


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


def test_the_manual_gives_the_router_the_same_settings():
    page = (Path(__file__).parents[2] / "docs/replicas.md").read_text().replace("\\\n", " ")
    RouterArgs.add_cli_args(parser := argparse.ArgumentParser())
    given = vars(parser.parse_args(shlex.split(re.search(r"^vllm-router (.*)", page, re.MULTILINE)[1])))
    assert routing(len(given["worker_urls"])).items() <= given.items()
