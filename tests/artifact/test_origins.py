"""No local path travels with an artifact, and the machine that built it can still verify and rebuild it."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

import tvm_stack
from tests.artifact.copies import STORED, TENSOR, edit_manifest, fields_of
from tests.artifact.test_writing import contents
from tests.bundling.conftest import install  # noqa: F401
from tests.checkpoints.test_lora import adapt
from tests.command_line import in_process
from tests.models import BEST_VARIANT, save, tiny_model
from tvm_stack.artifact.manifest import Calibration
from tvm_stack.artifact.origins import with_paths
from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.artifact.reader import open_artifact, read_manifest
from tvm_stack.artifact.rebuilding import rebuild_command, target_names
from tvm_stack.artifact.writer import write_manifest
from tvm_stack.autotune.record import DeviceRecord, RecordStore
from tvm_stack.errors import BuildError
from tvm_stack.runtime.devices import Choice


@pytest.fixture
def older(tmp_path):
    """With absolute paths, as earlier releases wrote them."""
    folder = shutil.copytree(STORED / "v3-language", tmp_path / "older")
    paths = {"model": "/home/secret/tiny", "lora": "/home/secret/adapter"}
    return edit_manifest(folder, lambda manifest: manifest["source"].update(paths))


def holds(folder, *texts):
    return [name for name, data in contents(folder).items() if any(str(x).encode() in data for x in texts)]


def members(*targets):
    return [profile.name for target in targets for profile in resolve_target(target)]


@pytest.mark.usefixtures("install")
def test_a_build_holds_no_path_and_verifies_here(tmp_path, monkeypatch):
    secret, model = tmp_path / "secret", tiny_model(num_hidden_layers=1)
    source, lora = save(model, secret / "tiny"), secret / "adapter"
    adapt(model, lora, target_modules=["down_proj"])
    built = tvm_stack.build(source, BEST_VARIANT, output=secret / "out", lora=lora)
    moved = built.rename(tmp_path / "moved")
    for folder in (moved, tvm_stack.bundle(moved, secret / "bundle")):
        assert holds(folder, tmp_path, Path(tvm_stack.__file__).parent, "tvmstack-scratch", ".partial-") == []

    def compared(*flags):
        report = json.loads(in_process("verify", moved, "--json", *flags).stdout)
        assert report["agrees"]
        return report["not_compared"] or report["mean_kl"] < 0.01

    assert compared() is True and str(source) in in_process("inspect", moved).stdout
    monkeypatch.setattr("tvm_stack.artifact.origins.cache_folder", lambda: tmp_path / "another machine")
    monkeypatch.chdir(secret)  # where a bare name would find a folder
    assert "no record of where .../tiny is. Name it with --source" in compared()
    assert compared("--source", source, "--lora", lora, "--tokens", 40) is True


def test_a_calibration_texts_path_stays_here_too(stored):
    text = Calibration("/home/secret/mail.txt", "0" * 64, 128, 128)
    write_manifest(stored, replace(open_artifact(stored), calibration=text))
    assert holds(stored, "secret") == [] and with_paths(open_artifact(stored)).calibration == text


@pytest.mark.usefixtures("install")
def test_an_older_artifact_loses_its_paths_unless_its_signature_covers_them(older, tmp_path, monkeypatch):
    bundle = tvm_stack.bundle(older, tmp_path / "it")
    assert holds(bundle, "secret") == [] and open_artifact(bundle / "artifact").source.lora == ".../adapter"
    in_process("keygen", key := tmp_path / "key")
    in_process("sign", older, "--key", key)
    with pytest.warns(match="signature covers them.*sign it again"):
        tvm_stack.bundle(older, bundle)
    assert in_process("inspect", bundle / "artifact", "--trust", f"{key}.pub").returncode == 0

    with monkeypatch.context() as patch:  # as where each library is tuned, and is kept
        patch.setattr("tvm_stack.building.targets.make_backends", lambda *_: {})
        copy = tvm_stack.build(older, "cpu-portable", output=tmp_path / "copy")
    assert contents(copy) == contents(older)
    monkeypatch.setattr("tvm_stack.building.targets.compile_libraries", lambda *_: ())
    with pytest.warns(match="Sign it again"):
        tvm_stack.build(older, "cpu-avx2")
    assert (
        holds(older, "secret") == [] and with_paths(open_artifact(older)).source.model == "/home/secret/tiny"
    )


def test_targets_are_named_by_their_families():
    assert target_names([*members("cuda", "cpu", "rocm"), "mine"]) == ["cuda", "cpu", "rocm", "mine.toml"]
    for libraries in (members("jetson-orin"), members("cpu")[1:], members("cuda-sm80", "vulkan")):
        assert sorted(members(*target_names(libraries))) == sorted(libraries)


def test_after_an_upgrade_of_tvm_the_advice_keeps_the_targets_and_nothing_runs_here(older):
    def as_for_a_fleet(manifest):
        (library,) = manifest["libraries"]
        library["variants"]["level"] = "many"
        manifest["libraries"] += [library | {"target": name} for name in members("cuda")]
        manifest["tvm_version"] = "0.1"

    shown = in_process("inspect", edit_manifest(older, as_for_a_fleet)).stdout
    (command,) = re.findall("rebuild it with `(.*)`", in_process("run", older, "hi").stderr)
    assert command.endswith(
        f"--variants many --no-calibrate --target cpu-portable --target cuda -o {shlex.quote(str(older))}"
    )
    assert command in shown and "runs here" not in shown
    assert shown.count("not here: the artifact was compiled with TVM 0.1") == 4
    assert rebuild_command(read_manifest(TENSOR), TENSOR).startswith("tvm_stack.build(model, ['cpu-port")


def test_inspect_does_not_say_that_it_runs_what_loading_would_refuse(stored, tmp_path, monkeypatch):
    def obstacle():
        return json.loads(in_process("inspect", stored, "--json").stdout)["libraries"][0]["obstacle"]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert obstacle() is None
    with monkeypatch.context() as patch:
        patch.setattr("tvm_stack.support.host.free_memory", lambda: 1000)
        assert "The model needs" in obstacle() and obstacle() in in_process("run", stored, "hi").stderr
    manifest = open_artifact(stored)
    store = RecordStore(manifest, Choice(manifest.libraries[0], 0), print)
    store.write("1-threads", DeviceRecord(store.device, "failed", "a kernel disagrees"))
    assert "fails its check: a kernel disagrees" in obstacle()


def test_a_build_without_targets_keeps_those_of_the_artifact_that_it_replaces(llama, older, monkeypatch):
    asked = []
    monkeypatch.setattr("tvm_stack.machine.default_targets", lambda: ["cpu"])
    monkeypatch.setattr("tvm_stack.building.language.build_artifact", lambda _, it, *__: asked.append(it))
    monkeypatch.setattr("tvm_stack.building.targets.add_targets", lambda _, it, *__: asked.append(it))
    edit_manifest(older, lambda manifest: manifest["libraries"][0]["variants"].update(level="many"))
    for options in ({}, {"targets": "cuda"}, {"variants": "few"}):
        tvm_stack.build(older, **options)
    assert [options.variants for options in asked] == ["many", "many", "few"]

    (library,) = fields_of(older)["libraries"]
    edit_manifest(older, lambda it: it["libraries"].extend(library | {"target": x} for x in members("cuda")))
    for targets in (None, "cpu"):
        tvm_stack.build(llama[1], targets, output=older)
    assert [options.targets for options in asked[3:]] == [("cpu", "cuda"), ("cpu",)]
    edit_manifest(older, lambda manifest: manifest["libraries"].append(library | {"target": "mine"}))
    with pytest.raises(BuildError, match=r"library for mine.*--target"):
        tvm_stack.build(llama[1], output=older)
