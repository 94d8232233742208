"""The parser, with its text split everywhere."""

import json
import random
import tempfile
from functools import cache
from pathlib import Path

import pytest

from tests.engine.chat.templates import STYLES, joined, make_processor
from tvm_stack.engine.chat.markup import Markup, Span, Start, words
from tvm_stack.engine.chat.output_parser import AnswerParser, CallStart, Content

HERMES, LLAMA, MISTRAL = "hermes", "llama", "mistral"
TYPES = {
    "n": {"type": "integer"},
    "s": {"type": "string"},
    "maybe": {"anyOf": [{"$ref": "#/$defs/s"}, {"type": "null"}]},
    "on": {"type": "boolean"},
    "list": {"type": "array"},
}
FUNCTIONS = {"f": {"properties": TYPES, "$defs": {"s": {"type": "string"}}}}
ARGUMENTS = '{"a": "}\\"</tool_call> é", "b": [{"c": 1}]}'
CALL = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
BARE = CALL.replace("arguments", "parameters")
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
F = ("f", ARGUMENTS)


@cache
def markup_of(style):
    if style is None:
        return Markup(Span("<think>", "</think>"))
    with tempfile.TemporaryDirectory() as folder:
        return make_processor(Path(folder), STYLES[style]).template.format.markup


def parse(parts, style, start=Start.OPEN):
    parser = AnswerParser(markup_of(style), start, FUNCTIONS)
    return joined([piece for part in parts for piece in parser.push(part)] + parser.push("", final=True))


def parse_every_way(text, *how):
    parser = AnswerParser(markup_of(how[0]), *(how[1:] or [Start.OPEN]), FUNCTIONS)
    whole = joined(parser.push(text, final=True))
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
    assert parse_every_way("a\n</think>\n\nb", None, Start.REASONING) == ("a", "b", [])
    assert parse_every_way("<think>a</think>b", LLAMA) == ("", "<think>a</think>b", [])


def test_arguments_and_json_content_stream_as_they_come():
    pieces = AnswerParser(markup_of(HERMES)).push('<tool_call>{"name": "f", "arguments": {"a": "x')
    assert (pieces[0], joined(pieces)[2]) == (CallStart(0, "f"), [("f", '{"a": "x')])
    assert joined(AnswerParser(markup_of(LLAMA)).push('{"city": "P'))[1] == '{"city": "P'
    assert AnswerParser().push("a ") == [Content("a ")]


@pytest.mark.parametrize(
    ("style", "text", "arguments"),
    [
        ("tags", "<do><fn=f><arg=n>\n7\n</arg><arg=s>\n 7\n\n</arg></fn></do>", {"n": 7, "s": " 7\n"}),
        ("tags", "<do><fn=f><arg=s>a</arg> b</arg><arg=on>True</arg></do>", {"s": "a</arg> b", "on": True}),
        ("tags", "<do><fn=f><arg=maybe>\nNone\n</arg></fn>", {"maybe": None}),
        ("tags", '<do><fn=f><arg=maybe>"null"</arg><arg=s></arg></fn>', {"maybe": '"null"', "s": ""}),
        ("tags", "<do><fn=f><arg=list>['a', None]</arg><arg=n>x</arg></fn>", {"list": ["a", None], "n": "x"}),
        (
            "typed",
            '<runs><run>f<k raw="true">x</k><v>1</v><k raw="false">y</k><v>1</v></run>',
            {"x": "1", "y": 1},
        ),
        (
            "python",
            r"""<py>[f(s='it\'s "\x41\d', n="3", x={'k': None})]</py>""",
            {"s": "it's \"A\\d", "n": 3, "x": {"k": None}},
        ),
        (
            "quotes",
            '<do>use:f{s:<q>a\\n"},<q>,x:{b c:[1e3,<q><q>]}}</do>',
            {"s": 'a\\n"},', "x": {"b c": [1000, ""]}},
        ),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": 1.50, "n": 2.0}}', {"s": "1.50", "n": 2}),
        ("channels", '<lane>work for=api.f json<says>{"n": 1}', {"n": 1}),
        ("channels", '<lane>work for=api.fjson<says>{"n": 1}', {"n": 1}),
        ("tags", "<fn=f><arg=n>1</arg></fn></do>", {"n": 1}),
        ("tags", '<do><fn=f><arg=list>["</arg></fn>"]</arg></fn>', {"list": ["</arg></fn>"]}),
        ("parts", '[USE]f[WITH]{"n": 1}', {"n": 1}),
        ("listed", "<tool_call>[f(n=1)]</tool_call>", {"n": 1}),
        ("mistral", '[TOOL_CALLS][{"arguments": {"n": "1"}, "name": "f"}]', {"n": 1}),
    ],
)
def test_arguments_become_json_of_their_schemas_types(style, text, arguments):
    reasoning, content, ((name, written),) = parse_every_way(text, style)
    assert (reasoning, content, name) == ("", "", "f")
    assert json.loads(written) == arguments


@pytest.mark.parametrize(
    ("style", "text"),
    [
        ("tags", "<do><fn=f><arg=s>half"),
        ("tags", "<do><fn=f><arg=s>whole</arg><ar"),
        ("python", "<py>[f(n=1 + 1)]</py>"),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": oops}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": ' + "[" * 2000),
    ],
    ids=range(5),
)
def test_arguments_that_are_cut_off_or_wrong_do_not_pass_for_whole_ones(style, text):
    ((_, written),) = parse(text, style)[2]
    with pytest.raises((ValueError, RecursionError)):
        json.loads(written)


def test_each_channel_goes_where_its_header_says():
    parts = ["<lane>inner<says>Hm.", "<lane>work<says>Wait.", " for=api.f<lane>work json<says>{}"]
    assert parse_every_way("<over><start>assistant:".join(parts), "channels") == (
        "Hm.",
        "Wait.",
        [("f", "{}")],
    )


def test_a_continued_message_keeps_its_first_space():
    assert parse_every_way(" a</think>b", HERMES, Start.IN_REASONING) == (" a", "b", [])
    assert parse_every_way(" <think>b", HERMES, Start.IN_CONTENT) == ("", " <think>b", [])


@pytest.mark.parametrize("style", STYLES)
def test_any_jumble_of_markup_parses_the_same_in_any_split(style):
    markup, generator = markup_of(style), random.Random(0)
    call = markup.calls[0].write([("f", {"s": "a", "n": 1}), ("f", {"list": [None]})])
    parts = [*words(markup.text), *' \n{}[",;<x\\']
    for _ in range(200):
        cuts = [call[: generator.randrange(len(call) + 1)], call[generator.randrange(len(call)) :], call]
        choices = [
            *cuts,
            *generator.sample(parts, 4),
            *filter(None, [markup.reasoning and markup.reasoning.open]),
        ]
        text = "".join(generator.choices(choices, k=generator.randint(1, 5)))
        assert parse(text, style) == parse([text], style), text
