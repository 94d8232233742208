"""Running a model's draft head, whose keys and values are in the model's own pages."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.entry_points import DRAFT_ENTRY_POINTS
from tvm_stack.runtime.batch import Batch
from tvm_stack.runtime.step_size import StepSize
from tvm_stack.runtime.tensors import host_tensor


class VmDraftHead:
    """A `HeadRunner`, which only a CPU library has."""

    def __init__(
        self, entry_point: Callable[[str], Callable[..., Any]], step: StepSize, shortlist: int
    ) -> None:
        self._input, self._layers, self._head, self._short = map(entry_point, DRAFT_ENTRY_POINTS)
        self.max_step_tokens, self._head_rows, self.shortlist = step.tokens, step.head_rows, shortlist
        self.taps: Any = None  # the model's hidden states in its last step
        self._states: Any = None

    def model_states(self) -> NDArray[np.float32]:
        return np.asarray(np.from_dlpack(self.taps), np.float32)

    def follow(self, batch: Batch, states: NDArray[np.float32]) -> None:
        for start in range(0, len(states), self.max_step_tokens):
            own = slice(start, start + self.max_step_tokens)
            part = replace(
                batch,
                tokens=batch.tokens[own],
                positions=batch.positions[own],
                sequences=batch.sequences[own],
            )
            self._run(part, self._input(states=[_copied(states[own])]))

    def extend(self, batch: Batch, hidden: NDArray[np.float32]) -> None:
        self._run(batch, _copied(hidden))

    def predict(
        self, rows: NDArray[np.int32], short: bool
    ) -> Iterator[tuple[NDArray[np.float32], NDArray[np.float32]]]:
        for start in range(0, len(rows), self._head_rows):
            chunk = _copied(rows[start : start + self._head_rows])
            logits, hidden = (self._short if short else self._head)(rows=[chunk], states=self._states)
            yield from zip(np.from_dlpack(logits), np.array(np.from_dlpack(hidden)), strict=True)

    def _run(self, batch: Batch, hidden: Any) -> None:
        self._states = None  # so that the next ones take their memory
        self._states = self._layers(
            tokens=[_copied(batch.tokens)],
            positions=[_copied(batch.positions)],
            states=[hidden],
            sequences=[_copied(batch.sequences)],
            tables=list(map(_copied, batch.tables)),
        )


def _copied(array: NDArray[Any]) -> Any:
    copy, tensor = host_tensor(array.shape, array.dtype)
    copy[...] = array
    return tensor
