"""SmolLM2-135M-Instruct, end to end."""

import json
import os
import re
import subprocess
import sys

import huggingface_hub
import openai
import pytest
import torch
import transformers

from tests.checkpoints.texts import export_text
from tests.command_line import in_process
from tests.models import BEST_VARIANT, REAL_MODEL, tvmstack
from tvm_stack.building.verify import default_text
from tvm_stack.checkpoints.hub import locate

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    """At f32, through a real server process."""
    folder = tmp_path_factory.mktemp("real") / "f32"
    assert in_process("build", "--target", BEST_VARIANT, "--quant", "f32", "-o", folder).returncode == 0
    command = [sys.executable, "-m", "tvm_stack", "serve", folder, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+", line)))
            with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
                yield client
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def source():
    model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(REAL_MODEL)


def test_every_prompt_logprob_of_a_thousand_matches_transformers(exact, source):
    model, tokenizer = source
    ids = tokenizer(default_text()).input_ids[:1001]
    reply = exact.completions.create(model="any", prompt=ids, max_tokens=0, echo=True, logprobs=0)
    with torch.no_grad():
        expected = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)[range(1000), ids[1:]]
    assert (torch.tensor(reply.choices[0].logprobs.token_logprobs[1:]) - expected).abs().max() < 0.002


def test_a_streamed_chat_is_the_answer_that_transformers_gives(exact, source):
    model, tokenizer = source
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=40, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    stream = exact.chat.completions.create(
        model="any", messages=QUESTION, max_tokens=40, temperature=0, stream=True
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    assert text == tokenizer.decode(answer, skip_special_tokens=True)


def test_run_builds_the_model_once_and_q8_keeps_its_quality(tmp_path):
    environment = {
        **os.environ,
        "XDG_CACHE_HOME": str(tmp_path),
        "HF_HOME": huggingface_hub.constants.HF_HOME,
    }
    command = ["run", REAL_MODEL, QUESTION[0]["content"], "--device", BEST_VARIANT, "--max-tokens", 20]
    first, second = (tvmstack(*command, env=environment) for _ in range(2))
    assert "Paris" in first.stdout and "<|im_end|>" not in first.stdout and "tokens/s" in first.stderr
    assert "Compiling" in first.stderr and "Compiling" not in second.stderr and second.stdout == first.stdout
    (artifact,) = (path.parent for path in tmp_path.glob("tvmstack/*/manifest.json"))
    report = json.loads(in_process("verify", artifact, "--json").stdout)
    assert report["agrees"] and report["perplexity"] < 1.02 * report["source_perplexity"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_files_saved_on_windows_give_the_same_tokenizer(tmp_path, encoding):
    clean, saved = locate(REAL_MODEL).folder, tmp_path / "saved"
    saved.mkdir()
    for path in [*clean.glob("*.json"), *clean.glob("*.txt")]:
        (saved / path.name).write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    info = export_text(saved, tmp_path / "found", 49152)
    assert info == export_text(clean, tmp_path / "expected", 49152) and len(info.files) == 2
    for name in info.files:
        assert (tmp_path / "found" / name).read_bytes() == (tmp_path / "expected" / name).read_bytes()
