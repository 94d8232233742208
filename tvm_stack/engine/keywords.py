"""The keyword arguments of a language model's methods."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, cast

from tvm_stack.engine.chat.template import ChatSettings
from tvm_stack.engine.options import Options
from tvm_stack.errors import RequestError

_FOR_ANY_PROMPT = ("response_format", "structured_outputs")


class ChatKeywords(TypedDict, total=False):
    """The fields of `ChatSettings`, which mean what they do over HTTP."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    response_format: Mapping[str, Any] | None
    structured_outputs: Mapping[str, Any] | None
    reasoning_effort: str | None
    chat_template_kwargs: dict[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None


class Keywords(Options, ChatKeywords, total=False):
    suffix: str | None


def split_keywords(keywords: Mapping[str, Any], chat: bool) -> tuple[Options, ChatSettings, str | None]:
    """The last is the suffix."""
    if unknown := sorted(keywords.keys() - Keywords.__optional_keys__):
        raise TypeError(
            f"unknown option {unknown[0]!r}; the options are {', '.join(Keywords.__annotations__)}"
        )
    options = {name: value for name, value in keywords.items() if value is not None}
    settings = {name: options.pop(name) for name in ChatKeywords.__annotations__ if name in options}
    suffix = options.pop("suffix", None)
    if chat and suffix:
        raise RequestError(
            "suffix is for a plain prompt, and this is a list of messages. Leave it out.", "suffix"
        )
    if not chat and (name := next((name for name in settings if name not in _FOR_ANY_PROMPT), None)):
        raise RequestError(
            f"{name} is for a list of messages, and this is a plain prompt. Leave it out.", name
        )
    return cast(Options, options), ChatSettings(**settings), suffix
