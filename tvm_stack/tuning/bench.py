"""The work of the process that compiles and runs candidates."""

import functools
import itertools
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tvm_ffi
from tvm import tirx

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.profiles import Profile
from tvm_stack.autotune.schedule_records import Record
from tvm_stack.compiler.functions import compile_functions, signature
from tvm_stack.compiler.library import make_backend
from tvm_stack.compiler.tuned.templates import TunedTemplates, with_changes
from tvm_stack.measure.bench import Bench, Orders
from tvm_stack.measure.catalog import entry_of
from tvm_stack.measure.device import Kernel
from tvm_stack.measure.subjects import Bucket, Matmul, Subject
from tvm_stack.measure.verdict import Rejected, Samples, errors_mean
from tvm_stack.measure.workloads import Kernels
from tvm_stack.ops import Attention
from tvm_stack.runtime.code import load_file
from tvm_stack.runtime.devices import Choice
from tvm_stack.tuning.candidates import written_functions
from tvm_stack.tuning.models import ModelPair


@dataclass(frozen=True)
class Setting:
    artifact: Path
    profile: Profile
    choice: Choice
    threads: int
    subjects: dict[str, Subject]
    incumbents: dict[str, Record]  # the records of the variants that this device runs
    manifest: Manifest | None = None  # as it was checked; the folder may change later


class CompilingBench(Bench[str]):
    """A variant is named by the key of its record."""

    def __init__(self, setting: Setting, scratch: Path) -> None:
        orders = Orders(exact=True, fast=True)
        super().__init__(setting.artifact, setting.choice, setting.subjects, setting.threads, orders)
        self._setting, self._scratch, self._backend = setting, scratch, make_backend(setting.profile)
        self._compiled: dict[tvm_ffi.StructuralKey, Kernel] = {}
        self._libraries = itertools.count()
        self._variants = functools.lru_cache(256)(self._make_kernels)
        self._models: ModelPair | None = None

    def kernels(self, name: str, key: str) -> list[Kernels]:
        return self._variants(name, key)

    def survey(self, name: str) -> dict[Bucket, float]:
        """The incumbent's seconds for one call. It passes the gate too, or candidates would get the blame."""
        key = self._setting.incumbents[name].key
        self.gate(name, key, key, "usual")
        return self.race(name, [key], 3).typical(0)

    def write(self, name: str, path: Path) -> dict[str, str]:
        """Runs a candidate's Python, for the incumbent's layouts."""
        templates = with_changes(self._backend.templates, self._setting.incumbents[name])
        try:
            with errors_mean("failed"):
                return written_functions(path, self.subjects[name].ops, templates)
        except Rejected as error:
            frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
            places = [
                f", at line {each.lineno}: {each.line}" for each in frames if each.filename == str(path)
            ]
            raise Rejected(error.status, error.detail + "".join(places[-1:])[:200]) from None

    def check(self, name: str, record: Record, best: Record, thorough: bool) -> None:
        if self.kernels(name, record.key) == self.kernels(name, best.key):
            raise Rejected("same", "it makes the same code")
        self.gate(name, record.key, self._setting.incumbents[name].key, "thorough" if thorough else "usual")

    def time(self, name: str, best: Record, record: Record, rounds: int) -> Samples:
        return self.race(name, [best.key, record.key], rounds).samples(1)

    def compare_models(self, tuned: Path, winners: Sequence[str], prefill: int) -> None:
        """`winners` name the subjects that have new kernels there."""
        self.release()
        setting = self._setting
        device, picks = f"{setting.profile.name}:{setting.choice.index}", setting.choice.selection.variants
        kept = {key: pick for key, pick in picks.items() if entry_of(key) not in winners}
        folders = setting.artifact, tuned
        self._models = ModelPair(folders, (picks, kept), device, setting.threads, prefill, setting.manifest)

    def time_models(self) -> Samples:
        assert self._models
        return self._models.time()

    @errors_mean("failed")
    def _make_kernels(self, name: str, key: str) -> list[Kernels]:
        """Uses a build's own templates, so that what passes is what it will compile."""
        subject, found = self.subjects[name], []
        templates = TunedTemplates(self._setting.profile, self._backend.templates, {name: Record.of(key)})
        for op in subject.ops:
            layout = quantize = None
            if isinstance(op, Attention) and not op.writes:
                layout = templates.kernel(op.for_writing)
            elif isinstance(op, Matmul):
                layout = templates.pack(op.matrix)
                if quantizing := op.quantizing:
                    quantize = templates.kernel(quantizing)
            main, embeds = templates.kernel(op), list(map(templates.kernel, subject.embeds))
            self._compile([each for each in (main, layout, quantize, *embeds) if each is not None])
            optional = [None if each is None else self._kernel(each) for each in (layout, quantize)]
            found.append(
                Kernels(self._kernel(main), optional[0], tuple(map(self._kernel, embeds)), optional[1])
            )
        return found

    def _kernel(self, function: tirx.PrimFunc) -> Kernel:
        """Equal functions give the same object."""
        return self._compiled[tvm_ffi.StructuralKey(function)]

    def _compile(self, functions: Sequence[tirx.PrimFunc]) -> None:
        unknown = (each for each in functions if tvm_ffi.StructuralKey(each) not in self._compiled)
        if new := {f"kernel{index}": each for index, each in enumerate(unknown)}:
            compile_functions(self._backend, new, path := self._scratch / f"{next(self._libraries)}.so")
            module = load_file(str(path))
            for symbol, each in new.items():
                function = module.get_function(symbol, query_imports=True)
                self._compiled[tvm_ffi.StructuralKey(each)] = Kernel(signature(each), function)
