"""A damaged or unfit artifact gets one message, before any native code loads."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tvm_stack
from tests.kernels.harness import VARIANTS
from tests.models import run_interleaved
from tvm_stack.errors import ArtifactError, DeviceError, RequestError
from tvm_stack.runtime import code
from tvm_stack.runtime.batch import Batch
from tvm_stack.support import host


@pytest.fixture
def copy(artifact, tmp_path, monkeypatch):
    monkeypatch.setattr(code, "load_library", lambda *_: pytest.fail("native code was loaded"))
    return shutil.copytree(artifact, tmp_path / "copy")


def edit_manifest(folder, edit):
    manifest = json.loads((folder / "manifest.json").read_text())
    edit(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 100), flip_a_bit])
def test_each_damaged_file_is_named(artifact, copy, damage):
    names = list(json.loads((copy / "manifest.json").read_text())["files"])
    assert len(names) >= 3
    for name in names:
        damage(copy / name)
        with pytest.raises(ArtifactError, match=re.escape(name)):
            tvm_stack.load(copy)
        shutil.copy(artifact / name, copy / name)


@pytest.mark.parametrize(
    ("edit", "pattern"),
    [
        (lambda m: m.update(format_version=4, libraries=7), r"format version 4.*reads version 1 to 3.*build"),
        (lambda m: m.update(tvm_version="0.9.0"), r"TVM 0.9.0.*TVM 0.27.*tvmstack build"),
        (lambda m: m.pop("model"), "manifest.json is damaged"),
        (lambda m: m.update(libraries=[]), "manifest.json is damaged"),
        (lambda m: m.update(weights=[]), "no record of the weight"),
        (lambda m: m["files"].update({"../other": {"size": 1, "sha256": ""}}), "outside the artifact"),
        (lambda m: m["libraries"][0].update(file="lib/other.so"), "no hash for lib/other.so"),
    ],
)
def test_edited_manifest(copy, edit, pattern):
    edit_manifest(copy, edit)
    with pytest.raises(ArtifactError, match=pattern):
        tvm_stack.load(copy)


def test_cut_or_missing_manifest(copy):
    os.truncate(copy / "manifest.json", 100)
    with pytest.raises(ArtifactError, match=r"manifest\.json cannot be read"):
        tvm_stack.load(copy)
    (copy / "manifest.json").unlink()
    with pytest.raises(ArtifactError, match=r"manifest\.json is missing"):
        tvm_stack.load(copy)


def test_no_library_for_this_machine(copy):
    with pytest.raises(DeviceError, match=r"no library for cuda.*cpu-portable"):
        tvm_stack.load(copy, "cuda")
    edit_manifest(copy, lambda m: [lib["requires"].update(machine="riscv64") for lib in m["libraries"]])
    with pytest.raises(DeviceError, match=f"riscv64.*{platform.machine()}"):
        tvm_stack.load(copy)


def test_the_variant_follows_the_processor(artifact, monkeypatch):
    with tvm_stack.load(artifact) as model:
        assert model.runner.choice.library.target == VARIANTS[0]
    monkeypatch.setattr(host, "cpu_flags", frozenset)
    with tvm_stack.load(artifact) as model:
        assert "Running cpu-portable" in model.runner.summary
        assert len(model.runner.choice.passed_over) >= len(VARIANTS) - 1


def test_the_memory_budget_bounds_the_context(artifact):
    with tvm_stack.load(artifact) as model:
        plan = model.runner.plan  # a tight budget shortens steps, and so scratch, to a 32nd
    fixed, page = plan.weight_bytes + plan.scratch_bytes // 32, plan.kv_bytes // plan.groups[0].pages
    with tvm_stack.load(artifact, memory=fixed + 3 * page, max_context=48) as model:
        assert (model.runner.num_pages, model.runner.max_context) == (3, 48)
    with pytest.raises(DeviceError, match=r"weights .* \+ scratch .* \+ KV .* for 64 tokens"):
        tvm_stack.load(artifact, memory=fixed + 3 * page, max_context=49)
    with pytest.raises(DeviceError, match="not a size"):
        tvm_stack.load(artifact, memory="lots")


@pytest.mark.parametrize(
    ("field", "value"),
    [("tokens", 259), ("tokens", -1), ("positions", 16), ("tables", 2**30), ("wanted", 1)],
)
def test_an_index_out_of_range_never_reaches_a_kernel(artifact, field, value):
    arrays = {name: np.zeros(1, np.int32) for name in ("tokens", "positions", "sequences", "wanted")}
    arrays["tables"] = np.zeros((1, 1), np.int32)
    arrays[field][...] = value
    with tvm_stack.load(artifact) as model, pytest.raises(RequestError, match=f"{value} is out of range"):
        model.runner.submit(Batch(**arrays))


def test_stale_pages_change_nothing(artifact):
    with tvm_stack.load(artifact, max_context=32, memory="20MB") as model:
        (clean,) = run_interleaved(model.runner, [[5, 6, 7]], [(3,)])
        for pool in model.runner._pools:
            pool.copyfrom(np.full(pool.shape, np.nan, np.float16))
        np.testing.assert_array_equal(run_interleaved(model.runner, [[5, 6, 7]], [(3,)])[0], clean)


def test_an_error_of_tvm_is_raised_after_empty_files_have_taken_the_free_descriptors(artifact):
    program = f"""
import tempfile, tvm_stack
model = tvm_stack.load({str(artifact)!r})
files = [tempfile.TemporaryFile() for _ in range(20)]
import tvm_ffi
try:
    tvm_ffi.load_module("/no/such/library.so")
except RuntimeError:
    print("raised")
"""
    environment = os.environ | {"TVM_USE_RUNTIME_LIB": "1"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "raised\n"


def test_the_run_side_needs_no_compiler_and_uses_its_threads(artifact, tmp_path):
    program = f"""
import os, sys, tvm_stack
model = tvm_stack.load({str(artifact)!r}, threads=3)
before = set(os.listdir("/proc/self/task"))
print(model.complete([5, 6], max_tokens=4, ignore_eos=True).token_ids)
build_side = ("torch", "transformers", "tvm.relax", "tvm_stack.compiler", "tvm_stack.kernels")
print(len(set(os.listdir("/proc/self/task")) - before), [name for name in build_side if name in sys.modules])
"""
    environment = {"TVM_USE_RUNTIME_LIB": "1", "PATH": "", "XDG_CACHE_HOME": str(tmp_path)}
    environment["TVMSTACK_AUTOTUNE"] = "off"
    command = [sys.executable, "-c", program]
    first, later = (subprocess.check_output(command, env=environment, text=True) for _ in range(2))
    with tvm_stack.load(artifact) as model:
        expected = model.complete([5, 6], max_tokens=4, ignore_eos=True).token_ids
    # It has two workers beside the engine thread. Only the first load checks the kernels.
    assert first.splitlines() == later.splitlines() == [str(expected), "2 []"]
