"""Tools, formats and another template, as a Python program and the commands use them."""

import json
import pickle

import pytest

import tvm_stack
from tests.artifact.copies import LANGUAGE
from tests.command_line import in_process
from tests.engine.chat.templates import CHANNELS, QUESTION, TAGS, WEATHER, schema_format
from tests.engine.chat.test_round_trip import caller
from tests.engine.fakes import FakeRunner, make_model
from tvm_stack.cli import run
from tvm_stack.engine.chat.output_parser import CallStart, Reasoning
from tvm_stack.errors import RequestError

THINKING = "{# <think> #}" + TAGS
CALL = "<think>Ask.</think>Wait.<do><fn=weather><arg=city>Köln</arg><arg=days>2</arg></fn></do>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    runner = FakeRunner(caller(CALL), max_context=2048, max_step_tokens=512)
    with make_model(tmp_path_factory.mktemp("api"), runner, THINKING) as model:
        yield model


def test_an_answer_has_its_calls_and_goes_back_into_the_conversation(model):
    answer = model.chat(QUESTION, tools=[WEATHER])
    (call,) = answer.tool_calls
    assert (answer, answer.reasoning, call["function"]["name"]) == ("Wait.", "Ask.", "weather")
    assert json.loads(call["function"]["arguments"]) == {"city": "Köln", "days": 2}
    assert pickle.loads(pickle.dumps(answer)).message == answer.message
    result = {"role": "tool", "tool_call_id": call["id"], "content": "drizzle"}
    done = model.complete([*QUESTION, answer.message, result], tools=[WEATHER])
    assert done.answer.message == {"role": "assistant", "content": "It rains."}
    assert b"<arg=days>\n2\n</arg>" in bytes(token for token in done.prompt_token_ids if token < 256)


def test_a_stream_gives_the_content_or_every_piece(model):
    stream = model.stream(QUESTION, tools=[WEATHER])
    assert ("".join(stream), stream.completion.text) == ("Wait.", CALL)
    pieces = list(model.stream(QUESTION, tools=[WEATHER]).pieces())
    assert pieces[0] == Reasoning("A") and CallStart(0, "weather") in pieces


def test_the_terminal_keeps_reasoning_out_of_a_pipe_and_in_the_history(model, capsys):
    history = []
    run._answer(model, "Rain?", history, {"stop": "<do>"}, [])
    printed = capsys.readouterr()
    assert printed.out == "Wait.\n" and printed.err.startswith("[reasoning] Ask.\n[answer]\n")
    assert history[-1] == {"role": "assistant", "content": "Wait.", "reasoning_content": "Ask."}


def test_formats_hold_and_chat_options_need_messages(model):
    assert (
        model.chat(QUESTION, response_format=schema_format({"const": 7}), reasoning_effort="none").strip()
        == "7"
    )
    assert model.generate("x", structured_outputs={"choice": ["only"]}) == "only"
    with pytest.raises(RequestError, match="tools is for a list of messages"):
        model.generate("x", tools=[WEATHER])
    with pytest.raises(TypeError, match="unknown option 'tool'"):
        model.chat(QUESTION, tool=[WEATHER])


def test_an_earlier_artifact_names_its_format_and_takes_another_template(tmp_path):
    assert "from tvmstack's own instructions" in in_process("inspect", LANGUAGE).stdout
    ids = []
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n")):
        (path := tmp_path / "a.jinja").write_text("a\n" + CHANNELS, encoding, newline=newline)
        with tvm_stack.load(LANGUAGE, "cpu", chat_template=path) as model:
            assert model.chat_format["reasoning"] == "between <lane>inner<says> and <over>"
            ids.append(model.tokenize(QUESTION))
    assert ids[0] == ids[1] and len(ids[0]) == len("a\n<start>user:Rain?<end><start>assistant:")


@pytest.mark.parametrize(
    ("text", "words"), [("", "never reads"), ("\n{{ messages", "in line 2"), (None, "No such")]
)
def test_a_file_that_is_no_template_is_refused(tmp_path, text, words):
    if text is not None:
        (tmp_path / "a.jinja").write_text(text)
    with pytest.raises(RequestError, match=words):
        tvm_stack.load(LANGUAGE, chat_template=tmp_path / "a.jinja")
