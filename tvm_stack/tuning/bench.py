"""The work of the process that runs candidates. `Worker` calls its public methods."""

import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from tvm_stack.artifact.manifest import AnyManifest
from tvm_stack.compiler.library import make_backend
from tvm_stack.kernels.ops import Attention
from tvm_stack.profiles import Profile
from tvm_stack.profiling.cpu_ceilings import last_level_cache
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.memory import byte_size
from tvm_stack.runtime.runner import start_workers
from tvm_stack.tuning.attention_workload import AttentionWorkload
from tvm_stack.tuning.candidates import written_functions
from tvm_stack.tuning.device import Device
from tvm_stack.tuning.gate import Gate
from tvm_stack.tuning.matmul_workload import MatmulWorkload
from tvm_stack.tuning.models import ModelPair
from tvm_stack.tuning.records import Record
from tvm_stack.tuning.subjects import Bucket, Subject, TunedOp
from tvm_stack.tuning.templates import TunedTemplates, template_of, with_changes
from tvm_stack.tuning.verdict import Rejected, Samples, errors_mean
from tvm_stack.tuning.workloads import Variant, Workload

_UNKNOWN_CACHE = 2**27  # bytes: more than a GPU's L2, and most processors' last level
_CACHES = 3  # times that size passes before a weight is read again


@dataclass(frozen=True)
class Setting:
    artifact: Path
    profile: Profile
    choice: Choice
    threads: int
    subjects: dict[str, Subject]
    incumbents: dict[str, Record]  # what the artifact's library was made with
    manifest: AnyManifest | None = None  # as it was checked; the folder may change later


class Bench:
    def __init__(self, setting: Setting, scratch: Path) -> None:
        self._setting, choice = setting, setting.choice
        start_workers(setting.threads)
        backend = make_backend(setting.profile)
        self._templates, self._device = backend.templates, Device(choice, backend, setting.artifact, scratch)
        cache = (last_level_cache() if self._device.on_host else 0) or _UNKNOWN_CACHE
        weights = sum(byte_size(array) for each in choice.library.parameters for array in each.arrays)
        self._cold_bytes = min(_CACHES * cache, weights)  # a model that fits in the cache stays there
        self._workloads: dict[str, list[tuple[Workload, Gate]]] = {}
        self._variants = functools.lru_cache(256)(self._make_variants)
        self._models: ModelPair | None = None

    def survey(self, name: str) -> dict[Bucket, float]:
        """The incumbent's seconds for one call. It passes the gate too, or candidates would get the blame."""
        record, buckets = self._setting.incumbents[name], self._setting.subjects[name].buckets
        self._pass_gate(name, record, thorough=False)
        timers = {bucket: self._timer(name, record, bucket) for bucket in buckets}
        return {bucket: statistics.median(timer() for _ in range(3)) for bucket, timer in timers.items()}

    @errors_mean("failed")
    def write(self, name: str, path: Path) -> dict[str, str]:
        """Runs a candidate's Python, for the incumbent's layouts."""
        templates = with_changes(self._templates, self._setting.incumbents[name])
        return written_functions(path, self._setting.subjects[name].ops, templates)

    def check(self, name: str, record: Record, best: Record, thorough: bool) -> None:
        if self._of(name, record) == self._of(name, best):
            raise Rejected("same", "it makes the same code")
        self._pass_gate(name, record, thorough)

    def time(self, name: str, best: Record, record: Record, rounds: int) -> Samples:
        """The two take turns, and each goes first in every other round."""
        samples = {}
        for bucket in self._setting.subjects[name].buckets:
            first, second = (self._timer(name, each, bucket) for each in (best, record))
            pairs = [(second(), first())[::-1] if turn % 2 else (first(), second()) for turn in range(rounds)]
            samples[str(bucket)] = pairs
        return samples

    def compare_models(self, tuned: Path, prefill: int) -> None:
        self._release()
        setting = self._setting
        device = f"{setting.profile.name}:{setting.choice.index}"
        self._models = ModelPair(
            (setting.artifact, tuned), device, setting.threads, prefill, setting.manifest
        )

    def time_models(self) -> Samples:
        assert self._models
        return self._models.time()

    def _pass_gate(self, name: str, record: Record, thorough: bool) -> None:
        for (_, gate), variant in zip(self._ready(name), self._of(name, record), strict=True):
            gate.check(variant, thorough)

    def _timer(self, name: str, record: Record, bucket: Bucket) -> Callable[[], float]:
        pairs = zip(self._ready(name), self._of(name, record), strict=True)
        timers = [self._device.timer(workload.launches(variant, bucket)) for (workload, _), variant in pairs]
        return lambda: statistics.fmean(timer() for timer in timers)

    def _ready(self, name: str) -> list[tuple[Workload, Gate]]:
        self._release(but=name)
        if name not in self._workloads:
            subject, threads = self._setting.subjects[name], self._setting.threads
            incumbents, found = self._of(name, self._setting.incumbents[name]), []
            for op, incumbent in zip(subject.ops, incumbents, strict=True):
                work = self._workload(op, subject)
                gate = Gate(work, incumbent, subject.most_rows, threads if self._device.on_host else None)
                found.append((work, gate))
            self._workloads[name] = found
        return self._workloads[name]

    def _release(self, but: str = "") -> None:
        for name, pairs in self._workloads.items():
            for workload, _ in pairs if name != but else ():
                workload.release()

    def _workload(self, op: TunedOp, subject: Subject) -> Workload:
        if isinstance(op, Attention):
            return AttentionWorkload(op, subject, self._device, self._cold_bytes)
        return MatmulWorkload(op, subject, self._device, self._templates, self._cold_bytes)

    def _of(self, name: str, record: Record) -> list[Variant]:
        return self._variants(name, record.key)

    @errors_mean("failed")
    def _make_variants(self, name: str, key: str) -> list[Variant]:
        """Through the templates that a build uses, so that what passes is what it will compile."""
        subject, variants = self._setting.subjects[name], []
        templates = TunedTemplates(self._setting.profile, self._templates, {name: Record.of(key)}).templates
        for op in subject.ops:
            if isinstance(op, Attention):
                layout = templates.write_pages(
                    replace(op, window=0, out_dtype="float32", softcap=0.0, sinks=False)
                )
            else:
                layout = templates.pack(op.matrix)
            sources = [getattr(templates, template_of(op))(op), *map(templates.embed, subject.embeds)]
            main, *others = self._device.compile(sources if layout is None else [*sources, layout])
            variants.append(Variant(main, None if layout is None else others.pop(), tuple(others)))
        return variants
