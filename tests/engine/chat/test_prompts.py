"""Prompts with tools against Transformers, and the bounds on a template."""

import re

import pytest
from transformers import AutoTokenizer

from tests.engine.chat.templates import (
    HERMES,
    MISTRAL,
    QUESTION,
    STYLES,
    TOOLS,
    answer,
    history,
    make_processor,
)
from tests.engine.fakes import TEMPLATE, VOCAB
from tests.engine.test_text import export, sentencepiece_checkpoint
from tvm_stack.engine.chat import sandbox
from tvm_stack.engine.chat.template import ChatSettings
from tvm_stack.errors import RequestError


def prompt(processor, messages, **settings):
    return "".join(processor.detokenize(processor.tokenize(messages, ChatSettings(**settings))))


@pytest.mark.parametrize("style", ["hermes", "open", "llama", "mistral", "named"])
def test_tools_calls_and_thoughts_give_the_ids_of_transformers(tmp_path, style):
    named = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": HERMES}]
    checkpoint = sentencepiece_checkpoint(tmp_path / "source", chat_template=STYLES.get(style, named))
    processor, _ = export(checkpoint, tmp_path / "out")
    reference = AutoTokenizer.from_pretrained(checkpoint)
    for kwargs, prompts in (({}, True), ({"enable_thinking": False}, True), ({}, False)):
        expected = reference.apply_chat_template(
            history({"city": "Köln"}), TOOLS, add_generation_prompt=prompts, return_dict=False, **kwargs
        )
        settings = ChatSettings(TOOLS, chat_template_kwargs=kwargs, add_generation_prompt=prompts)
        assert processor.tokenize(history(), settings) == expected
        assert processor.chat(history(), {}, settings).prompt == expected


def test_a_template_that_ignores_tools_gets_them_in_words(tmp_path):
    text = prompt(make_processor(tmp_path, TEMPLATE), [*history(), history()[-1]], tools=TOOLS)
    assert text.startswith("<start>system:You can call these functions:")
    assert '"name": "clock"' in text
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call><end>' in text
    result = "The function returned:\nwet\n\n"
    assert (
        f"<start>user:{result}{result}Now answer the question in plain words, unless you need another" in text
    )


def test_without_a_system_role_the_first_message_describes_the_tools(tmp_path):
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + TEMPLATE
    assert prompt(make_processor(tmp_path, template), QUESTION, tools=TOOLS).startswith("<start>user:You can")


def test_with_none_the_model_is_offered_nothing(tmp_path):
    processor = make_processor(tmp_path, HERMES)
    assert prompt(processor, QUESTION, tools=TOOLS, tool_choice="none") == prompt(processor, QUESTION)
    assert answer(processor, '<tool_call>{"name": "clock"}', tools=TOOLS, tool_choice="none")[2] == []


def test_call_ids_are_shortened_for_a_template_that_insists(tmp_path):
    text = prompt(make_processor(tmp_path, MISTRAL), history(call_id="call_0123456789"), tools=TOOLS)
    assert re.search(r'"id": "(\w{9})".*wet\(\1\)', text)


@pytest.mark.parametrize("arguments", ["oops", "[1]", 7, "[" * 100_000], ids=range(4))
def test_bad_arguments_of_an_earlier_call_are_refused(tmp_path, arguments):
    with pytest.raises(RequestError) as caught:
        make_processor(tmp_path, HERMES).tokenize(history(arguments))
    assert caught.value.field == "messages[3].tool_calls[0].function.arguments"


@pytest.mark.parametrize("ids", [[VOCAB], [-1], [1.0], "ab", None])
def test_bad_ids_are_not_detokenized(tmp_path, ids):
    with pytest.raises(RequestError) as caught:
        make_processor(tmp_path, HERMES).detokenize(ids)
    assert caught.value.field == "tokens"


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "steps"),
        (
            "{% macro f(d) %}{% if d %}{{ f(d - 1) }}{{ f(d - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
            "steps",
        ),
        (
            "{% set s = namespace(t='x') %}{% for _ in range(27) %}{% set s.t = s.t ~ s.t %}{% endfor %}",
            "char",
        ),
        ("{% set t %}{% for _ in range(999) %}{{ text }}{% endfor %}{% endset %}", "characters"),
        ("{{ 'x' * n }}", "characters"),
        ("{{ 2 ** n }}", "huge integer"),
        ("{{ messages | tojson(indent=n) }}", "characters"),
        ("{{ 'a' | center(n) }}", "characters"),
        ("{{ 'a'.ljust(n) }}", "characters"),
        ("{{ text.replace('x', text) }}", "characters"),
        ("{{ text | replace('x', text) }}", "characters"),
        ("{{ text.join(text) }}", "characters"),
        ("{{ text | join(text) }}", "characters"),
        ("{{ ('%' ~ n ~ 'd') % 1 }}", "characters"),
        ("{{ ('{:' ~ n ~ '}').format(1) }}", "characters"),
        ("{{ '{:{}}'.format(1, n) }}", "variable width"),
    ],
)
def test_a_template_is_held_within_bounds(tmp_path, monkeypatch, template, words):
    monkeypatch.setattr(sandbox, "MAX_OPERATIONS", 10_000)
    with pytest.raises(RequestError, match=words):
        prompt(
            make_processor(tmp_path, template),
            QUESTION,
            chat_template_kwargs={"n": 10**8, "text": "x" * 40_000},
        )


def test_the_bounded_operations_still_work(tmp_path):
    template = (
        "{{ ['a', 'b'] | map('upper') | join('-') }} {{ '+'.join(['c', 'd']) }} "
        "{{ 'e' | replace('e', 'f') }} "
        "{{ '{:2}'.format(1) }} {{ '%d' % 2 }} {{ '=' * 2 }} {{ 'g\nh' | indent(1) }} "
        "{{ strftime_now('%%') }} "
        "{% for x in 'ij' %}{{ loop.length }}{{ loop.last }}{% endfor %}{% filter upper %}k{% endfilter %}"
        "{% set t | upper %}l{% endset %}{{ t }}{{ absent | default('m') }}"
    )
    assert prompt(make_processor(tmp_path, template), QUESTION) == "A-B c+d f  1 2 == g\n h % 2False2TrueKLm"
