"""A text as sequences of tokens."""

import contextlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.manifest import ModelInfo
from tvm_stack.artifact.text import TextInfo
from tvm_stack.engine.text.tokenizer import Tokenizer, load_tokenizer
from tvm_stack.errors import BuildError, RequestError
from tvm_stack.quant import sensitivity
from tvm_stack.quant.recipe import FEWEST_TOKENS, Text
from tvm_stack.support.texts import reference_text

_SHORTEST, _LENGTH = 128, 512  # tokens in a sequence
_OPENINGS = 16  # a model's own text is this many sequences, if their length allows
_CHARACTERS_PER_TOKEN = 16  # more than enough, so that a huge file is not tokenized whole
_MEASURED = 64  # tokens, on which every build is measured and which its self-test repeats
_SAMPLE = (
    "The harbour froze in 1947, so nobody sailed until March.\n\n"
    'Why? "Ice is heavier than it looks," said Maria, who kept the accounts.\n'
    "def total(rows):\n    return sum(row.price for row in rows)\n"
    "Most of the crew found other work that winter, and a few of them never went back to sea. "
    "Those who did spoke of little else for years, though their children soon grew tired of the story."
)


class Samples:
    def __init__(self, folder: Path, info: TextInfo, model: ModelInfo, text: Text | None) -> None:
        if text and not info.has_tokenizer:
            raise BuildError("--calibrate needs a tokenizer, and the checkpoint has none. Add its files.")
        self._folder, self._info, self._model, self._text = folder, info, model, text

    def for_calibration(self, tokens: int) -> NDArray[np.int32]:
        """Of the given text. An encoder-decoder cannot write its own, so it may take the built-in one."""
        if not self._text:
            return self._of_topics(tokens, _SHORTEST)
        sequences = self._sequences(self._text.content, tokens, _LENGTH)
        if sequences.size < FEWEST_TOKENS:
            raise BuildError(
                f"{self._text.path} has {sequences.size} tokens, and calibration needs at least "
                f"{FEWEST_TOKENS}. Give a longer text; some thousands of words are best."
            )
        return sequences

    def openings(self, tokens: int) -> tuple[list[list[int]], int]:
        """Prompts from which the model writes at most so many tokens, and each sequence's whole length.

        Each is a random token, so the text has the languages and subjects that the vocabulary has.
        """
        model = self._model
        longest = min(max(tokens // _OPENINGS, _SHORTEST), _LENGTH, model.max_context)
        count = -(-tokens // longest)
        tokenizer = load_tokenizer(self._info, self._folder, model.vocab_size)
        plain = np.setdiff1d(np.arange(model.vocab_size)[tokenizer.known_ids], [*tokenizer.special_ids])
        prefix = _prefix(tokenizer) if self._info.has_tokenizer else []
        firsts = np.random.default_rng(3).choice(plain, count).tolist()
        return [[*prefix, first] for first in firsts], tokens // count

    def for_sensitivity(self) -> NDArray[np.int32]:
        return self._of_topics(sensitivity.TOKENS, sensitivity.LENGTH)

    def _of_topics(self, tokens: int, length: int) -> NDArray[np.int32]:
        """Tokens of the calibration text, or else of other topics than `verify` reads."""
        length = min(length, self._model.max_context)
        if not self._info.has_tokenizer:
            shape = -(-tokens // length), length
            return np.random.default_rng(1).integers(self._model.input_vocab_size, size=shape, dtype=np.int32)
        text = self._text.content if self._text else reference_text("assignment", "calls", "comparisons")
        return self._sequences(text, tokens, length)

    def for_measuring(self) -> NDArray[np.int32]:
        """[tokens] of a fixed text, or random ones where the model cannot read it."""
        model, rule = self._model, self._model.length_rule
        length = min(_MEASURED, rule.threshold if rule else model.max_context)
        with contextlib.suppress(RequestError):  # no tokenizer, or one that lacks these characters
            ids = load_tokenizer(self._info, self._folder, model.input_vocab_size).encode(_SAMPLE)[:length]
            if len(ids) == length and len(set(ids)) > length // 4 and max(ids) < model.vocab_size:
                return as_answers(np.array(ids, np.int32), self._info)
        return as_answers(
            np.random.default_rng(2).integers(model.vocab_size, size=length, dtype=np.int32), self._info
        )

    def _sequences(self, text: str, tokens: int, length: int) -> NDArray[np.int32]:
        tokenizer = load_tokenizer(self._info, self._folder, self._model.input_vocab_size)
        sequences = token_sequences(tokenizer, text, tokens, min(length, self._model.max_context))
        if sequences.size and sequences.max() >= self._model.input_vocab_size:
            raise BuildError(
                f"The text has the token {sequences.max()}, and the model only "
                f"{self._model.input_vocab_size} tokens. Check that the tokenizer belongs with these weights."
            )
        return as_answers(sequences, self._info)


def as_answers(prompts: NDArray[np.int32], info: TextInfo) -> NDArray[np.int32]:
    """Tokens [..., length] as an encoder-decoder writes them: after its start, and with an end."""
    if (start := info.decoder_start) is None or not prompts.size:
        return prompts
    prompted = info.media.speech and (prompts[..., 0] == start).all()  # as by Whisper's tokenizer
    answers = prompts.copy() if prompted else np.roll(prompts, 1, axis=-1)
    answers[..., 0], answers[..., -1] = start, max(info.end_token_ids, default=start)
    return answers


def token_sequences(tokenizer: Tokenizer, text: str, tokens: int, length: int) -> NDArray[np.int32]:
    """[count, at most `length`], spread evenly over the text. Each begins as a prompt does."""
    count, span = -(-tokens // length), length * _CHARACTERS_PER_TOKEN
    if len(text) > count * span:
        text = "\n".join(text[start : start + span] for start in range(0, len(text), -(-len(text) // count)))
    prefix = _prefix(tokenizer)
    if not (ids := tokenizer.encode(text, add_special_tokens=False)):
        return np.empty((0, 0), np.int32)
    tokens = min(tokens, len(ids) + len(prefix))
    count = -(-tokens // length)
    starts = (i * len(ids) // count for i in range(count))
    size = min(tokens // count - len(prefix), len(ids) // count)
    return np.array([prefix + ids[start : start + size] for start in starts], np.int32)


def _prefix(tokenizer: Tokenizer) -> list[int]:
    """The special tokens that it puts before a prompt."""
    marked, plain = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    return marked[: marked.index(plain[0])] if plain and plain[0] in marked else []
