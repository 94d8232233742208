"""A tensor model's requests as rows, which steps take a part at a time."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import numpy as np

from tvm_stack.engine.tensor.inputs import Array
from tvm_stack.runtime.tensor.memory import Shapes


class Packing(Protocol):
    """How parts of jobs become a step's inputs, and its outputs become their results."""

    def shapes(self, parts: Sequence["Part"]) -> Shapes:
        """The shapes of what `join` would give."""

    def join(self, parts: Sequence["Part"]) -> list[Array]: ...

    def split(self, parts: Sequence["Part"], outputs: list[Array]) -> list[list[Array]]: ...


@dataclass(eq=False)
class Job:
    """Checked inputs. Cancelling `result` drops the rows that have not run."""

    inputs: list[Array]
    packing: Packing
    group: Hashable | None  # only jobs of one group share a step; None runs alone
    rows: int = 1  # a job that cannot be split counts as one row
    most_rows: int = 1  # the limit in a step that it has to itself
    finish: Callable[[list[Array]], list[Array]] = list  # what is kept of each part's results
    result: Future[list[Array]] = field(default_factory=Future)
    submitted_at: float = 0.0
    weight: int = 0  # the size of the whole request that it belongs to, as the bytes of steps
    done: int = 0  # rows that have run
    kept: list[Array] = field(default_factory=list)

    def keep(self, part: "Part", results: list[Array]) -> None:
        if part.is_whole:
            self.kept = results
        else:
            self.kept = self.kept or [np.empty((self.rows, *x.shape[1:]), x.dtype) for x in results]
            for whole, rows in zip(self.kept, results, strict=True):
                whole[part.start : part.end] = rows
        self.done = part.end


class Part(NamedTuple):
    job: Job
    start: int
    end: int

    @property
    def rows(self) -> int:
        return self.end - self.start

    @property
    def is_whole(self) -> bool:
        return self.rows == self.job.rows


def first_rows(jobs: Sequence[Job], count: int) -> list[Part]:
    """The first `count` rows that have not run."""
    parts = []
    for job in jobs:
        parts.append(Part(job, job.done, min(job.rows, job.done + count)))
        if not (count := count - parts[-1].rows):
            break
    return parts


class Rows:
    """Packs tensors along their first axis."""

    def shapes(self, parts: Sequence[Part]) -> Shapes:
        if _is_one_job(parts):
            return tuple(array.shape for array in parts[0].job.inputs)
        rows = sum(part.rows for part in parts)
        return tuple((rows, *array.shape[1:]) for array in parts[0].job.inputs)

    def join(self, parts: Sequence[Part]) -> list[Array]:
        if _is_one_job(parts):
            return parts[0].job.inputs
        slices = ([array[start:end] for array in job.inputs] for job, start, end in parts)
        return [np.concatenate(arrays) for arrays in zip(*slices, strict=True)]

    def split(self, parts: Sequence[Part], outputs: list[Array]) -> list[list[Array]]:
        if _is_one_job(parts):
            return [outputs]
        edges = [0, *accumulate(part.rows for part in parts)]
        if any(len(output) != edges[-1] for output in outputs):
            raise ValueError(f"an output does not have the {edges[-1]} rows of the inputs")
        # Copies, so that keeping one result does not keep the whole batch.
        return [[output[start:end].copy() for output in outputs] for start, end in pairwise(edges)]


def _is_one_job(parts: Sequence[Part]) -> bool:
    return len(parts) == 1 and parts[0].is_whole
