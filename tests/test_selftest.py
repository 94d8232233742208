"""The self-test that an artifact carries, on sound libraries and on ones with a planted fault."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import tvm
import tvm_ffi
from msgspec.structs import replace
from safetensors.numpy import load_file, save_file

import tvm_stack
from tests.backends.cuda.harness import PROFILES
from tests.command_line import in_process
from tests.emulator import selftest
from tests.emulator.process import emulate
from tests.models import BEST_VARIANT, save, tiny_model
from tests.quick_builds import as_shipped
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.artifact.writer import write_manifest
from tvm_stack.backends.cpu.backend import CpuBackend
from tvm_stack.kernels.cpu.templates import KERNELS, CpuTemplates
from tvm_stack.ops import Attention, Linear
from tvm_stack.ops.formula import Formula, apply

WITHOUT_TORCH = """
import sys
sys.modules.update(torch=None, transformers=None, huggingface_hub=None)
from tvm_stack.cli.main import main
main()
"""


def rewritten(artifact, folder, edit):
    """A copy, with the manifest that `edit` returns and the hashes of what it leaves."""
    manifest = edit(read_manifest(shutil.copytree(artifact, folder)))
    (folder / "manifest.json").unlink()
    write_manifest(folder, manifest)
    return folder


def test_it_needs_no_torch_no_compiler_and_no_source(artifact):
    command = [sys.executable, "-c", WITHOUT_TORCH, "verify", artifact, "--device", "cpu-portable", "--json"]
    environment = {**os.environ, "TVM_USE_RUNTIME_LIB": "1", "PATH": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["agrees"] and "needs torch" in report["not_compared"]
    (library,) = (each for each in read_manifest(artifact).libraries if each.target == "cpu-portable")
    assert report["self_test"]["kernels"] == len(library.kernel_specs)
    assert 0 < report["self_test"]["divergence"] < 0.01
    asked = subprocess.run([*command, "--tokens", "9"], capture_output=True, text=True, check=False)
    assert asked.returncode == 1 and "needs torch" in asked.stderr


def wrong_template(kind, change):
    return CpuTemplates, "table", {**KERNELS, kind: lambda cpu, op: KERNELS[kind](cpu, change(op))}


def sine_for_cosine():
    def swap(call):
        return tvm.tirx.sin(call.args[0]) if getattr(call.op, "name", "") == "tirx.cos" else call

    wrong = tvm.tirx.transform.Apply(
        lambda f: f.with_body(tvm_ffi.structural_map(f.body, (tvm.ir.Call, swap)))
    )
    usual = CpuBackend.schedule_defaults
    return CpuBackend, "schedule_defaults", lambda self: tvm.transform.Sequential([wrong, usual(self)])


PLAIN_GATE = apply("multiply", Formula("input", value=0), Formula("input", value=1))
FAULTS = {
    # No step of up to 40 tokens shows this one.
    "attention": wrong_template(Attention, lambda op: replace(op, window=40)),
    "linear_q8_344x72_gated": wrong_template(
        Linear, lambda op: replace(op, activation=op.activation and PLAIN_GATE)
    ),
    "cos": sine_for_cosine(),
}


@pytest.mark.parametrize("kernel", FAULTS)
def test_the_kernel_with_a_planted_fault_is_named(artifact, tmp_path, monkeypatch, kernel):
    monkeypatch.setattr(*FAULTS[kernel])
    faulty = tvm_stack.build(artifact, BEST_VARIANT, output=tmp_path / "faulty")
    found = selftest.run(faulty, BEST_VARIANT)
    assert kernel in found.disagreement.kernel and not found.passed
    if kernel == "attention":
        done = in_process("verify", faulty)
        assert done.returncode == 1 and "FAILS: the kernel attention disagrees" in done.stdout
        assert "may also be in write_pages" in done.stdout and "may also be in write_pages" in found.problem


def test_other_weights_than_the_sources_show_in_the_whole_model(artifact, tmp_path):
    def shuffle(manifest):
        for name in manifest.weight_files:
            arrays = load_file(tmp_path / "other" / name)
            save_file({key: x[::-1].copy() for key, x in arrays.items()}, tmp_path / "other" / name)
        return manifest

    found = selftest.run(rewritten(artifact, tmp_path / "other", shuffle), "cpu")
    assert found.disagreement is None and found.divergence > 0.05 and "whole model" in found.problem


def test_a_short_context_gets_shorter_steps(artifact):
    assert selftest.run(artifact, "cpu", max_context=19).passed


def test_tensor_core_kernels_pass_on_the_emulator(tmp_path):
    model = tiny_model("qwen3", hidden_size=64, intermediate_size=128, num_attention_heads=4, head_dim=16)
    source = save(model, tmp_path / "model")
    with as_shipped():
        built = tvm_stack.build(source, "cuda-sm80", "q4", kv="q8", output=tmp_path / "out")
    found = emulate(PROFILES["ordinary"], selftest.run, built, "cuda")
    (library,) = read_manifest(built).libraries
    assert any(kernel.tensor_cores for kernel in library.kernels)
    assert found.passed and found.kernels == len(library.kernel_specs), found
