"""One run of the tuner: the search within its budget, the last trials, and the new artifact."""

import contextlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from tvm_stack.artifact.writer import Original, staged_folder
from tvm_stack.autotune.schedule_records import Record
from tvm_stack.autotune.tune_report import FileResult, KernelResult, TuneReport
from tvm_stack.building.targets import Compiling, replace_libraries
from tvm_stack.measure.subjects import Bucket
from tvm_stack.measure.verdict import Rejected, Timing, summarize
from tvm_stack.measure.worker import OutOfTime
from tvm_stack.tuning.candidates import CandidateFile, candidate_files
from tvm_stack.tuning.journal import Journal
from tvm_stack.tuning.models import BATCH
from tvm_stack.tuning.search import FINAL_ROUNDS, Line, Search, round_seconds
from tvm_stack.tuning.site import Site
from tvm_stack.tuning.worker import CompilingWorker

_LEAST_ROUNDS, _ROUNDS_TO_REJECT, _MOST_ROUNDS = 6, 16, 40  # rounds of whole models; the most if time is left
_LONG_PREFILL_SECONDS = 2  # if prefill takes longer, whole models are compared on a shorter one
_BUILD_SECONDS = 8.0  # for a new process, and for what a library holds beside its tuned kernels


class Session:
    def __init__(self, site: Site) -> None:
        options = self._options = site.options
        self._site, self._manifest, self._progress = site, site.manifest, site.progress
        self._setting, self._store, self._schedule = site.setting, site.store, site.schedule
        self._original = Original(site.setting.artifact, site.manifest)
        self._files = candidate_files(options.candidates) if options.candidates else []
        self._worker = CompilingWorker(
            self._setting, options.timeout, self._store.folder / f"{self._site.device}.scratch"
        )
        self._model: dict[str, Timing] = {}

    def run(self, start: float) -> TuneReport:
        """`start` is when the budget began, by time.monotonic."""
        self._end = start + self._options.budget
        with self._site.alone(), contextlib.closing(self._worker):
            journal = Journal(self._store.path.with_suffix(".journal"), self._options.restart)
            stored, note = self._store.read(self._schedule), self._progress.note
            self._search = Search(
                self._setting, self._worker, journal, self._schedule, stored, self._files, note
            )
            exhausted = self._explore()
            changed, outcome = self._finish()
        lines = self._search.lines
        return TuneReport(
            artifact=str(self._options.output),
            target=self._setting.profile.name,
            device=self._site.device,
            threads=self._options.threads,
            changed=changed,
            outcome=outcome,
            budget_seconds=self._options.budget,
            seconds=time.monotonic() - start,
            tried=sum(_outcomes(line, slice(line.resumed, None)).total() for line in lines),
            resumed=sum(_outcomes(line, slice(line.resumed)).total() for line in lines),
            exhausted=exhausted,
            kernels=[kernel_result(line) for line in sorted(lines, key=lambda line: -line.share)],
            files=[result for file in self._files for result in _file_results(file, lines)],
            model=self._model,
            records=str(self._store.path) if changed else None,
        )

    def _explore(self) -> bool:
        """Returns whether it tried every candidate."""
        search, worker, progress = self._search, self._worker, self._progress
        with contextlib.suppress(OutOfTime):
            worker.deadline = self._end
            with progress.stage(f"Timing {len(search.lines)} kernels of {self._setting.profile.name}"):
                search.survey()
            with progress.stage("Searching", max(int(self._end - time.monotonic()), 1)) as advance:
                shown = int(time.monotonic())
                while True:
                    worker.deadline = self._end - self._reserve()
                    if time.monotonic() > worker.deadline:
                        break
                    if not search.step():
                        return True
                    advance(-shown + (shown := int(time.monotonic())))
        return False

    def _reserve(self) -> float:
        """Estimates the seconds that follow the search. With no winner yet, it allows for one."""
        lines = self._search.lines
        winners = [line for line in lines if line.best != line.incumbent] or lines[:1]
        return sum(map(_trial_seconds, winners)) + self._model_seconds()

    def _model_seconds(self) -> float:
        """The time to build the library, and to compare the two models."""
        build = sum(line.setup_seconds for line in self._search.lines) + _BUILD_SECONDS
        steps = Bucket(1, 1, 128), Bucket(BATCH, 1, 256), Bucket(1, self._prefill(), self._prefill())
        return build + 2 * (_LEAST_ROUNDS + 1) * sum(max(self._seconds(step), 0.06) for step in steps)

    def _seconds(self, step: Bucket) -> float:
        return sum(line.step_seconds(step) for line in self._search.lines)

    def _prefill(self) -> int:
        return 128 if self._seconds(Bucket(1, 512, 512)) > _LONG_PREFILL_SECONDS else 512

    def _finish(self) -> tuple[bool, str]:
        search, options = self._search, self._options
        self._worker.close()  # the last trials get a process that no loser has run in
        self._worker.deadline = math.inf
        if lines := [line for line in search.lines if line.share and line.best != line.incumbent]:
            with self._progress.stage("Checking and timing the winners again"):
                for line in lines:
                    search.confirm(line)
                for line in sorted(lines, key=lambda line: -line.share):
                    while not line.timings and line.best != line.incumbent:
                        if time.monotonic() + _trial_seconds(line) / 2 + self._model_seconds() > self._end:
                            break
                        search.confirm(line)
        if winners := [line for line in lines if line.timings]:
            try:
                self._replace(winners)
                kernels = "kernels" if len(winners) > 1 else "kernel"
                return True, f"{options.output} has {len(winners)} faster {kernels}."
            except Rejected as error:
                self._original.check()  # or the winners would get the blame for a rebuild
                for line in winners if error.status in ("wrong", "reordered", "crashed") else ():
                    search.revoke(line, error)
                reason = f"The tuned model was turned down ({error.status}: {error.detail})"
        elif any(_outcomes(line, slice(None)) for line in search.lines):
            reason = "No candidate was faster"
        else:
            reason, reserve = "No candidate was tried", self._reserve()
            if time.monotonic() > self._end - reserve:
                reason += f", for lack of time (give a larger --budget: the last checks take {reserve:.0f} s)"
        self._original.check()
        if options.output.resolve() == self._setting.artifact.resolve():
            return False, f"{reason}, so {options.output} is as it was."
        with staged_folder(options.output, self._original) as folder:
            replace_libraries(self._setting.artifact, self._manifest, {}, folder, self._compiling(None))
        return False, f"{reason}, so {options.output} is a plain copy."

    def _replace(self, winners: Sequence[Line]) -> None:
        """Raises Rejected, and then has changed nothing."""
        setting, progress = self._setting, self._progress
        new = {line.subject.name: line.best for line in winners}
        records = {name: setting.incumbents[name] for name, _ in setting.choice.library.records} | new
        output = self._options.output
        with staged_folder(output, self._original) as folder:
            how = self._compiling(records)
            replace_libraries(
                setting.artifact, self._manifest, {setting.profile: self._site.backend}, folder, how, output
            )
            with progress.stage("Comparing the whole model with the old one"):
                self._compare(folder, list(new))
            self._original.check()
            self._store.add(new, self._schedule)

    def _compiling(self, records: dict[str, Record] | None) -> Compiling:
        variants = self._setting.choice.library.variants
        assert variants
        return Compiling(None, self._progress, variants.level, records)

    def _compare(self, tuned: Path, winners: list[str]) -> None:
        patience = 10 * (self._options.timeout + self._model_seconds())
        samples = defaultdict[str, list[tuple[float, float]]](list)
        self._worker.ask("compare_models", tuned, winners, self._prefill(), patience=patience)
        for rounds in range(1, _MOST_ROUNDS + 1):
            start = time.monotonic()
            for name, pairs in self._worker.ask("time_models", patience=patience).items():
                samples[name].extend(pairs)
            self._model, now = summarize(samples), time.monotonic()
            slower = {name: timing for name, timing in self._model.items() if timing.slower}
            if (
                rounds >= (_ROUNDS_TO_REJECT if slower else _LEAST_ROUNDS)
                and now + 2 * (now - start) > self._end - 1
            ):
                break
        for name, timing in slower.items():
            raise Rejected("slower", f"{timing.ratio - 1:.1%} more time in {name}")


def _trial_seconds(line: Line) -> float:
    """The time that a winner's last trial takes, in a new process."""
    return 2 * line.setup_seconds + 2 * FINAL_ROUNDS * round_seconds(line)


def _outcomes(line: Line, part: slice) -> Counter[str]:
    return Counter(x.status for x in line.entries[part] if not x.final and (x.record or x.detail))


def kernel_result(line: Line) -> KernelResult:
    winner = str(line.best) if line.timings else None
    outcomes = dict(_outcomes(line, slice(None)))
    return KernelResult(line.subject.name, line.share, outcomes, winner, line.timings, line.problem or None)


def _file_results(file: CandidateFile, lines: Sequence[Line]) -> list[FileResult]:
    """The last word on each of its candidates."""
    last = {line.subject.name: x for line in lines for x in line.entries if x.source == file.identity}
    found = [
        FileResult(file.path.name, name, x.status, x.detail)
        for name, x in last.items()
        if x.record or x.detail
    ]
    if last and len(last) >= sum(bool(line.share) for line in lines):
        return found or [
            FileResult(file.path.name, None, "unused", "it has nothing for this model's kernels")
        ]
    return [*found, FileResult(file.path.name, None, "untried", "the budget ended first")]
