"""A model's matmul and attention kernels at full size: the harness's gate and its race."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import msgspec

from benchmarks.gpu_kit.contents import Sizes
from benchmarks.gpu_kit.outcomes import Figures, Skipped
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.measure.bench import CarriedBench, Orders
from tvm_stack.measure.catalog import device_catalog
from tvm_stack.measure.subjects import Bucket, Limits
from tvm_stack.measure.verdict import gain, judge, summarize
from tvm_stack.runtime.devices import choose_device


class Kernels(CarriedBench):
    """An entry is one of the catalog's, and its first variant is the one that the library itself runs."""

    def __init__(self, folder: Path, device: str, sizes: Sizes) -> None:
        manifest = read_manifest(folder)
        choice = choose_device(manifest, device)
        catalog, library = device_catalog(folder, manifest, choice), choice.library
        limits = Limits(min(library.max_step_tokens, sizes.longest), library.max_head_rows, sizes.longest)
        subjects = {
            name: replace(entry.subject(limits), steps=sizes.steps) for name, entry in catalog.items()
        }
        super().__init__(folder, choice, catalog, subjects, 1, Orders(exact=True, fast=True))
        self._rounds = sizes.rounds
        # Every race of an entry has its first variant, and setting up a timer takes longer than using it.
        self._first_timer = functools.cache(super().timer)

    def timer(self, name: str, key: str, bucket: Bucket) -> Callable[[], float]:
        return (self._first_timer if key == self._first(name) else super().timer)(name, key, bucket)

    def check(self, name: str, variant: str) -> Figures:
        self._require(name, variant)
        self.gate(name, variant, self._first(name), "quick")
        return {"sizes": list(map(str, self.subjects[name].buckets))}

    def speed(self, name: str) -> Figures:
        race = self.race(name, [self._first(name)], self._rounds)
        self._first_timer.cache_clear()
        return {"seconds": {str(bucket): seconds for bucket, seconds in race.typical(0).items()}}

    def challenge(self, name: str, variant: str) -> Figures:
        """A race with the first variant. It checks no value."""
        self._require(name, variant)
        race = self.race(name, [self._first(name), variant], self._rounds)
        timings = summarize(race.samples(1))
        return {
            "verdict": judge(timings)[0],
            "gain": gain(timings),
            "disturbed": race.disturbed,
            "timings": msgspec.to_builtins(timings),
        }

    def _require(self, name: str, variant: str) -> None:
        if all(each.name != variant for each in self._catalog[name].variants):
            raise Skipped("the device has too little shared memory for this variant")

    def _first(self, name: str) -> str:
        return self._catalog[name].variants[0].name
