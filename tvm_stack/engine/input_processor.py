"""Turns a caller's prompt and options into checked requests. It runs on the caller's thread."""

import reprlib
from array import array
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from tvm_stack.artifact.text import GenerationRules, TextInfo
from tvm_stack.engine.chat.markup import Markup
from tvm_stack.engine.chat.output_parser import AnswerParser, Parser
from tvm_stack.engine.chat.prompts import ChatPrompts, checked_text
from tvm_stack.engine.chat.template import ChatSettings, Message
from tvm_stack.engine.chat.template_files import load_templates
from tvm_stack.engine.media.attached import after_cut
from tvm_stack.engine.media.item import Media
from tvm_stack.engine.media.readers import Readers
from tvm_stack.engine.media.source_text import text_source
from tvm_stack.engine.options import Options, SamplingParams, resolve
from tvm_stack.engine.request import FIRST_MASK_SECONDS, Request
from tvm_stack.engine.sampling.logits_processor import LogitsProcessor
from tvm_stack.engine.sampling.rules import Rules
from tvm_stack.engine.sampling.sampler import Sampler
from tvm_stack.engine.sampling.thinking_budget import ThinkingBudget
from tvm_stack.engine.structured.constraints import CompiledGrammar, GrammarCompiler
from tvm_stack.engine.structured.grammar import Grammar, answer_grammar
from tvm_stack.engine.structured.repeats import DistinctDetokenizer, DistinctParser
from tvm_stack.engine.text.detokenizer import Detokenizer, Stops
from tvm_stack.engine.text.infill import infill
from tvm_stack.engine.text.limits import longest_prompt, too_long
from tvm_stack.engine.text.long_texts import is_long
from tvm_stack.engine.text.tokenizer import load_tokenizer
from tvm_stack.errors import ArtifactError, RequestError

Prompt = str | Sequence[int]

_SHORT_PROMPT = 256  # tokens


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


@dataclass(frozen=True)
class Task:
    """A prompt as token ids, and the form of its answer."""

    ids: list[int]
    field: str  # the request field that holds the prompt
    starts_text: bool  # the answer continues no text of the prompt's
    hidden: frozenset[int]  # tokens that add no text, unless the request asks to see special ones
    grammar: Grammar | None = None
    new_parser: Callable[[], Parser] | None = None  # for a chat
    ends: frozenset[int] = frozenset()  # tokens that end this answer, beside the model's own
    media: Sequence[Media] = ()
    file_bytes: int = 0  # at most what those hold


@dataclass(frozen=True)
class Plan:
    """Checked options and a compiled grammar, which all prompts and choices of a request share."""

    params: SamplingParams
    rules: Rules
    stops: Stops
    grammar: CompiledGrammar | None
    hidden: frozenset[int]  # tokens that add no text


class InputProcessor:
    def __init__(
        self,
        text: TextInfo,
        folder: Path,
        vocab_size: int,
        max_context: int,
        chat_template: str | None = None,
        readers: Readers | None = None,
        max_source: int = 0,
    ) -> None:
        """`chat_template` is a source that takes the place of the artifact's templates.

        With `max_source`, an encoder reads a prompt of up to so many tokens, and the context is the answer's.
        """
        self.tokenizer = load_tokenizer(text, folder, vocab_size)
        self.template, self.tool_template = load_templates(
            text, folder, self.tokenizer, max_context, chat_template
        )
        if not text.generation_rules.fits(vocab_size):
            raise ArtifactError("The manifest's generation rules name unknown tokens. Rebuild the artifact.")
        self.readers = readers or Readers(text.media)
        self.generation_defaults = text.generation_defaults
        self._rules, self._no_rules = Rules(text.generation_rules), Rules(GenerationRules())
        self._text = text
        self._vocab_size = vocab_size
        self._max_context, self._max_source = max_context, max_source
        self._max_prompt = max_source or max_context
        self._too_long: Callable[[str, str], RequestError] = lambda size, field: too_long(
            size, max_source or max_context, field, not max_source
        )
        templates = self.template, self.tool_template
        self._chats = ChatPrompts(text, self.tokenizer, templates, self.readers, self._too_long)
        self._end_ids = frozenset(text.end_token_ids)
        self._hidden_ids = self._end_ids | self.tokenizer.special_ids
        self._hidden_by_markup: dict[Markup, frozenset[int]] = {}
        self.grammars = GrammarCompiler(self.tokenizer, vocab_size, self._end_ids)

    def tokenize(
        self,
        text_or_messages: str | Sequence[Message],
        settings: ChatSettings | None = None,
        add_special_tokens: bool = True,
        limit: float = np.inf,
    ) -> list[int]:
        """`add_special_tokens` is for text: a chat template writes its own. `limit` is for a chat."""
        if isinstance(text_or_messages, str):
            return self.tokenizer.encode(checked_text(text_or_messages, "prompt"), add_special_tokens)
        ids = self._chats.render(text_or_messages, settings or ChatSettings(), limit).ids
        if len(ids) > limit:
            raise self._too_long(f"{len(ids)} tokens or more", "messages")
        return ids

    def detokenize(self, ids: Sequence[int]) -> Iterator[str]:
        """The text of token ids, special tokens included, in pieces."""
        ids = _token_ids(ids, "tokens", "a list of token ids")
        self._check_ids(ids, "tokens", "tokens")
        return Detokenizer(self.tokenizer, frozenset(), starts_text=True).pieces(array("i", ids))

    def text_task(
        self,
        prompt: Prompt,
        grammar: Grammar | None = None,
        options: Options | None = None,
        suffix: str | None = None,
    ) -> Task:
        """The task of continuing text or token ids, or of writing what comes between text and a `suffix`."""
        kept, ends = self._kept(options), frozenset[int]()
        if suffix not in (None, ""):
            if kept:
                raise RequestError(
                    "truncate_prompt_tokens would cut the markup of suffix. Give only one.", "suffix"
                )
            prompt, ends = infill(prompt, suffix, self.tokenizer.added_tokens)
        if isinstance(prompt, str):
            if kept and len(prompt) > longest_prompt(self._max_prompt):
                raise self._too_long(f"{len(prompt)} characters", "prompt")
            limit = np.inf if kept else self._max_prompt
            ids = self.tokenizer.encode(checked_text(prompt, "prompt"), True, limit) if prompt else []
        else:
            ids = _token_ids(prompt, "prompt", "text or a list of token ids")
        ids = self._checked(
            self._end_of(ids, kept), "prompt", whole=not isinstance(prompt, str) or not is_long(prompt)
        )
        return Task(
            ids, "prompt", self._hidden_ids.issuperset(ids), self._hidden_ids | ends, grammar, ends=ends
        )

    def chat_task(
        self, messages: Sequence[Message], settings: ChatSettings, options: Options | None = None
    ) -> Task:
        """The task of writing the assistant's next turn."""
        kept = self._kept(options)
        salt = str((options or {}).get("cache_salt") or "")
        template, tools, chat, prompt, whole, media = self._chats.render(
            messages, settings, np.inf if kept else self._max_prompt, salt
        )
        if self._max_source and settings.continue_final_message:
            name = "continue_final_message"
            raise RequestError(f"An encoder-decoder starts each answer anew. Leave out {name}.", name)
        markup, start = template.format.markup, template.start(prompt, chat)
        markup = markup if tools else structs.replace(markup, calls=())
        grammar = answer_grammar(settings.response_format, settings.structured_outputs, markup, start, tools)
        functions = {function.name: function.parameters for function in tools.functions} if tools else {}
        new_parser: Callable[[], Parser] = partial(AnswerParser, markup, start, functions)
        if grammar and grammar.outlines:
            new_parser = partial(DistinctParser, new_parser, grammar.outlines)
        ids = self._checked(self._end_of(whole, kept), "messages", whole=not is_long(prompt))
        if removed := len(whole) - len(ids):
            media = after_cut(media, removed + (ids[0] != whole[removed]), removed)  # BOS may have stayed
        return Task(
            ids,
            "messages",
            not settings.continue_final_message,
            self._hidden_but(markup),
            grammar,
            new_parser,
            media=media,
            file_bytes=sum(each.file_bytes for each in chat.attachments),
        )

    def plan(self, options: Options, task: Task) -> Plan:
        """The plan also serves any other task with the same grammar and hidden tokens."""
        params = resolve(options, self.generation_defaults)
        self._check_ids(params.logit_bias, "logit_bias", "logit_bias")
        self._check_ids(params.stop_token_ids, "stop_token_ids", "stop_token_ids")
        if task.grammar and params.ignore_eos:
            raise RequestError(
                f"ignore_eos asks for text after the answer's end, which {task.grammar.field} forbids. "
                "Give only one.",
                "ignore_eos",
            )
        rules = self._rules if params.checkpoint_settings else self._no_rules
        strings = params.stop if params.ignore_eos else (*params.stop, *rules.settings.stop_strings)
        hidden = task.hidden if params.skip_special_tokens else self._end_ids | task.ends
        hidden |= params.stop_token_ids
        stops = Stops(strings, self._hidden_named(strings, hidden))
        grammar = self.grammars.compile(task.grammar, task.hidden) if task.grammar else None
        return Plan(params, rules, stops, grammar, hidden)

    def request(self, task: Task, plan: Plan, choice: int = 0) -> Request:
        """Each choice of a prompt has a random stream of its own."""
        source = task.ids if self._text.decoder_start is not None and not task.media else []
        task = self._answering(task, plan) if source else task
        params, ids, ends = plan.params, task.ids, self._end_ids | task.ends
        most = self._most_tokens(task, plan)
        stops, budget = ends | params.stop_token_ids, self._thinking_budget(task, plan)
        processor = LogitsProcessor(params, ids, most, stops, plan.rules, plan.grammar, budget, source)
        sampler = Sampler(params, self.tokenizer.known_ids, processor, choice)
        detokenizer = Detokenizer(self.tokenizer, plan.hidden, task.starts_text)
        if task.grammar and (outlines := task.grammar.outlines):
            parser = task.new_parser() if task.new_parser else None
            detokenizer = DistinctDetokenizer(self.tokenizer, plan.hidden, task.starts_text, outlines, parser)
        request = Request(ids, params, most, ends, sampler, detokenizer, plan.stops, task.media)
        request.mask_seconds = FIRST_MASK_SECONDS if plan.grammar else 0
        request.given = source or ids
        return request

    def continuation(self, ids: Sequence[int], source: Prompt | Media | None, options: Options) -> Request:
        """The request to go on from token ids. An encoder-decoder's begin its answer to `source`."""
        if (source is None) != (self._text.decoder_start is None):
            raise RequestError("An encoder-decoder needs `source`, and no other model takes it.", "source")
        if source is None:
            return self.completion(ids, options)
        ids = _token_ids(ids, "token_ids", "a list of token ids")
        if not 0 < len(ids) <= self._max_context:
            raise RequestError(f"token_ids must have 1 to {self._max_context} tokens.", "token_ids")
        self._check_ids(ids, "token_ids", "token_ids")
        item = source if isinstance(source, Media) else self._source_of(self.text_task(source))
        task = Task(ids, "token_ids", True, self._hidden_ids, media=[item])
        return self.request(task, self.plan(options, task))

    def completion(
        self, prompt: Prompt, options: Options, response_format: Mapping[str, Any] | None = None
    ) -> Request:
        task = self.text_task(prompt, answer_grammar(response_format), options)
        return self.request(task, self.plan(options, task))

    def chat(
        self, messages: Sequence[Message], options: Options, settings: ChatSettings | None = None
    ) -> Request:
        task = self.chat_task(messages, settings or ChatSettings(), options)
        return self.request(task, self.plan(options, task))

    def _answering(self, task: Task, plan: Plan) -> Task:
        """An encoder-decoder's decoder begins with its start token, and reads the prompt as its source."""
        if plan.params.prompt_logprobs is not None:
            raise RequestError(
                "An encoder reads this model's prompt, whose tokens therefore have no logprobs. "
                "Leave out prompt_logprobs, or echo.",
                "prompt_logprobs",
            )
        assert self._text.decoder_start is not None
        return replace(task, ids=[self._text.decoder_start], starts_text=True, media=[self._source_of(task)])

    def _source_of(self, task: Task) -> Media:
        if not self._max_source:
            raise RequestError(
                "This model transcribes sound, and continues no text. Give it a sound.", task.field
            )
        return text_source(task.ids)

    @cached_property
    def _hidden_spellings(self) -> dict[int, str]:
        spell = self.tokenizer.token_bytes
        spellings = {token: spell(token).decode(errors="replace").strip() for token in self._hidden_ids}
        return {token: spelling for token, spelling in spellings.items() if spelling}

    def _hidden_named(self, stops: Sequence[str], hidden: frozenset[int]) -> dict[int, str]:
        """The hidden tokens that a stop string spells."""
        text = "\0".join(stops)
        named = self._hidden_spellings.items() if text else ()
        return {token: spelling for token, spelling in named if spelling in text and token in hidden}

    def _hidden_but(self, markup: Markup) -> frozenset[int]:
        """The parser must see markup, even where that is special tokens."""
        if markup not in self._hidden_by_markup:
            text = markup.text
            shown = {token for token, spelling in self._hidden_spellings.items() if spelling in text}
            self._hidden_by_markup[markup] = self._hidden_ids - (shown - self._end_ids)
        return self._hidden_by_markup[markup]

    def _kept(self, options: Options | None) -> int | None:
        """How many of the prompt's tokens to keep, if the request asks for it to be truncated."""
        if not options or options.get("truncate_prompt_tokens") is None:
            return None
        params = resolve(options, self.generation_defaults)
        if params.truncate_prompt_tokens != -1:
            return params.truncate_prompt_tokens
        if self._max_source:
            return self._max_source
        room = 1 if params.max_tokens is None else params.max_tokens
        if room >= self._max_context:
            raise RequestError(
                f"max_tokens is {room}, which leaves none of the context's {self._max_context} tokens for "
                "a truncated prompt. Lower it.",
                "max_tokens",
            )
        return self._max_context - room

    def _end_of(self, ids: list[int], kept: int | None) -> list[int]:
        """A BOS token stays, since many models write nonsense without theirs."""
        if kept is None or len(ids) <= kept:
            return ids
        return [ids[0], *ids[1 - kept :]] if ids[0] == self._chats.bos and kept > 1 else ids[-kept:]

    def _checked(self, ids: list[int], field: str, whole: bool) -> list[int]:
        """Unless `whole`, tokenizing may have stopped once the context was full."""
        if not ids:
            raise RequestError("The prompt is empty; it needs at least one token.", field)
        if len(ids) > self._max_prompt:
            raise self._too_long(f"{len(ids)} tokens" if whole else f"{len(ids)} tokens or more", field)
        self._check_ids(ids, "The prompt", field)
        return ids if len(ids) <= _SHORT_PROMPT else list(map(self._every_id.__getitem__, ids))

    @cached_property
    def _every_id(self) -> list[int]:
        """A prompt that shares these objects takes 8 bytes a token, and not 40."""
        return list(range(self._vocab_size))

    def _thinking_budget(self, task: Task, plan: Plan) -> ThinkingBudget | None:
        if (tokens := plan.params.thinking_token_budget) is None:
            return None
        if task.new_parser is None:
            raise RequestError(
                "thinking_token_budget needs messages, whose template marks the reasoning. Leave it out.",
                "thinking_token_budget",
            )
        detokenizer = Detokenizer(self.tokenizer, plan.hidden, task.starts_text)
        return ThinkingBudget(
            tokens, detokenizer, task.new_parser(), lambda text: self.tokenizer.encode(text, False)
        )

    def _most_tokens(self, task: Task, plan: Plan) -> int:
        most, length, rules = plan.params.max_tokens, len(task.ids), plan.rules.settings
        if length == self._max_context and most != 0:
            raise self._too_long(f"{length} tokens", task.field)
        if most is None and (rules.max_new_tokens or rules.max_length):
            most = rules.max_new_tokens or rules.max_length - length
            if most < 1:
                raise RequestError(
                    f"The prompt has {length} tokens, and the checkpoint's max_length ends an answer at "
                    f"{rules.max_length}. Give max_tokens.",
                    "max_tokens",
                )
            most = max(most, plan.params.min_tokens)
        return self._max_context - length if most is None else min(most, self._max_context - length)

    def _check_ids(self, ids: Collection[int], subject: str, field: str) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self._vocab_size:
                raise RequestError(
                    f"{subject} has token id {token}, but this model's ids run from 0 to "
                    f"{self._vocab_size - 1}. Use the model's own tokenizer.",
                    field,
                )


def _token_ids(prompt: Any, field: str, wanted: str) -> list[int]:
    ids = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
    if (
        not isinstance(ids, Sequence)
        or isinstance(ids, bytes | bytearray)
        or not all(kind is int or issubclass(kind, np.integer) for kind in set(map(type, ids)))
    ):
        raise RequestError(f"{field} must be {wanted}, but is {reprlib.repr(prompt):.40}.", field)
    return list(map(int, ids))
