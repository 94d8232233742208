"""What runs in the process that has the GPU."""

import gc
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np

import tvm_stack
from tools.emulator.streams import counts
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.runtime.batch import Batch, run_logits

SETTINGS = {"max_context": 64, "max_batch": 2, "threads": 1, "draft": "none"}


@contextmanager
def _watched(kind, facts):
    """Notes the ways in which matmuls run, and the most memory that an emulated card holds."""
    import tvm

    from tvm_stack.runtime.offload import stand_ins

    def held():
        return 0 if kind == "vulkan" else counts()["device_bytes"]

    def noting(function, way=None):
        def call(*arguments, **options):
            result = function(*arguments, **options)
            facts.ways.update([way] if way else [])
            facts.peak = max(facts.peak, held() - before)
            return result

        return call

    gc.collect()
    before = held()
    with ExitStack() as stack:
        for name in ("empty", "tensor"):
            stack.enter_context(mock.patch.object(tvm.runtime, name, noting(getattr(tvm.runtime, name))))
        for way in (stand_ins.HostTable, stand_ins.HostMatmul, stand_ins.CopiedMatmul):
            stack.enter_context(mock.patch.object(way, "__call__", noting(way.__call__, way.__name__)))
        yield
    gc.collect()
    facts.left = held() - before


def _logits(runner, tokens, steps):
    table, rows = np.arange(-(-len(tokens) // 16), dtype=np.int32)[None], []
    for count in steps:
        places = np.arange(len(rows), len(rows) + count, dtype=np.int32)
        batch = Batch(np.int32(tokens)[places], places, places * 0, table, places - places[0])
        rows += list(run_logits(runner, batch))
    return np.stack(rows)


def run(kind, artifact, tokens, *plans, answer=0, cpu=True, **options):
    """Gives the tokens' logits in each plan's steps, and so many greedy tokens after the first four."""
    facts = SimpleNamespace(ways=Counter(), peak=0)
    with ExitStack() as stack, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        if not cpu:
            stack.enter_context(mock.patch("tvm_stack.runtime.offload.plan.best_cpu_library", lambda _: None))
        with _watched(kind, facts):
            with tvm_stack.load(artifact, kind, **SETTINGS | options) as model:
                facts.logits = [_logits(model.runner, tokens, steps) for steps in plans]
                if answer:
                    done = model.complete(tokens[:4], temperature=0, max_tokens=answer, ignore_eos=True)
                    facts.answer = done.token_ids
                facts.plan, facts.summary = model.runner.plan, model.runner.summary
                facts.offload = getattr(model.runner, "offload", None)
            del model
    facts.warnings = [str(each.message) for each in warned]
    return facts


def self_test(kind, artifact, fault=None, **options):
    """`fault` names a stand-in, whose results are then a little off."""
    from tvm_stack.runtime.offload import stand_ins
    from tvm_stack.selftest.run import self_test

    with ExitStack() as stack:
        model = stack.enter_context(tvm_stack.load(artifact, kind, **SETTINGS | options))
        if fault:
            sound = getattr(stand_ins, fault).__call__

            def faulty(self, crossing, arguments):
                sound(self, crossing, arguments)
                out = crossing.fetch({"out": arguments[-1]})["out"]
                crossing.send(arguments[-1], out.astype(np.float32) * np.float32(1.2))

            stack.enter_context(mock.patch.object(getattr(stand_ins, fault), "__call__", faulty))
        return self_test(model, artifact, read_manifest(artifact))
