"""A model that reasons and calls tools as it is told to."""

from tests.engine.fakes import END, hashed_logits

# In the manner of Qwen3's.
TEMPLATE = (
    "{% if tools %}<start>tools:{{ tools | tojson }}<end>{% endif %}"
    "{% for m in messages %}<start>{{ m.role }}{{ m.tool_call_id or '' }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}{{ '' if loop.first else '\n' }}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant:"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
MESSAGES = [{"role": "user", "content": "hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Zürich"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
CALLS = "\n".join(
    f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
    for city in ("Oslo", "Zürich")
)


def script(server, text):
    """Make the model answer `text`, a byte a token, so that markup is split everywhere. Gives the prompts."""
    answer, prompts, start = [*text.encode(), END], [], 0

    def logits_of(context):
        nonlocal start
        if not prompts:
            prompts.append("".join(server.model._processor.detokenize(context)))
            start = len(context)
        logits = hashed_logits(context)
        logits[answer[len(context) - start]] = 40
        return logits

    server.runner.logits_of = logits_of
    return prompts


def chat_prompt(server, **fields):
    """What the model reads for a chat completion."""
    ids = server.http.post("/v1/chat/completions/render", json=fields).json()["token_ids"]
    return "".join(server.model._processor.detokenize(ids))


def break_after(server, tokens):
    """Make the model fail once it has written so many tokens of its script."""
    scripted, lengths = server.runner.logits_of, []

    def logits_of(context):
        lengths.append(len(context))
        return scripted(context) * (1 if len(context) < lengths[0] + tokens else float("nan"))

    server.runner.logits_of = logits_of
