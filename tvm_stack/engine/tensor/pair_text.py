"""A reranker's query and document as one text's ids, framed and cut as by sentence-transformers."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.tensors import EncoderInfo
from tvm_stack.engine.tensor.encoder_text import EncoderText, check_text
from tvm_stack.errors import RequestError


class Pair(NamedTuple):
    tokens: NDArray[np.int32]  # [tokens, 2]: each one's id and type
    truncated: bool


class PairText(EncoderText):
    def __init__(self, settings: EncoderInfo, folder: Path) -> None:
        super().__init__(settings, folder)
        assert settings.pairs is not None
        # The tokenizer's own frame: runs of its special tokens, and the places of the texts, 0 and 1.
        probe, self._frame = self._tokenizer.encode("a", "a"), list[tuple[list[int] | int, int]]()
        types = probe.type_ids if settings.pairs.typed else [0] * len(probe.ids)
        places = zip(probe.sequence_ids, types, probe.ids, strict=True)
        for (text, kind), run in groupby(places, lambda place: place[:2]):
            self._frame.append(([token for *_, token in run] if text is None else text, kind))
        self._added = probe.sequence_ids.count(None)

    @property
    def reads_both(self) -> bool:
        """A chat template may drop a role that it does not know, or write a list of parts as Python would."""
        if not self._settings.chat:
            return sorted(part for part, _ in self._frame if isinstance(part, int)) == [0, 1]
        rendered = self._rendered({"query": "<a'query>", "document": "<a'document>"}, "A pair")
        return "<a'query>" in rendered and "<a'document>" in rendered and "'type': 'text'" not in rendered

    def pairs(
        self, query: str, documents: Sequence[str], keep: int | None, keeps_end: bool
    ) -> Iterator[Pair]:
        """Each is cut to `keep` tokens. Without `keep`, one that is too long is refused."""
        _check_string(query, "query")
        start = self._readable(query, "query", keep, keeps_end)
        own = [] if self._settings.chat else self.tokenize(self._settings.prefix + start, framed=False)
        for index, document in enumerate(documents):
            _check_string(document, label := f"documents[{index}]")
            part = self._readable(document, label, keep, keeps_end)
            if self._settings.chat:
                text = self._rendered({"query": start, "document": part}, label)
                ids = self._framed(text, max(len(query), len(document)), label, keep, keeps_end)
                kept = self._cut(ids, label, keep, keeps_end)
                yield _pair([(kept, 0)], len(kept) < len(ids))
            else:
                yield self._joined(own, part, (len(query), len(document)), label, keep, keeps_end)

    def _joined(
        self,
        query: list[int],
        document: str,
        characters: tuple[int, int],
        label: str,
        keep: int | None,
        keeps_end: bool,
    ) -> Pair:
        room = (keep or self._settings.max_tokens) - self._added
        if room < 2:
            raise RequestError(f"{label} cannot be cut to {keep} tokens: none of it would be left.", label)
        ids, count, ended = self._inner(document, max(room, len(query)), bool(keep and keeps_end))
        if (truncated := len(query) + count > room) and keep is None:
            found = f"{'' if ended else 'over '}{len(query) + count + self._added} tokens with the query"
            raise self._too_long(label, found)
        texts, lengths = [query, ids], (len(query), count)
        for place, kept in enumerate(longest_first(*lengths, room)):
            if kept == lengths[place]:
                self._check_unshortened(characters[place], label if place else "query")
            texts[place] = texts[place][len(texts[place]) - kept :] if keeps_end else texts[place][:kept]
        return _pair([(texts[x] if isinstance(x, int) else x, kind) for x, kind in self._frame], truncated)

    def _prompted(self, text: str, label: str) -> str:
        """One text by itself is no query, and takes no prompt."""
        return text

    def _sample_ids(self, text: str) -> list[int]:
        return self.ids_of(self._rendered({"query": text, "document": text}, "A pair"))


def longest_first(query: int, document: int, room: int) -> tuple[int, int]:
    """The tokens that each keeps. If both must be cut, the longer keeps the odd one, or else the document."""
    shorter = min(query, document, room // 2)
    longer = min(max(query, document), room - shorter)
    return (longer, shorter) if query > document else (shorter, longer)


def _check_string(text: object, label: str) -> None:
    check_text("" if isinstance(text, str) else text, label)  # only what is read of it must be valid


def _pair(runs: list[tuple[list[int], int]], truncated: bool) -> Pair:
    ids = np.array([token for run, _ in runs for token in run], np.int32)
    types = np.repeat([kind for _, kind in runs], [len(run) for run, _ in runs]).astype(np.int32)
    return Pair(np.stack([ids, types], axis=1), truncated)
