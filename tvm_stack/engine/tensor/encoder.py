"""Sentence embeddings: token ids to rows of a tensor model, and its hidden states to one vector."""

import reprlib
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

from tvm_stack.artifact.tensors import DENSE_FILE, TensorInfo
from tvm_stack.engine.tensor.encoder_text import EncoderText
from tvm_stack.engine.tensor.inputs import Array, check_shapes
from tvm_stack.engine.tensor.jobs import Job, Part, Rows
from tvm_stack.engine.tensor.loop import TensorEngine
from tvm_stack.errors import ArtifactError, GenerationError, RequestError
from tvm_stack.runtime.tensor.memory import Shapes
from tvm_stack.runtime.tensor.packing import packed_inputs, packed_shapes

Text = str | Sequence[int]
Ids = NDArray[np.int32]  # [tokens], or [tokens, 2] with the type of each

_PADDING_TOLERANCE = 1e-3  # relative to a vector's length; a model that rounds worse only loses some batching


class Encoder:
    """Texts share a step whoever sent them. Where they must be padded, only those of like length do."""

    _gives = "an embedding"

    def __init__(
        self, info: TensorInfo, folder: Path, engine: TensorEngine, kind: type[EncoderText] = EncoderText
    ) -> None:
        assert info.encoder is not None
        self._info, self._settings, self._engine = info, info.encoder, engine
        self.text = kind(self._settings, folder)
        try:
            self._dense = load_file(folder / DENSE_FILE) if self._settings.dense else {}
        except (OSError, SafetensorError) as error:
            raise ArtifactError(
                f"Cannot read {folder / DENSE_FILE}: {error}. Rebuild the artifact."
            ) from error

        self.max_tokens = self._settings.max_tokens
        self._modes = self._settings.pooling.split("+")
        self._output = [spec.name for spec in info.outputs].index(self._settings.output)
        last = self._dense.get(f"{len(self._settings.dense) - 1}.bias")
        pooled = int(info.outputs[self._output].shape[-1]) * len(self._modes)
        self._full_width = pooled if last is None else len(last)
        rows, tokens = info.inputs[0].shape
        self._least_rows = rows if isinstance(rows, int) else info.dimension(rows).least
        self._least_tokens = tokens if isinstance(tokens, int) else info.dimension(tokens).least
        self._masked = any(spec.name == "attention_mask" for spec in info.inputs)
        tables = [limits.most for limits in info.indices if limits.input == "input_ids"]
        self._last_id = min(tables, default=self.text.vocab_size - 1)

    @property
    def never_waits(self) -> bool:
        """The first call of `jobs` may wait for the engine, to try whether padding changes a vector."""
        return self._engine.max_batch == 1 or "_ignores_padding" in vars(self)

    @property
    def _packs(self) -> bool:
        return self._engine.packs and self._engine.max_batch > 1 and self._ignores_padding

    def width(self, dimensions: int | None) -> int:
        """Checks a request's `dimensions`, and returns the width of its vectors."""
        if dimensions is not None and not (_is_integer(dimensions) and 1 <= dimensions <= self._full_width):
            message = f"dimensions must be from 1 to {self._full_width}, but is {dimensions!r:.40}."
            raise RequestError(message, "dimensions")
        return min(dimensions or self._settings.dimensions or self._full_width, self._full_width)

    def normalizes(self, dimensions: int | None) -> bool:
        """The checkpoint's own `truncate_dim` cuts a vector that has been normalized."""
        return self._settings.normalize and (dimensions is not None or self.width(None) == self._full_width)

    def tokenize(
        self,
        texts: Sequence[Text],
        field: str,
        keep: int | None = None,
        keeps_end: bool | None = None,
        prompt_name: str | None = None,
    ) -> Iterator[Ids]:
        """A text is cut to `keep` tokens. Without `keep`, one that is too long is refused."""
        if not isinstance(texts, Sequence | np.ndarray):
            message = f"{field} must be a string or a list, but is of type {type(texts).__name__}."
            raise RequestError(message, field)
        keeps_end = self._settings.keeps_end if keeps_end is None else keeps_end
        reader = self.text.with_prompt(prompt_name)
        for index, text in enumerate(texts):
            label = f"{field}[{index}]" if len(texts) > 1 else field
            if prompt_name is not None and not isinstance(text, str):
                raise RequestError(f"{label} is not a string, so it can take no prompt.", "prompt_name")
            yield self._tokens(reader, text, label, keep, keeps_end)

    def jobs(self, texts: Sequence[Ids], dimensions: int | None) -> tuple[list[Job], list[int]]:
        """The jobs, and for each of their rows in turn the place of its text."""
        groups: dict[Hashable, list[int]] = {}
        for place in sorted(range(len(texts)), key=lambda place: -len(texts[place])):
            groups.setdefault(self._group(len(texts[place])), []).append(place)
        finish, most = partial(self._finish, dimensions), self._engine.max_batch
        jobs = [
            Job([texts[place] for place in places], self, group, len(places), most, finish)
            for group, places in groups.items()
        ]
        return jobs, [place for places in groups.values() for place in places]

    def shapes(self, parts: Sequence[Part]) -> Shapes:
        lengths = list(map(len, self._rows(parts)))
        shape = len(lengths), max(self._least_tokens, *lengths)
        return (shape,) * len(self._info.inputs) + (
            packed_shapes(*shape, sum(lengths)) if self._packs else ()
        )

    def _rows(self, parts: Sequence[Part]) -> list[Ids]:
        """A fixed batch is filled with repeats."""
        rows = [row for job, start, end in parts for row in job.inputs[start:end]]
        return rows + rows[:1] * (self._least_rows - len(rows))

    def join(self, parts: Sequence[Part]) -> list[Array]:
        return self._inputs(parts, self._packs)

    def split(self, parts: Sequence[Part], outputs: list[Array]) -> list[list[Array]]:
        return self._vectors(parts, outputs, self._packs)

    def _inputs(self, parts: Sequence[Part], packs: bool) -> list[Array]:
        """Pads on the right, so that positions stay as they are."""
        rows = self._rows(parts)
        lengths = np.array([len(row) for row in rows])
        positions = np.arange(max(lengths.max(), self._least_tokens))
        mask = positions < lengths[:, None]
        ids, types = np.full(mask.shape, self._settings.pad_id), np.zeros(mask.shape, np.int64)
        tokens = np.concatenate(rows)
        ids[mask], types[mask] = tokens.T if tokens.ndim == 2 else (tokens, 0)
        made = {
            "input_ids": ids,
            "attention_mask": mask,
            "token_type_ids": types,
            "position_ids": np.tile(positions, (len(rows), 1)),
        }
        check_shapes(self._info, [ids.shape] * len(self._info.inputs))  # for the model's conditions
        inputs = [made[spec.name].astype(spec.dtype) for spec in self._info.inputs]
        return inputs + (packed_inputs(lengths, len(positions)) if packs else [])

    def _vectors(self, parts: Sequence[Part], outputs: list[Array], packs: bool) -> list[list[Array]]:
        output = outputs[self._output]
        if packs and self._settings.pooling != "none":
            states = iter(np.split(output, list(accumulate(map(len, self._rows(parts))))))
        else:
            states = iter(output)
        return [
            [np.stack([self._project(self._pool(next(states), len(ids))) for ids in job.inputs[start:end]])]
            for job, start, end in parts
        ]

    def _pool(self, states: Array, length: int) -> Array:
        if self._settings.pooling == "none":
            return states.astype(np.float32)
        first = self._settings.unpooled
        states = states[first:length].astype(np.float32)  # [tokens, width]
        return np.concatenate([_pooled(mode, states, first) for mode in self._modes])

    def _project(self, vector: Array) -> Array:
        for index, activation in enumerate(self._settings.dense):
            # This avoids `@`, whose BLAS threads would spin on the kernels' cores.
            vector = (
                np.einsum("oi,i->o", self._dense[f"{index}.weight"], vector) + self._dense[f"{index}.bias"]
            )
            vector = np.tanh(vector) if activation == "tanh" else vector
        return vector

    def _finish(self, dimensions: int | None, results: list[Array]) -> list[Array]:
        vectors = results[0][:, :dimensions]
        if not np.isfinite(vectors).all():
            raise GenerationError(f"The model gave {self._gives} that is not finite. Try an f32 build.")
        if self._settings.normalize:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return [vectors[:, : self.width(dimensions)].copy()]

    def _tokens(self, reader: EncoderText, text: Text, label: str, keep: int | None, keeps_end: bool) -> Ids:
        if isinstance(text, str):
            ids: list[Any] = reader.encode(text, label, keep, keeps_end)
        elif isinstance(text, list | tuple) or (isinstance(text, np.ndarray) and text.ndim == 1):
            ids = reader.check_ids(text, label, keep, keeps_end)
        else:
            problem = f"must be a string or a list of token ids, but is of type {type(text).__name__}"
            raise RequestError(f"{label} {problem}.", label)
        self._check_ids(ids, label)
        return np.array(ids, np.int32)

    def _check_ids(self, ids: list[Any], label: str) -> None:
        least = max(1 if self._masked else self._least_tokens, self._settings.unpooled + 1)
        if len(ids) < least:
            raise RequestError(f"{label} has {len(ids)} tokens, but the model needs {least} or more.", label)
        if set(map(type, ids)) == {int} and 0 <= min(ids) <= max(ids) <= self._last_id:
            return
        for token in ids:
            if not _is_integer(token) or not 0 <= token <= self._last_id:
                shown = reprlib.repr(token)
                message = f"{label} has the token id {shown}, but ids are from 0 to {self._last_id}."
                raise RequestError(message, label)

    def _group(self, length: int) -> Hashable | None:
        if self._engine.max_batch == 1:
            return None
        length = max(length, self._least_tokens)
        if not self._ignores_padding:
            return "text of exactly", length
        if self._packs:
            return "text"
        # Two groups to each doubling of length, so that padding is at most a third of a long row.
        power = 1 << max(length - 1, 15).bit_length()
        return "text of up to", power * 3 // 4 if 16 < length <= power * 3 // 4 else power

    @cached_property
    def _ignores_padding(self) -> bool:
        """A mask hides padding from attention, but not from a convolution along the tokens. So try it."""
        short = max(self._least_tokens, self._settings.unpooled + 3)
        long = min(short + 8, self.max_tokens)
        if not self._masked or long <= short or self._info.conditions:
            return False
        ids = np.linspace(self._last_id // 4, self._last_id, long).astype(np.int32)
        texts = [Part(Job([ids[:length]], self, None), 0, 1) for length in (short, long)]
        ways = (texts[:1], False), (texts, self._engine.packs)
        results = self._engine.wait([Job(self._inputs(*way), Rows(), None) for way in ways])
        alone, padded = (
            self._vectors(x, outputs, packs)[0][0] for (x, packs), outputs in zip(ways, results, strict=True)
        )
        size = max(np.linalg.norm(alone), 1 if self._settings.pairs else 0)  # a score may be near 0
        return bool(np.linalg.norm(alone - padded) <= _PADDING_TOLERANCE * size)


def in_order(results: Sequence[list[Array]], places: list[int], width: int) -> NDArray[np.float32]:
    """[texts, width], from the results and the places of `Encoder.jobs`."""
    vectors, start = np.empty((len(places), width), np.float32), 0
    for (rows,) in results:
        vectors[places[start : start + len(rows)]] = rows
        start += len(rows)
    return vectors


def _pooled(mode: str, states: Array, first: int) -> Array:
    """`states` is [tokens, width], from the position `first` on."""
    match mode:
        case "mean":
            return np.asarray(states.mean(axis=0))
        case "mean_sqrt_len":
            return np.asarray(states.sum(axis=0) / len(states) ** 0.5)
        case "weightedmean":
            return np.average(states, 0, np.arange(first + 1, first + 1 + len(states), dtype=np.float32))
        case "max":
            return np.asarray(states.max(axis=0))
    return np.asarray(states[{"cls": 0, "last": -1}[mode]])


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)
