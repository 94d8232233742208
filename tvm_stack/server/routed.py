"""Making up for what vllm-router loses of a chat, which it parses and writes anew.

It drops a function's `strict` and a tool message's `name`. It also drops, with no error, `tool_calls` and
`content` that it cannot read. A replica sees only what is left, so it refuses what that would look like.
"""

from dataclasses import replace
from typing import Any

from tvm_stack.engine.chat import ChatSettings
from tvm_stack.errors import RequestError
from tvm_stack.server.protocol import ChatBody

_Message = dict[str, Any]

_CALL = '{"id": ..., "type": "function", "function": {"name": ..., "arguments": "a JSON string"}}'


def chat_of(body: ChatBody, behind_router: bool) -> tuple[list[_Message], ChatSettings]:
    if not behind_router:
        return body.messages, body.settings()
    return _restored(body.messages), replace(body.settings(), strict_tools=True)


def _restored(messages: list[_Message]) -> list[_Message]:
    restored: list[_Message] = []
    calls: Any = None  # those that a tool message here may answer
    for index, message in enumerate(messages):
        field, role, content = f"messages[{index}]", message.get("role"), message.get("content")
        if role != "tool":
            calls = message.get("tool_calls")
        elif not calls:
            raise RequestError(
                f"{field} is a tool's result, but no tool_calls came before it. The router drops them unless "
                f"each is {_CALL}. Write them so.",
                field,
            )
        elif name := _name_of(calls, message.get("tool_call_id")):
            message = {"name": name} | message
        if (role == "user" and content == "") or (role == "assistant" and content is None and not calls):
            raise RequestError(
                f"{field} is empty, or the router dropped what it could not read. Give content as a string "
                f"or a list of text parts, and each of any tool_calls as {_CALL}.",
                field,
            )
        restored.append(message)
    return restored


def _name_of(calls: Any, call_id: object) -> object:
    try:
        return next((call["function"]["name"] for call in calls if call["id"] == call_id), None)
    except (TypeError, KeyError):  # not from the router; the engine says what is wrong with them
        return None
