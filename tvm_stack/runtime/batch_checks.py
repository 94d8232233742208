"""Checking a step, and filling in what it left out. Kernels trust its indices."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.manifest import ModelInfo
from tvm_stack.errors import RequestError
from tvm_stack.ops.recurrent import NO_SLOT, own_slots
from tvm_stack.runtime.batch import Batch, token_inputs

_FEW_VALUES = 64  # Python checks so many sooner than NumPy starts


class BatchChecker:
    def __init__(
        self, model: ModelInfo, context: int, step_tokens: int, pages: list[int], slots: int
    ) -> None:
        """`pages` are those of each table's group. Cross-attention's last one holds a row of zeros."""
        self._model, self._context, self._step_tokens = model, context, step_tokens
        self._pages, self._slots, self._token_inputs = pages, slots, token_inputs(model)

    def __call__(self, batch: Batch, drawn_rows: int = 0) -> Batch:
        model, batch = self._model, self._with_tables(batch)
        count, (_, sequences, width) = len(batch.tokens), batch.tables.shape
        if not 0 < count <= self._step_tokens:
            raise RequestError(f"A step has {count} tokens, and must have 1 to {self._step_tokens}.")
        ids = batch.tokens
        if drawn_rows:
            ids = ids[(ids >= 0) | (ids < -drawn_rows)]
        rows, row_width = batch.media.shape
        if rows and (model.max_source or row_width != model.media_width or rows > count):
            raise RequestError(f"A step has media of the shape {batch.media.shape}, which it cannot read.")
        for name, values, end in (
            ("token id", ids, model.input_vocab_size + rows),
            ("position", batch.positions, min(self._context, width * model.page_size)),
            ("sequence", batch.sequences, sequences),
            *(("page", table, pages) for table, pages in zip(batch.tables, self._pages, strict=True)),
            ("wanted row", batch.wanted, count),
        ):
            check_range(name, values, end)
        for name, shape in self._token_inputs.items():
            batch = self._with_input(batch, name, (count, *shape))
        return _with_checked_slots(batch, self._slots) if self._slots else batch

    def _with_tables(self, batch: Batch) -> Batch:
        tables, crosses = batch.tables, bool(self._model.max_source)
        groups = len(self._pages) - crosses
        if tables.ndim == 2:
            tables = np.repeat(tables[None], groups, axis=0)
        if crosses and tables.shape[:-2] == (groups,) and not len(batch.cross_ends):
            tables = np.concatenate([tables, np.full_like(tables[:1], self._pages[-1] - 1)])
            batch = replace(batch, cross_ends=np.zeros_like(batch.positions))
        if tables.shape[:-2] != (len(self._pages),):
            raise RequestError(
                f"A step's tables have the shape {batch.tables.shape}, and must be one table, or one for "
                f"each of the {len(self._pages)} groups of layers."
            )
        return batch if tables is batch.tables else replace(batch, tables=tables)

    def _with_input(self, batch: Batch, name: str, shape: tuple[int, ...]) -> Batch:
        values, positions, model = getattr(batch, name), batch.positions, self._model
        if not len(values) and name != "cross_ends":
            own = positions[:, None].repeat(shape[1], axis=1) if name == "rotary" else positions
            return replace(batch, **{name: own + 1 if name == "lengths" else own})  # type: ignore[arg-type]
        if values.shape != shape:
            raise RequestError(
                f"A step has {shape[0]} tokens and {name} of the shape {values.shape}, "
                f"and must have {name} for each token."
            )
        if name == "rotary":
            check_range("rotary position", values, model.max_context)
        elif name == "cross_ends":
            check_range("source row", values, min(model.max_source, batch.tables.shape[2] * model.page_size))
        elif name == "ends":
            last = np.zeros(batch.tables.shape[1], np.int32)
            np.maximum.at(last, batch.sequences, positions)
            if ((values < positions) | (values > last[batch.sequences])).any():
                raise RequestError("A token's end must be from its own position to its step's last.")
        return batch


def _with_checked_slots(batch: Batch, slots: int) -> Batch:
    sequences, count = batch.sequences, batch.tables.shape[1]
    if np.count_nonzero(np.diff(sequences)) >= np.count_nonzero(np.bincount(sequences)):
        raise RequestError("A step must have each sequence's tokens side by side.")
    if not len(batch.slots):
        sources, own = own_slots(batch.positions, sequences, count)
        batch = replace(batch, sources=sources, slots=own)
    if batch.sources.shape != (count,) or batch.slots.shape != sequences.shape:
        raise RequestError(
            "A step must have a source for each sequence and a slot for each token, or neither."
        )
    check_range("slot", batch.slots, slots)
    check_range("source slot", batch.sources[batch.sources != NO_SLOT], slots)
    return batch


def check_range(name: str, values: NDArray[np.int32], end: int) -> None:
    if values.size <= _FEW_VALUES:
        listed = values.ravel().tolist()
        fits = not listed or (min(listed) >= 0 and max(listed) < end)
    else:
        fits = values.view(np.uint32).max() < end  # as unsigned, a negative is huge
    if not fits:
        bad = values[(values < 0) | (values >= end)][0]
        raise RequestError(f"The {name} {bad} is out of range: it must be from 0 to {end - 1}.")
