"""Tools, calls and results as plain messages, for a template that cannot write them itself."""

import json
from collections.abc import Sequence
from typing import Any

from tvm_stack.engine.chat.markup import HERMES

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and arguments as JSON in this form:
<tool_call>
{{"name": <function name>, "arguments": <arguments object>}}
</tool_call>
Its result comes back between <tool_response> and </tool_response>."""
# Without this, a small model repeats the result, tags and all.
_AFTER_RESULTS = "Now answer the question in plain words."


def in_plain_words(
    messages: Sequence[dict[str, Any]], tools: Sequence[Any] | None, system_role: bool
) -> list[dict[str, Any]]:
    """Without a `system_role`, the tools are described in the first message."""
    plain: list[dict[str, Any]] = []
    after_result = False
    for message in messages:
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>\n{_AFTER_RESULTS}"
            if after_result:  # many templates insist that roles alternate
                plain[-1]["content"] = plain[-1]["content"].removesuffix(_AFTER_RESULTS) + result
            else:
                plain.append({"role": "user", "content": result})
        else:
            plain.append(dict(message))
            calls = [_call(call["function"]) for call in plain[-1].pop("tool_calls", ())]
            plain[-1]["content"] = "\n".join(filter(None, [message["content"], *calls]))
        after_result = message["role"] == "tool"
    if tools:
        instructions = _INSTRUCTIONS.format(tools="\n".join(map(_json, tools)))
        first = plain[0]
        if first["role"] == "system":
            first["content"] += f"\n\n{instructions}"
        elif system_role:
            plain.insert(0, {"role": "system", "content": instructions})
        else:
            first["content"] = f"{instructions}\n\n{first['content']}"
    return plain


def _call(function: dict[str, Any]) -> str:
    call = _json({"name": function["name"], "arguments": function["arguments"]})
    return HERMES.marker + HERMES.lead + call + HERMES.trail


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
