"""A call, its result and the answer, through the official client."""

import json

import pytest

from tests.engine.chat.templates import QUESTION, STYLES, WEATHER
from tests.engine.fakes import END, FakeRunner, hashed_logits
from tests.server.serving import serving

CALL = '{"name": "weather", "arguments": {"city": "Köln"}}'
CALLS = {
    "hermes": f"<think>\nAsk.\n</think>\n\n<tool_call>\n{CALL}\n</tool_call>",
    "llama": CALL.replace("arguments", "parameters"),
    "plain": f"<tool_call>\n{CALL}\n</tool_call>",
}


def caller(call):
    """A model that makes `call`, a byte a token, and answers once it has read the result."""

    def logits_of(context):
        prompt, _, written = bytes(token for token in context if token < 256).rpartition(b"assistant:")
        script = [*(b"It rains." if b"drizzle" in prompt else call.encode()), END]
        logits = hashed_logits(context)
        logits[script[min(len(written), len(script) - 1)]] = 60
        return logits

    return logits_of


@pytest.mark.parametrize("style", CALLS)
def test_a_call_goes_out_and_its_result_comes_back(tmp_path, style):
    runner = FakeRunner(caller(CALLS[style]), max_context=2048, max_step_tokens=512)
    with serving(tmp_path, runner, STYLES[style]) as server:
        chat, request = server.client.chat.completions, {"model": "fake", "tools": [WEATHER]}
        whole = chat.create(messages=QUESTION, tool_choice="required", **request).choices[0]
        chunks = [chunk.choices[0] for chunk in chat.create(messages=QUESTION, stream=True, **request)]
        deltas = [call.function for chunk in chunks for call in chunk.delta.tool_calls or ()]
        (call,) = whole.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Köln"})
        assert deltas[0].name == "weather"
        assert len(deltas) > 2
        assert "".join(delta.arguments or "" for delta in deltas) == call.function.arguments
        assert not whole.message.content
        assert not any(chunk.delta.content for chunk in chunks)
        assert whole.finish_reason == chunks[-1].finish_reason == "tool_calls"
        assert getattr(whole.message, "reasoning_content", None) == ("Ask." if style == "hermes" else None)

        result = {"role": "tool", "tool_call_id": call.id, "content": "drizzle"}
        last = chat.create(messages=[*QUESTION, whole.message, result], **request).choices[0]
        assert (last.message.content, last.finish_reason) == ("It rains.", "stop")
