"""The endpoints, as the official client uses them."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.engine.fakes import DEF, HI, byte_tokenizer, greedy, hashed_logits, reference_logprobs, scripted
from tests.server.serving import serving
from tvm_stack.server.parsing import MAX_BODY_BYTES

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MESSAGES = [{"role": "user", "content": "hi"}]
CHAT_TOKENS = 20  # in MESSAGES, through the template
EMOJI = list("🙂".encode())


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def server(shared):
    shared.runner.logits_of = hashed_logits
    shared.runner.batches.clear()
    return shared


def test_health_and_models(server):
    assert server.http.get("/health").status_code == 200
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [("fake", 128)]
    assert server.client.models.retrieve("org/any").id == "fake"


@pytest.mark.parametrize("prompt", ["ab", ["ab"], [97, 98], [[97, 98]]], ids=str)
def test_a_completion_takes_text_or_ids(server, prompt):
    reply = server.client.completions.create(model="any", prompt=prompt, temperature=0)
    assert reply.choices[0].text == byte_tokenizer().decode(greedy([97, 98], 16))
    assert reply.choices[0].finish_reason == "length"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (2, 16, 18)


def test_concurrent_streams_equal_whole_answers(server):
    def both(seed):
        settings = {
            "model": "fake",
            "prompt": "x",
            "seed": seed,
            "max_tokens": 30,
            "logprobs": 1,
            "echo": True,
        }
        chunks = [chunk.choices[0] for chunk in server.client.completions.create(stream=True, **settings)]
        return server.client.completions.create(**settings).choices[0], chunks

    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(both, range(16)))
    assert len({whole.text for whole, _ in results}) == 16  # the default is to sample
    for whole, chunks in results:
        assert "".join(chunk.text for chunk in chunks) == whole.text
        assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
        for name, values in whole.logprobs:
            assert [value for chunk in chunks for value in getattr(chunk.logprobs, name)] == values


@pytest.mark.parametrize(("max_tokens", "alternatives"), [(0, 0), (0, 3), (2, 1)])
def test_echo_scores_the_prompt(server, max_tokens, alternatives):
    prompt = [97, DEF, 299, *EMOJI, 98]
    (choice,) = server.client.completions.create(
        model="fake", prompt=prompt, echo=True, logprobs=alternatives, max_tokens=max_tokens, temperature=0
    ).choices
    tokens, found = prompt + greedy(prompt, max_tokens), choice.logprobs
    assert choice.text == byte_tokenizer().decode(tokens)
    assert found.tokens[:4] == ["a", "DEF", "token_id:299", "bytes:\\xf0"]
    assert found.text_offset[:8] == [0, 1, 4, 4, 4, 4, 4, 5]
    assert found.token_logprobs[0] is found.top_logprobs[0] is None
    expected = [reference_logprobs(tokens[:index])[tokens[index]] for index in range(1, len(tokens))]
    assert found.token_logprobs[1:] == pytest.approx(expected, abs=1e-5)
    for name, top in zip(found.tokens[1:], found.top_logprobs[1:], strict=True):
        assert name in top
        assert len(top) in (alternatives, alternatives + 1)


def test_ignore_eos_and_stop(server):
    server.runner.logits_of = scripted(1, [HI, DEF])
    settings = {"model": "fake", "prompt": "x", "max_tokens": 6}
    replies = [
        server.client.completions.create(**settings, **extra)
        for extra in ({}, {"extra_body": {"ignore_eos": True}}, {"stop": ["ID"]})
    ]
    found = [(r.choices[0].text, r.choices[0].finish_reason, r.usage.completion_tokens) for r in replies]
    assert found == [("HIDEF", "stop", 3), ("HIDEF", "length", 6), ("H", "stop", 2)]


def test_chat_with_logprobs(server):
    server.runner.logits_of = scripted(CHAT_TOKENS, [HI, *EMOJI])
    reply = server.client.chat.completions.create(
        model="fake", messages=MESSAGES, logprobs=True, top_logprobs=2, max_completion_tokens=5, max_tokens=1
    )
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        "HI🙂",
        "length",
    )
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode() == "HI🙂"
    assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [2] * 5
    assert reply.usage.prompt_tokens == CHAT_TOKENS


def test_chat_streams_whole_characters_then_usage(server):
    server.runner.logits_of = scripted(CHAT_TOKENS, [HI, *EMOJI])
    parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    *chunks, last = server.client.chat.completions.create(
        model="fake", messages=parts, stream=True, stream_options={"include_usage": True}
    )
    found = [
        (c.choices[0].delta.role, c.choices[0].delta.content, c.choices[0].finish_reason) for c in chunks
    ]
    assert found == [("assistant", "HI", None), (None, "🙂", None), (None, "", "stop")]
    assert (last.choices, last.usage.completion_tokens) == ([], 6)
    with server.client.chat.completions.stream(model="fake", messages=MESSAGES, logprobs=True) as stream:
        (choice,) = stream.get_final_completion().choices
    assert (choice.message.content, len(choice.logprobs.content)) == ("HI🙂", 6)


def test_nulls_unknown_fields_and_neutral_values_are_accepted(server):
    body = {"prompt": "x", "stream": True, "stop": None, "max_tokens": None, "user": "u", "novel": {"a": [1]}}
    neutral = {"n": 1, "presence_penalty": 0.0, "logit_bias": {}, "tools": [], "suffix": None}
    response = server.http.post("/v1/completions", json=body | neutral)
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.text.endswith("\n\ndata: [DONE]\n\n")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": 5}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": [300]}, "prompt"),
        ({"prompt": [10**30]}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [True]}, "prompt"),
        ({"prompt": [[{"role": "user"}]]}, "prompt"),
        ({"prompt": ["a", 5]}, "prompt[1]"),
        ({"prompt": [[1], []]}, "prompt[1]"),
        ({"prompt": ["a"] * 257}, "prompt"),
        ({"prompt": ["a"] * 3, "n": 100}, "prompt"),
        ({"prompt": "\ud800"}, "prompt"),
        ({"prompt": [1] * 129}, "prompt"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"seed": 2**70}, "seed"),
        ({"logprobs": 21}, "logprobs"),
        ({"stop": [1]}, "stop[0]"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"stream_options": {"include_usage": 3}}, "stream_options.include_usage"),
        ({"n": 0}, "n"),
        ({"n": 129}, "n"),
        ({"best_of": 2}, "best_of"),
        ({"suffix": "x"}, "suffix"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"frequency_penalty": 3}, "frequency_penalty"),
        ({"min_p": 2}, "min_p"),
        ({"min_tokens": 17}, "min_tokens"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logit_bias": {"300": 1}}, "logit_bias"),
        ({"logit_bias": {"1": "up"}}, "logit_bias"),
        ({"response_format": "json"}, "response_format"),
        ({"extra": json.loads("[" * 70 + "]" * 70)}, "extra"),
        ({"\ud800": 1}, None),
        ({"messages": []}, "messages"),
        ({"messages": ["hi"]}, "messages[0]"),
        ({"messages": [{"content": "hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "user", "content": "x" * 200}]}, "messages"),
        ({"messages": MESSAGES, "top_logprobs": 2}, "top_logprobs"),
        ({"messages": MESSAGES, "max_completion_tokens": -1}, "max_completion_tokens"),
        ({"messages": MESSAGES, "echo": True}, "echo"),
        ({"messages": MESSAGES, "tools": {}}, "tools"),
        ({"messages": MESSAGES, "chat_template_kwargs": []}, "chat_template_kwargs"),
    ],
)
def test_a_bad_field_is_named_before_any_stream(server, fields, param):
    path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    response = server.http.post(path, content=json.dumps({"prompt": "x", "stream": True} | fields))
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert server.runner.batches == []


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": ', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b"[]", "JSON object"),
        (b"[" * 100_000, "nests deeper"),
        (b" " * (MAX_BODY_BYTES + 1), "over the limit"),
        ([b" " * 2**20] * 17, "over the limit"),  # chunked, with no length
    ],
    ids=range(7),
)
def test_a_bad_body_is_refused(server, body, message):
    response = server.http.post("/v1/completions", content=body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_a_wrong_route_answers_in_the_same_shape(server):
    assert server.http.get("/v1/nothing").json()["error"]["message"] == "Not Found: GET /v1/nothing"
    assert server.http.get("/v1/completions").status_code == 405


def test_a_chosen_model_name_is_required(tmp_path):
    with serving(tmp_path, served_model_name="mine") as server:
        assert server.client.completions.create(model="mine", prompt="x").model == "mine"
        with pytest.raises(openai.NotFoundError, match="Use 'mine'"):
            server.client.completions.create(model="other", prompt="x")


def test_choices_are_seeded_apart_and_count_their_prompt_once(server):
    settings = {"model": "fake", "seed": 7, "max_tokens": 8, "logprobs": 0, "echo": True}
    prompts = ["the first prompt", "another"]
    reply = server.client.completions.create(prompt=prompts, n=3, **settings)
    assert [choice.index for choice in reply.choices] == list(range(6))
    assert len({choice.text for choice in reply.choices}) == 6
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (23, 48)
    assert reply.usage.prompt_tokens_details.cached_tokens == 0
    for index, prompt in enumerate(prompts):
        (alone,) = server.client.completions.create(prompt=prompt, **settings).choices
        assert (alone.text, alone.logprobs) == (
            reply.choices[3 * index].text,
            reply.choices[3 * index].logprobs,
        )

    options = {"include_usage": True}
    *chunks, last = server.client.completions.create(
        prompt=prompts, n=3, stream=True, stream_options=options, **settings
    )
    for choice in reply.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in own) == choice.text
        assert [piece.finish_reason for piece in own if piece.finish_reason] == ["length"]
    assert (last.choices, last.usage) == ([], reply.usage)


def test_choices_share_their_prompt_and_later_requests_find_it(server):
    settings = {"model": "fake", "prompt": [list(range(100, 141))], "max_tokens": 1, "n": 4}
    first = server.client.completions.create(**settings)
    assert sum(len(batch.tokens) for batch in server.runner.batches) == 41 + 3
    second = server.client.completions.create(**settings)
    assert [r.usage.prompt_tokens_details.cached_tokens for r in (first, second)] == [0, 40]


def test_chat_choices_stream_to_the_whole_answers(server):
    settings = {"model": "fake", "messages": MESSAGES, "n": 3, "seed": 1, "max_tokens": 9}
    whole = [choice.message.content for choice in server.client.chat.completions.create(**settings).choices]
    chunks = [chunk.choices[0] for chunk in server.client.chat.completions.create(stream=True, **settings)]
    assert ["".join(c.delta.content for c in chunks if c.index == i) for i in range(3)] == whole
    assert sorted(c.index for c in chunks if c.delta.role) == [0, 1, 2]
    assert len(set(whole)) == 3


def test_continuous_usage_is_on_every_chunk(server):
    server.runner.logits_of = scripted(1, [HI, DEF])
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.client.completions.create(model="fake", prompt="x", stream=True, stream_options=options)
    assert [(len(c.choices), c.usage.completion_tokens) for c in chunks] == [(1, 1), (1, 2), (1, 3), (0, 3)]


@pytest.mark.parametrize(
    "options",
    [
        {"min_p": 0.9},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"repetition_penalty": 0.1},
        {"logit_bias": {97: 100}},
    ],
    ids=str,
)
def test_sampling_fields_reach_the_engine(server, options):
    shared = {"max_tokens": 40, "seed": 3, "temperature": 1}
    (choice,) = server.client.completions.create(
        model="fake", prompt="x", extra_body=options, **shared
    ).choices
    assert (
        choice.text == server.model.generate("x", **shared, **options) != server.model.generate("x", **shared)
    )


def test_min_tokens_holds_off_the_end(server):
    server.runner.logits_of = scripted(1, [])
    reply = server.client.completions.create(model="fake", prompt="x", extra_body={"min_tokens": 3})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (4, "stop")


def test_tokenize_and_detokenize_in_both_shapes(server):
    def post(path, **body):
        return server.http.post(path, json=body).json()

    expected = {"tokens": [72, *EMOJI], "count": 5, "max_model_len": 128}
    assert post("/tokenize", prompt="H🙂") == post("/tokenize", content="H🙂") == expected
    assert post("/tokenize", content="")["count"] == 0
    assert post("/tokenize", content="a🙂", with_pieces=True)["tokens"][:2] == [
        {"id": 97, "piece": "a"},
        {"id": 240, "piece": [240]},
    ]
    assert post("/tokenize", messages=MESSAGES)["count"] == CHAT_TOKENS
    assert post("/tokenize", messages=MESSAGES, add_generation_prompt=False)["count"] == CHAT_TOKENS - 11
    assert post("/detokenize", tokens=[HI, *EMOJI]) == {"prompt": "HI🙂", "content": "HI🙂"}


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "content": "a"}, "content"),
        ("/tokenize", {"prompt": [1]}, "prompt"),
        ("/tokenize", {"content": "a", "parse_special": False}, "parse_special"),
        ("/tokenize", {"messages": MESSAGES, "add_special_tokens": True}, "add_special_tokens"),
        ("/detokenize", {}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [10**30]}, "tokens"),
        ("/detokenize", {"tokens": ["a"]}, "tokens[0]"),
    ],
)
def test_the_tokenizer_endpoints_name_a_bad_field(server, path, body, param):
    response = server.http.post(path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_the_choices_of_a_prompt_score_it_once(server, max_tokens):
    prompts = [list(range(first + max_tokens, first + 40)) for first in (50, 60)]
    settings = {"model": "fake", "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    choices = server.client.completions.create(prompt=prompts, n=3, **settings).choices
    assert sum(len(batch.tokens) for batch in server.runner.batches) < 3 * 40
    for index, prompt in enumerate(prompts):
        (alone,) = server.client.completions.create(prompt=prompt, **settings).choices
        assert [choice.logprobs for choice in choices[3 * index : 3 * index + 3]] == [alone.logprobs] * 3
