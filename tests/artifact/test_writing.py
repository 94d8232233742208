"""An output is replaced whole or not at all."""

import shutil
import signal
import subprocess
import sys

import pytest

import tvm_stack
from tvm_stack.artifact import writer
from tvm_stack.artifact.reader import open_artifact
from tvm_stack.building import language as build
from tvm_stack.errors import BuildError
from tvm_stack.support import staging


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def earlier(artifact, tmp_path):
    return shutil.copytree(artifact, tmp_path / "out")


@pytest.mark.parametrize("files", [{"notes.txt": "mine"}, {"manifest.json": '{"name": "a web app"}'}])
def test_a_folder_that_is_not_an_artifact_is_left_alone(llama, tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    for output in (tmp_path, tmp_path / next(iter(files)), llama[1]):
        with pytest.raises(BuildError, match="is not an artifact"):
            tvm_stack.build(llama[1], output=output)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


@pytest.mark.parametrize(("fault", "raised"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError, BuildError)])
def test_a_failed_build_leaves_the_earlier_artifact(llama, artifact, earlier, monkeypatch, fault, raised):
    def fail(*_):
        raise fault("No space left on device")

    monkeypatch.setattr(build, "compile_libraries", fail)
    with pytest.raises(raised):
        tvm_stack.build(llama[1], quant="q4", output=earlier)
    assert contents(earlier) == contents(artifact)
    assert list(earlier.parent.iterdir()) == [earlier]


def test_a_killed_build_leaves_the_earlier_artifact_and_the_next_clears_up(artifact, earlier):
    program = f"""
import os, pathlib, signal
from tvm_stack.artifact.writer import staged_folder
with staged_folder(pathlib.Path({str(earlier)!r})) as folder:
    (folder / "weights-000.safetensors").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == -signal.SIGKILL
    assert contents(earlier) == contents(artifact) and len(list(earlier.parent.iterdir())) == 2
    with writer.staged_folder(earlier) as first:
        shutil.copytree(artifact, first, dirs_exist_ok=True)
        with writer.staged_folder(earlier) as second:  # a live build's folder is no debris
            shutil.copytree(artifact, second, dirs_exist_ok=True)
    assert contents(earlier) == contents(artifact) and list(earlier.parent.iterdir()) == [earlier]


@pytest.mark.parametrize("can_swap", [True, False])
def test_replacing_keeps_the_users_own_files_and_drops_ours(earlier, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(staging, "_exchange", lambda *_: False)
    (earlier / "lib" / "notes.txt").write_text("mine")
    with writer.staged_folder(earlier) as folder:
        (folder / "manifest.json").write_text("new")
    assert {str(name): data for name, data in contents(earlier).items()} == {
        "manifest.json": b"new",
        "lib/notes.txt": b"mine",
    }
    assert list(earlier.parent.iterdir()) == [earlier]


def test_a_users_profile_is_added_without_the_source(earlier, tmp_path):
    shipped = tvm_stack.artifact.profiles.data_folder("schedules") / "cpu-portable.toml"
    (tmp_path / "tiles.toml").write_text(shipped.read_text().replace("vectors = 2", "vectors = 4"))
    profile = 'kind = "cpu"\nvector_bits = 128\nschedule = "tiles.toml"\nmax_step_tokens = 8\n'
    (tmp_path / "mine.toml").write_text(profile, encoding="utf-8-sig", newline="\r\n")
    before = open_artifact(earlier)
    assert tvm_stack.build(earlier, [str(tmp_path / "mine.toml")]) == earlier
    after = open_artifact(earlier)
    assert after.libraries[:-1] == before.libraries and before.files.items() <= after.files.items()
    with tvm_stack.load(earlier, "mine") as mine, tvm_stack.load(earlier, "cpu-portable") as portable:
        assert (mine.logprobs(range(50)) == portable.logprobs(range(50))).all()  # tiles change no bit
