"""Kills, full disks and other writers never cost an earlier output."""

import contextlib
import errno
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from msgspec.structs import replace

import tvm_stack
from tests.artifact import interruptions
from tests.artifact.test_writing import contents
from tvm_stack.artifact import writer
from tvm_stack.artifact.reader import open_artifact
from tvm_stack.backends import kernel_cache, link
from tvm_stack.building import targets
from tvm_stack.errors import ArtifactError
from tvm_stack.measure.verdict import Rejected
from tvm_stack.quant import store
from tvm_stack.support import progress, scratch
from tvm_stack.support.full_disk import FullDiskError
from tvm_stack.tuning.worker import CompilingWorker


@pytest.fixture
def earlier(artifact, tmp_path):
    return shutil.copytree(artifact, tmp_path / "here" / "out")


@pytest.fixture
def compiling(artifact, monkeypatch):
    """Adding a target gives a stand-in for its library at once, after the calls in this list."""
    calls, template = [], open_artifact(artifact).libraries[0]

    def compile_libraries(_kind, _graph, backends, folder, *_):
        if calls:
            calls.pop()()
        (name,) = (profile.name for profile in backends)
        (folder / f"lib/{name}.so").write_text(name)
        return (replace(template, target=name, file=f"lib/{name}.so"),)

    monkeypatch.setattr(targets, "compile_libraries", compile_libraries)
    return calls


def profile(folder, name):
    (path := folder / f"{name}.toml").write_text(
        'kind = "cpu"\nvector_bits = 128\nschedule = "cpu-portable"\n'
    )
    return str(path)


@contextlib.contextmanager
def files_of_at_most(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize("can_swap", [True, False])
@pytest.mark.parametrize("trial", ["at_each_step", "many_at_once"])
def test_staging(tmp_path, trial, can_swap):
    command = [sys.executable, "-m", interruptions.__name__, trial, tmp_path / "root", str(can_swap)]
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=env, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()


def test_debris_in_tmpdir_and_the_kernel_cache_is_cleared(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    dead = [tmp_path / "tvmstack-scratch-0123abcd", tmp_path / "tvmstack/kernels/.partial-0123abcd"]
    others = [tmp_path / "tvmstack-scratch-mine", tmp_path / "out.earlier-20250101"]
    with scratch.scratch_folder() as live:
        for folder in [*dead, *others]:
            (folder / "inner").mkdir(parents=True)
        dead.append(tmp_path / ".out.turn")
        dead[-1].touch()
        with writer.staged_folder(tmp_path / "out"):
            kernel_cache.cached(["key"], dict)
        assert not any(map(Path.exists, dead)) and all(map(Path.exists, [live, *others]))


def test_a_full_disk_is_one_error(llama, artifact, earlier, tmp_path, monkeypatch):
    monkeypatch.setattr("tvm_stack.building.language._Build._check", lambda *_: 0.0)
    monkeypatch.setattr("tvm_stack.building.language.compile_libraries", lambda *_: ())
    monkeypatch.setattr(store, "save_file", files_of_at_most(1000)(store.save_file))
    with pytest.raises(FullDiskError, match=r"Cannot write .*out: File too large.* is unchanged"):
        tvm_stack.build(llama[1], "cpu-portable", output=earlier)
    assert contents(earlier) == contents(artifact) and list(earlier.parent.iterdir()) == [earlier]

    with (
        pytest.raises(FullDiskError, match="TMPDIR"),
        scratch.scratch_folder() as folder,
        files_of_at_most(1000),
    ):
        link.link(str(folder / "library.so"), ["-xassembler", os.devnull])

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.warns(match="cannot be kept"), files_of_at_most(1000):
        assert kernel_cache.cached(["key"], lambda: {"code": bytes(5000)}) == {"code": bytes(5000)}
    assert not list((tmp_path / "tvmstack/kernels").iterdir())


def test_a_candidate_is_not_blamed_for_a_full_disk(tmp_path):
    worker = CompilingWorker(None, 1, tmp_path)
    worker._require_room(Rejected("failed", "its own fault"))
    with pytest.raises(OSError, match="No space"):
        worker._require_room(Rejected("failed", f"ld: {os.strerror(errno.ENOSPC)}"))
    with pytest.raises(OSError, match="too large"), files_of_at_most(1000):
        worker._require_room(Rejected("crashed", "its process ended (Bus error)"))


def test_two_added_targets_take_turns(earlier, compiling, tmp_path, monkeypatch):
    waiting, jobs = threading.Event(), []
    monkeypatch.setattr(progress.Progress, "note", lambda _, text: "Waiting" in text and waiting.set())
    with ThreadPoolExecutor(1) as pool:

        def start_another():
            jobs.append(pool.submit(tvm_stack.build, earlier, profile(tmp_path, "second")))
            assert waiting.wait(60)

        compiling.append(start_another)
        tvm_stack.build(earlier, profile(tmp_path, "first"))
        jobs[0].result()
    assert [library.target for library in open_artifact(earlier).libraries[-2:]] == ["first", "second"]
    assert list(earlier.parent.iterdir()) == [earlier]


def test_a_rebuild_is_neither_undone_nor_mixed_in(artifact, earlier, compiling, tmp_path):
    manifest = open_artifact(artifact)

    def rebuild():
        with writer.staged_folder(earlier) as folder:
            shutil.copytree(artifact, folder, dirs_exist_ok=True)
            (folder / "selftest.json").write_text("of the rebuild")
            writer.write_manifest(folder, manifest)

    compiling.append(rebuild)
    with pytest.raises(ArtifactError, match="was replaced"):
        tvm_stack.build(earlier, profile(tmp_path, "late"))
    assert open_artifact(earlier).libraries == manifest.libraries
    with pytest.raises(ArtifactError, match="was replaced"):
        writer.Original(earlier, manifest).carry(manifest.files, tmp_path / "copy", tmp_path / "copy")


def test_a_copy_shares_no_file_and_a_stale_signature_is_dropped(earlier, compiling, tmp_path):
    mine, signature = profile(tmp_path, "mine"), earlier / "manifest.sig"
    signature.write_text("signed")
    with pytest.warns(match="Sign it again"):
        other = tvm_stack.build(earlier, mine, output=tmp_path / "other")
    assert {path.stat().st_nlink for path in other.rglob("*") if path.is_file()} == {1}
    assert signature.exists() and not (other / signature.name).exists()
    with pytest.warns(match="Sign it again"):
        tvm_stack.build(earlier, mine)
    assert not signature.exists()
    signature.write_text("signed")
    tvm_stack.build(earlier, mine)  # to the same bytes
    assert signature.read_text() == "signed" and signature.name not in open_artifact(earlier).files
