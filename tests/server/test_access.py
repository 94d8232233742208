"""Who gets in without a key, and what one user can learn of another."""

import pytest
from anthropic.types.beta import message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import input_token_count_params, response_create_params

from tests.server.serving import serving
from tvm_stack.server.anthropic.protocol import MessagesBody
from tvm_stack.server.openai.protocol import ChatBody, CompletionBody
from tvm_stack.server.openai.responses.protocol import ResponsesBody

BODY = {"prompt": "a secret of some length", "max_tokens": 1}


def post(server, headers=None, **fields):
    return server.http.post("/v1/completions", json=BODY | fields, headers=headers)


def test_without_a_key_foreign_pages_and_hosts_are_refused(tmp_path):
    settings = {"allowed_hosts": ("LLM.example:8443",), "cors_origins": ("http://app.example",)}
    with serving(tmp_path, **settings) as server:
        own = "{}:{}".format(*server.address)
        for headers in (
            {},
            {"origin": f"http://{own}"},
            {"host": "localhost:9", "origin": "http://localhost:9"},
            {"host": "[::1]:8000"},
            {"host": "llm.example", "origin": "https://llm.example"},
            {"origin": "https://llm.example"},
            {"origin": "http://app.example"},
        ):
            assert post(server, headers).status_code == 200, headers
        for name, remedy, values in (
            ("origin", "--cors-origin", ("http://evil.example", "null", "http://127.0.0.1:1", "http://[")),
            ("host", "--allowed-host", ("evil.example", "localhost.evil.example", "127.0.0.1.evil.example")),
        ):
            for value in values:
                refusal = post(server, {name: value, "content-type": "text/plain"})
                assert (refusal.status_code, remedy in refusal.text) == (403, True), value
        rebound = {"host": "evil.example", "origin": "http://evil.example"}
        statuses = [
            server.http.get(path, headers=rebound).status_code for path in ("/metrics", "/", "/health")
        ]
        assert statuses == [403, 403, 200]
        assert len(server.runner.batches) == 7


def test_any_host_is_not_any_origin_and_a_key_replaces_both_checks(tmp_path):
    foreign = {"host": "proxy.example", "origin": "http://evil.example"}
    with serving(tmp_path, allowed_hosts=("*",)) as server:
        assert [post(server, h).status_code for h in ({"host": "proxy.example"}, foreign)] == [200, 403]
    with serving(tmp_path, api_key="k") as server:
        statuses = [post(server, foreign | key).status_code for key in ({}, {"authorization": "Bearer k"})]
        assert statuses == [401, 200]


@pytest.mark.parametrize("share", [False, True])
def test_prefixes_are_kept_apart_by_whose_they_are(tmp_path, share):
    with serving(tmp_path, share_prefixes=share) as server:

        def hit(**owner):
            return post(server, **owner).json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

        assert [hit(), hit(user="")] == [False, True]
        for owner in ({"user": "a"}, {"user": "b"}, {"safety_identifier": "a"}, {"user": {"id": 1}}):
            assert [hit(**owner), hit(**owner)] == [share, True]
        assert [hit(cache_salt="a"), hit(cache_salt="a"), hit(cache_salt="b")] == [False, True, False]
        assert hit(cache_salt="a", user="a") == share


@pytest.mark.parametrize("share", [False, True])
def test_the_other_apis_keep_prefixes_apart_too(tmp_path, share):
    messages = [{"role": "user", "content": BODY["prompt"]}]
    with serving(tmp_path, share_prefixes=share) as server:

        def response(**owner):
            answer = server.http.post(
                "/v1/responses", json={"input": messages, "max_output_tokens": 1} | owner
            )
            return answer.json()["usage"]["input_tokens_details"]["cached_tokens"] > 0

        def message(**owner):
            answer = server.http.post("/v1/messages", json={"messages": messages, "max_tokens": 1} | owner)
            return answer.json()["usage"]["cache_read_input_tokens"] > 0

        assert [response(), message(), response(user="a"), response(user="a")] == [False, True, share, True]
        assert [message(metadata={"user_id": name}) for name in "bcb"] == [share, share, True]
        assert [message(cache_salt="s"), response(cache_salt="s"), response(cache_salt="t")] == [
            False,
            True,
            False,
        ]


def test_every_field_of_the_official_clients_is_followed_idle_or_refused():
    headers = {"betas", "user_profile_id", "workspace_id"}
    for body, fields in (
        (ChatBody, chat_create_params.CompletionCreateParamsStreaming),
        (CompletionBody, completion_create_params.CompletionCreateParamsStreaming),
        (ResponsesBody, response_create_params.ResponseCreateParamsStreaming),
        (ResponsesBody, input_token_count_params.InputTokenCountParams),
        (MessagesBody, message_create_params.MessageCreateParamsStreaming),
    ):
        assert set(fields.__annotations__) - headers <= {
            *body.__struct_encode_fields__,
            *body.neutral,
            *body.idle,
        }


def test_a_misspelt_setting_is_refused_and_a_clients_own_field_is_not(tmp_path):
    with serving(tmp_path) as server:
        for typed, meant in {"temprature": "temperature", "maxTokens": "max_tokens", "topP": "top_p"}.items():
            assert f"Did you mean {meant}?" in post(server, **{typed: 1}).json()["error"]["message"]
        own = ("user_id", "chat_id", "session_id", "id", "mode", "options", "stream_response", "keep_alive")
        assert [name for name in own if post(server, **{name: 1}).status_code != 200] == []
