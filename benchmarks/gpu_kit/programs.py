"""Tasks that are other programs' work: the product's own first load, PyTorch, and NVIDIA's tools."""

import gc
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import tvm_stack
from benchmarks.gpu_kit.contents import Contents
from benchmarks.gpu_kit.outcomes import Figures, Skipped
from benchmarks.gpu_kit.steps import require_room
from benchmarks.gpu_kit.torch_client import ask_torch
from benchmarks.gpu_kit.weights import with_weights
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.measure.catalog import read_catalog
from tvm_stack.measure.subjects import Matmul
from tvm_stack.measure.verdict import Rejected
from tvm_stack.runtime.devices import choose_device
from tvm_stack.runtime.options import LoadOptions
from tvm_stack.support.children import python_command

_FOUND_ERRORS = 99  # the exit status that the sanitizer is asked to give
_SECTIONS = ("SpeedOfLight", "Occupancy", "LaunchStats")
_ANSWER = 4  # tokens


class Programs:
    def __init__(self, cases: Path, device: str, contents: Contents) -> None:
        self._cases, self._device, self._contents = cases, device, contents

    def first_load(self, model: str) -> Figures:
        """As a user meets it, with no record of this device, and then again with one."""
        folder, batch = self._cases / model, max(self._contents.sizes.batches)
        require_room(folder, LoadOptions(self._device, max_batch=batch))
        with_weights(folder)
        seconds = []
        with tempfile.TemporaryDirectory(dir=self._cases) as cache:
            os.environ["XDG_CACHE_HOME"] = cache
            for _ in range(2):
                start = time.monotonic()
                with tvm_stack.load(folder, self._device, max_batch=batch) as loaded:
                    seconds.append(time.monotonic() - start)
                    loaded.complete([1, 2, 3], max_tokens=_ANSWER, temperature=0, ignore_eos=True)
                    summary, selection = loaded.runner.summary, loaded.runner.choice.selection
                del loaded
                gc.collect()  # the next load needs the card's memory
        if selection.rejected:
            raise Rejected("failed", f"It loads, and passes over {'; '.join(selection.rejected)}")
        return {
            "first_seconds": seconds[0],
            "later_seconds": seconds[1],
            "state": selection.state,
            "chosen": dict(selection.variants),
            "summary": summary,
        }

    def torch_baseline(self, python: str) -> Figures:
        sizes, manifest = (
            self._contents.sizes,
            read_manifest(folder := self._cases / self._contents.formats[0]),
        )
        choice, counts = choose_device(manifest, self._device), [*sizes.batches, *sizes.prompts]
        matmuls = {
            f"{op.matrix.rows}x{op.matrix.columns}": (
                op.matrix.rows,
                op.matrix.columns,
                counts if entry.layer_calls else sizes.batches,
            )
            for entry in read_catalog(folder, manifest, choice.library).values()
            if isinstance(op := entry.uses[0].op, Matmul)
        }
        steps = {f"prefill-{length}": (1, length, length) for length in sizes.prompts}
        steps |= {f"decode-{batch}": (batch, 1, sizes.context) for batch in sizes.batches}
        place = {"kind": choice.kind, "index": choice.index}
        return ask_torch(
            python, "baseline", **place, config=self._contents.config, steps=steps, matmuls=matmuls
        )

    def sanitize(self, model: str, tool: str) -> Figures:
        done = self._under(model, "compute-sanitizer", "--tool", tool, "--error-exitcode", str(_FOUND_ERRORS))
        if "Device not supported" in done.stdout:
            raise Skipped("compute-sanitizer does not support this device.")
        if done.returncode:
            raise Rejected("failed", f"Exit status {done.returncode}.\n{done.stdout[:4000]}")
        return {"output": done.stdout.splitlines()[-20:]}

    def counters(self, model: str) -> Figures:
        sections = [word for section in _SECTIONS for word in ("--section", section)]
        done = self._under(model, "ncu", "--clock-control", "none", "--csv", "--page", "raw", *sections)
        if done.returncode:
            raise Rejected("failed", f"Exit status {done.returncode}.\n{done.stdout[-4000:]}")
        return {"output": done.stdout.splitlines()}

    def _under(self, model: str, program: str, *options: str) -> subprocess.CompletedProcess[str]:
        """Runs `probe.py` under one of NVIDIA's tools."""
        folder, sizes = self._cases / model, self._contents.sizes
        if choose_device(read_manifest(folder), self._device).kind != "cuda" or not shutil.which(program):
            raise Skipped(f"It needs a run on CUDA, and {program} on the PATH.")
        with_weights(folder)
        counts = map(str, (min(sizes.prompts), min(sizes.crowd, 16), 1))
        command = [
            program,
            *options,
            *python_command(f"{__package__}.probe", str(folder), self._device, *counts),
        ]
        return subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
