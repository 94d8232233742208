"""The options that vLLM's and OpenAI's clients send beside those of sampling."""

import json
import re

import pytest
from transformers import AutoTokenizer

from tests.engine.chat.templates import HERMES, QUESTION, answer, history, make_processor
from tests.engine.fakes import START, FakeRunner, make_model, scripted
from tests.engine.test_text import export, sentencepiece_checkpoint
from tvm_stack.engine.chat.template import ChatSettings
from tvm_stack.engine.chat.tools import earlier_calls
from tvm_stack.errors import ContextLengthError, RequestError


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    return make_processor(tmp_path_factory.mktemp("options"), HERMES)


def test_stops_name_their_reason_and_special_tokens_can_be_shown(tmp_path):
    with make_model(tmp_path, FakeRunner(scripted(1, [97, START, 98, 99, 100]))) as model:
        for options, expected in (
            ({}, ("abcd", None)),
            ({"stop_token_ids": [99], "ignore_eos": True}, ("ab", 99)),
            ({"stop": ["d", "bc"]}, ("a", "bc")),
            ({"stop": "<start>"}, ("a", "<start>")),
            ({"skip_special_tokens": False}, ("a<start>bcd", None)),
        ):
            done = model.complete([1], **options)
            assert (done.text, done.stop_reason, done.finish_reason) == (*expected, "stop")
        assert 97 not in model.complete([1], stop_token_ids=[97], min_tokens=1).token_ids


def test_a_prompt_is_truncated_only_if_asked(tmp_path):
    with make_model(tmp_path) as model:
        text = "ab" * 100
        with pytest.raises(
            ContextLengthError, match=r"prompt is too long.*model's maximum context length is"
        ):
            model.complete(text)
        for kept, count in ((5, 5), (-1, 125)):
            done = model.complete(text, truncate_prompt_tokens=kept, max_tokens=3)
            assert done.prompt_token_ids == list(text.encode()[-count:])
        chat = [{"role": "user", "content": text}]
        done = model.complete(chat, truncate_prompt_tokens=20, max_tokens=1)
        assert done.prompt_token_ids == model.tokenize(chat)[-20:]


@pytest.mark.parametrize(
    "options",
    [
        {"stop_token_ids": [10**6]},
        {"stop_token_ids": "1"},
        {"truncate_prompt_tokens": 0},
        {"skip_special_tokens": "no"},
    ],
)
def test_bad_options_are_named(processor, options):
    with pytest.raises(RequestError) as caught:
        processor.completion("x", options)
    assert caught.value.field == next(iter(options))


def test_a_suffix_is_framed_by_the_models_own_tokens(tmp_path, processor):
    marks = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
    coder = make_processor(tmp_path, HERMES, marks)
    task = coder.text_task("a(", suffix=")")
    assert "".join(coder.detokenize(task.ids)) == "<|fim_prefix|>a(<|fim_suffix|>)<|fim_middle|>"
    assert coder.tokenize("<|file_sep|>")[0] in task.ends
    with pytest.raises(RequestError, match="fill-in-the-middle"):
        processor.text_task("a(", suffix=")")


@pytest.mark.parametrize("trim", ["", " | trim"])
def test_a_continued_message_gives_the_ids_of_transformers(tmp_path, trim):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content" + trim + " }}</s>{% endfor %}"
    checkpoint = sentencepiece_checkpoint(tmp_path / "source", chat_template=template)
    messages = [*QUESTION, {"role": "assistant", "content": "It is "}]
    expected = AutoTokenizer.from_pretrained(checkpoint).apply_chat_template(
        messages, continue_final_message=True, return_dict=False
    )
    processor, _ = export(checkpoint, tmp_path / "out")
    assert processor.tokenize(messages, ChatSettings(continue_final_message=True)) == expected


def test_an_effort_of_none_turns_reasoning_off(processor):
    off = processor.tokenize(QUESTION, ChatSettings(chat_template_kwargs={"enable_thinking": False}))
    assert processor.tokenize(QUESTION, ChatSettings(reasoning_effort="none")) == off
    assert processor.tokenize(QUESTION, ChatSettings(reasoning_effort="high")) == processor.tokenize(QUESTION)
    with pytest.raises(RequestError, match="reasoning_effort must be one of"):
        processor.tokenize(QUESTION, ChatSettings(reasoning_effort="hard"))


@pytest.mark.parametrize(
    ("outputs", "pattern"),
    [
        ({"choice": ["yes", 'n"é\n', "ye"], "regex": None}, 'yes|n"é\n|ye'),
        ({"regex": r"^\d{2}/[a-c]+\n?$"}, r"\d{2}/[a-c]+\n?"),
        ({"grammar": 'root ::= "(" item ")"\nitem ::= [x-z] | root'}, r"\(+[x-z]\)+"),
        ({"grammar": 'start: "a" B\nB: /[0-9]/'}, r"a\d"),
        ({"json": '{"const": 7}'}, " ?7"),
    ],
)
def test_an_answer_has_the_form_that_was_asked_for(processor, outputs, pattern):
    for seed in range(4):
        _, content, _ = answer(processor, seed=seed, structured_outputs=outputs, reasoning_effort="none")
        assert re.fullmatch(pattern, content), content


@pytest.mark.parametrize(
    "outputs",
    [{}, {"choice": []}, {"regex": "("}, {"grammar": "root ::= absent"}, {"regex": "a", "choice": ["a"]}],
)
def test_a_bad_form_is_refused(processor, outputs):
    with pytest.raises(RequestError) as caught:
        processor.chat(QUESTION, {}, ChatSettings(structured_outputs=outputs))
    assert caught.value.field.startswith("structured_outputs")


def test_a_call_that_was_cut_off_anywhere_can_be_sent_back(processor):
    def read(text):
        return earlier_calls([{"function": {"name": "f", "arguments": text}}], "")[0]["function"]["arguments"]

    whole = json.dumps({"a": 'x\\"😀,}', "b": [1.5, {"c": None}, True], "d": "end"})
    for cut in range(len(whole)):
        assert list(read(whole[:cut])) in (["a", "b", "d"][:count] for count in range(4))
        processor.tokenize(history(whole[:cut]))
    assert read(whole[:-3]) == json.loads(whole) | {"d": "en"}
    assert read('{"a": 1, "b": oops}') == {"a": 1}
