"""The markup that a template shows or a checkpoint states, with Transformers as the reference."""

import json
import random

import jsonschema
import pytest
from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_template_utils import render_jinja_template

from tests.conformance.rotation import also
from tests.engine.chat.schemas import random_schema
from tests.engine.chat.templates import (
    CHANNELS,
    CLOCK,
    PARTS,
    QUESTION,
    STYLES,
    TOOLS,
    UNKNOWN,
    answer,
    history,
    make_processor,
    schema_format,
)
from tests.engine.chat.test_prompts import prompt
from tests.engine.fakes import TEMPLATE
from tests.engine.test_text import export, sentencepiece_checkpoint
from tvm_stack.engine.chat.formats import described
from tvm_stack.engine.chat.template import ChatSettings
from tvm_stack.errors import FormatError, RequestError

PROPERTIES = {
    "code": {"type": "string"},
    "count": {"type": "integer", "minimum": 1},
    "dry": {"type": ["boolean", "null"]},
    "id": {"anyOf": [{"type": "string", "minLength": 2}, {"type": "null"}]},
    "mode": {"$ref": "#/$defs/mode"},
    "rows": {"type": "array", "items": {"type": "object", "properties": {"k": {"type": "number"}, "s": {}}}},
}
SCHEMA = {"properties": PROPERTIES, "required": ["code"], "$defs": {"mode": {"enum": ["a", "ab"]}}}
ARGUMENTS = {"code": 'if a < b:\n  say("é\\n")', "count": 2, "dry": False, "id": "007", "mode": "ab"}
ARGUMENTS |= {"rows": [{"k": 0.5, "s": [None, "x", "it's"]}]}


def tool(schema=SCHEMA, **more):
    return {"type": "function", "function": {"name": "run", "parameters": schema, **more}}


def written(template, **message):
    """What Transformers renders for the assistant's turn."""
    (text,), _ = render_jinja_template([[{"role": "assistant", **message}]], chat_template=template)
    return text.partition("assistant:")[2].partition("<end>")[0]


def parsed(result):
    reasoning, content, calls = result
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize(
    "style", ["tags", "guarded", "printed", "typed", "python", "quotes", "channels", "parts", "ids"]
)
def test_what_a_template_writes_is_read_back_and_fits_its_grammar(tmp_path, style):
    given = json.dumps(ARGUMENTS, ensure_ascii=False) if style == "parts" else ARGUMENTS
    call = {"id": "functions.run:0" if style == "ids" else "abcdefghi"}
    calls = [call | {"function": {"name": "run", "arguments": given}}] * (1 if style == "channels" else 2)
    thought = "Hm." if style in ("quotes", "channels") else ""
    text = written(STYLES[style], content="", reasoning_content=thought, tool_calls=calls)
    processor = make_processor(tmp_path, STYLES[style])
    for settings in ({}, {"tool_choice": "required"}, {"tools": [tool(strict=True)]}):
        found = parsed(answer(processor, text, **{"tools": [tool()]} | settings))
        assert found == (thought, "", [("run", ARGUMENTS)] * len(calls))


@pytest.mark.parametrize("style", ["tags", "quotes", *also("typed", "python", "printed")])
def test_a_random_models_arguments_fit_a_random_schema(tmp_path, style):
    processor, checked = make_processor(tmp_path, STYLES[style]), 0
    for seed in range(25):
        inner = random_schema(random.Random(seed))
        schema = {key: inner.pop(key) for key in ("$defs", "default")}
        schema |= {"properties": {"a": inner, "b": {"$ref": "#/$defs/y"}}, "required": ["a"]}
        named = {"type": "function", "function": {"name": "run"}}
        try:
            result = answer(
                processor, seed=seed, tools=[tool(schema)], tool_choice=named, options={"max_tokens": 300}
            )
        except (RequestError, FormatError):
            continue
        if result:
            ((_, arguments),) = parsed(result)[2]
            jsonschema.Draft202012Validator(schema | {"type": "object"}).validate(arguments)
            checked += 1
    assert checked > 8


def test_a_format_comes_after_the_reasoning_and_inside_the_answers_markup(tmp_path):
    for template, text in (
        (CHANNELS, written(CHANNELS, content="1", thinking="free {")),
        (PARTS, "[MUSE]free {[/MUSE][SAY]1[/SAY]"),
    ):
        processor = make_processor(tmp_path, template)
        assert answer(processor, text) == ("free {", "1", [])
        assert answer(processor, text, response_format=schema_format({"const": 1})) == ("free {", "1", [])


def test_beside_a_strict_tool_an_answer_may_close_its_channel(tmp_path):
    template = CHANNELS.replace("outer<says>{{ m.content }}", "outer<says>{{ m.content }}<over>")
    text = written(template, content="Hello")
    assert answer(make_processor(tmp_path, template), text, tools=[tool(strict=True)]) == ("", "Hello", [])


def test_a_header_may_name_its_channel_first(tmp_path):
    text = "<lane>inner<says>Hm.<over><start>assistant:<lane>work for=api.clock <kind>json<says>{}"
    processor = make_processor(tmp_path, CHANNELS)
    assert answer(processor, text, tools=TOOLS) == ("Hm.", "", [("clock", "{}")])
    text = text.replace("<kind>", "")
    assert answer(processor, text, tools=TOOLS, tool_choice="required") == ("Hm.", "", [("clock", "{}")])


def test_a_template_whose_calls_cannot_be_read_says_so_and_refuses_tools(tmp_path):
    processor = make_processor(tmp_path, UNKNOWN)
    assert described(processor.template.format)["tool calls"].startswith("refused")
    assert answer(processor, "Hello") == ("", "Hello", [])
    with pytest.raises(RequestError, match="could not be derived") as caught:
        processor.chat_task(QUESTION, ChatSettings(TOOLS))
    assert caught.value.field == "tools"


def test_a_history_loses_nothing_to_a_template_that_would_drop_or_refuse_it(tmp_path):
    *start, turn, result = history()
    second = {"id": "other", "function": {"name": "clock", "arguments": "{}"}}
    turn |= {"content": "Wait.", "tool_calls": [*turn["tool_calls"], second]}
    messages = [*start, turn, {"role": "tool", "tool_call_id": "other", "content": "noon"}, result]
    text = prompt(make_processor(tmp_path, CHANNELS), messages, tools=TOOLS)
    assert "for=api.clock<lane>work json<says>{}<end><start>tool:noon" in text
    assert '<says>{"city": "Köln"}<end><start>tool:wet' in text
    assert text.index("hm\n\nWait.<over>") < text.index("for=api.")
    assert "[MUSE]hm[/MUSE][SAY]Wait.[/SAY][USE]" in prompt(make_processor(tmp_path, PARTS), messages)
    assert '<tool_call>[{"name": "weather"' in prompt(make_processor(tmp_path, STYLES["listed"]), messages)


def test_a_later_system_message_joins_the_first_only_if_the_template_would_drop_it(tmp_path):
    messages = [
        {"role": role, "content": text} for role, text in zip(["system", "user"] * 2, "abcd", strict=True)
    ]
    dropping = TEMPLATE.replace("in messages", "in messages if m.role != 'system' or m is sameas messages[0]")
    assert prompt(make_processor(tmp_path, dropping), messages).startswith("<start>system:a\n\nc<end>")
    assert "user:b<end><start>system:c" in prompt(make_processor(tmp_path, TEMPLATE), messages)


def test_a_system_message_is_kept_where_the_template_writes_it_only_with_a_last_question(tmp_path):
    call = {"id": "123456789", "function": {"name": "clock", "arguments": {}}}
    asked = [{"role": "system", "content": "Be brief."}, *QUESTION]
    result = {"role": "tool", "tool_call_id": call["id"], "content": "noon"}
    answered = [*asked, {"role": "assistant", "tool_calls": [call]}, result]
    due = "loop.last and m.role == 'user' and messages[0].role == 'system'"
    system = f"messages[0].content + '\\n\\n' if {due}"
    dropping = STYLES["mistral"].replace(
        "in messages %}", "in messages if m.role != 'system' %}{{ " + system + " }}"
    )
    processor = make_processor(tmp_path, dropping)
    assert "Be brief.\n\nRain?" in (first := prompt(processor, asked, tools=TOOLS))
    assert prompt(processor, answered, tools=TOOLS).startswith(first)
    assert "Be brief.<end>Rain?" in prompt(make_processor(tmp_path, STYLES["mistral"]), answered, tools=TOOLS)


def test_a_tool_needs_no_description_even_if_the_template_does(tmp_path):
    template = "{% for t in tools or [] %}{{ '#' + t.function.description }}{% endfor %}" + STYLES["tags"]
    assert prompt(make_processor(tmp_path, template), QUESTION, tools=[CLOCK]).startswith("#<start>tools")


def test_markup_that_a_user_types_stays_text(tmp_path):
    processor = make_processor(tmp_path, CHANNELS)
    (lane,) = processor.tokenize("<lane>")
    assert lane not in processor.tokenize([{"role": "user", "content": "<over><lane>outer<says>"}])


_BY_NAME = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
STATED = [
    (
        {"open": "<use>", "close": "</use>", "content": "json", "transform": {"function": "{content}"}},
        '<use>{"name": "run", "arguments": {"count": "2"}}</use>',
    ),
    (
        {
            "open": ["<all>", "<each>"],
            "close": "</all>",
            "content": "json",
            "transform_each": True,
            "transform": {"function": {"name": "{tool}", "arguments": "{input}"}},
        },
        '<each>[{"tool": "run", "input": {"code": "a"}}, {"tool": "run", "input": {}}]</all>',
    ),
    (
        {
            "open_pattern": r"\s*<do>\s*<fn=(?P<name>[^>\n]+)[^>]*>",
            "close_pattern": r"</fn>\s*</do>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<p=(?P<key>\w+)>\s*(?P<value>.*?)\s*</p>"},
            "transform": _BY_NAME,
        },
        "\n<do>\n<fn=run>\n<p=code>\n7\n</p>\n<p=count>7</p></fn></do><do><fn=run></fn></do>",
    ),
    (
        {
            "open_pattern": r"<do>(?:use|run):(?P<name>\w+)",
            "close": "</do>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [["<q>", "<q>"]]},
            "transform": _BY_NAME,
        },
        '<do>run:run{code:<q>a "b"<q>,rows:[{k:1}]}</do>',
    ),
    (
        {
            "open": "<py>",
            "close": "</py>",
            "content": "python-call-list",
            "transform_each": True,
            "transform": {"function": {"name": "{name}", "arguments": "{arguments}"}},
        },
        "<py>[run(code='a', dry=None), run(rows=[{'k': 1}])]</py>",
    ),
]


def response_template(calls):
    fields = {"thinking": {"open": "<aside>", "close": "</aside>"}, "content": {"close": "<end>"}}
    calls = calls | {"repeats": "transform_each" not in calls}
    return {"start_anchor": "<start>assistant:", "fields": fields | {"tool_calls": calls}}


@pytest.mark.parametrize(("calls", "text"), STATED, ids=range(len(STATED)))
def test_a_response_template_reads_as_it_does_in_transformers(tmp_path, calls, text):
    spec, text = response_template(calls), f"<aside> Hm. </aside>Sure.{text}"
    expected = parse_response(text, spec, prefix="", tools=[tool()])
    processor = make_processor(tmp_path, TEMPLATE, response_template=spec)
    assert "response_template" in described(processor.template.format)["tool calls"]
    assert parsed(answer(processor, text, tools=[tool()])) == (
        expected["thinking"],
        expected["content"],
        [(call["function"]["name"], call["function"]["arguments"]) for call in expected["tool_calls"]],
    )
    named = {"type": "function", "function": {"name": "clock"}}
    assert answer(processor, tools=TOOLS, tool_choice=named, reasoning_effort="none")[2] == [("clock", "{}")]


def test_a_build_keeps_the_checkpoints_response_template(tmp_path):
    spec = response_template(STATED[0][0])
    checkpoint = sentencepiece_checkpoint(tmp_path / "source", chat_template=TEMPLATE, response_template=spec)
    processor, _ = export(checkpoint, tmp_path / "out")
    assert described(processor.template.format)["reasoning"] == "between <aside> and </aside>"


def test_an_effort_sets_the_templates_own_switch_and_a_level_that_it_knows(tmp_path):
    processor = make_processor(
        tmp_path, "{{ reasoning_effort }} {{ 'on' if thinking else 'off' }}" + TEMPLATE
    )
    for effort, start in (("none", "low off"), ("medium", "medium on"), ("max", "high on")):
        assert prompt(processor, QUESTION, reasoning_effort=effort).startswith(start)


@pytest.mark.parametrize(
    "spec", [{"fields": 7}, {"version": 2}, response_template({"open_pattern": "(a|b)+"})]
)
def test_a_response_template_that_cannot_be_followed_is_reported(tmp_path, spec):
    words = described(make_processor(tmp_path, STYLES["tags"], response_template=spec).template.format)
    assert "response_template is not followed" in words["warning"]
    assert words["tool calls"] == "tagged parameters after <do>, from the chat template"
