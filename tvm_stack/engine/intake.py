"""A caller's prompt and options into a checked request. It runs on the caller's thread."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from tvm_stack.artifact.text import CHAT_TEMPLATE_FILE, TOOL_TEMPLATE_FILE, TextInfo
from tvm_stack.engine.adjustments import Adjustments
from tvm_stack.engine.answers import AnswerParser
from tvm_stack.engine.chat import ChatSettings, ChatTemplate, Message
from tvm_stack.engine.constraints import GrammarCompiler
from tvm_stack.engine.detokenizer import Detokenizer
from tvm_stack.engine.grammar import Grammar, answer_grammar
from tvm_stack.engine.markup import THINK_END, THINK_START
from tvm_stack.engine.options import Options, SamplingParams, resolve
from tvm_stack.engine.request import Request
from tvm_stack.engine.sampler import Sampler
from tvm_stack.engine.tokenizer import load_tokenizer
from tvm_stack.engine.tools import Toolbox, toolbox
from tvm_stack.errors import ArtifactError, RequestError

Prompt = str | Sequence[int]

# Tokenizing takes about a hundred times the text's memory, so a huge prompt is first tried in part.
_TRIAL_CHARACTERS_PER_TOKEN = 16
_MIN_TRIAL_CHARACTERS = 2**18


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


class Intake:
    def __init__(self, text: TextInfo, folder: Path, vocab_size: int, max_context: int) -> None:
        self.tokenizer = load_tokenizer(text, folder, vocab_size)
        self.template = _load_template(text, folder / CHAT_TEMPLATE_FILE) if text.has_chat_template else None
        self._tool_template = (
            _load_template(text, folder / TOOL_TEMPLATE_FILE) if text.has_tool_template else self.template
        )
        self.generation_defaults = text.generation_defaults
        self._vocab_size = vocab_size
        self._max_context = max_context
        self._end_ids = frozenset(text.end_token_ids)
        self._hidden_ids = self._end_ids | self.tokenizer.special_ids
        self._grammars = GrammarCompiler(self.tokenizer, vocab_size, self._end_ids)

    def tokenize(
        self,
        text_or_messages: str | Sequence[Message],
        settings: ChatSettings | None = None,
        add_special_tokens: bool = True,
    ) -> list[int]:
        """`add_special_tokens` is for text: a chat template writes its own."""
        if isinstance(text_or_messages, str):
            return self.tokenizer.encode(_unicode(text_or_messages, "prompt"), add_special_tokens)
        *_, prompt = self._render(text_or_messages, settings or ChatSettings())
        return self.tokenizer.encode(prompt, add_special_tokens=False)

    def detokenize(self, ids: Sequence[int]) -> str:
        """The text of token ids, special tokens included."""
        ids = _token_ids(ids, "tokens", "a list of token ids")
        self._check_ids(ids, "tokens", "tokens")
        detokenizer = Detokenizer(self.tokenizer, frozenset(), starts_text=True)
        return "".join(map(detokenizer.push, ids)) + detokenizer.flush()

    def completions(
        self, prompt: Prompt, options: Sequence[Options], response_format: Mapping[str, Any] | None = None
    ) -> list[Request]:
        """For each entry of `options`, a request to continue text or token ids."""
        grammar = answer_grammar(response_format)
        if isinstance(prompt, str):
            ids = self._encode(_unicode(prompt, "prompt"), "prompt", add_special_tokens=True)
        else:
            ids = _token_ids(prompt, "prompt", "text or a list of token ids")
        starts_text = all(token in self._hidden_ids for token in ids)
        return self._requests(ids, options, "prompt", starts_text, self._hidden_ids, grammar)

    def chats(
        self, messages: Sequence[Message], options: Sequence[Options], settings: ChatSettings
    ) -> list[tuple[Request, AnswerParser]]:
        """For each entry of `options`, a request for the assistant's next turn, and a parser for its text."""
        template, tools, prompt = self._render(messages, settings)
        thinking = template.thinking(prompt, settings)
        markup = template.markup if tools else None
        grammar = answer_grammar(settings.response_format, thinking, tools, markup)
        # The template writes BOS itself if the model wants one.
        ids = self._encode(prompt, "messages", add_special_tokens=False)
        markers = [*(markup.tokens if markup else ()), *(THINK_START, THINK_END) * template.knows_thinking]
        requests = self._requests(ids, options, "messages", True, self._hidden_but(markers), grammar)
        names = {function.name for function in tools.functions} if tools else set()
        return [(request, AnswerParser(thinking, markup, names)) for request in requests]

    def completion(self, prompt: Prompt, options: Options) -> Request:
        return self.completions(prompt, [options])[0]

    def chat(self, messages: Sequence[Message], options: Options) -> Request:
        return self.chats(messages, [options], ChatSettings())[0][0]

    def either(self, prompt: Prompt | Sequence[Message], options: Options) -> Request:
        if is_chat(prompt):
            return self.chat(cast(Sequence[Message], prompt), options)
        return self.completion(cast(Prompt, prompt), options)

    def _render(
        self, messages: Sequence[Message], settings: ChatSettings
    ) -> tuple[ChatTemplate, Toolbox | None, str]:
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise RequestError(
                f"messages is {messages!r:.40}, but must be a list with at least one message, "
                'such as [{"role": "user", "content": "Hello"}].',
                "messages",
            )
        tools = toolbox(settings.tools, settings.tool_choice, settings.parallel_tool_calls)
        template = self._tool_template if tools else self.template
        if template is None:
            raise RequestError(
                "This model has no chat template, so it cannot take messages. "
                "Give it a plain prompt, or build its instruction-tuned variant.",
                "messages",
            )
        if tools and tools.required and settings.parallel_tool_calls is None and not template.knows_tools:
            tools = replace(tools, parallel=False)  # a model that never learned calls repeats them for ever
        if tools and settings.strict_tools:
            tools = replace(tools, functions=tuple(replace(each, strict=True) for each in tools.functions))
        prompt = template.render(messages, tools.definitions if tools else None, settings)
        return template, tools, _unicode(prompt, "messages")

    def _hidden_but(self, markers: Collection[str]) -> frozenset[int]:
        """The parser must see markers, even those that are special tokens."""
        if not markers:
            return self._hidden_ids
        wanted = {marker.encode() for marker in markers if marker}
        special = self._hidden_ids - self._end_ids
        return self._hidden_ids - {t for t in special if self.tokenizer.token_bytes(t).strip() in wanted}

    def _encode(self, text: str, field: str, add_special_tokens: bool) -> list[int]:
        trial = max(_MIN_TRIAL_CHARACTERS, _TRIAL_CHARACTERS_PER_TOKEN * self._max_context)
        if len(text) > trial and (count := len(self.tokenizer.encode(text[:trial]))) > 2 * self._max_context:
            raise self._too_long(f"more than {count}", field)
        return self.tokenizer.encode(text, add_special_tokens) if text else []

    def _requests(
        self,
        ids: list[int],
        options: Sequence[Options],
        field: str,
        starts_text: bool,
        hidden: frozenset[int],
        grammar: Grammar | None,
    ) -> list[Request]:
        settings = [resolve(entry, self.generation_defaults) for entry in options]
        if not ids:
            raise RequestError("The prompt is empty; it needs at least one token.", field)
        room = self._max_context - len(ids)
        if any(room < (0 if params.max_tokens == 0 else 1) for params in settings):
            raise self._too_long(str(len(ids)), field)
        self._check_ids(ids, "The prompt", field)
        for params in settings:
            self._check_params(params, grammar)
        constraint = self._grammars.compile(grammar, hidden) if grammar else lambda: None
        known, ends = self.tokenizer.known_ids, self._end_ids
        return [
            Request(
                ids,
                params,
                room if params.max_tokens is None else min(params.max_tokens, room),
                ends,
                Sampler(params, known, Adjustments(params, ids, ends, constraint())),
                Detokenizer(self.tokenizer, hidden, starts_text),
            )
            for params in settings
        ]

    def _check_params(self, params: SamplingParams, grammar: Grammar | None) -> None:
        self._check_ids(params.logit_bias, "logit_bias", "logit_bias")
        if grammar and params.ignore_eos:
            raise RequestError(
                f"ignore_eos asks for text after the answer's end, which {grammar.field} forbids. "
                "Give only one.",
                "ignore_eos",
            )

    def _check_ids(self, ids: Collection[int], subject: str, field: str) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self._vocab_size:
                raise RequestError(
                    f"{subject} has token id {token}, but this model's ids run from 0 to "
                    f"{self._vocab_size - 1}. Use the model's own tokenizer.",
                    field,
                )

    def _too_long(self, count: str, field: str) -> RequestError:
        return RequestError(
            f"The prompt has {count} tokens, but the maximum context length is {self._max_context} tokens, "
            "the answer included. Shorten the prompt, or load the model with a longer context.",
            field,
        )


def _load_template(text: TextInfo, path: Path) -> ChatTemplate:
    try:
        return ChatTemplate(path.read_text(encoding="utf-8"), text.special_tokens)
    except (OSError, UnicodeDecodeError) as error:
        raise ArtifactError(f"Cannot read {path}: {error}. Rebuild the artifact.") from error


def _token_ids(prompt: Any, field: str, wanted: str) -> list[int]:
    ids = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
    if (
        not isinstance(ids, Sequence)
        or isinstance(ids, bytes | bytearray)
        or not all(type(token) is int or isinstance(token, np.integer) for token in ids)
    ):
        raise RequestError(f"{field} must be {wanted}, but is {prompt!r:.40}.", field)
    return list(map(int, ids))


def _unicode(text: str, field: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{field} has the lone surrogate {text[error.start]!r}, which is not text. Give valid Unicode.",
            field,
        ) from None
    return text
