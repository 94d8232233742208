"""Small chat templates in the styles that models use, and an input processor for each."""

import json

import numpy as np

from tests.engine.fakes import END, PLAIN_END, TEMPLATE, VOCAB, byte_tokenizer
from tvm_stack.artifact.text import CHAT_TEMPLATE_FILE, TOKENIZER_FILE, TextInfo
from tvm_stack.engine.chat.output_parser import CallArguments, CallStart, Content, Reasoning
from tvm_stack.engine.chat.template import ChatSettings
from tvm_stack.engine.input_processor import InputProcessor

_TOOLS = "{% if tools %}<start>tools:{{ tools | tojson }}<end>{% endif %}"
HERMES = _TOOLS + (
    "{% for m in messages %}<start>{{ m.role }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}<end>"
    "{% endfor %}{% if add_generation_prompt %}<start>assistant:"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
OPEN_THINK = HERMES + "<think>{{ '\\n' }}"
LLAMA = _TOOLS + (
    "{% for m in messages %}<start>{{ m.role }}:{% if 'tool_calls' in m %}"
    '{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    "{% else %}{{ m.content }}{% endif %}<end>{% endfor %}<start>assistant:"
)
MISTRAL = _TOOLS + (
    "{% for m in messages %}{{ m.content }}{% if m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
    '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{% endfor %}]{% endif %}'
    "{% if m.role == 'tool' %}({{ m.tool_call_id }}){% endif %}<end>{% endfor %}"
)
STYLES = {"hermes": HERMES, "open": OPEN_THINK, "llama": LLAMA, "mistral": MISTRAL, "plain": TEMPLATE}
MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "<|python_tag|>"]

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "days": {"enum": [1, 2]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "é", "parameters": PARAMETERS}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [WEATHER, CLOCK]
QUESTION = [{"role": "user", "content": "Rain?"}]


def history(arguments='{"city": "Köln"}', call_id="abcdefghi"):
    call = {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        *QUESTION,
        {"role": "assistant", "content": "<think>old</think>Where?"},
        {"role": "user", "content": "Köln"},
        {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": "wet"},
    ]


def make_processor(folder, template, markers=MARKERS):
    """Every marker is a special token."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(markers)
    tokenizer.save(str(folder / TOKENIZER_FILE))
    (folder / CHAT_TEMPLATE_FILE).write_text(template)
    return InputProcessor(TextInfo(True, True, (END, PLAIN_END), {"pad": "x"}), folder, VOCAB, 8192)


def joined(pieces):
    """Reasoning, content, and each call's name and arguments."""
    names = [piece for piece in pieces if isinstance(piece, CallStart)]
    assert [call.index for call in names] == list(range(len(names)))
    fragments = [piece for piece in pieces if isinstance(piece, CallArguments)]
    calls = [(call.name, "".join(f.text for f in fragments if f.index == call.index)) for call in names]
    return *("".join(p.text for p in pieces if isinstance(p, kind)) for kind in (Reasoning, Content)), calls


def answer(processor, wanted="", seed=0, end=END, **settings):
    """The parsed answer of a model that would like to write `wanted`, and is otherwise random."""
    task = processor.chat_task(QUESTION, ChatSettings(**settings))
    request, parser = processor.request(task, processor.plan({"max_tokens": 1500}, task)), task.new_parser()
    script = [*processor.tokenize(wanted), end] if wanted else []
    random, pieces = np.random.default_rng(seed), []
    while not request.finished:
        logits = random.standard_normal(VOCAB, np.float32)
        logits[[END, PLAIN_END]] = -9
        logits[end] = 4
        logits[processor.tokenize('</think>"}]')] += 1.5
        if script:
            logits[script.pop(0)] = 50
        delta = request.consume(logits)
        pieces += parser.push(delta.text, request.finished)
    assert (delta.completion.finish_reason, request.tokens[-1]) == ("stop", end)
    return joined(pieces)


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": json.loads(json.dumps(schema))}}
