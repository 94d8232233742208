"""A sentence encoder's texts as token ids, framed as the model was trained to see them."""

import copy
from collections import deque
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

import tokenizers
from msgspec.structs import replace
from tokenizers import normalizers

from tvm_stack.artifact.tensors import EncoderInfo
from tvm_stack.artifact.text import CHAT_TEMPLATE_FILE, TOKENIZER_FILE
from tvm_stack.engine.chat.sandbox import Template
from tvm_stack.engine.text.long_texts import encode_in_parts
from tvm_stack.errors import ArtifactError, RequestError

SEND_TEXT = "Send text instead. In LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False."

# This bounds the time spent on one text. No real text has so many characters to a token.
_CHARACTERS_PER_TOKEN = 256
_BYTE_TOKENS = 256  # the first ids of OpenAI's tokenizers, with which any text may begin or end


class EncoderText:
    """Every text's ids begin with `head` and end with `tail`, such as [CLS] and [SEP]."""

    def __init__(self, settings: EncoderInfo, folder: Path) -> None:
        self._settings = settings
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER_FILE))
            self._source = (folder / CHAT_TEMPLATE_FILE).read_text("utf-8") if settings.chat else ""
        except Exception as error:  # the library raises nothing narrower
            message = f"Cannot read the tokenizer's files in {folder}: {error}. Rebuild the artifact."
            raise ArtifactError(message) from error
        self._most_characters = max(settings.max_tokens * _CHARACTERS_PER_TOKEN, 2**16)
        self._template: Template | None = None
        self.vocab_size: int = self._tokenizer.get_vocab_size()
        if settings.lower_case:
            _lower_case(self._tokenizer)
        probe = self._tokenizer.encode("a")
        inner = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        first, last = (inner[0], inner[-1] + 1) if inner else (len(probe.ids), len(probe.ids))
        self._before, self._after = probe.ids[:first], probe.ids[last:]  # what the tokenizer adds
        self.head, self.tail = self._chat_framing() if settings.chat else (self._before, self._after)

    @property
    def is_recognizable(self) -> bool:
        """Whether the framing tells this model's ids from those of another tokenizer."""
        framing = self.head + self.tail
        if not self._tokenizer.get_added_tokens_decoder().keys() & framing and self._settings.chat:
            return False
        return len(framing) > 1 or any(token >= _BYTE_TOKENS for token in framing)

    def with_prompt(self, name: str | None) -> Self:
        """With one of the checkpoint's named prompts in the place of its default."""
        if name is None:
            return self
        if not isinstance(name, str) or name not in (prompts := self._settings.prompts):
            known = ", ".join(self._settings.prompts) or "none that a request can choose"
            raise RequestError(
                f"prompt_name is {name!r:.40}, and the model's prompts are: {known}.", "prompt_name"
            )
        other = copy.copy(self)
        other._settings = replace(self._settings, prefix=prompts[name])
        other.head, other.tail = other._chat_framing() if self._settings.chat else (self.head, self.tail)
        return other

    def ids_of(self, text: str) -> list[int]:
        """Tokenizes a short text, whatever the model's limit."""
        ids: list[int] = self._tokenizer.encode(self._prompted(text, "A text")).ids
        return ids

    def encode(self, text: str, label: str, keep: int | None, keeps_end: bool) -> list[int]:
        """A text is cut to `keep` tokens. Without `keep`, one that is too long is refused."""
        prompted = self._prompted(self._readable(text, label, keep, keeps_end), label)
        return self._cut(self._framed(prompted, len(text), label, keep, keeps_end), label, keep, keeps_end)

    def tokenize(self, text: str, framed: bool) -> list[int]:
        """A text of any length, as the model reads it if `framed`, and otherwise with nothing added."""
        check_text(text, "The text")
        parts = encode_in_parts(self._tokenizer, self._prompted(text, "The text") if framed else text)
        ids = [token for part in parts for token in part]
        return [*self._before, *ids, *self._after] if framed else ids

    def piece(self, token: int) -> str:
        return str(self._tokenizer.id_to_token(token))

    def detokenize(self, ids: Sequence[int]) -> str:
        if wrong := [token for token in ids if not 0 <= token < self.vocab_size]:
            raise RequestError(
                f"tokens has {wrong[0]}, but ids are from 0 to {self.vocab_size - 1}.", "tokens"
            )
        return str(self._tokenizer.decode_batch([ids], skip_special_tokens=False)[0])

    def _readable(self, text: str, label: str, keep: int | None, keeps_end: bool) -> str:
        """As much of a text as is worth tokenizing."""
        most = self._most_characters
        if len(text) > most and keep is None:
            raise self._too_long(label, f"{len(text)} characters")
        check_text(part := text[-most:] if keeps_end else text[:most], label)
        return part

    def _framed(self, text: str, whole: int, label: str, keep: int | None, keeps_end: bool) -> list[int]:
        """All the ids, or more than `keep` of them. `whole` is the length of what `text` was made from."""
        limit, added = keep or self._settings.max_tokens, len(self._before) + len(self._after)
        inner, count, ended = self._inner(text, limit - added, bool(keep and keeps_end))
        if count + added > limit and keep is None:
            raise self._too_long(label, f"{'' if ended else 'over '}{count + added} tokens")
        if count + added <= limit:
            self._check_unshortened(whole, label)
        return [*self._before, *inner, *self._after]

    def _inner(self, text: str, enough: int, keeps_end: bool) -> tuple[list[int], int, bool]:
        """More than `enough` ids from its start or its end; their count; and whether that is all."""
        inner: deque[int] = deque(maxlen=max(enough, 0) + 1 if keeps_end else None)
        count, parts = 0, encode_in_parts(self._tokenizer, text)
        for ids in parts:
            inner += ids
            count += len(ids)
            if count > enough and not keeps_end:
                return list(inner), count, next(parts, None) is None
        return list(inner), count, True

    def _check_unshortened(self, length: int, label: str) -> None:
        """For a text all of whose tokens are kept."""
        if length > self._most_characters:
            raise RequestError(
                f"{label} has too few tokens in {self._most_characters} characters to cut.", label
            )

    def check_ids(self, ids: Sequence[Any], label: str, keep: int | None, keeps_end: bool) -> list[Any]:
        """A caller's own ids, which must be framed as a text would be."""
        if self._settings.unpooled:
            problem = "is token ids, which do not show the prompt that this model's pooling leaves out"
            raise RequestError(f"{label} {problem}. {SEND_TEXT}", label)
        ends = [*ids[: len(self.head)], *ids[len(self.head) :][-len(self.tail) :][: len(self.tail)]]
        if ends != self.head + self.tail:
            needs = (("begin", self.head), ("end", self.tail))
            framing = " and ".join(f"{verb} with {self._shown(ids)}" for verb, ids in needs if ids)
            raise RequestError(
                f"{label} is token ids that do not {framing}, as all of this model's do, so they may be "
                f"another tokenizer's. {SEND_TEXT}",
                label,
            )
        if keep is None and len(ids) > self._settings.max_tokens:
            raise self._too_long(label, f"{len(ids)} tokens")
        return self._cut(ids, label, keep, keeps_end)

    def _cut(self, ids: Sequence[Any], label: str, keep: int | None, keeps_end: bool) -> list[Any]:
        """The framing stays, as in sentence-transformers, which keeps only the end of a chat template."""
        if keep is None or len(ids) <= keep:
            return list(ids)
        if keep <= len(self.head) + len(self.tail):
            raise RequestError(f"{label} cannot be cut to {keep} tokens: none of it would be left.", label)
        if keeps_end:
            return [*self._before, *ids[len(self._before) - keep :]]
        return [*ids[: keep - len(self.tail)], *self.tail]

    def _prompted(self, text: str, label: str) -> str:
        return self._rendered({"user": text}, label) if self._settings.chat else self._settings.prefix + text

    def _rendered(self, turns: dict[str, str], label: str) -> str:
        """`turns` are texts by their roles."""
        chat, prompt = self._settings.chat, self._settings.prefix
        assert chat is not None
        messages = [
            {"role": role, "content": [{"type": "text", "text": content}] if chat.structured else content}
            for role, content in (({"system": prompt} if prompt else {}) | turns).items()
        ]
        try:
            self._template = self._template or Template(self._source, 3 * self._most_characters)
            return self._template.render(
                chat.variables | {"messages": messages, "tools": None, "documents": None}
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"{label} fails in the model's chat template: {error!s:.300}", label) from None

    def _sample_ids(self, text: str) -> list[int]:
        return self.ids_of(text)

    def _chat_framing(self) -> tuple[list[int], list[int]]:
        """What two texts have in common. The head ends with its special tokens, as a prompt may follow."""
        one, other = map(self._sample_ids, ("0", "1 2 3 4"))
        added = self._tokenizer.get_added_tokens_decoder()
        head = takewhile(added.__contains__, _shared_start(one, other))
        tail = _shared_start(one[::-1], other[::-1])[::-1]
        return list(head), tail if len(tail) < min(len(one), len(other)) else []

    def _shown(self, ids: list[int]) -> str:
        return f"{ids} ({''.join(map(self.piece, ids))!r})"

    def _too_long(self, label: str, found: str) -> RequestError:
        return RequestError(
            f"{label} has {found}, but the model reads at most {self._settings.max_tokens} tokens. "
            "Split the text, or set truncate to have it cut.",
            label,
        )


def check_text(text: object, label: str) -> None:
    if not isinstance(text, str):
        raise RequestError(f"{label} must be a string, but is of type {type(text).__name__}.", label)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(f"{label} has a lone surrogate, which is not text.", label) from None


def _shared_start(one: list[int], other: list[int]) -> list[int]:
    return [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def _lower_case(tokenizer: tokenizers.Tokenizer) -> None:
    """Makes lower-casing the first normalizer, so that special tokens in the text keep their case."""
    own: Any = tokenizer.normalizer
    parts = [] if own is None else list(own) if type(own).__name__ == "Sequence" else [own]
    if not any(isinstance(part, normalizers.Lowercase) for part in parts):
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *parts])
