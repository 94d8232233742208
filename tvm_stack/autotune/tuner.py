"""The first load of a library on a device, and the quick ones after it."""

import dataclasses
import itertools
import os
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.watch import watching
from tvm_stack.autotune.job import Job
from tvm_stack.autotune.record import DeviceRecord, RecordStore
from tvm_stack.errors import DeviceError, KernelError
from tvm_stack.measure.catalog import SHORT_STEPS, device_catalog, sized, with_variants
from tvm_stack.measure.subjects import Bucket, Matmul
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.options import LoadOptions
from tvm_stack.runtime.selection import Selection
from tvm_stack.support.host import thread_count

if TYPE_CHECKING:
    from tvm_stack.engine.model import LanguageModel
    from tvm_stack.selftest.result import SelfTest

VARIABLE = "TVMSTACK_AUTOTUNE"  # "off" skips the timing, as --no-autotune does
_SETTINGS = dict.fromkeys(("", "on", "1", "true", "yes"), True) | dict.fromkeys(
    ("off", "0", "false", "no"), False
)
_RANKING_STEPS = {Bucket(1, 1, 64): 1.0, Bucket(1, 64, 64): 1.0}


class Autotuner:
    """The runtime's `Preparer`. With `recheck`, it checks each library again, whatever its record says."""

    def __init__(self, options: LoadOptions, recheck: bool = False) -> None:
        self._options, self._recheck = options, recheck
        if (setting := os.environ.get(VARIABLE, "")).lower() not in _SETTINGS:
            raise DeviceError(f"{VARIABLE} is {setting!r:.40}, and must be on or off.")
        self._times = options.autotune and _SETTINGS[setting.lower()]
        self.tests: dict[str, SelfTest] = {}  # the tests that were run, keyed by the library's target
        self.tower_tests: dict[str, dict[str, SelfTest]] = {}  # those that towers passed, then by their names
        self._parts: list[tuple[Job, RecordStore, DeviceRecord]] = []

    def prepared(
        self, folder: Path, manifest: Manifest, choice: Choice, threads: int, part: bool = False
    ) -> Choice:
        job, store = self.job(folder, manifest, choice, threads, part), self.store(manifest, choice)
        record = store.read(job.mode, quiet=True)
        if self._recheck or not self._is_final(job, record):
            with self.turn(store, self._times):
                earlier, record = record, store.read(job.mode)
                # Another process may have done the work meanwhile. If that was disturbed, so would this be.
                just_timed = record and record != earlier and record.state == "provisional"
                if self._recheck or not (just_timed or self._is_final(job, record)):
                    record = self._try(job, store, record)
        assert record
        self._parts += [(job, store, record)] if part else []
        return selected(job, record)

    def agreed(self, choice: Choice, rankings: Sequence[Mapping[str, Sequence[str]]]) -> Choice:
        picks, catalog = {}, self._parts[-1][0].catalog
        for name, tokens in itertools.product(catalog, (None, *SHORT_STEPS)):
            key = sized(name, tokens)
            first, *others = (ranking[key] for ranking in rankings if name in ranking)
            if not (shared := [each for each in first if all(each in other for other in others)]):
                raise KernelError(f"No variant of {name} has passed on every rank.")
            picks[key] = shared[0]
        return with_variants(choice, catalog, picks)

    def seconds(self, folder: Path, manifest: Manifest, choice: Choice, threads: int) -> float | None:
        job = dataclasses.replace(self.job(folder, manifest, choice, threads), steps=_RANKING_STEPS)
        if not any(isinstance(entry.uses[0].op, Matmul) for entry in job.catalog.values()):
            return None
        store, mode = self.store(manifest, choice), f"{job.mode}-speed"
        if ((record := store.read(mode, quiet=True)) is None or record.due) and self._times:
            with self.turn(store, timing=True), suppress(DeviceError):  # loading will give that reason
                if (record := store.read(mode)) is None or record.due:
                    from tvm_stack.autotune.session import CHECK, Session

                    self.note(f"Timing {choice.library.target} on {store.device}, to rank the devices ...")
                    earlier = DeviceRecord(store.device, tries=record.tries if record else 0)
                    store.write(mode, record := Session(job, CHECK, earlier, self.note).time_device())
        return record.seconds if record else None

    def check_ranks(self, model: "LanguageModel", folder: Path, manifest: Manifest) -> None:
        """The stored answers need all the ranks, so rank 0 compares them once the model has loaded."""
        job, store, record = self._parts[-1]
        if record.answers:
            return
        from tvm_stack.selftest.result import SelfTest
        from tvm_stack.selftest.run import check_answers

        target = job.choice.library.target
        self.tests[target] = test = check_answers(
            model, folder, manifest, self.tests.get(target, SelfTest(0))
        )
        if not test.loads:
            raise KernelError(f"The library {target} fails its check: {test.problem}.")
        record.answers, record.doubt = True, test.problem or ""
        store.write(job.mode, record)

    def job(self, folder: Path, manifest: Manifest, choice: Choice, threads: int, part: bool = False) -> Job:
        catalog = device_catalog(folder, manifest, choice)
        return Job(folder.absolute(), manifest, choice, catalog, self._options, thread_count(threads), part)

    def store(self, manifest: Manifest, choice: Choice) -> RecordStore:
        return RecordStore(manifest, choice, lambda text: warnings.warn(text, stacklevel=1))

    def note(self, text: str) -> None:
        if self._options.progress:
            print(text, file=sys.stderr, flush=True)

    def turn(self, store: RecordStore, timing: bool) -> AbstractContextManager[None]:
        """While this is held, no other process tries this library here, nor times anything on this device."""
        return store.turn(timing, lambda: self.note(f"Waiting for another check of {store.device} ..."))

    def _is_final(self, job: Job, record: DeviceRecord | None) -> bool:
        if record is None:
            return False
        if record.state == "failed":
            return not record.due
        has_choice = any(len(entry.variants) > 1 for entry in job.catalog.values())
        return not (self._times and has_choice and (record.state == "checked" or record.due))

    def _try(self, job: Job, store: RecordStore, record: DeviceRecord | None) -> DeviceRecord:
        from tvm_stack.autotune.session import CHECK, FIRST_LOAD, Session

        start, target = time.monotonic(), job.choice.library.target
        failed = record is None or record.state == "failed"
        timing = self._times and any(len(entry.variants) > 1 for entry in job.catalog.values())
        timing = timing and (failed or not self._is_final(job, record))
        if record is None or failed:
            record = DeviceRecord(store.device, tries=record.tries if record else 0)
        elif self._recheck:
            record.chosen, record.answers = {}, False
        work = "Checking and timing" if timing else "Checking"
        self.note(f"{work} the kernels of {_library_name(job)} on {store.device}; later starts skip this ...")
        session = Session(job, FIRST_LOAD if timing else CHECK, record, self.note)
        with watching() as watch:  # or a rebuild in mid-trial would be remembered as a fault of the kernels
            watch.add(job.folder, job.manifest.files)
            record = session.run()
        store.write(job.mode, record)
        if (test := session.test) and job.manifest.modality and test.passed:
            self.tower_tests.setdefault(target, {})[job.manifest.name] = test
        elif test and job.manifest.modality:
            self.tests[target] = replace(test, problem=f"in {job.manifest.name}, {test.problem}")
        elif test and not (job.manifest.towers and target in self.tests):  # or it would hide a tower's fault
            self.tests[target] = test
        if record.state != "failed":
            self.note(f"Done in {time.monotonic() - start:.1f} s: {describe(record)}.")
            if not self._options.progress:  # a command shows these in its summary
                for line in Selection(rejected=record.rejected, doubt=record.doubt).summary:
                    warnings.warn(line, stacklevel=1)
        return record


def _library_name(job: Job) -> str:
    return job.choice.library.target + (f" for {job.manifest.name}" if job.manifest.modality else "")


def selected(job: Job, record: DeviceRecord) -> Choice:
    """The job's choice with the record's variants. Raises KernelError if the library failed."""
    if record.state == "failed":
        raise KernelError(
            f"The library {_library_name(job)} fails its check on this device: {record.failure}. "
            "`tvmstack verify` checks it again."
        )
    usable = {sized(x, n): tuple(record.usable(x, n)) for x in job.catalog for n in (None, *SHORT_STEPS)}
    selection = Selection(usable=usable, rejected=record.rejected, doubt=record.doubt, state=record.state)
    choice = dataclasses.replace(job.choice, selection=selection)
    return with_variants(choice, job.catalog, record.chosen | record.short)


def describe(record: DeviceRecord) -> str:
    """The record's state, in words."""
    return {
        "failed": f"it fails its check: {record.failure}",
        "checked": "the kernels pass, and no variants were timed",
        "provisional": "the kernels pass; other work disturbed the timing, so a later start repeats it",
        "timed": "the kernels pass, and the fastest variants were chosen",
        "tuned": "the kernels pass, and `tvmstack tune` chose among the variants",
    }[record.state]
