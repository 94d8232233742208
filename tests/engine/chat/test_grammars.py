"""Whatever a random model would write, its constrained answers are valid."""

import json

import jsonschema
import numpy as np
import pytest

from tests.engine.chat.templates import (
    CLOCK,
    PARAMETERS,
    QUESTION,
    STYLES,
    TOOLS,
    WEATHER,
    answer,
    make_processor,
    schema_format,
)
from tests.engine.fakes import END, PLAIN_END, VOCAB
from tvm_stack.artifact.text import TextInfo
from tvm_stack.engine.chat.template import ChatSettings
from tvm_stack.engine.input_processor import InputProcessor
from tvm_stack.engine.structured.grammar import answer_grammar
from tvm_stack.errors import RequestError

TREE = {
    "$defs": {
        "n": {"anyOf": [{"type": "null"}, {"type": "array", "maxItems": 1, "items": {"$ref": "#/$defs/n"}}]}
    },
    "$ref": "#/$defs/n",
}
SCHEMAS = [
    PARAMETERS,
    TREE,
    {"type": "integer", "minimum": 17, "maximum": 230},
    {"type": "string", "pattern": "^[a-c]{2}é$"},
    {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3, "uniqueItems": False},
    {"$schema": "http://json-schema.org/draft-04/schema#", "const": {"$ref": "kept"}},
]
SCHEMA_FIELD = "response_format.json_schema.schema"
CALLS = {
    "hermes": '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
    "llama": '<|python_tag|>{"name": "clock", "parameters": {}}',
    "mistral": '[TOOL_CALLS] [{"name": "clock", "arguments": {}, "id": "abcdefghi"}]',
    "tags": "<do>\n<fn=clock>\n</fn>\n</do>",
    "typed": "<runs><run>clock</run></runs>",
    "python": "<py>[clock()]</py>",
    "quotes": "<do>use:clock{}</do>",
    "parts": "[USE]clock[WITH]{}",
}


@pytest.fixture(scope="module")
def processors(tmp_path_factory):
    return {name: make_processor(tmp_path_factory.mktemp(name), source) for name, source in STYLES.items()}


def check_calls(calls):
    assert calls
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), {"weather": PARAMETERS, "clock": {"const": {}}}[name])


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_answers_fit_the_schema_and_end_on_either_end_token(processors, schema):
    for seed in range(8):
        end = (END, PLAIN_END)[seed % 2]
        _, content, _ = answer(processors["plain"], seed=seed, end=end, response_format=schema_format(schema))
        assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(content)), content


def test_each_choice_has_its_own_place_in_the_grammar_and_cannot_stall(processors):
    logits = np.zeros(VOCAB, np.float32)
    logits[[ord(" "), ord("\n"), ord("\t"), ord("}"), VOCAB - 1]] = 5, 6, 4, 3, 9
    task = processors["plain"].text_task("x", answer_grammar({"type": "json_object"}))
    plan = processors["plain"].plan({"max_tokens": 30}, task)
    for request in [processors["plain"].request(task, plan, choice) for choice in range(2)]:
        while not request.finished:
            completion = request.consume(logits).completion
        assert (json.loads(completion.text), completion.finish_reason) == ({}, "stop")


@pytest.mark.parametrize("style", STYLES)
def test_a_required_or_named_call_is_made(processors, style):
    named = {"type": "function", "function": {"name": "weather"}}
    for seed in range(6):
        _, content, calls = answer(processors[style], seed=seed, tools=TOOLS, tool_choice="required")
        check_calls(calls)
        assert content == ""
        _, content, calls = answer(processors[style], seed=seed, tools=TOOLS, tool_choice=named)
        check_calls(calls)
        assert (content, [name for name, _ in calls]) == ("", ["weather"])


@pytest.mark.parametrize("style", CALLS)
@pytest.mark.parametrize("settings", [{}, {"parallel_tool_calls": False}])
def test_with_auto_the_model_chooses_and_special_markers_are_seen(processors, style, settings):
    assert answer(processors[style], CALLS[style], tools=TOOLS, **settings) == ("", "", [("clock", "{}")])
    assert answer(processors[style], "No need.", tools=TOOLS, **settings) == ("", "No need.", [])


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(("parallel", "count"), [(True, 2), (False, 1)])
def test_parallel_calls_can_be_forbidden(processors, choice, parallel, count):
    twice = {
        "hermes": f"{CALLS['hermes']}\n{CALLS['hermes']}",
        "mistral": CALLS["mistral"][:-1] + ', {"name": "clock", "arguments": {}, "id": "abcdefghi"}]',
    }
    for style, wanted in twice.items():
        result = answer(
            processors[style], wanted, tools=[CLOCK], tool_choice=choice, parallel_tool_calls=parallel
        )
        assert result == ("", "", [("clock", "{}")] * count)


def test_a_strict_tool_is_enforced_once_the_model_calls(processors):
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    wanted = '<think>a <tool_call> b</think>\n\nSure.<tool_call>\n{"name": "weather", "arguments": {"town": 1'
    reasoning, content, calls = answer(processors["hermes"], wanted, tools=[strict])
    check_calls(calls)
    assert (reasoning, content) == ("a <tool_call> b", "Sure.")


def test_with_tools_and_a_format_the_answer_is_one_or_the_other(processors):
    settings = {"tools": TOOLS, "response_format": schema_format({"const": 1})}
    assert answer(processors["hermes"], CALLS["hermes"], **settings) == ("", "", [("clock", "{}")])
    assert answer(processors["hermes"], "1", **settings) == ("", "1", [])


def test_thinking_stays_free_under_a_grammar(processors):
    settings = {"response_format": schema_format({"const": 1})}
    assert answer(processors["hermes"], "<think>\nfree {\n</think>\n\n1", **settings) == ("free {", "1", [])
    assert answer(processors["open"], "free {\n</think>\n\n1", **settings) == ("free {", "1", [])
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    for processor, more in ((processors["hermes"], off), (processors["plain"], {})):
        reasoning, content, _ = answer(processor, "<think>free", **settings, **more)
        assert (reasoning, content.strip()) == ("", "1")


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "strin"}, "Invalid type"),
        ({"type": "string", "minLength": 3, "maxLength": 1}, "Unsatisfiable"),
        ({"type": "array", "contains": {}}, "contains"),
        ({"not": {"type": "string"}}, "not"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"$recursiveRef": "#"}, "recursiveRef"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"const": 10**30}, "rounded"),
        ({"minimum": 10**30}, "beyond 2"),
        ({"const": "a\x01"}, "control character"),
        ({"pattern": r"^a\x01$"}, "control character"),
        ({"pattern": r"(?=a)(\w)\1"}, "back-reference"),
        ({"pattern": "^(?!.{30}a)"}, "too large"),
        ({"properties": {"a": {}}, "propertyNames": {"maxLength": 1}}, "propertyNames"),
        ({"$ref": "#/default", "default": {"$dynamicRef": "#"}}, "dynamicRef"),
        ({"$ref": "#/default", "default": {"$ref": "other.json"}}, "nothing is fetched"),
        ({"properties": {"enum": {"$ref": "other.json"}}}, "nothing is fetched"),
        ({"$ref": "#/$defs/absent"}, "does not exist"),
        ({"$ref": "#"}, "finite"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "finite"),
        ({"minimum": float("nan")}, "plain JSON"),
        ({"const": "\ud800"}, "plain JSON"),
        ({"enum": list(range(20_000))}, "65536"),
        (nested(5000), "48 levels"),
        (None, "must be a JSON Schema"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused(processors, schema, words):
    with pytest.raises(RequestError, match=words) as caught:
        processors["plain"].completion("x", {}, {"type": "json_schema", "json_schema": {"schema": schema}})
    assert caught.value.field == SCHEMA_FIELD


def tool(**function):
    return {"type": "function", "function": {"name": "f"} | function}


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"response_format": "json"}, "response_format"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"tools": {}}, "tools"),
        ({"tools": [CLOCK] * 129}, "tools"),
        ({"tools": [tool(description="x" * 300_000)]}, "tools"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"tools": [CLOCK, CLOCK]}, "tools[1].function.name"),
        ({"tools": [tool(name='a"b')]}, "tools[0].function.name"),
        ({"tools": [tool(strict="yes")]}, "tools[0].function.strict"),
        ({"tools": [tool(parameters=[])]}, "tools[0].function.parameters"),
        ({"tools": [tool(parameters={"type": "string"})]}, "tools[0].function.parameters.type"),
        ({"tools": [CLOCK, tool(parameters={"not": {}}, strict=True)]}, "tools[1].function.parameters"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": tool()}, "tool_choice"),
        ({"parallel_tool_calls": 0}, "parallel_tool_calls"),
        ({"add_generation_prompt": "no"}, "add_generation_prompt"),
        ({"chat_template_kwargs": []}, "chat_template_kwargs"),
        *(
            ({"chat_template_kwargs": {key: "no"}}, f"chat_template_kwargs.{key}")
            for key in ("messages", "tools", "bos_token", "pad", "enable_thinking")
        ),
    ],
)
def test_bad_settings_are_refused_by_field(processors, settings, field):
    with pytest.raises(RequestError) as caught:
        processors["hermes"].chat(QUESTION, {}, ChatSettings(**settings))
    assert caught.value.field == field


def test_a_grammar_needs_an_end_and_a_tokenizer(processors, tmp_path):
    with pytest.raises(RequestError, match="ignore_eos"):
        processors["plain"].completion("x", {"ignore_eos": True}, {"type": "json_object"})
    with pytest.raises(RequestError, match="lacks a tokenizer"):
        InputProcessor(TextInfo(), tmp_path, VOCAB, 64).completion([1], {}, {"type": "json_object"})
