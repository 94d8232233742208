"""The commands, as a user types them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.command_line import in_process
from tests.models import BEST_VARIANT, save, tiny_model, tvmstack

PROJECT = Path(__file__).parent.parent


def one_error(done, pattern):
    assert done.returncode == 1 and not done.stdout and "Traceback" not in done.stderr
    assert re.search(pattern, done.stderr.splitlines()[-1]), done.stderr


def test_targets():
    rows = {row["name"]: row for row in json.loads(tvmstack("targets", "--json").stdout)}
    assert rows["cpu"]["runs_here"] and rows["cpu-portable"]["runs_here"] and "cuda" in rows
    assert all(name in tvmstack("targets").stdout for name in ("cpu-avx2", "cuda"))


def test_inspect(artifact):
    report = json.loads(tvmstack("inspect", artifact, "--json").stdout)
    assert (report["format_version"], report["quant"], report["model"]["vocab_size"]) == (3, "q8", 259)
    assert re.search(r"cpu-portable .*runs here", tvmstack("inspect", artifact).stdout)
    one_error(tvmstack("inspect", artifact, "--kernels"), "no GPU kernels.*--target cuda")


def test_bench(artifact):
    report = json.loads(tvmstack("bench", artifact, "--repeat", 1, "--decode-tokens", 9, "--json").stdout)
    assert (report["prefill"]["tokens"], report["decode"]["tokens"]) == (512, 9)


def test_verify_tells_its_source_from_another_model(artifact, tmp_path):
    done = in_process("verify", artifact, "--json")
    report = json.loads(done.stdout)
    assert done.returncode == 0 and report["agrees"] and report["tokens"] == 700
    assert 0 < report["mean_kl"] < 0.01 and report["top1_agreement"] > 0.9
    other = in_process("verify", artifact, "--source", save(tiny_model(), tmp_path))
    assert other.returncode == 1 and "DISAGREES" in other.stdout


def test_errors_are_one_message(artifact, tmp_path):
    offline = {**os.environ, "HF_HUB_OFFLINE": "1"}
    one_error(
        tvmstack("build", "no-such-owner/no-such-model", env=offline), "no-such-model.*HF_HUB_OFFLINE is set"
    )
    one_error(tvmstack("build", "not a name!", env=offline), "not a name!")
    one_error(tvmstack("run", tmp_path / "nothing", "hi"), "no folder")
    one_error(tvmstack("run", artifact, "hi"), "tokenizer")
    damaged = shutil.copytree(artifact, tmp_path / "damaged")
    (damaged / "manifest.json").unlink()
    for command in ("run", "serve", "inspect", "verify", "bench", "build"):
        one_error(in_process(command, damaged), "manifest.json is missing")


def test_cuda_build_holds_real_cubins(tmp_path):
    # Seven chips compile every kernel. At this size, the two matmuls with a residual share theirs.
    source = save(tiny_model(intermediate_size=72), tmp_path / "model")
    done = in_process("build", source, "--target", "cuda", "--quant", "q4", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    artifact = tmp_path / done.stdout.strip()
    assert artifact.parent == tmp_path / "artifacts"
    libraries = json.loads(tvmstack("inspect", artifact, "--kernels", "--json").stdout)["libraries"]
    assert [listed["requires"]["cubins"] for listed in libraries] == [[90], [80, 86, 89, 90, 100, 120], [75]]
    for listed in libraries:
        (library,), chips = artifact.glob(f"lib/{listed['target']}-*.so"), listed["requires"]["cubins"]
        data = library.read_bytes()
        headers = [data[found.start() :][:20] for found in re.finditer(b"\x7fELF", data)]
        assert [header[18] for header in headers].count(190) == len(chips)  # EM_CUDA
        assert b".target sm_%d" % chips[0] in data and b"__global__" not in data
        entries = {name.decode() for name in re.findall(rb"\.entry (\w+)", data)}
        assert {(kernel["name"], kernel["chip"]) for kernel in listed["kernels"]} == {
            (name, chip) for name in entries for chip in chips
        }
    kernels = [kernel for listed in libraries for kernel in listed["kernels"]]
    assert all(kernel["registers"] and 0 < kernel["occupancy"] <= 1 for kernel in kernels)
    table = tvmstack("inspect", artifact, "--kernels", env={**os.environ, "TVM_USE_RUNTIME_LIB": "1"}).stdout
    assert len(re.findall(r" sm_\d+(?: +\d+){5} +\d+% +(?:yes|no)\n", table)) == len(kernels)
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    one_error(tvmstack("run", artifact, "hi", env=hidden), "no library that runs here.*--target cpu")


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_installed_outside_the_checkout(route, llama, artifact, tmp_path):
    """From git, pip builds that same wheel, so one of them compiles a model."""

    def pip(*args):
        subprocess.run([sys.executable, "-m", "pip", "-q", *map(str, args), "--no-deps"], check=True)

    source = f"git+{PROJECT.as_uri()}"
    if route == "wheel":
        pip("wheel", PROJECT, "-w", tmp_path)
        (source,) = tmp_path.glob("tvmstack-*.whl")
    site = tmp_path / "site"
    pip("install", "--no-compile", "--target", site, source)
    built = f"tvm_stack.build({str(llama[1])!r}, {BEST_VARIANT!r})" if route == "git" else repr(str(artifact))
    program = f"""
import tvm_stack, tvm_stack.artifact.profiles
print(tvm_stack.artifact.profiles.data_folder("targets"))
model = tvm_stack.load({built})
print(len(model.complete([5, 6], max_tokens=4, ignore_eos=True).token_ids))
"""
    environment = {**os.environ, "PYTHONPATH": str(site)}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == [str(site / "tvm_stack/data/targets"), "4"], done.stderr
    assert (site / "bin" / "tvmstack").is_file()
