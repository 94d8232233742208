"""`run` and `bench` on the fake runner."""

import importlib
import json

import pytest
from click.testing import CliRunner

from tests.engine.fakes import END, START, FakeRunner, byte_tokenizer, hashed_logits, make_model
from tvm_stack.cli.bench import bench
from tvm_stack.cli.run import run
from tvm_stack.errors import DeviceError

ANSWER = b"[b]ok"  # markup, to a terminal library


@pytest.fixture
def prompts(tmp_path, monkeypatch):
    """Has the commands open a model that answers ANSWER after a colon, and collects its prompts."""
    seen = []

    def logits_of(context):
        logits = hashed_logits(context)
        if ord(":") in context:
            index = context[::-1].index(ord(":"))
            logits[ANSWER[index] if index < len(ANSWER) else END] = 40
            if index == 0:
                seen.append(byte_tokenizer().decode(context, skip_special_tokens=False))
        logits[START] = -30
        return logits

    for command in ("run", "bench"):
        monkeypatch.setattr(
            f"tvm_stack.cli.{command}.open_model", lambda **_: make_model(tmp_path, FakeRunner(logits_of))
        )
    return seen


def test_run_prints_the_answer_alone_on_stdout(prompts):
    result = CliRunner().invoke(run, ["model", "hi", "--system", "be"])
    assert (result.exit_code, result.stdout) == (0, "[b]ok\n")
    assert "tokens/s" in result.stderr
    assert prompts == ["<start>system:be<end><start>user:hi<end><start>assistant:"]


def test_raw_skips_the_template(prompts):
    result = CliRunner().invoke(run, ["model", "Q:", "--raw", "--max-tokens", "1"])
    assert (result.exit_code, result.stdout, prompts) == (0, "[\n", ["Q:"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_piped_text_goes_before_the_prompt(prompts, encoding):
    result = CliRunner().invoke(run, ["model", "why"], input="é\n b\n".encode(encoding))
    assert result.exit_code == 0 and prompts == ["<start>user:é\n b\n\nwhy<end><start>assistant:"]


def test_piped_bytes_that_are_no_text_are_refused(prompts):
    result = CliRunner().invoke(run, ["model", "why"], input=b"%PDF\xe2\xe3")
    assert "the piped input as UTF-8" in str(result.exception)
    assert not prompts


def test_a_chat_keeps_its_history_and_ends_at_eof(prompts):
    result = CliRunner().invoke(run, ["model"], input="a\n\nb\n")
    assert (result.exit_code, result.stdout) == (0, "[b]ok\n[b]ok\n")
    assert prompts[1] == "<start>user:a<end><start>assistant:[b]ok<end><start>user:b<end><start>assistant:"


@pytest.mark.usefixtures("prompts")
def test_bench_prints_json_alone_on_stdout():
    result = CliRunner().invoke(bench, ["model", "--decode-tokens", "4", "--repeat", "2", "--json"])
    report = json.loads(result.stdout)
    assert (report["prefill"]["tokens"], report["decode"]["tokens"]) == (127, 4)
    assert "room for 127 of the 512" in result.stderr


@pytest.mark.parametrize("flags", [[], ["--deterministic"]])
@pytest.mark.parametrize("command", [["run", "hi"], ["bench"], ["verify"], ["serve", "--port", "0"]], ids=str)
def test_deterministic_reaches_the_loader(artifact, monkeypatch, command, flags):
    def load_runners(artifacts, options, preparer):
        raise DeviceError(f"deterministic={options.deterministic}")

    monkeypatch.setattr("tvm_stack.loading.load_runners", load_runners)
    module = importlib.import_module(f"tvm_stack.cli.{command[0]}")
    result = CliRunner().invoke(getattr(module, command[0]), [str(artifact), *command[1:], *flags])
    assert str(result.exception) == f"deterministic={bool(flags)}"
