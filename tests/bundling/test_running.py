"""Whole bundles at work: unpacked elsewhere, read-only, and with only a bare Python on the PATH."""

import contextlib
import json
import os
import re
import shutil
import stat
import subprocess
import sys
import tarfile
from pathlib import Path

import httpx
import msgspec
import numpy as np
import pytest
import torch
import transformers
import zstandard

import tvm_stack
from tests.backends.cuda.harness import PROFILES
from tests.command_line import in_process
from tests.engine.fakes import byte_tokenizer
from tests.gpu_kit.machine import bare_python, install_emulator
from tests.models import BEST_VARIANT, SIZES, expected_logits, save, tiny_model
from tests.pseudo_terminal import terminal
from tvm_stack.bundling import contents
from tvm_stack.support.terminal import visible

PROMPT, TOKENS = "Far from any network", 6
GREEDY = ["--raw", "--temperature", "0", "--max-tokens", str(TOKENS)]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edge machine")
    (folder / "bin").mkdir()
    (folder / "bin/python3").symlink_to(Path(sys.executable).resolve())
    return folder


@pytest.fixture(scope="module")
def signed(home):
    """An artifact for the CPU and CUDA, and the source's own answer to the prompt."""
    model, tokenizer = tiny_model(tie_word_embeddings=True), byte_tokenizer()
    fields = json.loads(tokenizer.to_str()) | {"added_tokens": []}
    fields["model"]["vocab"] = {k: v for k, v in fields["model"]["vocab"].items() if v < SIZES["vocab_size"]}
    tokenizer = tokenizer.from_str(json.dumps(fields))
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    wrapped.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    wrapped.save_pretrained(save(model, home / "source"))
    fields = msgspec.to_builtins(PROFILES["ordinary"])
    (home / "gpu.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in fields.items()))
    targets = [BEST_VARIANT, home / "gpu.toml"]
    artifact = tvm_stack.build(home / "source", targets, "f32", output=home / "model", variants="few")
    for key in ("key", "other"):
        in_process("keygen", home / key).check_returncode()
    in_process("sign", artifact, "--key", home / "key").check_returncode()
    tokens = tokenizer.encode(PROMPT).ids
    for _ in range(TOKENS):
        tokens.append(int(expected_logits(model, tokens)[-1].argmax()))
    return artifact, tokenizer.decode(tokens[-TOKENS:])


@pytest.fixture(scope="module")
def bundle(home, signed):
    archive = tvm_stack.bundle(signed[0], home / "made/it.tar.zst", trust=home / "key.pub")
    with zstandard.open(archive) as stream, tarfile.open(fileobj=stream, mode="r|") as members:
        members.extraction_filter = getattr(tarfile, "tar_filter", None)
        members.extractall(home)
    folder = (home / "it").rename(home / "moved here")
    paths = {path: path.stat() for path in [folder, *folder.rglob("*")]}
    for path, status in paths.items():
        path.chmod(status.st_mode & ~0o222)
    yield folder
    for path, status in paths.items():  # root could have written all the same
        path.chmod(status.st_mode | stat.S_IWUSR)
    assert {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]} == {
        path: status.st_mtime_ns for path, status in paths.items()
    }


def environment(home):
    quiet = {"OPENBLAS_NUM_THREADS": "1", "TVM_THREAD_POOL_SPIN_COUNT": "0"}
    return {"PATH": str(home / "bin"), "HOME": str(home), **quiet}


def start(home, *command, status=0, **variables):
    done = subprocess.run(
        command, env=environment(home) | variables, cwd="/", capture_output=True, timeout=600, check=False
    )
    assert done.returncode == status and b"Traceback" not in done.stderr, done.stderr.decode()
    return (done.stderr if status else done.stdout).decode()


@contextlib.contextmanager
def serving(home, *command):
    command = [*command, "--port", "0"]
    with subprocess.Popen(command, env=environment(home), stderr=subprocess.PIPE, text=True) as server:
        try:
            said = ""
            while not (url := re.search(r"http://[\d.:]+", said)):
                said += server.stderr.readline() or pytest.fail(said)
            with httpx.Client(base_url=url[0], trust_env=False, timeout=300) as client:
                yield client
        finally:
            server.terminate()
    assert server.returncode == 0


def test_it_is_small_and_has_licences_and_no_compiler(bundle):
    files = [path for path in bundle.rglob("*") if path.is_file() and "artifact" not in path.parts[-3:-1]]
    assert sum(path.stat().st_size for path in files) < 112e6  # 8 MB are left for the artifact's other files
    assert not [path for path in files if re.search(r"libtvm_compiler|\.(h|a|cc)$", path.name)]
    packages = json.loads((bundle / "bundle.json").read_text())["packages"]
    assert not {"torch", "transformers", "huggingface-hub"} & packages.keys()
    assert all(any((bundle / "licenses" / name).iterdir()) for name in [*packages, "tvmstack"])


def test_run_gives_the_sources_answer_under_its_own_key_only(home, bundle, signed):
    run = [bundle / "tvmstack", "run", PROMPT, *GREEDY, "--trust"]
    assert start(home, *run, home / "key.pub") == signed[1] + "\n"
    assert "signed" in start(home, *run, home / "other.pub", status=1)


def test_a_chat_at_a_terminal(home, bundle, signed):
    with terminal([bundle / "tvmstack", "run", *GREEDY], environment(home)) as chat:
        chat.types(f"{PROMPT}x\x7f\r", until=f"answer: {TOKENS} tokens")
        assert visible(signed[1]).strip() in chat.screen and chat.ends("/exit\r") == 0


def test_serve(home, bundle, signed):
    (config := home / "serve.yaml").write_text(f"trust: {home}/key.pub")
    request = {"messages": [{"role": "user", "content": PROMPT}], "temperature": 0, "max_tokens": TOKENS}
    schema = {"type": "json_schema", "json_schema": {"name": "it", "schema": {"type": "boolean"}}}
    with serving(home, bundle / "tvmstack", "serve", "--config", config) as client:
        plain, shaped = (
            client.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]
            for body in (request, request | {"response_format": schema})
        )
        assert plain == signed[1] and shaped in ("true", "false")
        assert client.get("/metrics").status_code == 200
        assert client.get("/version").json()["artifact"]["signature"] == "trusted"
        assert {"tag": "em"} in client.post("/page/markdown", json={"text": "*a*"}).json()["unsettled"][0]


def test_reports(home, bundle):
    def report(*words):
        return json.loads(start(home, bundle / "tvmstack", *words, "--json"))

    verified = report("verify")
    assert verified["agrees"] and verified["self_test"]["kernels"] and "bundle" in verified["not_compared"]
    assert report("inspect")["quant"] == "f32"
    assert report("bench", "--prompt-tokens=4", "--decode-tokens=2", "--repeat=1")["decode"]["tokens"] == 2
    doctor = report("doctor")
    checks = {check["name"]: check for check in doctor["checks"]}
    assert doctor["builds"] == [] and BEST_VARIANT in doctor["artifact_runs"] and checks["bundle"]["ok"]
    assert checks["CUDA runtime"]["detail"].startswith(str(bundle)) and "C++ compiler" not in checks
    assert "schedule" not in checks["rocm:0"]["detail"]


def test_tune_chooses_among_the_carried_variants(home, bundle, signed):
    launcher = bundle / "tvmstack"
    report = json.loads(start(home, launcher, "tune", "--budget", "1s", "--threads", "1", "--json"))
    assert report["target"] == BEST_VARIANT and f"{home}/.cache" in report["outcome"]
    assert all(each["outcomes"]["passed"] > 1 for each in report["kernels"])
    assert start(home, launcher, "run", PROMPT, *GREEDY, "--threads", "1") == signed[1] + "\n"


def test_what_it_does_not_take(home, bundle, signed):
    launcher = bundle / "tvmstack"
    assert "takes no ARTIFACT" in " ".join(start(home, launcher, "run", "--help").split())
    assert "needs a full installation" in start(home, launcher, "build", "--target", "cpu", status=1)
    assert "holds its artifact" in start(home, launcher, "run", signed[0], status=2)
    assert "holds its artifact" in start(home, launcher, "serve", "some/model", status=2)
    assert "cannot build one" in start(home, launcher, "run", "--draft", "some/model", status=1)


def test_a_program_needs_one_entry_in_its_path(home, bundle, signed):
    program = f"""
import sys
sys.path.insert(0, {str(bundle / "lib")!r})
import tvm_stack
with tvm_stack.load({str(bundle / "artifact")!r}) as model:
    print(model.generate({PROMPT!r}, temperature=0, max_tokens={TOKENS}))
try:
    tvm_stack.build("some/model")
except tvm_stack.TvmStackError as error:
    print(error)
"""
    said = start(home, "python3", "-S", "-c", program)
    assert said.startswith(signed[1] + "\nBuilding needs a full installation")


def test_cuda_on_the_emulator(home, bundle, signed, tmp_path):
    """The stand-ins for the driver load first. They need the tools, to translate the kernels."""
    install_emulator(tmp_path)
    python = bare_python(tmp_path)  # the first load's worker needs the stand-ins too
    command = [python, bundle / "tvmstack", "run", PROMPT, *GREEDY, "--device", "cuda"]
    command += ["--no-autotune", "--max-batch", "1"]  # an emulator's times mean nothing, and take long
    tools = {name: os.environ[name] for name in ("PATH", "XDG_CACHE_HOME")}
    assert start(home, *command, **tools) == signed[1] + "\n"


def test_a_runtime_alone_without_bytecode_serves_a_tensor_model(home, monkeypatch):
    monkeypatch.setattr(contents, "compile_modules", lambda *_: False)
    with pytest.warns(UserWarning, match="no bytecode"):
        launcher = tvm_stack.bundle(None, home / "runtime", runtime_only=True) / "tvmstack"
    rows = torch.linspace(-1, 1, 6).reshape(2, 3)
    artifact = tvm_stack.build(torch.nn.ReLU(), BEST_VARIANT, example_inputs=rows, output=home / "relu")
    assert json.loads(start(home, launcher, "verify", artifact, "--json"))["agrees"]
    with serving(home, launcher, "serve", artifact, "--served-model-name", "it") as client:
        name = client.get("/v2/models/it").json()["inputs"][0]["name"]
        body = {"inputs": [{"name": name, "shape": [2, 3], "datatype": "FP32", "data": rows.tolist()}]}
        answer = client.post("/v2/models/it/infer", json=body).json()["outputs"][0]["data"]
    np.testing.assert_array_equal(np.float32(answer), rows.relu().flatten())
    assert "cannot build one" in start(home, launcher, "run", "some/model", "Hi", status=1)
    assert not list(launcher.parent.rglob("*.pyc")) and list(home.glob(".cache/tvmstack/bytecode/**/*.pyc"))
    assert list(launcher.parent.rglob("libcudart.so.*"))

    (launcher.parent / "lib/llguidance/__init__.py").write_text("")
    said = subprocess.run([launcher, "doctor"], env=environment(home), capture_output=True, check=False)
    assert said.returncode == 1 and b"llguidance/__init__.py is missing, or not as it was" in said.stdout
    shutil.rmtree(launcher.parent)
