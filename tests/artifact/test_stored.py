"""An artifact of each released format version keeps loading, and its page in the manual stays true."""

import re
import shutil
from pathlib import Path

import ml_dtypes
import msgspec
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tvm_stack
from tests.artifact.copies import GREEDY, STORED, TENSOR, edit_manifest, expected, fields_of, rehash
from tests.command_line import in_process
from tests.models import tvmstack
from tvm_stack.artifact import manifest, tensors, text, weights
from tvm_stack.errors import ArtifactError
from tvm_stack.formats import FORMATS

VERSIONS = range(1, manifest.FORMAT_VERSION + 1)
PAGE = (Path(__file__).parents[2] / "docs/reference/artifact.md").read_text()


def stored(version, kind):
    folder = STORED / f"v{version}-{kind}"
    assert folder.is_dir(), f"Format version {version} has no stored artifact: run {STORED / 'make.py'}."
    assert fields_of(folder)["format_version"] == version
    return folder


@pytest.mark.parametrize("version", VERSIONS)
def test_a_language_model_gives_the_tokens_of_transformers(version):
    source = expected(folder := stored(version, "language"))
    with tvm_stack.load(folder) as model:
        assert model.tokenize(source["messages"]) == source["prompt"]
        assert list(model.complete(source["messages"], **GREEDY).token_ids) == source["answer"]
        rows = model.logprobs(source["prompt"] + source["answer"])[len(source["prompt"]) - 1 : -1]
    np.testing.assert_allclose(rows.max(axis=1), source["logprobs"], atol=0.1)  # activations are int8


def test_a_tensor_model_gives_the_outputs_of_torch():
    source = expected(folder := stored(1, "tensor"))  # version 2 is only for ranks
    with tvm_stack.load(folder) as model:
        np.testing.assert_allclose(
            model.run({"input": source["input"]})["output"], source["output"], atol=1e-5
        )


@pytest.mark.parametrize(
    ("version", "kind"), [(1, "tensor"), *((version, "language") for version in VERSIONS)]
)
def test_the_commands_take_it(version, kind):
    for command in (["inspect"], ["verify", "--self-test"]):
        done = in_process(*command, stored(version, kind))
        assert done.returncode == 0, done.stderr


def test_a_gpu_library_that_could_not_be_deterministic_is_refused(tmp_path):
    folder = shutil.copytree(stored(1, "language"), tmp_path / "copy")
    edit_manifest(folder, lambda fields: fields["libraries"][0]["requires"].update(device="cuda"))
    with pytest.raises(ArtifactError, match="older than any release"):
        tvm_stack.load(folder)


def test_inspect_knows_bf16_in_a_new_process(tmp_path):
    file = shutil.copytree(TENSOR, tmp_path / "copy") / "weights-000.safetensors"
    save_file(load_file(file) | {"added": np.zeros((10, 100), ml_dtypes.bfloat16)}, file)
    added = msgspec.to_builtins(weights.Weight("added", (10, 100), FORMATS["bf16"], ()))
    edit_manifest(rehash(file.parent), lambda fields: fields["weights"].append(added))
    assert "2.0 kB bf16" in tvmstack("inspect", file.parent).stdout


def records_in(kind, seen):
    if isinstance(kind, msgspec.inspect.StructType):
        if kind.cls in seen:
            return
        seen.add(kind.cls)
        yield kind
        inner = [] if kind.array_like else [field.type for field in kind.fields]
    else:
        inner = [*getattr(kind, "types", ()), *(getattr(kind, x, None) for x in ("item_type", "value_type"))]
    for each in filter(None, inner):
        yield from records_in(each, seen)


def test_the_page_lists_each_field_and_no_other():
    """Each record has a table under its name, or a row that starts with its name."""
    documented = {}
    for name, table in re.findall(r"^### (\w+)\n(.*?)(?=^#)", PAGE, re.MULTILINE | re.DOTALL):
        cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
        documented[name] = set(re.findall(r"`(\w+)`", " ".join(cells)))
    for name, cell in re.findall(r"^\| ([A-Z]\w+) \| (`.*?) \|", PAGE, re.MULTILINE):
        documented[name] = set(re.findall(r"`(\w+)`", cell))
    defined = {}
    for kind in records_in(msgspec.inspect.type_info(manifest.Manifest), set()):
        defined[kind.cls.__name__] = {field.encode_name for field in kind.fields}
    assert {name: fields for name, fields in documented.items() if fields} == defined


def test_the_page_names_each_file_and_the_version():
    files = [
        x for module in (manifest, tensors, text) for key, x in vars(module).items() if key.endswith("_FILE")
    ]
    assert [name for name in files if f"`{name}`" not in PAGE] == []
    assert f"format version {manifest.FORMAT_VERSION}" in PAGE
