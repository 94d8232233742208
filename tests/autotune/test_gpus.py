"""The first load and tuning on the CUDA emulator and on lavapipe, through the command line."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

import tvm_stack
from tests.autotune import planted
from tests.backends.cuda.harness import HOPPER, PTX_ONLY
from tests.backends.vulkan import building, tools
from tests.conformance.rotation import also
from tests.emulator import process, stepping
from tests.models import save, tiny_model
from tests.shared import made_once

# The command line, with races whose times are made up: the variants that are named first are the fastest.
FAVOURING = """
import sys
from tvm_stack.support.tvm_import import import_tvm
import_tvm()
from tests.autotune.planted import favouring, made_up_times
from tvm_stack.cli.main import main
with made_up_times(favouring(*sys.argv.pop(1).split())):
    main()
"""
# The search, for one matrix and the candidates' files alone. Whatever is timed second is twice as fast.
SEARCHING = """
import sys
from tvm_stack.support.tvm_import import import_tvm
import_tvm()
from tvm_stack.cli.main import main
from tvm_stack.measure.worker import Worker
from tvm_stack.tuning import search, setting

def halved(worker, method, *arguments, ask=Worker.ask, known={}, **options):
    if method not in ("time", "time_models"):
        return ask(worker, method, *arguments, **options)
    if method not in known:
        known[method] = ask(worker, method, *arguments[:3], *[1][: len(arguments)], **options)
    return {size: [(1, 0.5)] * 6 for size in known[method]}

name, read = sys.argv.pop(1), setting.read_catalog
setting.read_catalog = lambda *given: {name: read(*given)[name]}
Worker.ask, search.Search._proposals = halved, lambda *_: iter(())
main()
"""
GATED = "matrix_q8_128x64_gated"
TARGETS = {"cuda": ("cuda-sm80", {"cubins": []}), "vulkan": ("vulkan-subgroup", {})}


def source():
    def write(folder):
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
        model = tiny_model(max_position_embeddings=48, **sizes, **heads)
        tvm_stack.build(save(model, folder / "model"), "cpu-portable", output=folder / "cpu", variants="none")

    return made_once("one layer", write) / "cpu"


def on(kind):
    """The environment of a process that sees the device, and what a build for it needs."""
    if kind == "cuda":
        return process.environment(PTX_ONLY), contextlib.nullcontext()
    return tools.environment(validate=False), building.with_tools()


def command(environment, favoured, *arguments):
    words = [sys.executable, "-c", FAVOURING, favoured, *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, env=environment, timeout=900, check=False)


@pytest.mark.parametrize("kind", TARGETS)
def test_a_wrong_and_a_faulting_variant_are_passed_over(kind, tmp_path):
    (target, fields), (environment, tools_at_hand) = TARGETS[kind], on(kind)
    variants = planted.marked(target, "wrong", "faulting") | {"sound": "gemv.rows = 2"}
    with tools_at_hand:
        profile = planted.profile_with(target, tmp_path, variants, **fields)
        built = planted.build(source(), profile, tmp_path / "built")
    done = command(environment, "wrong faulting sound", "verify", built, "--self-test", "--device", kind)
    assert done.returncode == 0 and done.stdout.split()[:2] == ["library", target], done.stderr
    kernel = f"of {GATED}: the kernel linear_q8_128x64_gated"
    assert f"Passed over the variant wrong {kernel} disagrees with its reference" in done.stderr
    assert f"Passed over the variant faulting {kernel} faults" in done.stderr
    assert "not run; `--device cpu-portable` checks it" in done.stdout
    libraries = json.loads(command(environment, "", "inspect", built, "--json").stdout)["libraries"]
    (record,) = next(each for each in libraries if each["target"] == target)["devices"].values()
    assert record["chosen"][GATED] == "sound"


def test_a_card_on_which_every_variant_faults_gives_way_to_the_cpu(tmp_path):
    profile = planted.profile_with("cuda-sm80", tmp_path, {}, cubins=[])
    built = planted.build(source(), profile, tmp_path / "built", always="faulting")
    done = command(on("cuda")[0], "", "bench", built, "--repeat", 1)
    assert done.returncode == 0, done.stderr
    assert "cuda-sm80 fails its check on this device: the kernel linear_q8_128x64_gated faults" in done.stderr
    assert "Running cpu-portable" in done.stderr


def test_hoppers_shipped_variant_passes_its_first_load_on_packed_weights(tmp_path):
    deep = Path(HOPPER.schedule).read_text().partition("[variants.deep]\n")[2]
    profile = planted.profile_with(HOPPER.name, tmp_path, {"deep": deep}, max_step_tokens=24, max_head_rows=8)
    built, environment = planted.build(source(), profile, tmp_path / "built"), process.environment(HOPPER)
    done = command(environment, "deep", "verify", built, "--self-test", "--device", "cuda")
    assert done.returncode == 0 and "Passed over" not in done.stderr, done.stderr
    libraries = json.loads(command(environment, "", "inspect", built, "--json").stdout)["libraries"]
    (record,) = next(each for each in libraries if each["target"] == HOPPER.name)["devices"].values()
    assert record["chosen"][GATED] == "deep"


def test_deterministic_takes_no_variant_that_sums_in_another_order(tmp_path):
    tiles = "{ threads = 128, tokens = 16, rows = 32, depth = 64, slices = %d, pipeline_bytes = 49152 }"
    variants = {"unsliced": f"tensor.gemm = [{tiles % 1}]", "alike": f"tensor.gemm = [{tiles % 2}]"}
    profile = planted.profile_with("cuda-sm80", tmp_path, variants, cubins=[])
    built, environment = planted.build(source(), profile, tmp_path / "built"), on("cuda")[0]
    done = command(environment, "unsliced alike", "bench", built, "--repeat", 1, "--deterministic")
    assert done.returncode == 0 and f"variant unsliced of {GATED}" in done.stderr, done.stderr
    shown = command(environment, "", "inspect", built).stdout
    assert ", deterministic: the kernels pass" in shown and " alike, " in shown and " unsliced, " not in shown


@pytest.mark.parametrize("kind", TARGETS)
def test_the_search_finds_a_gpu_kernel_and_the_next_load_takes_it(kind, tmp_path):
    (target, fields), (environment, tools_at_hand) = TARGETS[kind], on(kind)
    environment |= {"TVMSTACK_RECORDS": str(tmp_path / "records")}
    (folder := tmp_path / "candidates").mkdir()
    (folder / "mine.toml").write_text(f"[tuned]\nversion = 1\n[tuned.{GATED}]\ngemv.rows = 2\n")
    profile = planted.profile_with(target, tmp_path, {}, max_step_tokens=48, **fields)
    with tools_at_hand:
        built = tvm_stack.build(source(), profile, output=tmp_path / "built")
    options = "--device", kind, "--profile", profile, "--candidates", folder, "--budget", "1h", "--json"
    words = [sys.executable, "-c", SEARCHING, GATED, "tune", *map(str, (built, *options))]
    done = subprocess.run(words, capture_output=True, text=True, env=environment, timeout=900, check=False)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["changed"] and [each["winner"] for each in report["kernels"]] == ["gemv.rows = 2"]
    assert command(environment, "tuned", "bench", built, "--repeat", 1, "--device", kind).returncode == 0
    assert "tuned (gemv.rows = 2)" in command(environment, "", "inspect", built).stdout


@pytest.mark.parametrize("width", [64, *also(1024)])
def test_the_int8_variant_passes_its_first_load_in_a_model(width, tmp_path):
    """The wider one splits its down projection, with the library's own counters and scratch memory.

    The output projection has a record that folds its norm, which is fastest for one token.
    """
    deep = Path(PTX_ONLY.schedule).read_text().partition("[variants.deep]\n")[2].partition("[variants.")[0]
    gemm = deep[deep.index("tensor.gemm") : deep.index("tensor.prefill")] + "tensor.busy_blocks = 1"
    gemm += "\n[tuned]\nversion = 1\n[tuned.matrix_q8_64x64]\nfast.fold.norm_tokens = 4"
    profile = planted.profile_with(
        "cuda-sm80", tmp_path, {"deep": gemm}, cubins=[], max_step_tokens=40, max_head_rows=40
    )
    sizes = {"hidden_size": 64, "intermediate_size": width, "num_hidden_layers": 1, "vocab_size": 64}
    model = tiny_model(max_position_embeddings=48, num_attention_heads=4, num_key_value_heads=2, **sizes)
    source = tvm_stack.build(
        save(model, tmp_path / "model"), "cpu-portable", output=tmp_path / "cpu", variants="none"
    )
    built, environment = planted.build(source, profile, tmp_path / "built"), process.environment(PTX_ONLY)
    done = command(environment, "tuned.fast@1 deep", "verify", built, "--self-test", "--device", "cuda")
    assert done.returncode == 0 and "Passed over" not in done.stderr, done.stderr
    libraries = json.loads(command(environment, "", "inspect", built, "--json").stdout)["libraries"]
    (record,) = next(each for each in libraries if each["target"] == "cuda-sm80")["devices"].values()
    assert {record["chosen"][f"matrix_q8_{name}"] for name in (f"64x{width}", f"{2 * width}x64_gated")} == {
        "deep"
    }
    assert record["short"] == {"matrix_q8_64x64<=4": "tuned.fast"}
    steps = process.emulate(
        PTX_ONLY, stepping.kernels_with, built, record["chosen"] | record["short"], (4, 5)
    )
    few, many = (
        [name.partition("_kernel")[0] for name in own if "64x64_residual_norm" in name] for own in steps
    )
    assert 2 * len(few) == len(many) > 0 and not {*few} & {*many}
