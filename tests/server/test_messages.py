"""/v1/messages, through Anthropic's client and against its types."""

from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent

from tests.server.chats import CALLS, MESSAGES, SCHEMA, TOOLS, break_after, chat_prompt, script
from tests.server.serving import anthropic_client, events_of

PATH = "/v1/messages"
FUNCTIONS = [{"name": "weather", "input_schema": SCHEMA}]
THOUGHT = "<think>\nTwo cities.\n</think>\n\n"
REQUEST = {"model": "m", "messages": MESSAGES, "max_tokens": 300}
OFF = {"type": "disabled"}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)

both_ways = pytest.mark.parametrize("stream", [False, True])


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Zürich"]


@pytest.fixture(scope="module")
def client(shared_chat):
    with anthropic_client(shared_chat.http.base_url) as client:
        yield client


def ask(client, stream, **fields):
    """The message, whole or as the client puts it together."""
    fields = REQUEST | {"extra_body": {"seed": 0}} | fields
    if not stream:
        return Message.model_validate(client.messages.create(**fields).to_dict(), strict=True)
    with client.messages.stream(**fields) as events:
        return events.get_final_message()


@both_ways
def test_thinking_text_and_calls_go_out_and_come_back_as_in_a_chat(server, client, stream):
    prompts = script(server, text := f"{THOUGHT}Looking.\n{CALLS}")
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1a2b;"},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ]
    message = ask(client, stream, tools=FUNCTIONS, system=system)
    assert prompts == [
        chat_prompt(server, messages=[{"role": "system", "content": "Be brief."}, *MESSAGES], tools=TOOLS)
    ]
    thought, answer, *calls = message.content
    assert (message.stop_reason, thought.thinking, answer.text) == ("tool_use", "Two cities.", "Looking.")
    assert [(call.name, call.input["city"]) for call in calls] == [("weather", "Oslo"), ("weather", "Zürich")]
    usage = message.usage
    assert (usage.output_tokens, usage.output_tokens_details.thinking_tokens) == (len(text.encode()) + 1, 11)

    prompts = script(server, "Cold.")
    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": [{"type": "text", "text": "-3"}]},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "No data", "is_error": True},
        {"type": "text", "text": "Well?"},
    ]
    messages = [*MESSAGES, message.to_param(), {"role": "user", "content": results}]
    message = ask(client, stream, tools=FUNCTIONS, messages=messages)
    turn = {"role": "assistant", "content": "Looking.", "reasoning_content": "Two cities."}
    turn["tool_calls"] = [{"function": {"name": call.name, "arguments": call.input}} for call in calls]
    replies = [
        {"role": "tool", "tool_call_id": call.id, "content": content}
        for call, content in zip(calls, ("-3", "Error: No data"), strict=True)
    ]
    chat = [*MESSAGES, turn, *replies, {"role": "user", "content": "Well?"}]
    assert prompts == [chat_prompt(server, messages=chat, tools=TOOLS)]
    assert (message.stop_reason, [block.text for block in message.content]) == ("end_turn", ["Cold."])
    count = client.messages.count_tokens(model="m", messages=messages, tools=FUNCTIONS).input_tokens
    assert 0 < message.usage.cache_read_input_tokens == count - message.usage.input_tokens


@pytest.mark.parametrize("eager", [False, True])
def test_events_have_the_clients_types_and_order(server, eager):
    script(server, f"{THOUGHT}Looking.\n{CALLS}")
    tools = [FUNCTIONS[0] | {"eager_input_streaming": eager}]
    events = events_of(server.http.post(PATH, json=REQUEST | {"tools": tools, "stream": True}))
    events = [EVENT.validate_python(event, strict=True) for event in events if event["type"] != "ping"]
    assert [
        (event.type, getattr(event, "index", None)) for event in events if event.type != "content_block_delta"
    ] == [
        ("message_start", None),
        *((f"content_block_{edge}", index) for index in range(4) for edge in ("start", "stop")),
        ("message_delta", None),
        ("message_stop", None),
    ]
    parts = [
        event.delta.partial_json
        for event in events
        if event.type == "content_block_delta" and event.index == 2
    ]
    assert Place.model_validate_json("".join(parts)).city == "Oslo" and (len(parts) > 1) == eager


@both_ways
def test_input_that_is_not_an_object_never_passes_for_one(server, client, stream):
    script(server, CALLS)
    message = ask(client, stream, tools=FUNCTIONS, max_tokens=57)
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {"INVALID_JSON": '{"city": "Os'})


@both_ways
def test_each_ending_has_its_reason(server, client, stream):
    script(server, "One; two.")
    message = ask(client, stream, stop_sequences=[".", ";"])
    assert (message.stop_reason, message.stop_sequence, message.content[0].text) == (
        "stop_sequence",
        ";",
        "One",
    )
    script(server, "x" * 50)
    message = ask(client, stream, messages=[{"role": "user", "content": "y" * 1000}])
    assert message.stop_reason == "model_context_window_exceeded"


def test_thinking_ends_at_its_budget(server, client):
    script(server, "<think>One, two, and on.Done.")  # "</think>" takes the place of " and on."
    thought, answer = ask(client, True, thinking={"type": "enabled", "budget_tokens": 16}).content
    assert (thought.thinking, answer.text) == ("One, two,", "Done.")


def test_a_last_turn_of_the_assistants_is_continued(server, client):
    prompts = script(server, " no.")
    message = ask(client, False, messages=[*MESSAGES, {"role": "assistant", "content": "Well,"}])
    assert prompts[0].endswith("assistant:Well,") and message.content[0].text == " no."


@both_ways
def test_omitted_thinking_comes_back_in_its_signature(server, client, stream):
    script(server, f"{THOUGHT}Yes.")
    message = ask(client, stream, thinking={"type": "adaptive", "display": "omitted"})
    prompts = script(server, "")
    ask(client, stream, messages=[*MESSAGES, message.to_param(), *MESSAGES])
    assert message.content[0].thinking == "" and "<think>Two cities.</think>Yes." in prompts[0]


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "weather"}]
)
def test_a_random_model_makes_the_call_that_is_asked_for(server, client, choice):
    (call,) = ask(client, True, tools=FUNCTIONS, tool_choice=choice, thinking=OFF).content
    assert Place.model_validate(call.input) and call.name == "weather"


def test_a_random_model_writes_the_format_that_is_asked_for(server, client):
    assert isinstance(
        client.messages.parse(**REQUEST, output_format=Place, thinking=OFF).parsed_output, Place
    )
    assert isinstance(ask(client, True, output_format=Place, thinking=OFF).parsed_output, Place)


def test_a_failure_ends_the_stream_with_an_error(server, client):
    script(server, "Hello.")
    break_after(server, 3)
    with pytest.raises(anthropic.APIStatusError, match="NaN") as caught:
        ask(client, True)
    assert ErrorResponse.model_validate(caught.value.body).error.type == "api_error"


def test_the_model_is_listed(client):
    (model,) = client.models.list()
    assert ModelInfo.model_validate(model.to_dict()).max_input_tokens == 1024


def saying(*blocks, role="user"):
    return {"messages": [{"role": role, "content": blocks}]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            "tools[0] has the type 'web_search",
        ),
        ({"tools": [{"name": "a", "input_schema": {"type": "array"}}]}, "tools[0].input_schema.type must"),
        ({"tool_choice": {"type": "tool"}}, "no name"),
        ({"mcp_servers": [{"url": "x"}]}, "mcp_servers"),
        ({"container": "c"}, "container"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        ({"output_config": {"effort": "some"}}, "output_config.effort must"),
        ({"output_config": {"task_budget": {"total": 1}}}, "output_config.task_budget"),
        ({"thinking": {"type": "on"}}, "thinking.type"),
        ({"stop": ["a"]}, "stop is"),
        (saying({"type": "document"}), "messages[0].content[0] has the type 'document'"),
        (saying({"type": {}}), "messages[0].content[0] has the type"),
        (saying({"type": "redacted_thinking"}, role="assistant"), "redacted_thinking"),
        (saying({"type": "tool_result", "tool_use_id": "t"}), "content[0].tool_use_id is 't'"),
        ({"messages": []}, "at least one"),
    ],
)
@pytest.mark.parametrize("path", [PATH, f"{PATH}/count_tokens"])
def test_what_cannot_be_followed_is_refused_by_name_in_anthropics_shape(server, path, fields, words):
    answer = server.http.post(path, json=REQUEST | {"stream": True} | fields)
    error = ErrorResponse.model_validate_json(answer.content).error
    assert (answer.status_code, error.type) == (400, "invalid_request_error") and words in error.message


def test_a_prompt_past_the_context_is_counted_but_not_run(client):
    messages = [{"role": "user", "content": "x" * 2000}]
    assert client.messages.count_tokens(model="m", messages=messages).input_tokens > 2000
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask(client, False, messages=messages)
