"""A bundle of several artifacts, and its commands."""

import json
import shutil
import stat

import click
import pytest
from msgspec.structs import replace

import tvm_stack
from tests.artifact.copies import LANGUAGE, TENSOR
from tests.bundling.conftest import files_of
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.bundling import layout, writer
from tvm_stack.bundling.packages import decoders_for
from tvm_stack.cli import bundled
from tvm_stack.errors import ArtifactError, BuildError, TvmStackError

pytestmark = pytest.mark.usefixtures("install")


def test_each_is_copied_under_its_name_and_keeps_its_readers(tmp_path):
    private = shutil.copytree(TENSOR, tmp_path / "a copy")
    private.chmod(0o700)
    folder = tvm_stack.bundle([TENSOR, LANGUAGE, private], tmp_path / "it")
    places = layout.read_description(folder).artifact_folders
    assert list(places.values()) == ["artifacts/v1-tensor", "artifacts/tiny-llama", "artifacts/a_copy"]
    assert files_of(folder / places["tiny-llama"]) == files_of(LANGUAGE)
    assert [bool((folder / x).stat().st_mode & stat.S_IROTH) for x in places.values()] == [True, True, False]
    archive = tvm_stack.bundle([TENSOR, private], tmp_path / "it.tar.zst")
    assert not archive.stat().st_mode & 0o077
    tvm_stack.bundle(TENSOR, folder)
    assert (folder / "artifact").is_dir() and not (folder / "artifacts").exists()
    with pytest.raises(BuildError, match="would have one name"):
        tvm_stack.bundle([TENSOR, TENSOR], folder)


def test_it_carries_a_decoder_only_for_a_model_that_needs_it(tmp_path, install, monkeypatch):
    manifest, tower = read_manifest(LANGUAGE), read_manifest(TENSOR)
    assert decoders_for(manifest) == decoders_for(tower) == []
    assert decoders_for(replace(manifest, towers={"image": tower})) == ["pillow"]
    assert "av" in decoders_for(replace(manifest, towers={"audio": tower}))
    install("extra")
    monkeypatch.setattr(writer, "decoders_for", lambda each: ["extra"] * each.generates)
    for artifacts, carried in (([TENSOR], False), ([TENSOR, LANGUAGE], True)):
        about = json.loads((tvm_stack.bundle(artifacts, tmp_path / "it") / "bundle.json").read_text())
        assert ("extra" in about["packages"]) == carried


def test_commands_take_all_each_or_one():
    artifacts, calls = {"net": TENSOR, "chat": LANGUAGE}, []

    def run(name, *words, fails=()):
        def work(artifact, **_):
            calls.append(artifact)
            if artifact in fails:
                raise ArtifactError("Damaged.")

        real = bundled.usual.tvmstack.commands[name]
        calls.clear()
        command = bundled._bound(click.Command(name, params=real.params, callback=work), artifacts)
        command.main(list(words), standalone_mode=False)
        return calls

    assert run("serve") == [(TENSOR, LANGUAGE)] and run("serve", "--model", "chat") == [(LANGUAGE,)]
    assert run("run", "Hi") == [LANGUAGE] and run("bench", "--model", "net") == [TENSOR]
    assert run("verify") == run("inspect") == run("doctor") == [TENSOR, LANGUAGE]
    with pytest.raises(TvmStackError, match="failed for net"):
        run("verify", fails=[TENSOR])
    assert calls == [TENSOR, LANGUAGE]
    for words in (["bench"], ["verify", "--json"], ["run", "--model", "gpt"]):
        with pytest.raises(click.UsageError, match=r"net.*chat"):
            run(*words)
