"""A sentence encoder's texts as token ids, framed as the model was trained to see them."""

from collections import deque
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import tokenizers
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

    def ids_of(self, text: str) -> list[int]:
        """Tokenizes a short text, whatever the model's limit."""
        ids: list[int] = self._tokenizer.encode(self._prompted(text, "A text")).ids
        return ids

    def encode(self, text: str, label: str, keep: int | None, keeps_end: bool) -> list[int]:
        """A text is cut to `keep` tokens. Without `keep`, one that is too long is refused."""
        limit, most = keep or self._settings.max_tokens, self._most_characters
        if len(text) > most and keep is None:
            raise self._too_long(label, f"{len(text)} characters")
        part = text[-most:] if keeps_end else text[:most]
        try:
            part.encode()
        except UnicodeEncodeError:
            raise RequestError(f"{label} has a lone surrogate, which is not text.", label) from None
        prompted = self._prompted(part, label)
        inner: deque[int] = deque(maxlen=limit + 1 if keeps_end else None)
        count = len(self._before) + len(self._after)
        parts = encode_in_parts(self._tokenizer, prompted)
        for ids in parts:
            inner += ids
            count += len(ids)
            if count > limit and not (keep and keeps_end):
                break
        if count > limit and keep is None:
            raise self._too_long(label, f"{'' if next(parts, None) is None else 'over '}{count} tokens")
        if count <= limit and len(text) > most:
            raise RequestError(f"{label} has too few tokens in {most} characters to cut.", label)
        return self._cut([*self._before, *inner, *self._after], label, keep, keeps_end)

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
        prompt = self._settings.prefix
        if (chat := self._settings.chat) is None:
            return prompt + text
        turns = [("system", prompt), ("user", text)] if prompt else [("user", text)]
        messages = [
            {"role": role, "content": [{"type": "text", "text": content}] if chat.structured else content}
            for role, content in turns
        ]
        try:
            self._template = self._template or Template(self._source, 2 * self._most_characters)
            return self._template.render(
                chat.variables | {"messages": messages, "tools": None, "documents": None}
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"{label} fails in the model's chat template: {error!s:.300}", label) from None

    def _chat_framing(self) -> tuple[list[int], list[int]]:
        """What two texts have in common. The head ends with its special tokens, as a prompt may follow."""
        one, other = self.ids_of("0"), self.ids_of("1 2 3 4")
        added = self._tokenizer.get_added_tokens_decoder()
        head = takewhile(added.__contains__, _shared_start(one, other))
        tail = _shared_start(one[::-1], other[::-1])[::-1]
        return list(head), tail if len(tail) < min(len(one), len(other)) else []

    def _shown(self, ids: list[int]) -> str:
        return f"{ids} ({''.join(str(self._tokenizer.id_to_token(token)) for token in ids)!r})"

    def _too_long(self, label: str, found: str) -> RequestError:
        return RequestError(
            f"{label} has {found}, but the model reads at most {self._settings.max_tokens} tokens. "
            "Split the text, or set truncate to have it cut.",
            label,
        )


def _shared_start(one: list[int], other: list[int]) -> list[int]:
    return [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def _lower_case(tokenizer: tokenizers.Tokenizer) -> None:
    """Makes lower-casing the first normalizer, so that special tokens in the text keep their case."""
    own: Any = tokenizer.normalizer
    parts = [] if own is None else list(own) if type(own).__name__ == "Sequence" else [own]
    if not any(isinstance(part, normalizers.Lowercase) for part in parts):
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *parts])
