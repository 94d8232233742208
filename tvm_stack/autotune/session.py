"""A device's trial of one library: each variant's gate, their race, and the self-test of the winners."""

import copy
import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvm_stack.autotune.job import Job
from tvm_stack.autotune.record import DeviceRecord, Outcome
from tvm_stack.errors import DeviceError
from tvm_stack.measure.catalog import SHORT_STEPS
from tvm_stack.measure.subjects import Effort, Matmul
from tvm_stack.measure.verdict import Race, Rejected, summarize, weighted_gain
from tvm_stack.measure.worker import Inline, NotStarted, Worker
from tvm_stack.runtime.memory import byte_size
from tvm_stack.selftest.result import SelfTest

PATIENCE = 60.0  # seconds after which a kernel has hung
_SOFTWARE_PATIENCE = 10  # times as long, since such a driver compiles each shader for the processor
_SLOWEST_LOAD = 2e7  # bytes of weights in a second
_TRIAL = "tvm_stack.autotune.trial:Trial"
_LANES = 4  # variants in one race, beside the first
_VERBS = {
    "wrong": "disagrees with its reference",
    "reordered": "gives other bits",
    "failed": "fails",
    "crashed": "faults",
    "killed": "was cut short",
    "hung": "hangs",
}


class Plan(NamedTuple):
    """How much a session tries."""

    effort: Effort = "quick"  # how hard each gate checks
    rounds: int = 0  # the most in a race; with 0, nothing is timed
    seconds: float = 0  # for the races of all entries; with `extras`, for their gates too
    extras: bool = False  # it also tries the variants that a first load leaves out, as far as time allows
    patience: float | None = None


CHECK = Plan()
FIRST_LOAD = Plan(rounds=12, seconds=6)


class _LibraryFailure(Exception):
    def __init__(self, status: str, test: SelfTest) -> None:
        self.status, self.test = status, test


class Session:
    """A session goes on from an earlier record, and gates nothing again that passed or failed there."""

    def __init__(self, job: Job, plan: Plan, earlier: DeviceRecord, note: Callable[[str], None]) -> None:
        self._job, self._plan, self._note, self._subjects = job, plan, note, job.subjects
        self.record = record = copy.deepcopy(earlier)
        self.test: SelfTest | None = None  # None until the self-test has run
        self.exhausted = True  # every variant was tried
        self.tried = 0  # variants that it has gated
        self._proved = (
            record.chosen | record.short if record.answers or (job.part and record.chosen) else None
        )
        self._disturbed = False
        for name in job.catalog:
            outcomes = record.outcomes.get(name, {})
            record.outcomes[name] = {key: each for key, each in outcomes.items() if each.status != "killed"}
        card = job.choice.card
        self._patience = plan.patience or PATIENCE * (_SOFTWARE_PATIENCE if card and card.software else 1)
        self._worker = Worker(_TRIAL, job, patience=self._patience, environment={"TVM_USE_RUNTIME_LIB": "1"})

    def run(self) -> DeviceRecord:
        """Raises a DeviceError for what is no lasting fault of the library, such as a lack of memory."""
        record, plan = self.record, self._plan
        try:
            self._start()
            self._screen_all()
            self._prove()
        except _LibraryFailure as failure:
            if failure.status == "killed":
                raise DeviceError(
                    f"The check of its kernels could not finish: {failure.test.problem}."
                ) from None
            self.test, record.state, record.failure = failure.test, "failed", str(failure.test.problem)
            # A machine that was swapping looks like a hang, and a card that was being reset like a fault.
            record.settle(failure.status == "wrong")
            return record
        finally:
            self._worker.close()
        record.failure = ""
        if plan.rounds:
            outcomes = [each for found in record.outcomes.values() for each in found.values()]
            settled = not self._disturbed and all(each.status != "killed" for each in outcomes)
            record.state = "provisional" if not settled else "tuned" if plan.extras else "timed"
            record.settle(settled)
        elif record.state == "failed":
            record.state = "checked"
            record.settle(True)
        return record

    def time_device(self) -> DeviceRecord:
        """Times only the model's heaviest matrix, for a token of decoding and four of a prompt."""
        record, subjects = self.record, self._subjects.values()
        sizes = {
            each.name: each.layer_calls * op.matrix.rows * op.matrix.columns
            for each in subjects
            if isinstance(op := each.ops[0], Matmul)
        }
        name, record.seconds = max(sizes, key=sizes.__getitem__), None
        try:
            self._start()
            race = self._worker.ask("race", name, [self._first_to_pass(name)], 5, 1.0)
            times = race.typical(0)
            few, many = min(times), max(times, key=lambda bucket: bucket.rows)
            record.seconds = times[few] / few.rows + 4 * times[many] / many.rows
            record.settle(not race.disturbed)
        except (_LibraryFailure, Rejected):  # its own trial will say why, if it comes to one
            record.settle(False)
        finally:
            self._worker.close()
        return record

    def _start(self) -> None:
        self._job.choice.leave()
        try:
            self._worker.start()
        except NotStarted as error:
            self._note(f"{error} They run in this one, where a fault would not be caught.")
            self._worker = Inline(_TRIAL, self._job, patience=self._patience)
        try:
            self._worker.ask("fit", patience=10 * self._patience)
        except Rejected as error:
            raise DeviceError(f"Its library could not be loaded: {error.detail}.") from error

    def _screen_all(self) -> None:
        """Each entry gets an equal share of the time that is left."""
        catalog, plan, left = self._job.catalog, self._plan, self._plan.seconds
        for index, name in enumerate(catalog):
            self._note(f"  {index + 1}/{len(catalog) + 1} {name}")
            if not plan.rounds:
                self._first_to_pass(name)
                continue
            share = max(left, 0) / (len(catalog) - index)
            left -= self._screen(name, share)

    def _screen(self, name: str, seconds: float) -> float:
        """Gates the entry's variants and races them. Returns the seconds that count against the plan's."""
        start, variants, outcomes = (
            time.monotonic(),
            self._job.catalog[name].variants,
            self.record.outcomes[name],
        )
        self._first_to_pass(name)
        usual = [each.name for each in variants if not each.extra and self._passes(name, each.name)]
        start = start if self._plan.extras else time.monotonic()
        waiting = [each.name for each in variants if each.extra and each.name not in outcomes]
        while waiting and self._plan.extras and time.monotonic() < start + 0.7 * seconds:
            heat, waiting = waiting[:_LANES], waiting[_LANES:]
            self._race(name, [each for each in heat if self._passes(name, each)], 6, math.inf)
        self.exhausted &= not waiting
        # Among many, some look fast by luck. So the best of them race again, with those of every first load.
        ranked = zip(*(self.record.usable(name, tokens) for tokens in (None, *SHORT_STEPS)), strict=True)
        finalists = [x for x in dict.fromkeys(itertools.chain(*ranked)) if x not in usual][:_LANES]
        for each in set(self.record.usable(name)) - {*usual, *finalists}:
            outcomes[each] = Outcome("passed", "", min(outcomes[each].gain or 0, 0), outcomes[each].seconds)
        self._race(name, [*usual, *finalists], self._plan.rounds, start + seconds - time.monotonic())
        return time.monotonic() - start

    def _first_to_pass(self, name: str) -> str:
        """The variant that the others are measured against. Raises _LibraryFailure if there is none."""
        entry, outcomes = self._job.catalog[name], self.record.outcomes[name]
        for variant in entry.variants:
            if variant.name not in outcomes:
                self._gate(name, variant.name, variant.name)
            if outcomes[variant.name].status == "passed":
                return variant.name
        statuses = [each.status for each in outcomes.values()]
        status = next((each for each in ("killed", "hung") if each in statuses), statuses[0])
        others = ", and no other variant of it passes" if len(statuses) > 1 else ""
        problem = outcomes[entry.variants[0].name].detail + others
        raise _LibraryFailure(status, SelfTest(0, problem=problem))

    def _passes(self, name: str, variant: str) -> bool:
        if variant not in self.record.outcomes[name]:
            self._gate(name, variant, self._first_to_pass(name))
        return self.record.outcomes[name][variant].status == "passed"

    def _gate(self, name: str, variant: str, incumbent: str) -> None:
        self.tried += 1
        try:
            self._worker.ask("gate", name, variant, incumbent, self._plan.effort)
            self.record.outcomes[name][variant] = Outcome("passed")
        except Rejected as error:
            self._reject(name, variant, error.status, _sentence(self._job.catalog[name].uses[0].main, error))

    def _reject(self, name: str, variant: str, status: Any, detail: str) -> None:
        self.record.outcomes[name][variant] = Outcome(status, detail)

    def _race(self, name: str, variants: Sequence[str], rounds: int, seconds: float) -> None:
        """A variant that fails in it is rejected, and the others start again."""
        outcomes = self.record.outcomes[name]
        while True:
            first = self._first_to_pass(name)
            keys = [
                first,
                *(each for each in variants if each != first and outcomes[each].status == "passed"),
            ]
            if len(keys) == 1:
                return
            try:
                race: Race = self._worker.ask("race", name, keys, rounds, seconds)
                break
            except Rejected as error:
                kernel = self._job.catalog[name].uses[0].main
                self._reject(name, self._worker.doing or keys[-1], error.status, _sentence(kernel, error))
        self._disturbed |= race.disturbed
        weights = self._job.weights_of(self._subjects[name])
        for index, key in enumerate(keys):
            timings = summarize(race.samples(index))
            gains = {tokens: round(weighted_gain(timings, own), 4) for tokens, own in weights.items()}
            short = {tokens: gain for tokens, gain in gains.items() if tokens}
            times = {str(bucket): float(f"{each:.3g}") for bucket, each in race.typical(index).items()}
            outcomes[key] = Outcome("passed", "", gains[None], times, short)

    def _prove(self) -> None:
        """Until the self-test passes, the variant that it blames gives way to the next."""
        catalog, record = self._job.catalog, self.record
        while True:
            firsts = {name: self._first_to_pass(name) for name in catalog}
            fastest = {name: record.fastest(name) for name in catalog}
            picks = {key: pick for own in fastest.values() for key, pick in own.items()}
            if picks == self._proved:
                return
            self._note(f"  {len(catalog) + 1}/{len(catalog) + 1} the whole model")
            status, kernel, test = self._self_test(picks)
            if test.loads:
                self.test, record.answers, record.doubt = test, not self._job.part, test.problem or ""
                record.chosen = {name: picks[name] for name in catalog}
                record.short = {key: pick for key, pick in picks.items() if key not in catalog}
                return
            self._worker.close()  # what went wrong may have damaged its memory
            blamed = [name for name, entry in catalog.items() if kernel in entry.variants[0].functions]
            others = {name: {*own.values()} - {firsts[name]} for name, own in fastest.items()}
            suspects = blamed or [name for name in catalog if others[name]]
            if not suspects or status == "killed":
                raise _LibraryFailure(status, test)
            for name in suspects:
                sure = blamed and len(fastest[name]) == 1
                detail = str(test.problem) if sure else f"it was among those in use when {test.problem}"
                for pick in others[name] or [firsts[name]]:
                    self._reject(name, pick, status, detail)
                if not record.usable(name) and len(record.outcomes[name]) == len(catalog[name].variants):
                    raise _LibraryFailure(status, test)

    def _self_test(self, picks: dict[str, str]) -> tuple[str, str, SelfTest]:
        """Returns the kind of any failure, the kernel to blame if one is known, and the test."""
        parameters = self._job.choice.library.parameters
        weights = sum(byte_size(array) for parameter in parameters for array in parameter.arrays)
        try:
            test: SelfTest = self._worker.ask(
                "prove", picks, patience=self._patience + weights / _SLOWEST_LOAD
            )
        except Rejected as error:
            kernel = self._worker.doing
            return error.status, kernel, SelfTest(0, problem=_sentence(kernel, error))
        return "wrong", test.disagreement.kernel if test.disagreement else "", test


def _sentence(kernel: str, error: Rejected) -> str:
    return f"{f'the kernel {kernel}' if kernel else 'the model'} {_VERBS[error.status]}: {error.detail}"
