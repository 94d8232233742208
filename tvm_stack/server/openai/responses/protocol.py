"""The body of /v1/responses, as a conversation."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Literal

import msgspec

from tvm_stack.engine.chat.attachments import Attachment, not_inline
from tvm_stack.engine.chat.template import ChatSettings
from tvm_stack.engine.options import Options
from tvm_stack.errors import RequestError
from tvm_stack.server.generation.blocks import unpacked
from tvm_stack.server.generation.body import IDLE, NEUTRAL, ConversationBody, with_verbosity
from tvm_stack.server.generation.history import History, Piece, entries, pieces_of, refuse_type, texts_of
from tvm_stack.server.generation.reply import Prepared, Reply
from tvm_stack.server.openai.responses.replies import ResponseReply
from tvm_stack.server.parsing import Neutral, Part, convert
from tvm_stack.server.responses import Json

STATELESS = "this server stores nothing. Send the whole conversation in input"

_ITEMS = ("message", "reasoning", "function_call", "function_call_output")
_TEXTS = ("input_text", "output_text", "text", "refusal")
_HOSTED = "this server runs no tools, and its model calls only functions"


class _Message(Part):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Json]


class _Image(Part):
    image_url: str = ""
    file_id: str = ""


class _SoundFile(Part):
    data: str


class _Sound(Part):
    input_audio: _SoundFile


class _Thought(Part):
    content: list[Json] = msgspec.field(default_factory=list)
    summary: list[Json] = msgspec.field(default_factory=list)
    encrypted_content: str = ""


class _Call(Part):
    neutral: ClassVar[Neutral] = {"namespace": ()}

    call_id: str
    name: str
    arguments: str


class _Result(Part):
    call_id: str
    output: str | list[Json]


class _Function(Part, omit_defaults=True):
    neutral: ClassVar[Neutral] = {
        "defer_loading": (False,),
        "async": (False,),
        "allowed_callers": (["direct"],),
    }

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Allowed(Part):
    mode: Literal["auto", "required"]
    tools: list[Json]


class _Reasoning(Part):
    neutral: ClassVar[Neutral] = {"context": ("auto",), "mode": ("standard",), "experimental": ({},)}

    effort: str | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None  # its older name


class _Text(Part):
    format: Json = msgspec.field(default_factory=lambda: {"type": "text"})
    verbosity: Literal["low", "medium", "high"] | None = None


class ResponsesBody(ConversationBody, kw_only=True):
    neutral: ClassVar[Neutral] = NEUTRAL | {
        "messages": (),
        "truncation": ("disabled",),
        "context_management": ([],),
        "personality": (),
    }
    # Most of these concern hosted tools and background jobs, which are refused where they are asked for.
    idle: ClassVar[frozenset[str]] = IDLE | {
        *("max_tool_calls", "stream_options", "background_options"),
        *("storage_routing", "access_programs", "image"),
    }

    input: str | list[Json] = msgspec.field(default_factory=list)
    instructions: str | None = None
    max_output_tokens: int | None = None
    stop: str | list[str] | None = None
    tools: list[Json] = msgspec.field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool | None = None
    reasoning: Json = msgspec.field(default_factory=dict)
    text: Json = msgspec.field(default_factory=dict)
    include: list[str] = msgspec.field(default_factory=list)
    chat_template_kwargs: Json | None = None
    metadata: Json = msgspec.field(default_factory=dict)
    # These are declared so that their refusal can give the reason.
    previous_response_id: Any = None
    conversation_id: Any = msgspec.field(default=None, name="conversation")
    prompt: Any = None
    background: bool = False

    def spellings(self) -> dict[str, str]:
        return {
            r"^messages.*": "input",
            r"^max_tokens": "max_output_tokens",
            r"^reasoning_effort": "reasoning.effort",
            r"^response_format(\.json_schema)?": "text.format",
            r"^(tools\[\d+\])\.function": r"\1",
        }

    def conversation(self) -> tuple[list[Json], ChatSettings]:
        stored = {
            "previous_response_id": self.previous_response_id,
            "conversation": self.conversation_id,
            "prompt": self.prompt,
            "background": self.background,
        }
        for name in filter(stored.__getitem__, stored):
            raise RequestError(f"{name} is given, but {STATELESS}, and leave {name} out.", name)
        if "message.output_text.logprobs" in self.include:
            raise RequestError(
                "include asks for message.output_text.logprobs, which only /v1/chat/completions gives. "
                "Leave it out.",
                "include",
            )
        text = convert(self.text, _Text, "text")
        shape = text.format
        if shape.get("type") == "json_schema":
            shape = {"type": "json_schema", "json_schema": shape}
        return self._messages(), ChatSettings(
            tools=[_tool(*entry) for entry in entries(self.tools, "tools")],
            tool_choice=self._tool_choice(),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=shape,
            reasoning_effort=convert(self.reasoning, _Reasoning, "reasoning").effort,
            chat_template_kwargs=with_verbosity(self.chat_template_kwargs, text.verbosity),
        )

    def reply_maker(self) -> tuple[Callable[[Prepared], Reply], int]:
        reasoning = convert(self.reasoning, _Reasoning, "reasoning")
        summary = None if reasoning.summary == "none" else reasoning.summary or reasoning.generate_summary
        absent = {"description": None, "parameters": None, "strict": False}
        repeated = {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "reasoning": {"effort": reasoning.effort, "summary": summary},
            "text": {"format": convert(self.text, _Text, "text").format},
            "tool_choice": self.tool_choice,
            "tools": [absent | tool for tool in self.tools],
        }
        encoded = {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in repeated.items()}
        packs = "reasoning.encrypted_content" in self.include
        return partial(ResponseReply, encoded, summary is not None, packs), sum(map(len, encoded.values()))

    def _own_options(self) -> Options:
        return Options(max_tokens=self.max_output_tokens, stop=self.stop or None)

    def _messages(self) -> list[Json]:
        history = History()
        if self.instructions:
            history.say("system", self.instructions)
        if isinstance(self.input, str):
            history.say("user", self.input)
        else:
            for item, name in entries(self.input, "input"):
                _add_item(history, item, name)
        return history.messages()

    def _tool_choice(self) -> str | Json:
        choice = self.tool_choice
        if isinstance(choice, str):
            return choice
        if choice.get("type") != "allowed_tools":
            return _tool(choice, "tool_choice")
        allowed = convert(choice, _Allowed, "tool_choice")
        tools = [_tool(*entry) for entry in entries(allowed.tools, "tool_choice.tools")]
        return {"type": "allowed_tools", "allowed_tools": {"mode": allowed.mode, "tools": tools}}


def _add_item(history: History, item: Json, name: str) -> None:
    match item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message"):
        case "message":
            message = convert(item, _Message, name)
            history.say(message.role, *_pieces(message.content, f"{name}.content"))
        case "reasoning":
            history.think(_reasoning_of(convert(item, _Thought, name), name))
        case "function_call":
            call = convert(item, _Call, name)
            history.call(call.call_id, call.name, call.arguments)
        case "function_call_output":
            result = convert(item, _Result, name)
            history.result(result.call_id, _pieces(result.output, f"{name}.output"), f"{name}.call_id")
        case "item_reference":
            raise RequestError(
                f"{name} is an item_reference, but {STATELESS}, as clients do with store set to false.", name
            )
        case kind:
            refuse_type(name, kind, _HOSTED, _ITEMS)


def _pieces(content: str | list[Json], name: str) -> list[Piece]:
    return pieces_of(content, name, _TEXTS, {"input_image": _picture, "input_audio": _sound})


def _picture(part: Json, name: str) -> Attachment:
    if (image := convert(part, _Image, name)).file_id:
        raise not_inline(f"{name} names a stored file", name)
    return Attachment("image", image.image_url, name, is_url=True)


def _sound(part: Json, name: str) -> Attachment:
    return Attachment("audio", convert(part, _Sound, name).input_audio.data, name)


def _reasoning_of(thought: _Thought, name: str) -> str:
    if texts := texts_of(thought.content, f"{name}.content", ("reasoning_text", "text")):
        return "\n\n".join(texts)
    if (text := unpacked(thought.encrypted_content)) is not None:
        return text
    texts = texts_of(thought.summary, f"{name}.summary", ("summary_text",))
    if thought.encrypted_content and not texts:
        raise RequestError(
            f"{name}.encrypted_content was made by another server, and cannot be read. Remove the item.",
            f"{name}.encrypted_content",
        )
    return "\n\n".join(texts)


def _tool(tool: Json, name: str) -> Json:
    if tool.get("type") != "function":
        refuse_type(name, tool.get("type"), _HOSTED, ("function",))
    return {"type": "function", "function": msgspec.to_builtins(convert(tool, _Function, name))}
