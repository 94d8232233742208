"""The parser, with its text split everywhere."""

import random

import pytest

from tests.engine.chat.templates import joined
from tvm_stack.engine.chat.markup import HERMES, LLAMA, MISTRAL, Thinking
from tvm_stack.engine.chat.output_parser import AnswerParser, CallStart, Content

ARGUMENTS = '{"a": "}\\"</tool_call> é", "b": [{"c": 1}]}'
CALL = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
BARE = CALL.replace("arguments", "parameters")
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
F = ("f", ARGUMENTS)


def parse(parts, markup, thinking=Thinking.POSSIBLE):
    parser = AnswerParser(thinking, markup, {"f"})
    return joined([piece for part in parts for piece in parser.push(part)] + parser.push("", final=True))


def parse_every_way(text, *how):
    whole = joined(AnswerParser(*(how[1:] or [Thinking.POSSIBLE]), how[0], {"f"}).push(text, final=True))
    for parts in (text, *([text[:cut], text[cut:]] for cut in range(len(text) + 1))):
        assert parse(parts, *how) == whole, parts
    return whole


@pytest.mark.parametrize(
    ("markup", "text", "expected"),
    [
        (HERMES, f"<think>\nhm <b>\n</think>\n\nSure.\n{TAGGED}\n{TAGGED}\n", ("hm <b>", "Sure.", [F, F])),
        (HERMES, f"<think>{TAGGED}</think>No", (TAGGED, "No", [])),
        (HERMES, f"<tool_call>{CALL}<tool_call>{CALL}</tool_call> Done", ("", "Done", [F, F])),
        (HERMES, f"<tool_call>{CALL[:-1]}\n</tool_call>", ("", "", [F])),
        (HERMES, '<tool_call>{"arguments": {"a":1}, "name": "f"}</tool_call>', ("", "", [("f", '{"a": 1}')])),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{}"}</tool_call>', ("", "", [("f", "{}")])),
        (HERMES, '<tool_call>{"name": "g"}</tool_call>', ("", "", [("g", "{}")])),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a', ("", "", [("f", '{"a')])),
        (HERMES, TAGGED[:-4], ("", "", [F])),
        (None, "<think>cut off </thi", ("cut off </thi", "", [])),
        (LLAMA, BARE, ("", "", [F])),
        (LLAMA, f"<|python_tag|>{BARE}; {BARE}", ("", "", [F, F])),
        (MISTRAL, f'Ok [TOOL_CALLS] [{CALL[:-1]}, "id": "x"}}, {CALL}]', ("", "Ok", [F, F])),
    ],
)
def test_markup_is_taken_apart(markup, text, expected):
    assert parse_every_way(text, markup) == expected


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        (HERMES, " a < b <tool_ca \n"),
        (HERMES, "Write <tool_call> and then </tool_call>."),
        (HERMES, '<tool_call>\n{"name": 7}\n</tool_call>'),
        (HERMES, '<tool_call>{"name": "f" oops</tool_call>'),
        (HERMES, '<tool_call>\n{"name": "f'),
        (HERMES, "<thin"),
        (HERMES, "Not first: <think>a</think>"),
        (None, TAGGED),
        (LLAMA, ' {"name": "Ann", "parameters": {}} x'),
        (LLAMA, '{"name": "f", "age": 3}'),
        (LLAMA, f"Like {BARE}"),
        (MISTRAL, "[TOOL_CALLS] [1]"),
    ],
)
def test_what_is_no_call_stays_content(markup, text):
    assert parse_every_way(text, markup) == ("", text, [])


def test_the_template_decides_what_is_reasoning():
    assert parse_every_way("a\n</think>\n\nb", None, Thinking.BEGUN) == ("a", "b", [])
    assert parse_every_way("<think>a</think>b", None, Thinking.UNKNOWN) == ("", "<think>a</think>b", [])


def test_arguments_and_json_content_stream_as_they_come():
    pieces = AnswerParser(markup=HERMES).push('<tool_call>{"name": "f", "arguments": {"a": "x')
    assert (pieces[0], joined(pieces)[2]) == (CallStart(0, "f"), [("f", '{"a": "x')])
    assert joined(AnswerParser(markup=LLAMA).push('{"city": "P'))[1] == '{"city": "P'
    assert AnswerParser().push("a ") == [Content("a ")]


@pytest.mark.parametrize("markup", [HERMES, LLAMA, MISTRAL], ids=["hermes", "llama", "mistral"])
def test_any_jumble_of_markup_parses_the_same_in_any_split(markup):
    words = [*markup.tokens, markup.marker, "<think>", "</think>", CALL, CALL[:-1], CALL[:28], *' \n{}[",;<x']
    generator = random.Random(0)
    for _ in range(1500):
        text = "".join(generator.choices(words, k=generator.randint(1, 8)))
        assert parse(text, markup) == parse([text], markup), text
