"""`serve --config`. tests/replicas and tests/bundling start real servers from such a file."""

import click
import pytest

from tests.artifact.copies import TENSOR
from tests.command_line import in_process
from tvm_stack.cli.serve import serve

FILE = """\
# A comment
model: some/model
port: 8001
api-key: 0123
served_model_name: no
device: [cpu, "cuda:1"]
cors-origin: http://app.test
share-prefixes: true
deterministic: false
max-model-len: 512
"""
FLAGS = "some/model --port 8001 --api-key 0123 --served-model-name no --device cpu --device cuda:1"
FLAGS += " --cors-origin http://app.test --share-prefixes --max-context 512"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "serve.yaml"


def parsed(*words):
    return serve.make_context("serve", list(map(str, words))).params


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_what_its_flags_give(path, encoding):
    path.write_text(FILE, encoding, newline="\n" if encoding == "utf-8" else "\r\n")
    assert parsed("--config", path) == parsed(*FLAGS.split())
    typed = parsed("other", "--port", "1", "--config", path, "--device", "vulkan")
    assert typed == parsed("--config", path) | {"artifact": ("other",), "port": 1, "device": ("vulkan",)}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("port: 1\napi-kye: hidden", "line 2, api-kye: there is no such key. Did you mean api-key?"),
        ("config: other.yaml", "no such key"),
        ("max-context: 1\nmax-model-len: 2", "set twice"),
        ("port: many", "line 1, port: 'many' is not a valid integer"),
        ("api-key: [hidden, b]", "give one value"),
        ("device: {a: b}", "or a list"),
        ("? [a]\n: b", "no such key"),
        ("api-key:", "no value"),
        ("api-key: null", "no value"),
        ("trust: []", "no value"),
        ("port: 1\napi-key: hidden: x", "line 2: this is not valid YAML"),
        ("port: 1\n---\nport: 2", "not valid YAML"),
        ("", "holds no keys"),
        ("--port 8000", "holds no keys"),
    ],
    ids=lambda value: value[:20],
)
def test_a_fault_is_refused_with_its_line(path, text, words):
    path.write_text(text)
    with pytest.raises(click.UsageError) as refusal:
        parsed("model", "--config", path)
    assert words in refusal.value.format_message() and "hidden" not in refusal.value.format_message()


def test_a_key_for_the_other_kind_of_model_is_refused_like_its_flag(path):
    path.write_text("share-prefixes: true\nport: 0")
    assert (
        "only a language model takes --share-prefixes" in in_process("serve", TENSOR, "--config", path).stderr
    )
    assert "Cannot read" in in_process("serve", TENSOR, "--config", f"{path}.missing").stderr
