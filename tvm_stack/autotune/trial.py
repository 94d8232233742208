"""The work of the process in which a device meets a library for the first time."""

import functools
import gc
from collections.abc import Mapping, Sequence

import tvm
from msgspec.structs import replace

from tvm_stack.artifact.manifest import ALL_REDUCE, Manifest
from tvm_stack.autotune.job import Job
from tvm_stack.engine.model import LanguageModel
from tvm_stack.engine.settings import EngineSettings
from tvm_stack.errors import TvmStackError
from tvm_stack.measure.bench import CarriedBench, Orders
from tvm_stack.measure.catalog import with_variants
from tvm_stack.measure.subjects import Effort
from tvm_stack.measure.verdict import Race
from tvm_stack.runtime.loader import make_runner, plan_for
from tvm_stack.runtime.memory import MemoryPlan
from tvm_stack.runtime.program import Program, loading
from tvm_stack.runtime.runner import VmRunner
from tvm_stack.runtime.tensor.loader import check_room
from tvm_stack.runtime.tensor.runner import TensorRunner
from tvm_stack.selftest.result import SelfTest
from tvm_stack.selftest.run import SPARE_CONTEXT, check_kernels, self_test
from tvm_stack.selftest.tensor_run import tensor_self_test


class Trial:
    """A `Worker` calls its methods."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def fit(self) -> TvmStackError | None:
        """Why the library cannot be loaded here as asked. That is no fault of a kernel."""
        job = self._job
        try:
            if job.manifest.generates:
                plan_for([(job.manifest, job.choice)], job.options)
            else:
                check_room(job.choice.library, job.choice.free_memory(), job.options.memory)
            program = Program(job.folder, job.choice)
            with loading(job.folder, job.choice):
                program.module()
                tvm.runtime.empty((1,), "int32", program.device)  # this opens the device
        except TvmStackError as error:
            return error
        return None

    def gate(self, name: str, variant: str, incumbent: str, effort: Effort) -> None:
        self._bench.gate(name, variant, incumbent, effort)

    def race(self, name: str, variants: Sequence[str], rounds: int, seconds: float) -> Race:
        return self._bench.race(name, variants, rounds, seconds)

    def prove(self, picks: Mapping[str, str]) -> SelfTest:
        """Runs the self-test on the model with those variants."""
        vars(self).pop("_bench", None)  # the model needs its memory
        gc.collect()
        job, deterministic = self._job, self._job.options.deterministic
        choice, manifest = with_variants(job.choice, job.catalog, picks), job.manifest
        if not manifest.generates:
            runner = TensorRunner(job.folder, manifest, choice, job.threads, deterministic)
            return tensor_self_test(runner, job.folder, manifest)
        loaded = job.folder, manifest, choice, self._plan(manifest), job.threads, deterministic
        if job.part:
            # Each kernel is checked on the inputs that it got, so a sum may lack the other ranks' terms.
            tvm.register_global_func(ALL_REDUCE, lambda term, *rest: term.copyto(rest[-1]), override=True)
            return check_kernels(VmRunner(*loaded), job.folder, manifest)
        settings = EngineSettings(job.options.max_batch)
        with LanguageModel(make_runner(*loaded), manifest.text, job.folder, manifest.name, settings) as model:
            return self_test(model, job.folder, manifest)

    def _plan(self, manifest: Manifest) -> MemoryPlan:
        """Plans no more context than the self-test takes."""
        loads, options = [(manifest, self._job.choice)], self._job.options
        whole = plan_for(loads, options)
        context = min(whole.max_context, whole.step.tokens + SPARE_CONTEXT)
        return plan_for(loads, replace(options, max_context=context))

    @functools.cached_property
    def _bench(self) -> CarriedBench:
        job, exact = self._job, self._job.options.deterministic
        orders = Orders(exact, fast=not exact)
        return CarriedBench(job.folder, job.choice, job.catalog, job.subjects, job.threads, orders)
