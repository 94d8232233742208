"""Measuring what `--quant` costs a tensor model, and mending it where that is too much.

First outlier channels move into the weights. Then matrices whose error stands out get wider formats, and
then as many others as it takes. A loss is an output's RMS error over its size.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from tvm_stack.building.tensor.check import Case
from tvm_stack.building.tensor.formats import Plan, Site, Storage
from tvm_stack.building.tensor.shipped import Shipped, rounded_rows
from tvm_stack.formats import Format, codec_of
from tvm_stack.formats.codec import limits_of
from tvm_stack.frontend.tensor_source import Tensors
from tvm_stack.ir.tensor_graph import Array
from tvm_stack.ops.quantize import rounded_input
from tvm_stack.quant.shifts import balancing_shifts, factors
from tvm_stack.selftest.tensor_answers import difference

_SAMPLED_ROWS = 64  # this many rows stand for a matrix
# Whether a tower's reader loses little by these outputs for the self-test's inputs, which are None if the
# run failed. Its last call gets those that ship.
Accepts = Callable[[Tensors | None], bool]


@dataclasses.dataclass(frozen=True)
class Mended:
    plan: Plan
    losses: dict[str, float]  # of each output on the self-test's inputs, against the source
    summary: str


def mend(
    shipped: Shipped,
    asked: Plan,
    quant: str,
    examples: Sequence[Tensors],
    public: Case | None,
    accepts: Accepts | None = None,
) -> Mended:
    """The user's `examples` may decide a format. Shifts tell of values, so they come from `public` alone."""
    most = limits_of(quant).output_error
    with np.errstate(all="ignore"):
        mender = _Mender(shipped, asked, [*examples, *(public[:1] if public else ())])
        before, plan = mender.loss, mender.plan
        if public:
            mender.shift(shipped.exact(public[0])[1] if examples else mender.samples, most)
        mender.widen_unusual(most)
        mender.widen_until(lambda: mender.loss <= most)
        if accepts and public:
            mender.widen_until(lambda: accepts(shipped.run(public[0], mender.plan)))
        losses = _losses(shipped, mender.plan, *public) if public else {}
    summary = f"At {quant}, its outputs are within {mender.loss:.2g} of their size from those at f32"
    shifted = sum(bool(storage.shifts) for storage in mender.plan.values())
    widened = sum(mender.plan[site].format != asked[site].format for site in asked)
    if shifted or widened:
        was = "overflowed" if math.isinf(before) or plan != asked else f"were {before:.2g} off"
        summary += (
            f". Unmended they {was}; of {len(asked)} matrices, {shifted} were rescaled and {widened} widened"
        )
    return Mended(mender.plan, losses, summary + ".")


def _losses(shipped: Shipped, plan: Plan, inputs: Tensors, expected: Tensors) -> dict[str, float]:
    """Measures with rounded inputs and without, since the two errors may cancel in a small output."""
    runs = [outputs for rounds in (True, False) if (outputs := shipped.run(inputs, plan, rounds))]
    return {
        name: max((difference(outputs[name], x, largest=False) for outputs in runs), default=math.inf)
        for name, x in expected.items()
    }


class _Mender:
    def __init__(self, shipped: Shipped, asked: Plan, cases: Sequence[Tensors]) -> None:
        self._shipped, self._cases = shipped, cases
        runs = [shipped.exact(inputs) for inputs in cases]
        self._exact = _joined([outputs for outputs, _ in runs])
        self.samples = {
            site: np.concatenate([rows[site] for _, rows in runs]) for site in (runs[0][1] if runs else ())
        }
        self._errors: dict[tuple[Site, Storage], float] = {}
        self.plan = {site: self._held(site, storage) for site, storage in asked.items()}
        self.loss = self._measure(self.plan)

    def shift(self, samples: dict[Site, Array], goal: float) -> None:
        changes = {}
        for site, x in samples.items():
            storage, x = self.plan[site], x[np.isfinite(x).all(axis=1)]
            if len(x) and not site.is_table and storage.format.quantized:
                shifted = Storage(storage.format, balancing_shifts(x, self._some_rows(site)))
                if shifted.shifts and self._error(site, shifted) < self._error(site, storage) / 2:
                    changes[site] = self._held(site, shifted)
        self._try(changes, goal)

    def widen_unusual(self, goal: float) -> None:
        changes = {}
        for site, storage in self.plan.items():
            most = codec_of(storage.format).limits.matmul_error
            while self._error(site, storage) > most:
                changes[site] = storage = _widened(storage)
        self._try(changes, goal)

    def widen_until(self, is_sound: Callable[[], bool]) -> None:
        """Each round widens by one step the matrices that make up half of the squared error."""
        while not is_sound():
            errors = {
                s: self._error(s, storage) for s, storage in self.plan.items() if storage.format.bits < 32
            }
            sites = sorted(errors, key=lambda site: -errors[site])
            if not sites:
                return
            squares = np.cumsum([errors[site] ** 2 for site in sites])
            count = sum(map(math.isinf, errors.values())) or 1 + int((squares <= squares[-1] / 2).sum())
            self.plan |= {site: self._held(site, _widened(self.plan[site])) for site in sites[:count]}
            self.loss = self._measure(self.plan)

    def _try(self, changes: Plan, goal: float) -> None:
        """Mends cost speed, so they must halve a loss that is tolerable. With no float output, none shows."""
        if changes:
            loss = self._measure(plan := self.plan | dict(changes))
            if loss <= self.loss * (0.9 if self.loss > goal else 0.5):
                self.plan, self.loss = plan, loss

    def _measure(self, plan: Plan) -> float:
        runs = [outputs for inputs in self._cases if (outputs := self._shipped.run(inputs, plan)) is not None]
        if len(runs) < len(self._cases):
            return math.inf
        losses = (difference(x, self._exact[name], largest=False) for name, x in _joined(runs).items())
        return max(losses, default=0.0)

    def _held(self, site: Site, storage: Storage) -> Storage:
        """Gives that storage, or the first wider one whose format can hold the values."""
        while storage.format.bits < 32:
            try:
                self._shipped.constants.encoded(self._shipped.weight(site, storage))
                break
            except OverflowError:
                storage = _widened(storage)
        return storage

    def _some_rows(self, site: Site) -> Array:
        matrix = self._shipped.constants.array(site.weight)
        return matrix[:: max(len(matrix) // _SAMPLED_ROWS, 1)]

    def _error(self, site: Site, storage: Storage) -> float:
        """Measures the error of rounding this matrix alone, on exact inputs."""
        if (site, storage) not in self._errors:
            x, form = self.samples.get(site, np.empty((0, 0))), self._shipped.weight(site, storage).format
            x, error = x[np.isfinite(x).all(axis=1)], 0.0
            if len(x) and form.bits < 32 and site.is_table:
                error = _share(rounded_rows(x, form) - x, np.square(x - _middle(x)))
            elif len(x) and form.bits < 32:
                error = _matmul_error(x, self._some_rows(site), form, factors(storage.shifts, x.shape[1]))
            self._errors[site, storage] = error
        return self._errors[site, storage]


def _matmul_error(x: Array, rows: Array, form: Format, scale: Array) -> float:
    ours = rounded_input(x / scale, form) @ rounded_rows(rows * scale, form).T
    return _share(ours - x @ rows.T, np.square(x - _middle(x)) @ np.square(rows).T)


def _middle(x: Array) -> Array:
    """What all rows share, which says nothing of an input and would hide what the rest loses."""
    return np.median(x, axis=0) if np.ptp(x, axis=0).any() and len(x) > 2 else np.zeros_like(x[0])


def _share(errors: Array, squares: Array) -> float:
    """The RMS of errors [rows, channels] over each channel's size, so that a large one hides no other."""
    sizes = squares.mean(axis=0, dtype=np.float64)
    sizes = np.sqrt(sizes + 0.1 * np.median(sizes))
    share = float(np.sqrt(np.square(errors / np.where(sizes > 0, sizes, np.inf)).mean()))
    return share if math.isfinite(share) else math.inf


def _widened(storage: Storage) -> Storage:
    form = codec_of(storage.format).widenings[0]
    return Storage(form, storage.shifts if form.quantized else ())


def _joined(runs: Sequence[Tensors]) -> dict[str, Array]:
    """The float outputs of all cases. An integer, such as a class, changes at any near tie."""
    names = [name for name, x in runs[0].items() if x.dtype.kind not in "biu"] if runs else []
    return {name: np.concatenate([outputs[name].ravel() for outputs in runs]) for name in names}
