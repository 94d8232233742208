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
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
    "{{ '' if loop.last else '\\n' }}{% endfor %}<end>"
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
    '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}'
    "{{ '' if loop.last else ', ' }}{% endfor %}]{% endif %}"
    "{% if m.role == 'tool' %}({{ m.tool_call_id }}){% endif %}<end>{% endfor %}"
)


def _turns(assistant, macros=""):
    """`assistant` writes the message `m`."""
    return (
        macros
        + _TOOLS
        + "{% for m in messages %}<start>{{ m.role }}:{% if m.role == 'assistant' %}"
        + assistant
    ) + (
        "{% else %}{{ m.content }}{% endif %}<end>{% endfor %}"
        "{% if add_generation_prompt %}<start>assistant:{% endif %}"
    )


_EACH_CALL = "{% for c in m.tool_calls %}{% set f = c.function %}"
_EACH_ARGUMENT = "{% for k, v in f.arguments.items() %}"
_COMMA = "{{ '' if loop.last else ', ' }}"
# No model has the spellings below, so nothing but the template can have told of them.
TAGS = _turns(
    "{{ m.content }}" + _EACH_CALL + "<do>\n<fn={{ f.name }}>\n" + _EACH_ARGUMENT + "<arg={{ k }}>\n"
    "{{ v if v is string else v | tojson }}\n</arg>\n{% endfor %}</fn>\n</do>{{ '\\n' }}{% endfor %}"
)
TYPED_TAGS = _turns(
    "{{ m.content }}{% if m.tool_calls %}<runs>"
    + _EACH_CALL
    + "<run>{{ f.name }}"
    + _EACH_ARGUMENT
    + '<k raw="{{ (v is string) | tojson }}">{{ k }}</k><v>{{ v if v is string else v | tojson }}</v>'
    "{% endfor %}</run>{% endfor %}</runs>{% endif %}"
)
PYTHON = _turns(
    "{{ m.content }}{% if m.tool_calls %}<py>["
    + _EACH_CALL
    + "{{ f.name }}("
    + _EACH_ARGUMENT
    + "{{ k }}={{ v | tojson if v is string else v }}"
    + _COMMA
    + "{% endfor %})"
    + _COMMA
    + "{% endfor %}]</py>{% endif %}"
)
QUOTES = _turns(
    "{% if m.reasoning_content and m.tool_calls %}<aside>mind\n{{ m.reasoning_content }}</aside>{% endif %}"
    "{{ m.content }}" + _EACH_CALL + "<do>use:{{ f.name }}{{ value(f.arguments) }}</do>{% endfor %}",
    "{% macro value(v) %}{% if v is string %}<q>{{ v }}<q>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}",
)
CHANNELS = _turns(
    "{% if m.thinking and m.content and m.tool_calls %}{{ raise_exception('not both') }}{% endif %}"
    "{% if m.thinking %}<lane>inner<says>{{ m.thinking }}<over><start>assistant:{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} for=api.{{ f.name }}<lane>work json<says>"
    "{{ f.arguments | tojson }}{% else %}<lane>outer<says>{{ m.content }}{% endif %}"
)
# Its reasoning is a part of the content, its answer is enclosed, and its arguments must come as text.
PARTS = _turns(
    "{% set parts = [{'type': 'text', 'text': m.content}] if m.content is string else m.content %}"
    "{% for p in parts %}{% if p.type == 'thinking' %}[MUSE]{{ p.thinking }}[/MUSE]"
    "{% elif p.text %}[SAY]{{ p.text }}[/SAY]{% endif %}{% endfor %}"
    + _EACH_CALL
    + "{{ '[USE]' + f.name + '[REF]' + c.id + '[WITH]' + f.arguments }}{% endfor %}"
)
# It lists tools and names a tag, but never writes a call.
NAMED = _TOOLS.replace("tools:", "Write <tool_call> and a JSON list of calls:") + TEMPLATE
UNKNOWN = _turns(_EACH_CALL + "{{ f.name }} {{ f.arguments.values() | join(' ') }}{% endfor %}")
# The id holds the function's name, which is written nowhere else.
NAMED_IDS = _turns(_EACH_CALL + "<do>{{ c.id }}<with>{{ f.arguments | tojson }}</do>{% endfor %}")
GUARDED = TAGS.replace("{{ v if v is string", "{{ ('<![[' + v + ']]>' if '<' in v else v) if v is string")
STYLES = {"hermes": HERMES, "open": OPEN_THINK, "llama": LLAMA, "mistral": MISTRAL, "plain": TEMPLATE}
STYLES |= {"tags": TAGS, "typed": TYPED_TAGS, "python": PYTHON, "quotes": QUOTES, "channels": CHANNELS}
STYLES |= {"parts": PARTS, "listed": NAMED, "ids": NAMED_IDS, "guarded": GUARDED}
STYLES["printed"] = TAGS.replace("v | tojson", "v")
MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "<|python_tag|>"]
MARKERS += ["<do>", "</do>", "<py>", "</py>", "<q>", "<aside>", "</aside>", "<lane>", "<says>", "<over>"]
MARKERS += ["<kind>", "[MUSE]", "[/MUSE]", "[SAY]", "[/SAY]", "[USE]", "[REF]", "[WITH]"]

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


def make_processor(folder, template, markers=MARKERS, **text):
    """Every marker is a special token."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(markers)
    tokenizer.save(str(folder / TOKENIZER_FILE))
    (folder / CHAT_TEMPLATE_FILE).write_text(template)
    return InputProcessor(TextInfo(True, True, (END, PLAIN_END), {"pad": "x"}, **text), folder, VOCAB, 8192)


def joined(pieces):
    """Reasoning, content, and each call's name and arguments."""
    names = [piece for piece in pieces if isinstance(piece, CallStart)]
    assert [call.index for call in names] == list(range(len(names)))
    fragments = [piece for piece in pieces if isinstance(piece, CallArguments)]
    calls = [(call.name, "".join(f.text for f in fragments if f.index == call.index)) for call in names]
    return *("".join(p.text for p in pieces if isinstance(p, kind)) for kind in (Reasoning, Content)), calls


def answer(processor, wanted="", seed=0, end=END, options=None, **settings):
    """The parsed answer of a model that would like to write `wanted`, and is otherwise random."""
    task = processor.chat_task(QUESTION, ChatSettings(**settings))
    plan = processor.plan({"max_tokens": 1500} | (options or {}), task)
    request, parser = processor.request(task, plan), task.new_parser()
    script = [*processor.tokenize(wanted), end] if wanted else []
    random, pieces = np.random.default_rng(seed), []
    while not request.finished:
        logits = random.standard_normal(VOCAB, np.float32)
        logits[[END, PLAIN_END]] = -9
        logits[end] = 4
        logits[processor.tokenize('</think><over></aside>[/MUSE]</arg><q>"}])')] += 1.5
        if script:
            logits[script.pop(0)] = 50
        delta = request.consume(logits)
        pieces += parser.push(delta.text, request.finished)
    if options and "max_tokens" in options and delta.completion.finish_reason == "length":
        return None
    assert (delta.completion.finish_reason, request.tokens[-1]) == ("stop", end)
    return joined(pieces)


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": json.loads(json.dumps(schema))}}
