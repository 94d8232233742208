"""The search. For each subject it keeps the best so far, and tries that with a field or two changed."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from tvm_stack.autotune.schedule_records import Record
from tvm_stack.compiler.tuned import space
from tvm_stack.compiler.tuned.store import digest, read_kernel, write_kernel
from tvm_stack.errors import BuildError, DeviceError
from tvm_stack.measure.subjects import STEPS, Bucket, Subject
from tvm_stack.measure.verdict import Rejected, Samples, Status, Timing, judge, promising, summarize
from tvm_stack.measure.worker import Worker
from tvm_stack.support.full_disk import FullDiskError
from tvm_stack.tuning.bench import Setting
from tvm_stack.tuning.candidates import CandidateFile, written_record
from tvm_stack.tuning.journal import Entry, Journal

FIRST_ROUNDS, ROUNDS, FINAL_ROUNDS = 6, 16, 30
_SHOWN: tuple[Status, ...] = ("faster", "wrong", "crashed", "killed", "hung")  # of generated candidates


@dataclass
class Line:
    """The search for one subject."""

    subject: Subject
    key: str  # its key in the journal
    incumbent: Record
    entries: list[Entry] = field(default_factory=list)
    resumed: int = 0  # this many entries are from earlier runs
    seconds: dict[Bucket, float] = field(default_factory=dict)  # the incumbent's, for one call
    setup_seconds: float = 0  # the time to compile it and compute the reference
    share: float = 0  # its share of the tuned kernels' time, as a mean over the steps
    problem: str = ""  # why it is not searched
    timings: dict[str, Timing] = field(default_factory=dict)  # filled once the best has won again

    @property
    def best(self) -> Record:
        """A winner that fails its last trial gives way to the one before it."""
        failed = {
            entry.record.key
            for entry in self.entries
            if entry.record and entry.status != "faster" and entry.final
        }
        winners = (entry.record for entry in reversed(self.entries) if entry.status == "faster")
        return next((record for record in winners if record and record.key not in failed), self.incumbent)

    def step_seconds(self, step: Bucket) -> float:
        return sum(self.seconds.get(bucket, 0) * count for bucket, count in self.subject.calls(step).items())


class Search:
    def __init__(
        self,
        setting: Setting,
        worker: Worker,
        journal: Journal,
        schedule: object,
        stored: Mapping[str, Record],
        files: Sequence[CandidateFile],
        note: Callable[[str], None],
    ) -> None:
        self._worker, self._journal, self._schedule, self._stored = worker, journal, schedule, stored
        self._files, self._note, self._folder, self.lines = files, note, journal.folder, []
        sources = {"", *(file.identity for file in files)}
        for name, subject in setting.subjects.items():
            key = digest(msgspec.json.encode([subject, subject.buckets, setting.threads]))
            entries = [each for each in journal.entries if each.subject == key and each.source in sources]
            entries = [each for each in entries if each.status != "faster" or self._usable(each.record)]
            self.lines.append(Line(subject, key, setting.incumbents[name], entries, len(entries)))

    def survey(self) -> None:
        """Checks and times the incumbents, to learn where the time goes."""
        for line in self.lines:
            start = time.monotonic() - self._worker.start_seconds
            try:
                line.seconds = self._worker.ask("survey", line.subject.name, patience=math.inf)
            except Rejected as error:
                line.problem = f"the artifact's own kernel fails the gate ({error.status}: {error.detail})"
                self._note(f"{line.subject.name} is not tuned, as {line.problem}.")
            line.setup_seconds = time.monotonic() - self._worker.start_seconds - start
        if all(line.problem for line in self.lines):
            raise DeviceError(
                "No kernel of the artifact passes the gate here. Check it with `tvmstack verify`."
            )
        for step in STEPS:
            total = sum(line.step_seconds(step) for line in self.lines)
            for line in self.lines:
                line.share += line.step_seconds(step) / (total or 1) / len(STEPS)

    def step(self) -> bool:
        """Tries one candidate: a file's, or else for the subject that has had least for its share."""
        lines = sorted((line for line in self.lines if line.share), key=lambda line: -line.share)
        for file in self._files:
            for line in lines:
                if not any(entry.source == file.identity for entry in line.entries):
                    self.try_file(line, file)
                    return True
        for line in sorted(lines, key=lambda line: sum(e.seconds for e in line.entries) / line.share):
            tried = {line.incumbent.key, *(entry.record.key for entry in line.entries if entry.record)}
            for record, moves in self._proposals(line):
                if record.key not in tried:
                    self._try(line, record, time.monotonic(), moves=tuple(map(str, moves)))
                    return True
        return False

    def confirm(self, line: Line) -> None:
        """A harder gate and new timings. Among many candidates, some look faster by luck."""
        source = next(entry.source for entry in line.entries if entry.record == line.best)
        start, name, record = time.monotonic(), line.subject.name, line.best
        try:
            self._worker.ask("check", name, record, line.incumbent, True, patience=3 * self._patience(line))
            timings = self._time(line, line.incumbent, record, FINAL_ROUNDS)
            status, detail = judge(timings)
            line.timings = timings if status == "faster" else {}
        except Rejected as error:
            status, detail = error.status, error.detail
        self._add(line, Entry(line.key, record, status, time.monotonic() - start, detail, (), source, True))

    def revoke(self, line: Line, error: Rejected) -> None:
        self._add(line, Entry(line.key, line.best, error.status, detail=error.detail, final=True))

    def _proposals(self, line: Line) -> Iterator[tuple[Record, Sequence[space.Move]]]:
        subject, schedule, best = line.subject, self._schedule, line.best
        if subject.name in self._stored:
            yield self._stored[subject.name], ()
        for other in self.lines:  # what suits one matrix often suits the next
            if other.best != other.incumbent and (
                changes := space.within_tables(other.best.changes, subject.ops[0], schedule)
            ):
                yield Record(changes), ()
        own = Counter(move for entry in line.entries for move in entry.moves)
        elsewhere = Counter[str]()
        for entry in (entry for other in self.lines for entry in other.entries if len(entry.moves) == 1):
            elsewhere[entry.moves[0]] += -2 if entry.status == "faster" else 1
        idle = {move for entry in line.entries if entry.status == "same" for move in entry.moves}
        singles = [move for move in space.moves(subject.ops[0], best, schedule) if str(move) not in idle]
        singles.sort(key=lambda move: (own[str(move)], move.distance + elsewhere[str(move)]))
        for moves in [*((move,) for move in singles), *space.pairs(singles)]:
            yield space.moved(best, schedule, *moves), moves

    def try_file(self, line: Line, file: CandidateFile) -> None:
        start, record, earlier = time.monotonic(), None, set(self._folder.iterdir())
        failure = Rejected("same", "")  # it has nothing for this subject
        try:
            if file.path.suffix == ".toml":
                record = written_record(file.path, line.subject, line.incumbent, self._schedule)
            elif functions := self._worker.ask("write", line.subject.name, file.path):
                record = write_kernel(self._folder, file.path.stem, line.incumbent, functions)
        except FullDiskError:
            raise
        except BuildError as error:
            failure = Rejected("failed", str(error))
        except Rejected as error:
            failure = error
        if record is not None:
            self._try(line, record, start, source=file.identity)
            if record.kernel and record != line.best and self._folder / record.kernel not in earlier:
                (self._folder / record.kernel).unlink()
            return
        # A file that cannot even make a candidate would cost every subject the same.
        for each in [line] if failure.status == "same" else self.lines:
            if not any(entry.source == file.identity for entry in each.entries):
                own = each is line
                status, detail = (failure.status, failure.detail) if own else ("same", "")
                self._add(
                    each,
                    Entry(
                        each.key, None, status, own * (time.monotonic() - start), detail, (), file.identity
                    ),
                )

    def _try(
        self, line: Line, record: Record, start: float, moves: tuple[str, ...] = (), source: str = ""
    ) -> None:
        name, best = line.subject.name, line.best
        try:
            self._worker.ask("check", name, record, best, False, patience=self._patience(line))
            timings = summarize(self._sample(line, best, record, FIRST_ROUNDS))
            if promising(timings):
                status, detail = judge(self._time(line, best, record, ROUNDS))
                if status == "faster" and best != line.incumbent:  # small losses must not add up
                    whole = judge(self._time(line, line.incumbent, record, ROUNDS))
                    status, detail = (status, detail) if whole[0] == "faster" else whole
            else:
                status, detail = (
                    judge(timings) if any(x.slower for x in timings.values()) else ("no gain", "")
                )
        except Rejected as error:
            status, detail = error.status, error.detail
        self._add(line, Entry(line.key, record, status, time.monotonic() - start, detail, moves, source))

    def _time(self, line: Line, best: Record, record: Record, rounds: int) -> dict[str, Timing]:
        """Among several buckets, one often looks slower by chance. More rounds settle that."""
        timings = summarize(samples := self._sample(line, best, record, rounds))
        if promising(timings) and judge(timings)[0] == "slower":
            more = self._sample(line, best, record, 2 * rounds)
            return summarize({name: [*pairs, *more[name]] for name, pairs in samples.items()})
        return timings

    def _sample(self, line: Line, best: Record, record: Record, rounds: int) -> Samples:
        patience = self._patience(line) + 10 * rounds * round_seconds(line)
        return self._worker.ask("time", line.subject.name, best, record, rounds, patience=patience)

    def _patience(self, line: Line) -> float:
        """A new process has to set the subject up again."""
        return self._worker.patience + 3 * line.setup_seconds

    def _add(self, line: Line, entry: Entry) -> None:
        self._journal.add(entry)
        line.entries.append(entry)
        if entry.final or entry.status in _SHOWN or (entry.source and entry.detail):
            what = entry.source.rpartition("@")[0] or entry.record
            again = " against the artifact's kernel" if entry.final and entry.seconds else ""
            detail = f" ({entry.detail})" if entry.detail else ""
            self._note(f"  {line.subject.name}: {what}: {entry.status}{again}{detail}")

    def _usable(self, record: Record | None) -> bool:
        try:
            if record and record.applied(self._schedule) and record.kernel:
                read_kernel(self._folder, record)
        except (BuildError, msgspec.ValidationError):
            return False
        return True


def round_seconds(line: Line) -> float:
    """How long it takes to time two variants in every bucket."""
    return 2 * len(line.subject.ops) * sum(max(seconds, 0.003) for seconds in line.seconds.values())
