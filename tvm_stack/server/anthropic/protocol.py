"""The body of /v1/messages, as a conversation."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Literal

import msgspec

from tvm_stack.engine.chat.attachments import Attachment, not_inline
from tvm_stack.engine.chat.template import ChatSettings
from tvm_stack.engine.options import Options
from tvm_stack.errors import RequestError
from tvm_stack.server.anthropic.replies import MessageReply
from tvm_stack.server.generation.blocks import unpacked
from tvm_stack.server.generation.body import IDLE, NEUTRAL, ConversationBody
from tvm_stack.server.generation.history import History, entries, pieces_of, refuse_type, texts_of
from tvm_stack.server.generation.reply import Prepared, Reply
from tvm_stack.server.parsing import Neutral, Part, convert
from tvm_stack.server.responses import Json

_BLOCKS = {
    "system": ("text",),
    "user": ("text", "image", "tool_result"),
    "assistant": ("text", "thinking", "tool_use"),
}
# Claude Code opens its system prompt with this header. It changes with each request, so in a prompt it would
# defeat the prefix cache.
_BILLING = "x-anthropic-billing-header:"
_KEEP_THINKING = {"type": "clear_thinking_20251015", "keep": "all"}


class _Message(Part):
    role: Literal["system", "user", "assistant"]
    content: str | list[Json]


class _Text(Part):
    text: str


class _Source(Part):
    type: Literal["base64", "url", "file"]
    data: str = ""
    url: str = ""


class _Image(Part):
    source: _Source


class _Thought(Part):
    thinking: str
    signature: str = ""


class _Call(Part):
    id: str
    name: str
    input: Json


class _Result(Part):
    tool_use_id: str
    content: str | list[Json] = ""
    is_error: bool = False


class _Tool(Part):
    neutral: ClassVar[Neutral] = {"defer_loading": (False,), "allowed_callers": (["direct"],)}

    name: str
    input_schema: Json
    description: str | None = None
    input_examples: list[Json] = msgspec.field(default_factory=list)
    strict: bool = False
    eager_input_streaming: bool = False


class _ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Part):
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class _Format(Part):
    type: Literal["json_schema"]
    schema: Json


class _Output(Part):
    neutral: ClassVar[Neutral] = {"task_budget": ()}

    effort: str | None = None
    format: _Format | None = None


class MessagesBody(ConversationBody, kw_only=True):
    neutral: ClassVar[Neutral] = NEUTRAL | {
        **dict.fromkeys(("container", "thread", "resumption", "compaction"), ()),
        "mcp_servers": ([],),
        "context_management": ({}, {"edits": []}, {"edits": [_KEEP_THINKING]}),
        "parallel_tool_calls": (True,),
    }
    # These are for Anthropic's own billing, placement and caches. Fallbacks follow only a refusal.
    idle: ClassVar[frozenset[str]] = IDLE | {
        *("cache_control", "diagnostics", "inference_geo", "speed", "server_timeout_minutes"),
        *("billing_policy", "fallbacks", "fallback_credit_token"),
    }

    messages: list[Json]
    system: str | list[Json] = ""
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[Json] = msgspec.field(default_factory=list)
    tool_choice: Json = msgspec.field(default_factory=dict)
    thinking: Json = msgspec.field(default_factory=dict)
    output_config: Json = msgspec.field(default_factory=dict)
    output_format: _Format | None = None  # the older place of output_config.format
    chat_template_kwargs: Json | None = None
    metadata: Json = msgspec.field(default_factory=dict)

    def spellings(self) -> dict[str, str]:
        return {
            r"^(messages\[\d+\]\.tool_calls.*|continue_final_message)": "messages",
            r"^stop$": "stop_sequences",
            r"^thinking_token_budget": "thinking.budget_tokens",
            r"^reasoning_effort": "output_config.effort",
            r"^response_format(\.json_schema)?": "output_config.format",
            r"^(tools\[\d+\])\.function\.parameters": r"\1.input_schema",
            r"^(tools\[\d+\])\.function": r"\1",
        }

    def conversation(self) -> tuple[list[Json], ChatSettings]:
        choice = convert(self.tool_choice, _ToolChoice, "tool_choice")
        choices = {"any": "required", "tool": {"type": "function", "function": {"name": choice.name}}}
        if choice.type == "tool" and choice.name is None:
            raise RequestError('tool_choice has the type "tool", but no name. Name one.', "tool_choice.name")
        output, thinking = convert(self.output_config, _Output, "output_config"), self._thinking()
        effort = "none" if thinking.type == "disabled" else output.effort or (thinking.type and "medium")
        shape, single = output.format or self.output_format, choice.disable_parallel_tool_use
        messages = self._messages()
        last = messages[-1] if messages else {}
        return messages, ChatSettings(
            tools=[{"type": "function", "function": _function(tool)} for tool in self._tools()],
            tool_choice=choices.get(choice.type, choice.type),
            parallel_tool_calls=None if single is None else not single,
            response_format=shape and {"type": "json_schema", "json_schema": {"schema": shape.schema}},
            reasoning_effort=effort,
            chat_template_kwargs=self.chat_template_kwargs,
            continue_final_message=last.get("role") == "assistant" and "tool_calls" not in last,
        )

    def reply_maker(self) -> tuple[Callable[[Prepared], Reply], int]:
        forced = self.tool_choice.get("type") in ("any", "tool")
        streamed = {
            tool.name for tool in self._tools() if forced or tool.strict or tool.eager_input_streaming
        }
        return partial(MessageReply, streamed, self._thinking().display == "omitted"), 0

    def _own_options(self) -> Options:
        budget = self._thinking().budget_tokens
        return Options(max_tokens=self.max_tokens, stop=self.stop_sequences, thinking_token_budget=budget)

    def _users(self) -> tuple[object, ...]:
        return *super()._users(), self.metadata.get("user_id")

    def _thinking(self) -> _Thinking:
        return convert(self.thinking, _Thinking, "thinking")

    def _tools(self) -> list[_Tool]:
        tools = []
        for tool, name in entries(self.tools, "tools"):
            if (kind := tool.get("type")) not in (None, "custom"):
                reason = "this server runs no tools, and its model knows none without an input_schema"
                refuse_type(name, kind, reason, ("custom",))
            tools.append(convert(tool, _Tool, name))
        return tools

    def _messages(self) -> list[Json]:
        history = History()
        for text in texts_of(self.system, "system", ("text",)):
            if text := text.partition("\n")[2] if text.startswith(_BILLING) else text:
                history.say("system", text)
        for entry, name in entries(self.messages, "messages"):
            message = convert(entry, _Message, name)
            if isinstance(message.content, str):
                history.say(message.role, message.content)
            else:
                for block, block_name in entries(message.content, f"{name}.content"):
                    _add_block(history, message.role, block, block_name)
        return history.messages()


def _add_block(history: History, role: str, block: Json, name: str) -> None:
    if (kind := block.get("type")) not in _BLOCKS[role]:
        refuse_type(name, kind, f"this model reads no such block from the {role}", _BLOCKS[role])
    if kind == "text":
        history.say(role, convert(block, _Text, name).text)
    elif kind == "image":
        history.say(role, _picture(block, name))
    elif kind == "thinking":
        thought = convert(block, _Thought, name)
        history.think(thought.thinking or unpacked(thought.signature) or "")
    elif kind == "tool_use":
        call = convert(block, _Call, name)
        history.call(call.id, call.name, call.input)
    else:
        result = convert(block, _Result, name)
        pieces = pieces_of(result.content, f"{name}.content", ("text",), {"image": _picture})
        if result.is_error:  # templates have no place for the flag
            text = pieces.pop(0) if pieces and isinstance(pieces[0], str) else ""
            pieces.insert(0, f"Error: {text}")
        history.result(result.tool_use_id, pieces, f"{name}.tool_use_id")


def _picture(block: Json, name: str) -> Attachment:
    """Its media_type is not read, since the file says what it is."""
    source = convert(block, _Image, name).source
    if source.type == "file":
        raise not_inline(f"{name} names a stored file", name)
    return Attachment(
        "image", source.data if source.type == "base64" else source.url, name, source.type == "url"
    )


def _function(tool: _Tool) -> Json:
    examples = [f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in tool.input_examples]
    function: dict[str, Any] = {"name": tool.name}
    if tool.description is not None or examples:
        function["description"] = "\n".join(filter(None, [tool.description, *examples]))
    function["parameters"] = tool.input_schema
    return function | {"strict": True} if tool.strict else function
