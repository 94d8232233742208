"""Builds whose variants have planted faults, and races whose times are made up."""

import contextlib
from pathlib import Path
from unittest import mock

import msgspec
from tvm import tirx

import tvm_stack
from tvm_stack.artifact.profiles import CpuProfile, resolve_target
from tvm_stack.kernels.builder import Array, Builder
from tvm_stack.kernels.cpu import templates as cpu_templates
from tvm_stack.kernels.gpu import templates as gpu_templates
from tvm_stack.kernels.gpu.block import GpuBuilder
from tvm_stack.kernels.gpu.templates import GpuTemplates
from tvm_stack.measure.verdict import Race
from tvm_stack.measure.worker import Worker
from tvm_stack.ops import Linear

GATED, HEAD = "matrix_q8_344x72_gated", "matrix_q8_259x72"  # of the tiny Llama
# A variant is marked for a fault by this value in a field of its schedule.
MARKS = {"wrong": 7_000_001, "faulting": 7_000_002, "hanging": 7_000_003, "reordered": 7_000_004}


def profile_with(target, folder, variants, **fields):
    """The path of a profile like the target's, whose schedule has these variants in place of its own."""
    (profile,) = resolve_target(target)
    schedule = Path(profile.schedule).read_text().partition("[variants.")[0]
    tables = "".join(f"[variants.{name}]\n{lines}\n" for name, lines in variants.items())
    (folder / f"{target}-schedule.toml").write_text(schedule + tables)
    values = msgspec.to_builtins(profile) | {"schedule": f"{target}-schedule.toml", **fields}
    lines = (f"{name} = {msgspec.json.encode(value).decode()}\n" for name, value in values.items())
    (path := folder / f"{target}.toml").write_text("".join(lines))
    return path


def marked(target, *faults):
    """Variants, each named after the fault that `planting` gives its gated matmul."""
    key = "q8.block_bytes" if isinstance(resolve_target(target)[0], CpuProfile) else "gemv.max_tokens"
    return {fault: f"{key} = {MARKS[fault]}" for fault in faults}


def _spoiled(own, b, fault):
    out = Array(b, own.params[-1])
    b.emit(own.body)
    if isinstance(b, GpuBuilder):
        for _ in b.launch([1], 64):
            if fault == "wrong":
                with b.when(b.thread < 1):
                    out[0, 1] = out[0, 0]
            else:
                out[(b.thread + 1) * 2**17, 0] = out[0, 0]
    elif fault == "faulting":
        out[2**40, 0] = out[0, 0]
    elif fault == "hanging":
        b.call(tirx.call_extern("int32", "sleep", 10_000))
    else:
        out[0, 0] = out[0, 0] + 1.0 if fault == "wrong" else out[0, 0] * 1.0000002
    return own.with_body(b.finish().body)


@contextlib.contextmanager
def planting(always=None):
    """With `always`, every variant of the gated matmul that has no fault of its own gets that one."""
    cpu_table, gpu_table = cpu_templates.KERNELS, gpu_templates.KERNELS
    usual_cpu, usual_gpu, faults = cpu_table[Linear], gpu_table[Linear], {v: k for k, v in MARKS.items()}

    def on_cpu(cpu, op):
        own, fault = usual_cpu(cpu, op), faults.get(cpu.schedule.q8.block_bytes, always)
        return _spoiled(own, Builder(), fault) if fault and op.matrix.paired else own

    def on_gpu(gpu, op):
        fault = faults.get(gpu.schedule.gemv.max_tokens)
        plain = GpuTemplates(gpu.profile, gpu.static_bytes).gpu if fault else gpu
        own, fault = usual_gpu(plain, op), fault or always
        return _spoiled(own, GpuBuilder(gpu), fault) if fault and op.matrix.paired else own

    with mock.patch.dict(cpu_table, {Linear: on_cpu}), mock.patch.dict(gpu_table, {Linear: on_gpu}):
        yield


def build(source, profile, output, always=None, variants="few"):
    with planting(always):
        return tvm_stack.build(source, profile, output=output, variants=variants)


@contextlib.contextmanager
def made_up_times(seconds, waiting=0.0):
    """The races run, but each variant is given `seconds(entry, variant)`. Yields all requests to workers.

    A variant named as VARIANT@1 has its time only at that count of rows.
    """
    ask, asked = Worker.ask, []

    def answer(worker, method, *arguments, **options):
        asked.append((method, *arguments))
        if method != "race":
            return ask(worker, method, *arguments, **options)
        name, variants, *_ = arguments
        race = ask(worker, method, name, variants, 1, 0)

        def times(rows):
            return tuple(min(seconds(name, each), seconds(name, f"{each}@{rows}")) for each in variants)

        return Race({bucket: [times(bucket.rows)] * 6 for bucket in race.seconds}, waiting)

    with mock.patch.object(Worker, "ask", answer):
        yield asked


def favouring(*variants):
    """The first is the fastest, and any that is not named the slowest."""
    return lambda _, variant: 1 + variants.index(variant) if variant in variants else 9
