"""/v1/responses, through the official client and against its types."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.server.chats import CALLS, MESSAGES, SCHEMA, TOOLS, break_after, chat_prompt, script
from tests.server.serving import events_of

PATH = "/v1/responses"
FUNCTIONS = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
THOUGHT = "<think>\nTwo cities.\n</think>\n\n"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Zürich"]


def ask(server, stream, **fields):
    """The response, whole or from events that must add up to it."""
    answer = server.http.post(PATH, json={"input": "hi", "seed": 0, "stream": stream} | fields)
    if not stream:
        return Response.model_validate_json(answer.content, strict=True)
    events = [EVENT.validate_python(event, strict=True) for event in events_of(answer)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for item in response.output:
        deltas = [
            event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id
        ]
        text = item.arguments if item.type == "function_call" else (item.content or item.summary)[0].text
        assert "".join(deltas) == text
    return response


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_text_and_calls_go_out_and_come_back_as_in_a_chat(server, stream):
    prompts = script(server, text := f"{THOUGHT}Looking.\n{CALLS}")
    response = ask(server, stream, tools=FUNCTIONS, instructions="Be brief.", metadata={"a": "b"})
    system = {"role": "system", "content": "Be brief."}
    assert prompts == [chat_prompt(server, messages=[system, *MESSAGES], tools=TOOLS)]
    thought, _, *calls = response.output
    assert (response.status, thought.content[0].text, response.output_text) == (
        "completed",
        "Two cities.",
        "Looking.",
    )
    assert [(call.name, json.loads(call.arguments)["city"]) for call in calls] == [
        ("weather", "Oslo"),
        ("weather", "Zürich"),
    ]
    assert (response.instructions, response.metadata, response.tools[0].parameters) == (
        "Be brief.",
        {"a": "b"},
        SCHEMA,
    )
    usage = response.usage
    assert (usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (len(text.encode()) + 1, 11)

    prompts = script(server, "Cold.")
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "-3"} for call in calls]
    items = [*MESSAGES, *(item.to_dict() for item in response.output), *results]
    response = ask(server, stream, tools=FUNCTIONS, input=items)
    turn = {"role": "assistant", "content": "Looking.", "reasoning_content": "Two cities."}
    turn["tool_calls"] = [{"function": {"name": call.name, "arguments": call.arguments}} for call in calls]
    replies = [{"role": "tool", "tool_call_id": call.call_id, "content": "-3"} for call in calls]
    assert prompts == [chat_prompt(server, messages=[*MESSAGES, turn, *replies], tools=TOOLS)]
    count = server.client.responses.input_tokens.count(input=items, tools=FUNCTIONS)
    assert (response.output_text, response.usage.input_tokens) == ("Cold.", count.input_tokens)


def test_the_clients_accumulator_parses_calls_and_structured_output(server):
    script(server, THOUGHT + CALLS)
    tools = [openai.pydantic_function_tool(Place, name="weather")]
    with server.client.responses.stream(model="m", input="hi", tools=tools) as stream:
        snapshots = [e.snapshot for e in stream if e.type == "response.function_call_arguments.delta"]
        _, *calls = stream.get_final_response().output
    assert [call.parsed_arguments.city for call in calls] == ["Oslo", "Zürich"]
    assert snapshots[-1] == calls[-1].arguments


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]},
    ],
)
def test_a_random_model_makes_the_call_that_is_asked_for(server, choice):
    fields = {"tool_choice": choice, "parallel_tool_calls": False, "reasoning": {"effort": "none"}}
    (call,) = ask(server, False, tools=FUNCTIONS, **fields).output
    assert Place.model_validate_json(call.arguments) and call.name == "weather"


def test_a_random_model_writes_the_format_that_is_asked_for(server):
    fields = {"model": "m", "input": "hi", "text_format": Place, "reasoning": {"effort": "none"}}
    assert isinstance(server.client.responses.parse(**fields).output_parsed, Place)
    with server.client.responses.stream(**fields) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Place)


@pytest.mark.parametrize("kept", ["summary", "encrypted_content"])
def test_reasoning_comes_back_from_a_client_that_keeps_only_one_form_of_it(server, kept):
    script(server, f"{THOUGHT}Yes.")
    response = ask(server, True, reasoning={"summary": "auto"}, include=["reasoning.encrypted_content"])
    thought, message = (item.to_dict() for item in response.output)
    prompts = script(server, "")
    response = ask(
        server, True, input=[*MESSAGES, {"type": "reasoning", kept: thought[kept]}, message, *MESSAGES]
    )
    assert "<think>Two cities.</think>Yes." in prompts[0] and response.output[0].content[0].text == ""


def test_instructions_and_a_developers_message_are_one_system_message_and_a_later_one_is_kept(server):
    prompts = script(server, "")
    parts = [{"type": "input_text", "text": text} for text in "BC"]
    items = [{"role": "developer", "content": parts}, *MESSAGES, {"role": "developer", "content": "D"}]
    ask(server, False, instructions="A", input=items)
    assert prompts[0].startswith("<start>system:A\n\nB\nC<end><start>user:hi\n\nD<end>")


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_cut_off_is_incomplete_and_can_be_sent_back(server, stream):
    script(server, CALLS)
    response = ask(server, stream, tools=FUNCTIONS, max_output_tokens=57)
    (call,) = response.output
    assert (response.status, response.incomplete_details.reason, call.status) == (
        "incomplete",
        "max_output_tokens",
        "incomplete",
    )
    script(server, "Sorry.")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Bad JSON"}
    assert ask(server, stream, input=[*MESSAGES, call.to_dict(), result]).output_text == "Sorry."


@pytest.mark.parametrize("tokens", [0, 3])
def test_a_failure_ends_the_stream_with_events_that_the_client_raises(server, tokens):
    script(server, "Hello.")
    break_after(server, tokens)
    events = events_of(server.http.post(PATH, json={"input": "hi", "stream": True}))
    first, *_, error, failed = (EVENT.validate_python(event, strict=True) for event in events)
    assert (first.type, error.type, failed.response.error.code) == (
        "response.created",
        "error",
        "server_error",
    )
    with pytest.raises(openai.APIError, match="NaN"):
        list(server.client.responses.create(model="m", input="hi", stream=True))


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": "c"}, "conversation", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"prompt": {"id": "p"}}, "prompt", "stores nothing"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "item_reference"),
        (
            {"input": [{"type": "function_call_output", "call_id": "c", "output": ""}]},
            "input[0].call_id",
            "'c'",
        ),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "web_search_call"),
        ({"input": [{"type": ["message"]}]}, "input[0].type", "function_call"),
        (
            {"input": [{"type": "reasoning", "encrypted_content": "x"}]},
            "input[0].encrypted_content",
            "another",
        ),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0].type",
            "input_file",
        ),
        ({"input": [{"role": "user"}]}, "input[0].content", "content"),
        ({"input": []}, "input", "at least one"),
        ({"input": "x" * 2000}, "input", "context_length_exceeded"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "web_search"),
        ({"tools": [{"type": "function", "name": "a b"}]}, "tools[0].name", "tools[0].name"),
        ({"tools": [FUNCTIONS[0] | {"defer_loading": True}]}, "tools[0].defer_loading", "false"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "file_search"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}},
            "text.format.schema",
            "enforced",
        ),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort", "minimal"),
        ({"max_output_tokens": -1}, "max_output_tokens", "max_output_tokens must"),
        ({"truncation": "auto"}, "truncation", "disabled"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        ({"response_format": {"type": "json_object"}}, "response_format", "not support"),
        ({"max_tokens": 5}, "max_tokens", "not support"),
        ({"instruction": "x"}, "instruction", "Did you mean instructions"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name_before_any_stream(server, fields, param, words):
    answer = server.http.post(PATH, json={"input": "hi", "stream": True} | fields)
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, param) and words in answer.text


def test_stored_responses_are_refused_with_the_reason(server):
    for call in (server.client.responses.retrieve, server.client.responses.delete):
        with pytest.raises(openai.NotFoundError, match="stores nothing"):
            call("resp_1")
