"""What is replaced keeps its modes, and no copy or half-written file is open to more than its original."""

import os
import shutil
import stat
import struct
import tarfile

import pytest
import zstandard

import tvm_stack
from tests.artifact.copies import LANGUAGE
from tests.bundling.conftest import install  # noqa: F401
from tests.command_line import in_process
from tvm_stack.artifact import writer
from tvm_stack.artifact.reader import open_artifact
from tvm_stack.support import staging

WEIGHTS = "weights-000.safetensors"


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def public(stored):
    for path in (stored, *stored.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    return stored


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def access(folder):
    paths = (folder, *folder.rglob("*"))
    return {str(p.relative_to(folder)): (mode(p), p.stat().st_uid, p.stat().st_gid) for p in paths}


def rebuild(output, *more, original=None):
    with writer.staged_folder(output, original) as folder:
        assert mode(folder.parent) == 0o700
        shutil.copytree(LANGUAGE, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        for name in more:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).touch()


@pytest.mark.parametrize("can_swap", [True, False])
@pytest.mark.parametrize("top", [0o700, 0o2750, 0o555])
def test_a_rebuild_keeps_modes_owners_and_the_users_folders(public, monkeypatch, top, can_swap):
    if not can_swap:
        monkeypatch.setattr(staging, "_exchange", lambda *_: False)
    for name in ("private/empty", "lib/mine", "closed"):
        (public / name).mkdir(parents=True)
    (public / "private/eval.txt").write_text("secret")
    (public / "closed/notes").write_text("mine")
    (public / "link").symlink_to("private")
    os.mkfifo(public / "pipe")
    if os.geteuid() == 0:
        for name in (".", WEIGHTS, "private"):
            os.chown(public / name, 1234, 2345)
    for name, wanted in {"private": 0o700, "closed": 0o500, WEIGHTS: 0o600, "lib": 0o711, ".": top}.items():
        (public / name).chmod(wanted)
    before = access(public)
    rebuild(public)
    assert access(public) == before and (public / "link/eval.txt").read_text() == "secret"
    rebuild(public, "weights-001.safetensors", "rank-0/graph.json")
    after = access(public)
    assert after["weights-001.safetensors"] == before[WEIGHTS] and after["rank-0"] == before["."]
    assert list(public.parent.iterdir()) == [public]


def test_a_new_artifact_follows_the_umask_and_a_rebuild_does_not(tmp_path):
    with writer.staged_folder(output := tmp_path / "out") as folder:
        (folder / "manifest.json").write_text('{"format": "tvmstack-artifact", "files": {}}')
    assert (mode(output), mode(output / "manifest.json")) == (0o755, 0o644)
    os.umask(0o077)
    rebuild(output)
    assert (mode(output), mode(output / WEIGHTS)) == (0o755, 0o644)


def test_a_group_that_cannot_be_kept_gains_nothing(tmp_path, monkeypatch):
    (file := tmp_path / "record").touch(0o640)
    monkeypatch.setattr("tvm_stack.support.access._set_group", lambda *_: False)
    with staging.staged_file(file) as path:
        path.write_text("new")
    assert mode(file) == 0o600


def test_a_replaced_file_keeps_its_acl(tmp_path):
    """Its mode reads 640, and without the list the file's group could read it."""
    entries = [(0x01, 6, -1), (0x02, 4, 1234), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    (file := tmp_path / "record").touch()
    try:
        os.setxattr(file, "system.posix_acl_access", acl)
    except OSError:  # a file system without ACLs has only the mode to keep
        file.chmod(0o640)
    before = {name: os.getxattr(file, name) for name in os.listxattr(file)}
    with staging.staged_file(file) as path:
        assert mode(path.parent) == 0o700
        path.write_text("new")
    assert mode(file) == 0o640 and {name: os.getxattr(file, name) for name in os.listxattr(file)} == before


@pytest.mark.usefixtures("install")
@pytest.mark.parametrize(
    ("name", "closed", "hidden"), [(".", 0o700, 0o077), (WEIGHTS, 0o600, 0o077), ("lib", 0o750, 0o007)]
)
def test_a_copy_of_a_private_artifact_is_private(public, tmp_path, name, closed, hidden):
    (public / name).chmod(closed)
    (tmp_path / "copy").mkdir()
    rebuild(tmp_path / "copy", original=writer.Original(public, open_artifact(public)))
    folder, archive = (tvm_stack.bundle(public, tmp_path / each) for each in ("it", "it.tar.zst"))
    for copy in (tmp_path / "copy", folder / "artifact"):
        assert (mode(copy), mode(copy / WEIGHTS)) == (0o755 & ~hidden, 0o644 & ~hidden)
    assert (mode(archive), mode(folder / "tvmstack")) == (0o644 & ~hidden, 0o755)
    with zstandard.open(archive) as stream, tarfile.open(fileobj=stream, mode="r|") as members:
        assert {m.mode for m in members if m.name.startswith("it/artifact")} == {0o700, 0o600}


@pytest.mark.usefixtures("install")
def test_a_bundle_and_a_signature_keep_their_modes(public, tmp_path):
    folder, archive = (tvm_stack.bundle(public, tmp_path / each) for each in ("it", "it.tar.zst"))
    for path in (archive, folder, *folder.rglob("*")):
        path.chmod(mode(path) & 0o700)
    before = access(folder)
    for output in (folder, archive):
        tvm_stack.bundle(public, output)
    assert access(folder) == before and mode(archive) == 0o600

    in_process("keygen", tmp_path / "key")
    for name, wanted in (("manifest.json", 0o640), ("manifest.sig", 0o600)):
        (public / name).chmod(wanted)
        assert in_process("sign", public, "--key", tmp_path / "key").returncode == 0
        assert mode(public / "manifest.sig") == wanted
