"""What a kernel must pass before its speed counts: the reference's values, and the incumbent's very bits."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from tvm_stack.measure.compare import Array, Expected, as_floats, compare
from tvm_stack.measure.subjects import Effort
from tvm_stack.measure.verdict import Rejected
from tvm_stack.measure.workloads import Kernels, Trial, Workload, row_counts
from tvm_stack.runtime.threads import start_workers

_OTHER_THREAD_COUNTS = {"quick": 0, "usual": 1, "thorough": 2}  # these must give the same bits too


class Gate:
    """Checks one op. `threads` is None on a GPU, where only the `exact` order promises the same bits."""

    def __init__(
        self,
        workload: Workload,
        incumbent: Kernels,
        most_rows: int,
        threads: int | None,
        exact: bool,
        fast: bool,
    ) -> None:
        self._workload, self._most_rows, self._threads = workload, most_rows, threads
        self._exact, self._fast = exact, fast
        trial = workload.start(incumbent)
        self._bits = np.concatenate([as_floats(trial.run(batch, exact)) for batch in workload.in_order()])
        self._match_reference(np.arange(workload.size), self._bits)

    def check(self, kernels: Kernels, effort: Effort) -> None:
        """Raises Rejected. One that is "reordered" has passed in the default order."""
        batches = self._workload.ragged(sorted({*row_counts(self._most_rows, effort), *kernels.switches}))
        if self._fast:
            trial = self._workload.start(kernels)
            for batch in batches:
                self._match_incumbent(batch, as_floats(trial.run(batch, False)))
            trial.finish()
        if self._exact:
            trial = self._workload.start(kernels)
            self._same_bits(trial, batches)
            others = [count for count in (1, 2, 3) if count != self._threads] if self._threads else []
            for count in others[: _OTHER_THREAD_COUNTS[effort]]:
                some = batches[count % 2 :: 2 if effort == "thorough" else 4]
                _on_threads(count, partial(self._same_bits, trial, some, f" on {count} threads"))
            trial.finish()

    def _same_bits(self, trial: Trial, batches: list[Array], where: str = "") -> None:
        for batch in batches:
            out, bits = as_floats(trial.run(batch, True)), self._bits[batch]
            if (other := out.view(np.uint32) != bits.view(np.uint32)).any():
                if count := (other & ~(np.isnan(out) & np.isnan(bits))).sum():
                    self._match_incumbent(batch, out)
                    problem = f"{count} of {out.size} values are close but have other bits"
                    raise Rejected("reordered", f"given {len(batch)} rows{where}, {problem}")

    def _match_reference(self, batch: Array, out: Array) -> None:
        workload, rows = self._workload, np.isin(batch, self._workload.sampled)
        at, expected = np.searchsorted(workload.sampled, batch[rows]), workload.expected
        _require(batch, out[rows], Expected(expected.values[at], expected.allowed[at], also=expected.also))

    def _match_incumbent(self, batch: Array, out: Array) -> None:
        """Checks against the reference, and against the incumbent for rows that the reference lacks."""
        self._match_reference(batch, out)
        if (rest := ~np.isin(batch, self._workload.sampled)).any():
            expected, bits = self._workload.expected, self._bits[batch[rest]]
            share = np.median(expected.allowed / (np.abs(expected.values) + _size(expected.values)))
            _require(batch, out[rest], Expected(bits, 2 * share * (np.abs(bits) + _size(bits))))


def _size(values: Array) -> Array:
    return np.sqrt(np.square(values).mean(axis=1, keepdims=True))


def _require(batch: Array, out: Array, expected: Expected) -> None:
    if len(out) and (found := compare("", out, expected)):
        raise Rejected("wrong", f"given {len(batch)} rows, {found.detail}")


def _on_threads(count: int, work: Callable[[], None]) -> None:
    """Each calling thread has a pool of its own, which ends with it."""
    with ThreadPoolExecutor(1, initializer=start_workers, initargs=(count,)) as thread:
        thread.submit(work).result()
