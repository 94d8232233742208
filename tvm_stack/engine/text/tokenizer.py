"""Maps text to token ids, and each token id to its bytes."""

import math
import re
from pathlib import Path
from typing import Protocol

import numpy as np
import tokenizers
from numpy.typing import NDArray

from tvm_stack.artifact.text import TOKENIZER_FILE, TextInfo
from tvm_stack.engine.chat.controls import Controls
from tvm_stack.engine.text.long_texts import encode_in_parts, is_long
from tvm_stack.errors import ArtifactError, RequestError

_SLOW_TEXT = 2048  # characters; encoding this many takes about a millisecond
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# GPT-2's alphabet: printable bytes stand for themselves, and the others are numbered from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer(Protocol):
    known_ids: slice | NDArray[np.intp]  # selects from the logits the ids that have a token
    special_ids: frozenset[int]  # control tokens, which stay out of generated text
    added_tokens: dict[str, int]  # the special tokens, and others that are matched whole

    def encode(self, text: str, add_special_tokens: bool = True, limit: float = math.inf) -> list[int]:
        """A long text may be left unfinished once it has more than `limit` tokens."""

    def controls(self, text: TextInfo, templates: str) -> Controls | None:
        """The control tokens of chats through those templates. None if the model has no text."""

    def token_bytes(self, token: int, first: bool = False) -> bytes:
        """What a token adds to the text; nothing for an unknown id. The first may lose a leading space."""

    def vocabulary(self, size: int) -> list[bytes] | None:
        """The bytes of each id below `size`. None if the model has no text."""


def load_tokenizer(text: TextInfo, folder: Path, vocab_size: int) -> Tokenizer:
    if not text.has_tokenizer:
        return NoTokenizer()
    return FileTokenizer(folder / TOKENIZER_FILE, vocab_size)


class NoTokenizer:
    """Stands in for a missing tokenizer: prompts are token ids, and answers are ids in decimal."""

    def __init__(self) -> None:
        self.known_ids: slice | NDArray[np.intp] = slice(None)
        self.special_ids: frozenset[int] = frozenset()
        self.added_tokens: dict[str, int] = {}

    def controls(self, text: TextInfo, templates: str) -> Controls | None:
        return None

    def encode(self, text: str, add_special_tokens: bool = True, limit: float = math.inf) -> list[int]:
        raise RequestError(
            "The prompt is text, but this model's checkpoint had no tokenizer. "
            "Give token ids, or rebuild from a checkpoint with tokenizer files.",
            "prompt",
        )

    def token_bytes(self, token: int, first: bool = False) -> bytes:
        return b"%d" % token if first else b" %d" % token

    def vocabulary(self, size: int) -> list[bytes] | None:
        return None


class FileTokenizer:
    """A tokenizer.json. Safe to share between threads."""

    def __init__(self, path: Path, vocab_size: int) -> None:
        try:
            self._backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise ArtifactError(f"Cannot read {path}: {error}. Rebuild the artifact.") from error
        name_of = self._backend.id_to_token  # `get_vocab` would hold a copy of every token
        ids = np.flatnonzero([name_of(token) is not None for token in range(vocab_size)])
        if not len(ids):
            raise ArtifactError(f"{path} has none of the model's {vocab_size} tokens. Rebuild the artifact.")
        self.known_ids: slice | NDArray[np.intp] = slice(len(ids)) if ids[-1] == len(ids) - 1 else ids
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, entry in added.items() if entry.special)
        self.added_tokens = {entry.content: token for token, entry in added.items()}

        # Decoders treat the ends of a text specially, so a token is decoded between two plain ones.
        plain = (i for i in map(int, ids) if i not in added and self._decode([i]).isalnum())
        self._anchor = next(plain, int(ids[0]))
        self._anchor_first = len(self._decode([self._anchor]))
        self._anchor_last = len(self._decode([self._anchor] * 2)) - self._anchor_first
        self._bytes: dict[tuple[int, bool], bytes] = {}

    def controls(self, text: TextInfo, templates: str) -> Controls | None:
        return Controls(self._backend, text, templates)

    def encode(self, text: str, add_special_tokens: bool = True, limit: float = math.inf) -> list[int]:
        if is_long(text):
            return self._encode_long(text, add_special_tokens, limit)
        if len(text) < _SLOW_TEXT:
            encoding = self._backend.encode(text, add_special_tokens=add_special_tokens)
        else:  # only the batch form lets go of the GIL, which the engine thread needs
            (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        # If the text brings its own BOS, drop the one that the tokenizer added.
        if len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[:2] == [1, 0]:
            del ids[0]
        return ids

    def token_bytes(self, token: int, first: bool = False) -> bytes:
        if (found := self._bytes.get((token, first))) is None:
            found = self._bytes[token, first] = self._find_bytes(token, first)
        return found

    def vocabulary(self, size: int) -> list[bytes] | None:
        return [self._find_bytes(token, first=False) for token in range(size)]

    def _encode_long(self, text: str, add_special_tokens: bool, limit: float) -> list[int]:
        frame = self._backend.encode(self._decode([self._anchor]), add_special_tokens=add_special_tokens)
        own = [index for index, added in enumerate(frame.special_tokens_mask) if not added]
        before, after = frame.ids[: own[0]], frame.ids[own[-1] + 1 :]
        ids: list[int] = []
        seen: dict[int, int] = {}  # equal ids share one object
        for part in encode_in_parts(self._backend, text):
            ids += map(seen.setdefault, part, part)
            if len(ids) > limit:
                break
        ids[:0] = [] if before == ids[:1] else before
        ids += after
        return ids

    def _find_bytes(self, token: int, first: bool) -> bytes:
        name = self._backend.id_to_token(token)
        if name is None:
            return b""
        text = self._decode([token, self._anchor] if first else [self._anchor, token, self._anchor])
        text = text[0 if first else self._anchor_first : len(text) - self._anchor_last]
        if "\ufffd" in text:  # part of a character: the library gives only text, so read the token's name
            if match := _BYTE_FALLBACK.fullmatch(name):
                return bytes.fromhex(match[1])
            if all(character in _BYTE_OF_CHARACTER for character in name):
                return bytes(_BYTE_OF_CHARACTER[character] for character in name)
        return text.encode()

    def _decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)
