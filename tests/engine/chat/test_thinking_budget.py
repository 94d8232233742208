"""Reasoning is closed, in the model's own markup, once it has had its tokens."""

import pytest

from tests.engine.chat.templates import OPEN_THINK, QUESTION, STYLES, answer, make_processor, schema_format
from tests.engine.fakes import FakeGpu, FakeRunner, make_model
from tvm_stack.errors import RequestError

OPENINGS = {"hermes": "<think>", "open": "", "channels": "<lane>inner<says>", "parts": "[MUSE]"}


@pytest.mark.parametrize("style", OPENINGS)
def test_it_is_closed_between_characters_and_a_format_still_follows(tmp_path, style):
    processor = make_processor(tmp_path, STYLES[style])
    budget = {"thinking_token_budget": len(processor.tokenize(OPENINGS[style])) + 3}
    wanted, shape = f"{OPENINGS[style]}abécd", schema_format({"const": 7})
    reasoning, content, _ = answer(processor, wanted, options=budget, response_format=shape)
    assert (reasoning, content.strip()) == ("abé", "7")


def test_an_answer_that_has_ended_its_reasoning_is_left_alone(tmp_path):
    processor = make_processor(tmp_path, STYLES["hermes"])
    for wanted, reasoning in (("<think>a</think>Long enough.", "a"), ("Long enough.", "")):
        assert answer(processor, wanted, options={"thinking_token_budget": 3}) == (
            reasoning,
            "Long enough.",
            [],
        )


def test_a_device_samples_every_token_or_without_edits_all_but_those_around_the_end(tmp_path):
    options, answers = {"thinking_token_budget": 20, "max_tokens": 60, "temperature": 0}, []
    for runner in (FakeRunner(), FakeGpu(), FakeGpu(edits=False)):
        with make_model(tmp_path, runner, OPEN_THINK) as model:
            answers.append(model.complete(QUESTION, **options).token_ids)
            with pytest.raises(RequestError, match="needs messages"):
                model.generate("x", **options)
        assert getattr(runner, "host_rows", 0) < (1 if getattr(runner, "edits", True) else 15)
    assert answers[0] == answers[1] == answers[2] and bytes(answers[0][20:28]) == b"</think>"
