"""Tools, reasoning and structured output, through the official client."""

import json
import re

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.engine.fakes import scripted
from tests.server.chats import CALLS, MESSAGES, SCHEMA, TOOLS, chat_prompt, script

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def ask(server, stream, **fields):
    """The first choice, whole or as the client puts it together from chunks."""
    fields = {"model": "fake", "messages": MESSAGES, "seed": 0} | fields
    if not stream:
        return server.client.chat.completions.create(**fields).choices[0]
    state = ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(stream=True, **fields):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


@pytest.mark.parametrize("stream", [False, True])
def test_calls_go_out_and_their_results_come_back(server, stream):
    script(server, f"<think>\nTwo cities.\n</think>\n\n{CALLS}")
    choice = ask(server, stream, tools=TOOLS)
    message = choice.message
    assert (choice.finish_reason, message.role, message.content) == ("tool_calls", "assistant", None)
    assert message.reasoning_content == message.reasoning == "Two cities."
    assert [(c.type, c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls] == [
        ("function", "weather", {"city": "Oslo"}),
        ("function", "weather", {"city": "Zürich"}),
    ]
    assert len({call.id for call in message.tool_calls}) == 2

    prompts = script(server, "Cold.")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "-3"} for call in message.tool_calls]
    choice = ask(server, stream, tools=TOOLS, messages=[*MESSAGES, message.to_dict(), *results])
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == (
        "stop",
        "Cold.",
        None,
    )
    for part in (
        "<think>Two cities.</think>",
        '"arguments": {"city": "Oslo"}',
        f"{results[1]['tool_call_id']}:-3",
    ):
        assert part in prompts[0]


def test_arguments_stream_in_fragments_and_logprobs_cover_the_markup(server):
    script(server, CALLS)
    chunks = server.client.chat.completions.create(
        model="fake", messages=MESSAGES, tools=TOOLS, logprobs=True, stream=True
    )
    choices = [chunk.choices[0] for chunk in chunks]
    first, *rest = [call for c in choices for call in c.delta.tool_calls or [] if call.index == 1]
    assert (first.id[:5], first.function.name) == ("call_", "weather")
    assert len(rest) > 5 and not any(call.id or call.function.name for call in rest)
    assert sum(len(choice.logprobs.content) for choice in choices) == len(CALLS.encode()) + 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_cut_off_ends_with_length(server, stream):
    script(server, CALLS)
    choice = ask(server, stream, tools=TOOLS, max_tokens=50)
    assert (choice.finish_reason, choice.message.tool_calls[0].function.name) == ("length", "weather")


def test_template_variables_reach_the_template(server):
    prompts = script(server, "Yes.")
    choice = ask(server, False, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert prompts[0].endswith("</think>\n\n")
    assert choice.message.to_dict() == {"role": "assistant", "content": "Yes."}


def test_a_required_call_is_made_by_a_random_model(server):
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    choice = ask(server, True, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, extra_body=off)
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Zürich")


def test_every_choice_of_either_endpoint_fits_the_schema(server):
    shape = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    extra = {"response_format": shape}
    settings = {"model": "fake", "n": 3, "seed": 0, "max_tokens": 200}
    texts = [
        c.text for c in server.client.completions.create(prompt="x", extra_body=extra, **settings).choices
    ]
    extra["chat_template_kwargs"] = {"enable_thinking": False}
    chat = server.client.chat.completions.create(messages=MESSAGES, extra_body=extra, **settings)
    texts += [choice.message.content for choice in chat.choices]
    assert [json.loads(text)["city"] in ("Oslo", "Zürich") for text in texts] == [True] * 6


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "function"}]},
        {"tool_choice": "required"},
        {"response_format": {"type": "yaml"}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "x"}}}},
        {"chat_template_kwargs": {"messages": []}},
    ],
    ids=range(5),
)
def test_bad_tools_and_schemas_are_named_before_any_stream(server, fields):
    response = server.http.post("/v1/chat/completions", json={"messages": MESSAGES, "stream": True} | fields)
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith(next(iter(fields)))


def post(server, **fields):
    path = "/v1/completions" if "prompt" in fields else "/v1/chat/completions"
    return server.http.post(path, json={"seed": 0} | fields).json()


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_regex": "[a-c]{3}"}, "[a-c]{3}"),
        ({"guided_grammar": 'start: "a" "b"?'}, "ab?"),
        ({"grammar": 'root ::= "x" [0-9]'}, "x[0-9]"),
        ({"guided_json": {"const": 12}}, " ?12"),
        ({"json_schema": {"const": 12}}, " ?12"),
    ],
)
def test_each_spelling_of_a_constraint_holds_on_both_endpoints(server, fields, pattern):
    chat = post(server, messages=MESSAGES, reasoning_effort="none", **fields)["choices"][0]["message"]
    assert re.fullmatch(pattern, chat["content"])
    assert re.fullmatch(pattern, post(server, prompt="x", **fields)["choices"][0]["text"])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_choice": ["a"], "grammar": "root ::= [a]"}, "grammar"),
        ({"grammar": "root ::= [a]", "response_format": {"type": "json_object"}}, "grammar"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"stop_token_ids": [10**6]}, "stop_token_ids"),
        ({"prompt": "x", "reasoning_effort": "low"}, "reasoning_effort"),
        ({"prompt": "x", "suffix": "y", "echo": True}, "suffix"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools"),
    ],
)
def test_a_refusal_names_the_field_as_it_was_sent(server, fields, param):
    error = post(server, **{"messages": MESSAGES} | fields)["error"]
    assert error["param"] == param and param in error["message"]


def test_the_fields_that_shape_the_prompt_reach_it_and_its_count(server):
    begun = [*MESSAGES, {"role": "assistant", "content": "Well,"}]
    for fields, ending in (
        ({"messages": begun, "continue_final_message": True}, "assistant:Well,"),
        ({"messages": MESSAGES, "reasoning_effort": "none"}, "</think>\n\n"),
    ):
        prompts = script(server, " no.")
        usage = post(server, **fields)["usage"]
        assert prompts == [chat_prompt(server, **fields)] and prompts[0].endswith(ending)
        assert server.http.post("/tokenize", json=fields).json()["count"] == usage["prompt_tokens"]
    assert chat_prompt(server, messages=MESSAGES, truncate_prompt_tokens=4, verbosity="low") == "ant:"
    script(server, "!")
    assert post(server, prompt="abcdef", truncate_prompt_tokens=2, echo=True)["choices"][0]["text"] == "ef!"


def test_stop_tokens_end_an_answer_and_special_tokens_can_be_shown(server):
    script(server, "ab;cd")
    assert post(server, prompt="x", stop_token_ids=[ord(";")])["choices"][0]["text"] == "ab"
    start = server.model.tokenize("<start>")
    server.runner.logits_of = scripted(1, start)
    texts = [
        post(server, prompt="x", skip_special_tokens=skip)["choices"][0]["text"] for skip in (True, False)
    ]
    assert texts == ["", "<start>"]


def test_an_overflow_has_openais_code(server):
    for fields in ({"messages": [{"role": "user", "content": "x" * 2000}]}, {"prompt": ["a", "x" * 2000]}):
        assert post(server, **fields)["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_are_called_though_the_prompt_has_all(server, mode):
    other = {"type": "function", "function": {"name": "time"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [other]}}
    prompts = script(server, CALLS)
    message = ask(server, False, tools=[*TOOLS, other], tool_choice=choice, max_tokens=45).message
    assert [call.function.name for call in message.tool_calls] == ["time"] and "weather" in prompts[0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_set_has_no_repeats_wherever_a_schema_holds(server, stream):
    tags = {"type": "array", "uniqueItems": True, "items": {"type": "string"}, "minItems": 2}
    schema = {"type": "object", "properties": {"tags": tags}}
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    written, wanted = '{"tags": ["é", "é", "b"]}', '{"tags": ["é", "b"]}'
    script(server, f"<think>[1, 1]</think>{written}")
    message = ask(server, stream, response_format=shape).message
    assert (message.reasoning, message.content) == ("[1, 1]", wanted)
    script(server, written)
    assert post(server, prompt="x", response_format=shape, max_tokens=99)["choices"][0]["text"] == wanted
    script(server, f'<tool_call>\n{{"name": "f", "arguments": {written}}}\n</tool_call>')
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    (call,) = ask(server, stream, tools=tools, tool_choice="required").message.tool_calls
    assert call.function.arguments == wanted
    script(server, '{"tags": ["a", "a"]}')
    with pytest.raises(openai.APIError, match="leaves 1 where minItems is 2") as caught:
        ask(server, stream, response_format=shape)
    assert caught.value.type == "invalid_request_error"
