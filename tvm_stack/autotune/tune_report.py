"""What a run of the tuner found."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from tvm_stack.measure.verdict import Timing
from tvm_stack.support.phrases import counted


class KernelResult(msgspec.Struct, frozen=True):
    name: str  # the name of its record
    share: float  # its share of the tuned kernels' time
    outcomes: dict[str, int]  # counts of its candidates, with those of earlier runs
    winner: str | None  # the candidate that beat the artifact's kernel again in the last trial
    timings: dict[str, Timing]  # the last trial's, keyed by bucket
    problem: str | None  # why it was not searched


class FileResult(msgspec.Struct, frozen=True):
    file: str
    kernel: str | None  # None if it was tried on none
    status: str
    detail: str


class Proposals(msgspec.Struct, frozen=True):
    """The totals of --propose, with those of earlier runs."""

    replies: int
    prompt_tokens: int
    completion_tokens: int
    uncounted: int  # replies whose tokens the endpoint did not state
    winner: str | None  # its source file

    def __str__(self) -> str:
        rest = f", not counting {self.uncounted} for which it stated none" if self.uncounted else ""
        return (
            f"Asking the endpoint {counted(self.replies, 'time')} took {self.prompt_tokens:,} prompt tokens "
            f"and {self.completion_tokens:,} completion tokens{rest}."
        )


class TuneReport(msgspec.Struct, frozen=True):
    artifact: str  # the output
    target: str
    device: str
    threads: int
    changed: bool  # whether it has new kernels
    outcome: str  # in words
    budget_seconds: float
    seconds: float
    tried: int  # candidates in this run
    resumed: int  # candidates in earlier runs
    exhausted: bool  # none is left to try
    kernels: list[KernelResult]
    files: list[FileResult]  # one for each file of --candidates
    model: dict[str, Timing]  # whole steps, tuned against untuned
    records: str | None  # the file that later builds read
    proposals: Proposals | None = None

    def __str__(self) -> str:
        rows = [("Kernel", "Share", "Tried", "Speed-up")]
        notes = []
        for kernel in self.kernels:
            speeds = ", ".join(f"{1 / each.ratio:.2f} at {name}" for name, each in kernel.timings.items())
            tried = str(sum(kernel.outcomes.values()))
            rows.append((kernel.name, f"{kernel.share:.0%}", tried, kernel.problem or speeds or "none"))
            if kernel.winner:
                notes.append(f"{kernel.name}: {kernel.winner}")
        files = [(x.file, x.kernel or "", x.status, x.detail) for x in self.files]
        steps = [
            (
                name,
                f"{each.before * 1e3:.2f} ms",
                f"{1 / each.ratio:.3f} ± {each.error:.3f}",
                str(each.rounds),
            )
            for name, each in self.model.items()
        ]
        totals = sum((Counter(kernel.outcomes) for kernel in self.kernels), Counter[str]())
        counts = ", ".join(f"{count} {status}" for status, count in totals.most_common())
        over = self.seconds - self.budget_seconds
        closing = [
            f"Tried {counted(self.tried, 'candidate')}"
            + (f", after {self.resumed} in earlier runs" if self.resumed else "")
            + (f": {counts}." if counts else ".")
            + (" None is left." if self.exhausted else " Another run goes on from here."),
            f"Took {self.seconds:.0f} s of a budget of {self.budget_seconds:.0f} s."
            + (" The last checks are never cut short." if over >= 1 else ""),
            *([str(self.proposals)] if self.proposals else []),
            self.outcome,
            *([f"Later builds on this machine use {self.records}."] if self.records else []),
        ]
        parts = [
            _table(rows),
            notes,
            _table([("File", "Kernel", "Outcome", ""), *files]) if files else [],
            _table([("Whole model", "Before", "Speed-up", "Rounds"), *steps]) if steps else [],
            closing,
        ]
        return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
