"""`run` and `serve` build a model again when anything that a build reads has changed, and only then."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers

import tvm_stack
from tests.artifact.copies import TENSOR, edit_manifest, stand_in_builds
from tests.command_line import in_process
from tests.frontend.onnx.graphs import Graph
from tests.models import BEST_VARIANT
from tests.server.test_embeddings import checkpoint
from tvm_stack import cached_builds as cache
from tvm_stack.building.source_files import source_files
from tvm_stack.errors import SourceError


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def rebuilds(root, monkeypatch):
    """Whether a start on that model builds it. Every file counts as large but an empty one."""
    builds, tools = stand_in_builds(monkeypatch), cache._tools([])
    monkeypatch.setattr(cache, "_tools", lambda _: tools)
    monkeypatch.setattr(cache, "_SMALL_BYTES", 0)

    def rebuilds(model):
        builds.clear()
        assert [cache.cached_build(str(model), ["cpu-portable"])] == list(root.iterdir())
        return bool(builds)

    return rebuilds


def write(path, text="1"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text))
    return path


def touch_in_secret(path):
    """Writes it again, and puts its size and mtime back."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the clock of file times ticks every few ms
        path.write_bytes(path.read_bytes())
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_change_of_pooling_is_served_and_a_note_is_not_built(root, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()
    model.save_pretrained(source := checkpoint(tmp_path / "enc", ("Transformer", "Pooling")))
    with torch.no_grad():
        (states,) = model(torch.tensor([ids := [2, 5, 6, 3]])).last_hidden_state.numpy()
    for pooling, wanted in (("mean", states.mean(axis=0)), ("cls", states[0])):
        write(source / "1_Pooling/config.json", {"pooling_mode": pooling})
        with tvm_stack.load(folder := cache.cached_build(str(source), [BEST_VARIANT])) as loaded:
            np.testing.assert_allclose(loaded.embed([ids])[0], wanted, atol=1e-4)
    built = (folder / "manifest.json").stat()
    write(source / "notes.txt")
    (source / "config.json").touch()
    assert list(root.iterdir()) == [cache.cached_build(str(source), [BEST_VARIANT])]
    assert os.path.samestat(built, (folder / "manifest.json").stat()) and not folder.stat().st_mode & 0o077


def test_each_file_of_a_checkpoint_counts(rebuilds, tmp_path):
    source, base = tmp_path / "top/model", tmp_path / "base"
    files = [
        write(source / "config.json", {"transformers_weights": "w/b.safetensors"}),
        write(source / "modules.json", [{"path": ""}, {"path": "2_Dense"}]),
        write(source / "model.safetensors.index.json", {"weight_map": {"w": "shards/a.safetensors"}}),
        write(source / "adapter_config.json", {"base_model_name_or_path": str(base)}),
    ]
    assert rebuilds(source) and not rebuilds(source)
    inner = "2_Dense/pytorch_model.bin shards/a.safetensors onnx/model.onnx additional_chat_templates/a.jinja"
    for name in [
        *inner.split(),
        "w/b.safetensors",
        "merges.txt",
        "../tokenizer.json",
        base / "model.safetensors",
    ]:
        files.append(write(source / name))
        assert rebuilds(source), name
    for path in files:
        touch_in_secret(path)
        assert rebuilds(source), path
    files[-2].unlink()
    assert rebuilds(source)
    for name in ("notes.txt", "README.md", ".git/HEAD", "artifacts/a/graph.json", "../other.safetensors"):
        write(source / name)
        assert not rebuilds(source), name


def test_an_onnx_files_data_and_tokenizer_count_and_its_neighbours_do_not(rebuilds, tmp_path):
    graph, folder, data = Graph(), tmp_path / "repo/onnx", "data/" + "long" * 40 + ".txt"
    graph.output(y=graph.MatMul(graph.input("x", 2, 8), graph.normal(8, 8)))
    (folder / "data").mkdir(parents=True)
    path = graph.save(folder, save_as_external_data=True, location=data, size_threshold=0)
    assert onnx.load(path, load_external_data=False).graph.initializer[0].external_data
    assert rebuilds(path)
    touch_in_secret(folder / data)
    assert rebuilds(path)
    for name, text in (("vocab.txt", "a"), ("modules.json", [{"path": "1_P"}]), ("1_P/config.json", {})):
        write(folder.parent / name, text)
        assert rebuilds(path), name
    for name in ("other.onnx", "../model.safetensors"):
        write(folder / name)
        assert not rebuilds(path), name


def test_a_hub_model_follows_its_commit_and_not_its_own_download(rebuilds, tmp_path, monkeypatch):
    snapshots, build = [write(tmp_path / "first/config.json", {}).parent], tvm_stack.build
    monkeypatch.setattr(cache, "_SMALL_BYTES", 100)
    monkeypatch.setattr("tvm_stack.checkpoints.hub.download_folder", lambda *_, **__: snapshots[-1])
    monkeypatch.setattr(
        tvm_stack, "build", lambda *_, **named: (write(snapshots[-1] / "model.safetensors"), build(**named))
    )
    assert rebuilds("owner/model") and not rebuilds("owner/model")
    write(snapshots[-1] / "config.json", {"edited": True})
    assert rebuilds("owner/model")
    snapshots.append(shutil.copytree(snapshots[-1], tmp_path / "second"))
    assert rebuilds("owner/model")


def test_no_file_that_a_tokenizer_of_transformers_names_is_taken_for_a_note(tmp_path):
    code = "".join(map(Path.read_text, Path(transformers.__file__).parent.rglob("tokenization_*.py")))
    names = set(re.findall(r'_files?"\s*:\s*"(\w[\w.-]*)"', code))
    assert {"vocab.txt", "merges.txt", "dict.txt"} <= names
    assert sorted(write(tmp_path / name) for name in names) == source_files(tmp_path)


def test_an_edit_during_a_build_and_a_damaged_build_are_built_again(rebuilds, root, tmp_path, monkeypatch):
    config, build = write(tmp_path / "model/config.json", {}), tvm_stack.build
    with monkeypatch.context() as patch:
        patch.setattr(tvm_stack, "build", lambda *_, **named: (touch_in_secret(config), build(**named)))
        assert rebuilds(config.parent)
    assert rebuilds(config.parent) and not rebuilds(config.parent)
    for name in ("manifest.json", "graph.json"):
        next(root.glob(f"*/{name}")).write_text("damaged")
        assert rebuilds(config.parent)


def test_neither_an_earlier_releases_copy_nor_a_failed_build_stays(rebuilds, root, tmp_path, monkeypatch):
    source = write(tmp_path / "model/config.json", {}).parent
    earlier = shutil.copytree(TENSOR, root / f"model-{'0' * 16}")
    edit_manifest(earlier, lambda manifest: manifest["source"].update(model=str(source)))
    assert rebuilds(source) and not earlier.exists()

    def fail(*_, **__):
        raise SourceError("It has no weights.")

    monkeypatch.setattr(tvm_stack, "build", fail)
    with pytest.raises(SourceError):
        cache.cached_build(str(source), ["cpu-avx2"])
    assert len(list(root.iterdir())) == 1


def test_the_command_lists_and_removes_only_its_own_builds(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "_tools", lambda _: b"")
    stand_in_builds(monkeypatch)
    root = tmp_path / "tvmstack"
    assert in_process("cache").stderr.startswith("0 builds") and not root.exists()
    sources = [write(tmp_path / name / "config.json", {}).parent for name in ("a", "b", "noted", "damaged")]
    a, b, noted, damaged = (cache.cached_build(str(source), ["cpu-portable"]) for source in sources)
    earlier = shutil.copytree(TENSOR, root / f"earlier-{'0' * 16}")
    edit_manifest(b, lambda manifest: manifest["source"].update(model="owner/b"))
    write(damaged / "manifest.json", "{")
    size = sum(path.stat().st_size for path in a.rglob("*") if path.is_file())

    (root / f"link-{'0' * 12}").symlink_to(shutil.copytree(a, tmp_path / "elsewhere"))
    shutil.copytree(a, root / f"{a.name}.kept")
    shutil.copytree(TENSOR, root / f"mine-{'0' * 12}")
    for name in (
        "records/cpu.jsonl",
        "kernels/0",
        f"notes-{'0' * 16}/manifest.json",
        noted / "lib/notes.txt",
    ):
        write(root / name)
    listed = {each["name"]: each for each in json.loads(in_process("cache", "list", "--json").stdout)}
    assert listed.keys() == {folder.name for folder in (a, b, noted, damaged, earlier)}
    assert (listed[a.name]["size"], listed[a.name]["targets"]) == (size, ["cpu-portable"])
    assert re.search(rf"^{b.name} .* cpu-portable +owner/b$", in_process("cache").stdout, re.MULTILINE)

    before = set(tmp_path.rglob("*"))
    for name in ("records", "..", "", str(root), f"link-{'0' * 12}", f"mine-{'0' * 12}", "*"):
        assert "nothing was removed" in in_process("cache", "remove", a.name, name).stderr
    assert in_process("cache", "remove").returncode == 2 and set(tmp_path.rglob("*")) == before
    assert in_process("cache", "remove", a.name, "owner/b").stdout.count("Removed") == 2
    done = in_process("cache", "remove", "--all")
    assert done.returncode == 1 and "holds lib/notes.txt" in done.stderr
    gone = (a, b, damaged, earlier)
    assert set(tmp_path.rglob("*")) == {path for path in before if not any(map(path.is_relative_to, gone))}
