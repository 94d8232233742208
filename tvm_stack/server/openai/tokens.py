"""/tokenize and /detokenize, in the shapes of both vLLM and llama.cpp, vLLM's /render, and the counts."""

from array import array
from typing import Any, ClassVar

from tvm_stack.engine.chat.template import ChatSettings
from tvm_stack.engine.input_processor import InputProcessor
from tvm_stack.errors import RequestError
from tvm_stack.server.generation.body import PROMPT_NEUTRAL, ConversationBody, respelled
from tvm_stack.server.openai.protocol import ChatBody, CompletionBody
from tvm_stack.server.parsing import Fields, Neutral
from tvm_stack.server.pieces import Later
from tvm_stack.server.responses import Json

MAX_TOKENIZE_BYTES = 2 * 2**20  # no context bounds these texts

_BATCH = 1024  # tokens that are written at once


class TokenizeBody(Fields, kw_only=True):
    neutral: ClassVar[Neutral] = PROMPT_NEUTRAL | {"parse_special": (True,), "return_token_strs": (False,)}
    takes_files: ClassVar[bool] = True

    # vLLM's fields
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None
    tools: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    # llama.cpp's fields
    content: str | None = None
    add_special: bool | None = None
    with_pieces: bool = False


class DetokenizeBody(Fields, kw_only=True):
    tokens: list[int]


def tokenize(processor: InputProcessor, body: TokenizeBody, max_context: int) -> Json:
    given = [name for name in ("prompt", "messages", "content") if getattr(body, name) is not None]
    if len(given) != 1:
        raise RequestError(
            f"The request has {' and '.join(given) or 'no text'}; "
            "give exactly one of prompt, messages and content.",
            given[-1] if given else "prompt",
        )
    special = body.add_special if body.add_special_tokens is None else body.add_special_tokens
    if body.messages is None:
        # Each shape keeps its own server's default.
        special = body.prompt is not None if special is None else special
        if len((text := body.prompt or body.content or "").encode()) > MAX_TOKENIZE_BYTES:
            raise RequestError(
                f"{given[0]} is over the limit of {MAX_TOKENIZE_BYTES} bytes. Send less.", given[0]
            )
        ids = processor.tokenize(text, add_special_tokens=special)
    elif special:
        raise RequestError(
            "add_special_tokens is true, but with messages the chat template writes the special tokens. "
            "Leave it out.",
            "add_special_tokens",
        )
    else:
        settings = ChatSettings(
            tools=body.tools,
            chat_template_kwargs=body.chat_template_kwargs,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            reasoning_effort=body.reasoning_effort,
        )
        ids = processor.tokenize(body.messages, settings, limit=MAX_TOKENIZE_BYTES)
    packed = array("i", ids)
    tokens = (_with_piece(processor, token) for token in packed) if body.with_pieces else packed
    return {"tokens": Later(tokens, _BATCH), "count": len(ids), "max_model_len": max_context}


def detokenize(processor: InputProcessor, body: DetokenizeBody) -> Json:
    return {
        name: Later(processor.detokenize(body.tokens), _BATCH, text=True) for name in ("prompt", "content")
    }


def render_chat(processor: InputProcessor, body: ChatBody) -> Json:
    """A router in front of several servers can match prefixes by these."""
    return {"token_ids": Later(array("i", _prompt_ids(processor, body)), _BATCH)}


def render_prompts(processor: InputProcessor, body: CompletionBody) -> list[Json]:
    body.sequences()  # refuses too many
    prompts = body.prompts(processor, body.options())
    return [{"token_ids": Later(array("i", task.ids), _BATCH)} for task, _ in prompts]


def count(processor: InputProcessor, body: ConversationBody) -> Json:
    return {"input_tokens": len(_prompt_ids(processor, body))}


def _prompt_ids(processor: InputProcessor, body: ConversationBody) -> list[int]:
    """They may be more than the context holds."""
    with respelled(body.spellings()):
        if body.truncate_prompt_tokens is None:
            return processor.tokenize(*body.conversation(), limit=MAX_TOKENIZE_BYTES)
        return next(body.prompts(processor, body.options())).task.ids


def _with_piece(processor: InputProcessor, token: int) -> Json:
    data = processor.tokenizer.token_bytes(token)
    try:
        return {"id": token, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(data)}
