"""Tuning with no compiler: a longer trial of all the variants that a library carries."""

import time
from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.autotune.job import Job
from tvm_stack.autotune.record import DeviceRecord
from tvm_stack.autotune.schedule_records import Record
from tvm_stack.autotune.session import Plan, Session
from tvm_stack.autotune.tune_options import TuneOptions
from tvm_stack.autotune.tune_report import KernelResult, TuneReport
from tvm_stack.autotune.tuner import Autotuner, selected
from tvm_stack.errors import ArtifactError
from tvm_stack.measure.verdict import Timing
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.loader import on_best_device
from tvm_stack.runtime.options import LoadOptions

_ROUNDS = 40
_SHARE_OF_BUDGET = 0.85  # the rest is for the self-test


def tune_carried(
    folder: Path,
    manifest: Manifest,
    options: TuneOptions,
    loading: LoadOptions,
    start: float,
) -> TuneReport:
    """`start` is when the budget began, by time.monotonic."""
    tuner = Autotuner(loading)

    def tune(choice: Choice) -> TuneReport:
        job = tuner.job(folder, manifest, choice, options.threads)
        if not any(len(entry.variants) > 1 for entry in job.catalog.values()):
            raise ArtifactError(
                f"The library {choice.library.target} carries no variants to choose from. Where tvmstack is "
                f"installed, run `tvmstack build ARTIFACT --target {choice.library.target} --variants many`."
            )
        store = tuner.store(manifest, choice)
        with tuner.turn(store, timing=True):
            before = store.read(job.mode) or DeviceRecord(store.device)
            fresh = options.restart or before.state == "failed"
            seconds = (start + options.budget - time.monotonic()) * _SHARE_OF_BUDGET
            plan = Plan("usual", _ROUNDS, seconds, extras=True, patience=options.timeout)
            tuner.note(f"Trying the variants of {choice.library.target} on {store.device} ...")
            session = Session(job, plan, DeviceRecord(store.device) if fresh else before, tuner.note)
            path = store.write(job.mode, record := session.run())
        selected(job, record)  # this raises if the library has failed
        changed = before.short != record.short or any(
            before.chosen.get(x, job.catalog[x].variants[0].name) != y for x, y in record.chosen.items()
        )
        return TuneReport(
            artifact=str(folder),
            target=choice.library.target,
            device=store.device,
            threads=options.threads,
            changed=changed,
            outcome=_outcome(job, record, changed, path),
            budget_seconds=options.budget,
            seconds=time.monotonic() - start,
            tried=session.tried,
            resumed=sum(map(len, record.outcomes.values())) - session.tried,
            exhausted=session.exhausted,
            kernels=_results(job, record),
            files=[],
            model={},
            records=None,
        )

    return on_best_device(folder, manifest, loading, tuner, tune)


def _outcome(job: Job, record: DeviceRecord, changed: bool, path: Path | None) -> str:
    sentences = [f"Passed over the variant {reason}." for reason in record.rejected]
    sentences.append("Other variants were chosen." if changed else "The chosen variants stay as they were.")
    if path:
        sentences.append(f"Later loads on this device read the choice from {path}.")
    if record.state == "provisional":
        sentences.append("Other work disturbed the timing, so the next start times the best of them again.")
    if (variants := job.choice.library.variants) and variants.level != "many":
        sentences.append("A build with `--variants many` carries more to choose from.")
    return "\n".join(sentences)


def _results(job: Job, record: DeviceRecord) -> list[KernelResult]:
    """Compares each winner with the first variant that passed. The slowest kernels come first."""
    results, totals = [], {}
    for name, subject in job.subjects.items():
        outcomes, entry = record.outcomes[name], job.catalog[name]
        first = next(each for each in outcomes.values() if each.status == "passed")
        chosen = outcomes[pick := record.chosen[name]]
        timings = {
            size: Timing(before, chosen.seconds[size] / before, 0.0, 0)
            for size, before in first.seconds.items()
            if chosen is not first and size in chosen.seconds
        }
        totals[name] = [
            sum(first.seconds.get(str(size), 0) * count for size, count in subject.calls(step).items())
            for step in subject.steps
        ]
        winner = str(Record.of(entry.variant(pick).record)) if chosen is not first else None
        counts: dict[str, int] = dict(Counter(str(each.status) for each in outcomes.values()))
        results.append(KernelResult(name, 0.0, counts, winner, timings, None))
    sums = [sum(column) or 1 for column in zip(*totals.values(), strict=True)]
    shares = {
        name: sum(x / y for x, y in zip(own, sums, strict=True)) / len(sums) for name, own in totals.items()
    }
    found = [replace(result, share=shares[result.name]) for result in results]
    return sorted(found, key=lambda result: -result.share)
