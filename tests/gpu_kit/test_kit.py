"""A tiny kit's three commands, on the emulator, in an interpreter that has only the standard library."""

import copy
import json
import os
import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from benchmarks.gpu_kit import report
from benchmarks.gpu_kit.build import MOST_BYTES, KitOptions, build_kit
from benchmarks.gpu_kit.contents import LOGITS_FILE, Sizes
from benchmarks.gpu_kit.run import ARCHIVE_FILE, WORK_VARIABLE, unpacked
from benchmarks.shaped_model import qwen3_config
from tests.gpu_kit.machine import ROOT, bare_python, install_emulator, run, start
from tools.emulator.inherited import CORE
from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.autotune.schedule_records import schedule_records
from tvm_stack.compiler.library import make_backend
from tvm_stack.errors import BuildError

# Few matrices differ in shape, since each shape has kernels and variants of its own.
CONFIG = {"layers": 1, "hidden": 64, "heads": 1, "kv_heads": 1, "head_dim": 64, "mlp": 64, "vocabulary": 192}
CONFIG["context"] = 40  # which bounds the steps of a first load
SIZES = Sizes(1, 20, 4, (1, 3), 8, (20,), crowd=3, answer=2, bandwidth_bytes=1, rounds=1, round_seconds=0)
PYTHON = "{}.{}".format(*sys.version_info)
TESTS = "test_every_f16_value or test_an_overflowing_row or test_a_flat_distribution"
TUNED = "matrix_q8_64x64"
LEAN = "many-blocks", "deep"
# Each stands in for one of NVIDIA's tools: it prints its options, and runs the program that follows them.
TOOL = '#!/bin/sh\nwhile [ "${1##*/}" != python3 ]; do printf "%s " "$1"; shift; done; echo; exec "$@"\n'


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu kit")
    (records := folder / "records.toml").write_text(f"[tuned]\nversion = 1\n[tuned.{TUNED}]\ngemv.rows = 2\n")
    # Steps are short, since a first load times the longest that the library has.
    shipped = re.sub(
        r"(?m)^max_(step_tokens|head_rows) .*", "", (ROOT / "targets/cuda-sm80.toml").read_text()
    )
    (profile := folder / "cuda-sm80.toml").write_text(f"{shipped}max_step_tokens = 12\nmax_head_rows = 4\n")
    options = KitOptions(
        [str(profile)], ["q8"], None, "few", records, PYTHON, qwen3_config(**CONFIG), SIZES, TESTS
    )
    assert build_kit(folder / "kit", options, level=0) < MOST_BYTES
    return folder / "kit"


@pytest.fixture(scope="module")
def bundle(kit):
    return unpacked(kit / ARCHIVE_FILE, kit.parent / "work")


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    install_emulator(folder := tmp_path_factory.mktemp("machine"))
    for name in ("compute-sanitizer", "ncu"):
        (folder / name).write_text(TOOL)
        (folder / name).chmod(0o755)
    return bare_python(folder)


@pytest.fixture(scope="module")
def variables(python, bundle):
    return os.environ | {WORK_VARIABLE: str(bundle.parent), "PATH": f"{python.parent}:{os.environ['PATH']}"}


@pytest.fixture(scope="module")
def command(python, kit, variables, tmp_path_factory):
    def command(*arguments, python=python):
        folder = tmp_path_factory.mktemp("run")
        done, found = run(python, kit / "run.py", folder, *arguments, variables=variables)
        done.folder = folder
        return done, found, {each.name: each for each in found.results}

    return command


@pytest.fixture(scope="module")
def confirmed(command, variables):
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(variables, "TVMSTACK_AUTOTUNE")
        return command("confirm")


def others(results):
    """Than those that passed."""
    return {name: (each.status, each.detail) for name, each in results.items() if each.status != "passed"}


def test_it_carries_licences_and_no_compiler(bundle):
    assert not list(bundle.rglob("libtvm_compiler*")) and list(bundle.rglob("libcudart.so.13"))
    packages = json.loads((bundle / "bundle.json").read_text())["packages"]
    assert {"numpy", "pytest"} <= packages.keys() <= {path.name for path in bundle.glob("licenses/*")}


def test_prove_is_the_default_and_the_emulator_shows_no_speed(command):
    done, found, results = command("--torch-python", sys.executable)
    assert not others(results) and done.returncode == 0 and found.command == "prove"
    kinds = [name.partition("/")[0] for name in results]
    counts = {kind: kinds.count(kind) for kind in ("conformance", "gate", "logits", "first-load", "model")}
    assert counts == {"conformance": 3, "gate": 4, "logits": 5, "first-load": 2, "model": 3}
    assert 0 < results["logits/q8/live"].figures["prefill"]["error"] < 0.003
    assert "3x1 of 16 to 20" in results["gate/q8/attention_float16_1x1x64/conservative"].figures["sizes"]
    assert found.emulated and "tokens/s" not in done.stdout and "GB/s" not in done.stdout


def test_a_sweep_writes_records_that_a_shipped_schedule_takes(command):
    done, found, results = command("sweep")
    # In steps this short, these variants' one tile sums in another order, so only `fast` may take them.
    reordered = {f"gate/q8/{entry}/{name}" for entry in (TUNED, "matrix_q8_192x64") for name in LEAN}
    assert others(results).keys() == reordered and {results[x].status for x in reordered} == {"reordered"}
    assert done.returncode == 0
    races = {name: each.figures for name, each in results.items() if name.startswith("race/")}
    assert f"race/q8/{TUNED}/conservative" in races and len(races) >= 8
    assert all(name.replace("race/", "gate/") in results for name in races)
    (profile,) = resolve_target("cuda-sm80")
    text = (done.folder / "gpu-kit-sweep.toml").read_text()
    (schedule := done.folder / "gpu.toml").write_text(Path(profile.schedule).read_text() + text)
    records = schedule_records(schedule, make_backend(profile).templates.schedule)
    faster = {name.replace("race/", "gate/") for name, race in races.items() if race["verdict"] == "faster"}
    assert records.keys() - {TUNED} == {name.split("/")[2] for name in faster} - {TUNED}
    kept = {name.split("/")[2] for name in faster - reordered}
    assert {name for name, record in records.items() if record.changes} - {TUNED} == kept - {TUNED}
    assert "Do not ship" in text and tomllib.loads(found.records) == tomllib.loads(text)


def test_confirm_sets_the_records_against_the_conservative_variants(confirmed):
    done, _, results = confirmed
    assert others(results).keys() == {"torch"} and "has no torch" in results["torch"].detail
    assert done.returncode == 0 and f"gate/q8/{TUNED}/tuned" in results
    for step in ("decode-1", "decode-3", "prefill-20", "mixed", "top-p", "ragged", "engine"):
        assert list(results[f"model/q8/{step}"].figures["sides"]) == ["tuned", "conservative"]
    assert any("attention" in row["name"] for row in results["model/q8/profile/decode-3"].figures["kernels"])
    assert results["first-load/q8"].figures["state"] in ("timed", "provisional")
    assert "--tool racecheck" in results["compute-sanitizer/racecheck"].figures["output"][0]
    assert "--clock-control none" in results["ncu"].figures["output"][0]


def test_the_summary_of_a_card(confirmed):
    """The emulator's report, with figures put in whose ratios are known."""
    found = copy.deepcopy(confirmed[1])
    results = {each.name: each for each in found.results}
    # A layer and the head at 34 bytes a group, five norms in f32, and 8 keys and values.
    size = 68 * (192 + 64 + 3 * 64 + 192) + 4 * 64 * 5 + 8 * 2 * 64 * 2
    seconds = results["model/q8/decode-1"].figures["sides"]["tuned"]["seconds"]
    results["bandwidth"].figures["bytes_per_second"] = size / seconds / 0.75
    matmuls = {"64x64": {"3": 0.6 * results[f"kernel/q8/{TUNED}"].figures["seconds"]["3 rows"]}}
    results["torch"].figures = {"label": "Not vLLM.", "steps": {"decode-3": 0.01}, "matmuls": matmuls}
    results["torch"].status, found.emulated = "passed", False
    text = report.summary(found)
    assert "(75% of the bandwidth)" in text and "PyTorch 300 tokens/s" in text
    assert "60% at 3" in text and "Not vLLM." in text


def test_its_launcher_runs_the_model(python, kit, variables):
    arguments = "run", "w1 w2", "--max-tokens", "3", "--no-autotune", "--max-batch", "1"
    done = start("sh", kit / "tvmstack", *arguments, variables=variables, capture_output=True, text=True)
    assert [word[0] for word in done.stdout.split()] == ["w"] * 3, done.stderr


def test_wrong_results_fail_the_run_and_the_rest_goes_on(command, bundle):
    tests, stored = bundle / "lib/tests/conformance/test_matmul.py", bundle / "cases/q8-shallow" / LOGITS_FILE
    kept, arrays = {path: path.read_bytes() for path in (tests, stored)}, dict(np.load(stored))
    tests.write_text(tests.read_text().replace("values.astype(np.float32))", "-values.astype(np.float32))"))
    arrays["tokens"][3] ^= 1  # the last position sees this only through attention
    np.savez(stored, **arrays)
    try:
        done, _, results = command("--conformance-only", "--only", "logits/*/decode-1")
    finally:
        for path, data in kept.items():
            path.write_bytes(data)
    assert done.returncode == 1 and "Arrays are not equal" in done.stdout and "At position 19" in done.stdout
    assert [each.status for each in results.values()] == ["passed", "failed", "failed", "passed", "passed"]


def test_a_fault_costs_only_its_own_task(command, python, tmp_path):
    """The first kernel of each process faults."""
    driver = (python.parent / "emulated_driver.py").read_text()
    (tmp_path / "emulated_driver.py").write_text(f"{driver}ctypes.CDLL({CORE!r}).emulator_plant_fault(1)\n")
    done, _, results = command("--only", "gate/q8/matrix_q8_1", python=bare_python(tmp_path))
    assert [each.status for each in results.values()] == ["passed", "crashed", "crashed"]
    assert done.returncode == 1 and len({each.detail for each in results.values()}) == 3


def test_a_run_without_time_does_not_pass(command):
    done, found, _ = command("--seconds", "0.01")
    assert done.returncode == 2 and {each.status for each in found.results} == {"unfinished"}


def test_a_machine_without_a_gpu_is_told_why(command, variables, tmp_path, monkeypatch):
    monkeypatch.setitem(variables, "CUDA_VISIBLE_DEVICES", "")
    done, found, _ = command(python=bare_python(tmp_path))
    assert done.returncode == 2 and "NVIDIA driver" in done.stdout and not found.card


def test_a_folder_that_is_no_kit_is_not_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(BuildError, match="is not a kit"):
        build_kit(tmp_path, KitOptions())


def test_a_missing_build_tool_is_named_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BuildError, match="apt-get install glslang-tools"):
        build_kit(tmp_path / "kit", KitOptions(["cuda", "vulkan"]))
    assert not list(tmp_path.iterdir())


def test_records_are_for_one_library(tmp_path):
    with pytest.raises(BuildError, match="Records are for one library, and this kit has 3"):
        build_kit(tmp_path / "kit", KitOptions(["cuda"], records=tmp_path / "records.toml"))
