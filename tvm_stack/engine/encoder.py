"""Sentence embeddings: text to padded rows of a tensor model, and its hidden states to one vector."""

from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

from tvm_stack.artifact.tensors import DENSE_FILE, TensorInfo
from tvm_stack.artifact.text import TOKENIZER_FILE
from tvm_stack.engine.tensor_inputs import Array, check_shapes
from tvm_stack.engine.tensor_loop import Job, Rows, TensorEngine
from tvm_stack.errors import ArtifactError, GenerationError, RequestError

Text = str | Sequence[int]

# Tokenizing takes a hundred times a text's memory, and no real text has this many characters to a token.
_CHARACTERS_PER_TOKEN = 256
_ROUND_BATCHES = 4
_PADDING_TOLERANCE = 1e-3  # of a vector's length; a model that rounds worse only loses some batching


class Tokens(NamedTuple):
    """A checked text."""

    ids: NDArray[np.int64]
    group: Hashable | None


class Encoder:
    """Each text is a job of its own, so that texts of like length share a step whoever sent them."""

    def __init__(self, info: TensorInfo, folder: Path, engine: TensorEngine) -> None:
        assert info.encoder is not None
        self._info, self._settings, self._engine = info, info.encoder, engine
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER_FILE))
        except Exception as error:  # the library raises nothing narrower
            message = f"Cannot read {folder / TOKENIZER_FILE}: {error}. Rebuild the artifact."
            raise ArtifactError(message) from error
        try:
            self._dense = load_file(folder / DENSE_FILE) if self._settings.dense else {}
        except (OSError, SafetensorError) as error:
            raise ArtifactError(
                f"Cannot read {folder / DENSE_FILE}: {error}. Rebuild the artifact."
            ) from error

        self.max_tokens = self._settings.max_tokens
        self.normalizes = self._settings.normalize
        self._output = [spec.name for spec in info.outputs].index(self._settings.output)
        last = self._dense.get(f"{len(self._settings.dense) - 1}.bias")
        self.width = int(info.outputs[self._output].shape[-1]) if last is None else len(last)
        rows, tokens = info.inputs[0].shape
        self._least_rows = rows if isinstance(rows, int) else info.dimension(rows).least
        self._least_tokens = tokens if isinstance(tokens, int) else info.dimension(tokens).least
        self._masked = any(spec.name == "attention_mask" for spec in info.inputs)
        tables = [limits.most for limits in info.indices if limits.input == "input_ids"]
        self._last_id = min(tables, default=self._tokenizer.get_vocab_size() - 1)

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is not None and not (_is_integer(dimensions) and 1 <= dimensions <= self.width):
            message = f"dimensions must be from 1 to {self.width}, but is {dimensions!r:.40}."
            raise RequestError(message, "dimensions")

    def tokenize(self, texts: Sequence[Text], field: str, keep: int | None = None) -> list[Tokens]:
        """A text is cut to its first `keep` tokens. Without `keep`, one that is too long is refused."""
        if not isinstance(texts, Sequence | np.ndarray):
            message = f"{field} must be a string or a list, but is of type {type(texts).__name__}."
            raise RequestError(message, field)
        labels = [f"{field}[{index}]" for index in range(len(texts))] if len(texts) > 1 else [field]
        rows = [self._tokens(text, label, keep) for text, label in zip(texts, labels, strict=False)]
        return [Tokens(ids, self._group(len(ids))) for ids in rows]

    def rounds(self, texts: Sequence[Tokens]) -> Iterator[tuple[list[int], list[Job]]]:
        """Texts' places and jobs, by length and a few batches at a time, so that other callers get turns."""
        order = sorted(range(len(texts)), key=lambda place: len(texts[place].ids))
        size = _ROUND_BATCHES * self._engine.max_batch
        for start in range(0, len(order), size):
            places = order[start : start + size]
            yield places, [Job([texts[place].ids], self, texts[place].group) for place in places]

    def finish(self, results: Sequence[list[Array]], dimensions: int | None) -> NDArray[np.float32]:
        """[texts, dimensions], from the results of their jobs."""
        vectors = np.stack([vector[:dimensions] for (vector,) in results])
        if not np.isfinite(vectors).all():
            raise GenerationError("The model gave an embedding that is not finite. Try an f32 build.")
        if self.normalizes:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors

    def join(self, jobs: Sequence[Job]) -> list[Array]:
        """Pads on the right, so that positions stay as they are. A fixed batch is filled with repeats."""
        rows = [job.inputs[0] for job in jobs]
        rows += rows[:1] * (self._least_rows - len(rows))
        lengths = np.array([len(row) for row in rows])
        positions = np.arange(max(lengths.max(), self._least_tokens))
        mask = positions < lengths[:, None]
        ids = np.full(mask.shape, self._settings.pad_id)
        ids[mask] = np.concatenate(rows)
        made = {
            "input_ids": ids,
            "attention_mask": mask,
            "token_type_ids": np.zeros_like(ids),
            "position_ids": np.tile(positions, (len(rows), 1)),
        }
        check_shapes(self._info, [ids.shape] * len(self._info.inputs))  # for the model's conditions
        return [made[spec.name].astype(spec.dtype) for spec in self._info.inputs]

    def split(self, jobs: Sequence[Job], outputs: list[Array]) -> list[list[Array]]:
        states = outputs[self._output]
        return [[self._project(self._pool(states[row], len(job.inputs[0])))] for row, job in enumerate(jobs)]

    def _pool(self, states: Array, length: int) -> Array:
        if self._settings.pooling == "none":
            return states.astype(np.float32)
        states = states[:length].astype(np.float32)  # [tokens, width]
        match self._settings.pooling:
            case "mean":
                return states.mean(axis=0)
            case "max":
                return states.max(axis=0)
            case place:
                return states[{"cls": 0, "last": -1}[place]].copy()

    def _project(self, vector: Array) -> Array:
        for index, activation in enumerate(self._settings.dense):
            # Not `@`, whose BLAS threads would spin on the kernels' cores.
            vector = (
                np.einsum("oi,i->o", self._dense[f"{index}.weight"], vector) + self._dense[f"{index}.bias"]
            )
            vector = np.tanh(vector) if activation == "tanh" else vector
        return vector

    def _tokens(self, text: Text, label: str, keep: int | None) -> NDArray[np.int64]:
        if isinstance(text, str):
            ids: Sequence[int] = self._encode(text, label, keep)
        elif isinstance(text, list | tuple) or (isinstance(text, np.ndarray) and text.ndim == 1):
            ids = text[:keep]
        else:
            raise RequestError(
                f"{label} must be a string or a list of token ids, but is {text!r:.40}.", label
            )
        if len(ids) > self.max_tokens:
            raise self._too_long(label, f"{len(ids)} tokens")
        least = 1 if self._masked else self._least_tokens
        if len(ids) < least:
            raise RequestError(f"{label} has {len(ids)} tokens, but the model needs {least} or more.", label)
        for token in ids:
            if not _is_integer(token) or not 0 <= token <= self._last_id:
                message = f"{label} has the token id {token!r:.40}, but ids are from 0 to {self._last_id}."
                raise RequestError(message, label)
        return np.array(ids, np.int64)

    def _encode(self, text: str, label: str, keep: int | None) -> list[int]:
        most = max(self.max_tokens * _CHARACTERS_PER_TOKEN, 2**16)
        if len(text) > most and keep is None:
            raise self._too_long(label, f"{len(text)} characters")
        start = self._settings.prefix + text[:most]
        try:
            start.encode()
        except UnicodeEncodeError:
            raise RequestError(f"{label} has a lone surrogate, which is not text.", label) from None
        start = start.lower() if self._settings.lower_case else start
        # Only the batch form lets go of the GIL, which the engine thread needs.
        (encoding,) = self._tokenizer.encode_batch_fast([start], add_special_tokens=False)
        if keep is not None:  # the special tokens stay, as in Transformers
            room = keep - self._tokenizer.num_special_tokens_to_add(False)
            if room < 1:
                raise RequestError(
                    f"{label} cannot be cut to {keep} tokens: none of it would be left.", label
                )
            if len(text) > most and len(encoding) <= room:
                raise RequestError(
                    f"{label} has too few tokens in its first {most} characters to cut.", label
                )
            encoding.truncate(room)
        ids: list[int] = self._tokenizer.post_process(encoding).ids
        return ids

    def _too_long(self, label: str, found: str) -> RequestError:
        return RequestError(
            f"{label} has {found}, but the model reads at most {self.max_tokens} tokens. "
            "Split the text, or set truncate to keep only its start.",
            label,
        )

    def _group(self, length: int) -> Hashable | None:
        if self._engine.max_batch == 1:
            return None
        length = max(length, self._least_tokens)
        if not self._ignores_padding:
            return "text of exactly", length
        # Two groups to each doubling of length, so that padding is at most a third of a long row.
        power = 1 << max(length - 1, 15).bit_length()
        return "text of up to", power * 3 // 4 if 16 < length <= power * 3 // 4 else power

    @cached_property
    def _ignores_padding(self) -> bool:
        """A mask hides padding from attention, but not from a convolution along the tokens. So try it."""
        short = max(self._least_tokens, 3)
        long = min(short + 8, self.max_tokens)
        if not self._masked or long <= short or self._info.conditions:
            return False
        ids = np.linspace(self._last_id // 4, self._last_id, long).astype(np.int64)
        texts = [Job([ids[:length]], self, None) for length in (short, long)]
        steps = [Job(self.join(batch), Rows(), None) for batch in (texts[:1], texts)]
        alone, padded = (self.split(texts[:1], outputs)[0][0] for outputs in self._engine.wait(steps))
        return bool(np.linalg.norm(alone - padded) <= _PADDING_TOLERANCE * np.linalg.norm(alone))


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)
