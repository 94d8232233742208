"""Tools, reasoning and structured output, through the official client."""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.engine.fakes import END, FakeRunner, hashed_logits
from tests.server.serving import serving

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

# In the manner of Qwen3's.
TEMPLATE = (
    "{% if tools %}<start>tools:{{ tools | tojson }}<end>{% endif %}"
    "{% for m in messages %}<start>{{ m.role }}{{ m.tool_call_id or '' }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant:"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
MESSAGES = [{"role": "user", "content": "hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Zürich"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
CALLS = "\n".join(
    f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
    for city in ("Oslo", "Zürich")
)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    runner = FakeRunner(max_context=1024, max_step_tokens=256)
    with serving(tmp_path_factory.mktemp("chat"), runner, TEMPLATE) as server:
        yield server


@pytest.fixture
def server(shared):
    shared.runner.logits_of = hashed_logits
    return shared


def script(server, text):
    """Make the model answer `text`, a byte a token, so that markup is split everywhere. Gives the prompts."""
    answer, prompts, start = [*text.encode(), END], [], 0

    def logits_of(context):
        nonlocal start
        if not prompts:
            prompts.append("".join(server.model._processor.detokenize(context)))
            start = len(context)
        logits = hashed_logits(context)
        logits[answer[len(context) - start]] = 40
        return logits

    server.runner.logits_of = logits_of
    return prompts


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
