"""The bodies of /v1/completions and /v1/chat/completions."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from tvm_stack.engine.chat.template import ChatSettings
from tvm_stack.engine.input_processor import InputProcessor
from tvm_stack.engine.options import MAX_TOP_LOGPROBS, Options
from tvm_stack.engine.structured.grammar import answer_grammar
from tvm_stack.errors import RequestError
from tvm_stack.server.generation.body import NEUTRAL, Body, ConversationBody, of_prompt, with_verbosity
from tvm_stack.server.generation.reply import Prepared, Prompt, Reply
from tvm_stack.server.openai.choices import echo_of
from tvm_stack.server.openai.replies import ChoicesReply, ReplyFormat
from tvm_stack.server.parsing import Neutral
from tvm_stack.server.responses import Json

MAX_N = 128
MAX_SEQUENCES = 256  # prompts times n

# vLLM's older fields and llama.cpp's, with what each is in structured_outputs.
_CONSTRAINTS = {
    "guided_choice": "choice",
    "guided_regex": "regex",
    "guided_grammar": "grammar",
    "guided_json": "json",
    "grammar": "grammar",
    "json_schema": "json",
}

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Alternatives = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOP_LOGPROBS)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _ChoicesBody(Body, kw_only=True):
    """What both endpoints take."""

    n: Annotated[int, msgspec.Meta(ge=1, le=MAX_N)] = 1
    best_of: int | None = None
    max_tokens: int | None = None
    stop: str | list[str] | None = None
    response_format: dict[str, Any] | None = None
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    # The engine checks what is inside these.
    structured_outputs: Any = None
    guided_choice: Any = None
    guided_regex: Any = None
    guided_grammar: Any = None
    guided_json: Any = None
    grammar: Any = None
    json_schema: Any = None

    def spellings(self) -> dict[str, str]:
        match self._constraints():
            case [name] if name in _CONSTRAINTS:
                return {r"^structured_outputs(\.\w+)?": name}
        return {}

    def choices(self) -> int:
        return self.n

    def reply_maker(self) -> tuple[Callable[[Prepared], Reply], int]:
        usage = bool(self.stream_options.include_usage), bool(self.stream_options.continuous_usage_stats)
        return partial(ChoicesReply, ReplyFormat(self.n, *usage)), 0

    def _own_options(self) -> Options:
        if self.best_of not in (None, self.n):
            raise RequestError(
                f"best_of is {self.best_of}, but this server does not rank answers. "
                f"Leave it out, or set it to n, which is {self.n}.",
                "best_of",
            )
        return Options(max_tokens=self.max_tokens, stop=self.stop or None)

    def _constraints(self) -> list[str]:
        return [
            name for name in ("structured_outputs", *_CONSTRAINTS) if getattr(self, name) not in (None, "")
        ]

    def _structured_outputs(self) -> object:
        match self._constraints():
            case [first, second, *_]:
                raise RequestError(f"{first} and {second} both say what to write. Give only one.", second)
            case [name] if name in _CONSTRAINTS:
                return {_CONSTRAINTS[name]: getattr(self, name)}
        return self.structured_outputs


class CompletionBody(_ChoicesBody, kw_only=True):
    neutral: ClassVar[Neutral] = NEUTRAL | {"add_special_tokens": (True,)}

    prompt: str | list[Any]
    max_tokens: int | None = 16  # OpenAI's default
    logprobs: _Alternatives | None = None
    echo: bool = False
    suffix: str = ""

    def texts(self) -> list[Any]:
        """Each prompt should be text or a list of token ids; the engine checks that."""
        prompt = self.prompt
        return (
            prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
        )

    def prompts(self, processor: InputProcessor, options: Options) -> Iterator[Prompt]:
        if self.echo and self.suffix:
            raise RequestError("echo would show the markup of suffix. Give only one.", "suffix")
        grammar, texts = answer_grammar(self.response_format, self._structured_outputs()), self.texts()
        for index, text in enumerate(texts):
            with of_prompt(index, len(texts)):
                task = processor.text_task(text, grammar, options, self.suffix)
            read = text if self.truncate_prompt_tokens is None else task.ids
            yield Prompt(task, echo_of(read, task.ids, processor.tokenizer) if self.echo else None)

    def sequences(self) -> int:
        count = len(self.texts())
        if count * self.n > MAX_SEQUENCES:
            raise RequestError(
                f"prompt holds {count} prompts and n is {self.n}, but a request may ask for at most "
                f"{MAX_SEQUENCES} answers. Split it into several requests.",
                "prompt",
            )
        return count * self.n

    def _own_options(self) -> Options:
        return super()._own_options() | Options(
            logprobs=self.logprobs, prompt_logprobs=self.logprobs if self.echo else None
        )


class ChatBody(_ChoicesBody, ConversationBody, kw_only=True):
    messages: list[dict[str, Any]]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    # The engine checks what is inside these.
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = None
    verbosity: Literal["low", "medium", "high"] | None = None

    def conversation(self) -> tuple[list[Json], ChatSettings]:
        return self.messages, ChatSettings(
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.response_format,
            structured_outputs=self._structured_outputs(),
            chat_template_kwargs=with_verbosity(self.chat_template_kwargs, self.verbosity),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            reasoning_effort=self.reasoning_effort,
        )

    def _own_options(self) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return super()._own_options() | Options(
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            thinking_token_budget=self.thinking_token_budget,
        )
