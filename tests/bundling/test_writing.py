"""What `bundle` writes, refuses and leaves alone."""

import json
import os
import platform
import resource
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import zstandard

import tvm_stack
from tests.bundling.conftest import files_of, write_wheel
from tests.command_line import in_process
from tvm_stack.bundling import contents
from tvm_stack.bundling.platforms import Platform, choose_platform
from tvm_stack.errors import ArtifactError, BuildError, TrustError

pytestmark = pytest.mark.usefixtures("install")
NAMES = pytest.mark.parametrize("name", ["it", "it.tar.zst"])
HERE = platform.machine()
OTHER = "aarch64" if HERE == "x86_64" else "x86_64"


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    """All that pip can reach."""
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "wheels"))
    return tmp_path / "wheels"


@NAMES
def test_the_bytes_repeat_anywhere(artifact, tmp_path, name):
    for place in ("a", "b/c d"):
        tvm_stack.bundle(artifact, tmp_path / place / name)
    assert files_of(tmp_path / "a") == files_of(tmp_path / "b/c d") != {}


def test_an_archive_has_the_folder_under_one_name(artifact, out):
    folder = tvm_stack.bundle(artifact, out / "it")
    with zstandard.open(tvm_stack.bundle(artifact, out / "it.tar.zst")) as stream:
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            found = {m.name: (m.mode, archive.extractfile(m).read()) for m in archive if m.isfile()}
    expected = files_of(folder).items()
    assert found == {f"it/{name}": (0o755 if name == "tvmstack" else 0o644, data) for name, data in expected}


def test_the_artifact_is_a_copy_and_the_sums_hold(artifact, out):
    done = in_process("bundle", artifact, "-o", out / "it")
    assert done.stdout == f"{out / 'it'}\n", done.stderr
    assert files_of(out / "it/artifact") == files_of(artifact)
    assert all(path.stat().st_nlink == 1 for path in out.rglob("*") if path.is_file())
    subprocess.run(["sha256sum", "--quiet", "--strict", "-c", "SHA256SUMS"], cwd=out / "it", check=True)


def test_a_damaged_or_untrusted_artifact_is_refused(artifact, out, tmp_path):
    assert in_process("keygen", tmp_path / "key").returncode == 0
    with pytest.raises(TrustError):
        tvm_stack.bundle(artifact, out / "it", trust=tmp_path / "key.pub")
    graph = shutil.copytree(artifact, tmp_path / "copy") / "graph.json"
    graph.write_bytes(graph.read_bytes()[::-1])
    with pytest.raises(ArtifactError, match="SHA-256"):
        tvm_stack.bundle(graph.parent, out / "it")
    assert not list(out.iterdir())


def test_replacing_keeps_the_users_files_and_none_of_the_earlier_bundles(artifact, out, install):
    install("root", fields=["Requires-Dist: old"])
    install("old")
    folder = tvm_stack.bundle(artifact, out / "it")
    mine = {"notes.txt": b"1", "lib/mine.py": b"2", "artifact/card.md": b"3"}
    for name, data in (mine | {"artifact/manifest.sig": b"of the earlier artifact"}).items():
        (folder / name).write_bytes(data)
    install("root")
    tvm_stack.bundle(folder / "artifact", folder)
    assert files_of(folder).keys() >= {*mine, "artifact/manifest.sig"}
    tvm_stack.bundle(artifact, folder)
    assert files_of(folder) == files_of(tvm_stack.bundle(artifact, out / "new")) | mine


def test_a_users_file_is_not_replaced_by_a_new_one_of_that_name(artifact, out, install):
    folder = tvm_stack.bundle(artifact, out / "it")
    (folder / "lib/new").mkdir()
    (folder / "lib/new/__init__.pyc").write_text("mine")
    before = files_of(out)
    install("root", fields=["Requires-Dist: new"])
    install("new")
    with pytest.raises(BuildError, match="not the earlier bundle's"):
        tvm_stack.bundle(artifact, folder)
    assert files_of(out) == before


@pytest.mark.parametrize(
    ("output", "options", "words"),
    [
        ("folder", [], "is not a bundle"),
        ("folder/bundle.json", [], "is not a bundle"),
        ("file.tar.zst", [], "is not a bundle"),
        ("model", [], "inside the artifact"),
        ("link/it.tar.zst", [], "inside the artifact"),
        (".", [], "is not a bundle"),
        ("it.tar.gz", [], "a folder or NAME.tar.zst"),
        (".tar.zst", [], "a folder or NAME.tar.zst"),
        ("it", ["--platform", OTHER], f"for linux-{HERE}, and the bundle is for linux-{OTHER}"),
        ("it", ["--platform", "windows-x86_64"], "linux-x86_64 or linux-aarch64"),
        ("it", ["--platform", "aarch64-linux-musl"], "Linux with glibc"),
        ("it", ["--python", "3.9"], "3.11 or later"),
        ("it", ["--python", "3.10"], "3.11 or later"),
        ("it", ["--python", ""], "3.11 or later"),
    ],
)
def test_refusals_change_nothing(artifact, out, output, options, words):
    shutil.copytree(artifact, out / "model")
    (out / "link").symlink_to("model")
    (out / "folder").mkdir()
    (out / "folder/bundle.json").write_text("{}")
    (out / "file.tar.zst").write_bytes(zstandard.compress(b"mine"))
    before = files_of(out)
    done = in_process("bundle", "model", "-o", output, *options, cwd=out)
    assert done.returncode == 1 and words in done.stderr and done.stderr.count("\n") == 1, done.stderr
    assert files_of(out) == before


def test_an_artifact_is_needed(out):
    assert "--runtime-only" in in_process("bundle", "-o", out).stderr
    assert "no artifact folder" in in_process("bundle", "some/model", "-o", out).stderr


@NAMES
def test_a_kill_leaves_the_earlier_bundle_and_the_next_run_clears_up(artifact, out, monkeypatch, name):
    tvm_stack.bundle(artifact, out / name)
    before = files_of(out)
    if (child := os.fork()) == 0:
        try:
            monkeypatch.setattr(contents, "_write_launcher", lambda *_: signal.raise_signal(signal.SIGKILL))
            tvm_stack.bundle(artifact, out / name)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert files_of(out).items() > before.items()
    tvm_stack.bundle(artifact, out / name)
    assert files_of(out) == before and [path.name for path in out.iterdir()] == [name]


@NAMES
def test_a_full_disk_leaves_the_earlier_bundle(artifact, out, name):
    """A limit on a file's size stands for it. The archive is larger than any one file."""
    made = tvm_stack.bundle(artifact, out / name)
    before, limits = files_of(out), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max(map(len, before.values())) - 100, limits[1]))
    try:
        with pytest.raises(BuildError, match=r"Make room.*earlier bundle there is unchanged"):
            tvm_stack.bundle(artifact, made)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_of(out) == before and list(out.iterdir()) == [made]


def test_another_machine_gets_its_own_wheels_and_dependencies(out, install, wheels):
    needs = [
        "Requires-Dist: pure",
        f"Requires-Dist: theirs>=1; platform_machine == '{OTHER}' and python_version == '3.40'",
        f"Requires-Dist: ours; platform_machine == '{HERE}'",
        "Requires-Dist: optional; extra == 'more'",
    ]
    install("root", f"py3-none-manylinux_2_17_{HERE}", fields=needs)
    install("pure")
    install("nvidia_cuda_runtime")
    for version, glibc in (("1.0", 28), ("1.0", 34), ("2.0", 17)):
        write_wheel(wheels, "root", f"cp311-abi3-manylinux_2_{glibc}_{OTHER}", version, needs)
    write_wheel(wheels, "theirs", version="3.0")
    with pytest.warns(UserWarning, match="no python3.40 on the PATH.*cache"):
        tvm_stack.bundle(None, out, runtime_only=True, platform=f"linux-{OTHER}", python="3.40")
    about = json.loads((out / "bundle.json").read_text())
    assert about["packages"] == {"nvidia-cuda-runtime": "1.0", "pure": "1.0", "root": "1.0", "theirs": "3.0"}
    assert [about[key] for key in ("machine", "python", "glibc", "bytecode")] == [
        OTHER,
        "3.40",
        "2.28",
        False,
    ]
    assert files_of(out / "lib/root") == {
        "__init__.py": f"TAG = 'cp311-abi3-manylinux_2_28_{OTHER}'\n".encode()
    }
    assert files_of(out / "licenses/theirs") == {"LICENSE": b"The licence of theirs"}


def test_a_wheel_that_cannot_be_had_is_one_error(artifact, out, install, wheels):
    install("root", f"py3-none-manylinux_2_34_{HERE}")
    with pytest.raises(BuildError, match=r"glibc 2\.28 \(.*root==1\.0.*PIP_FIND_LINKS"):
        tvm_stack.bundle(artifact, out / "it", platform=f"manylinux_2_28_{HERE}")
    assert not list(out.iterdir())


def test_no_package_goes_without_its_licence(artifact, out, install, tmp_path):
    shutil.rmtree(tmp_path / "site")
    install("root", licence=False, fields=["License: MIT"])
    with pytest.raises(BuildError, match=r"root 1\.0 has no licence file"):
        tvm_stack.bundle(artifact, out)
    install("root", licence=False, fields=["License-Expression: Apache-2.0"])
    tvm_stack.bundle(artifact, out)
    apache = (Path(__file__).parents[2] / "LICENSE").read_bytes()
    assert files_of(out / "licenses") == {"root/LICENSE": apache, "tvmstack/LICENSE": apache}


@pytest.mark.parametrize(
    ("machine", "names"),
    [
        ("aarch64", "linux-aarch64 linux_aarch64 Linux/ARM64 linux/arm64/v8 arm64 aarch64-linux-gnu"),
        ("x86_64", "linux-x86_64 linux/amd64 x86-64 x86_64-unknown-linux-gnu manylinux2014_x86_64"),
    ],
)
def test_spellings(machine, names):
    for name, python in zip(
        names.split(), ["3.12", "312", "3.12.4", "python3.12", "cp312", 3.12], strict=False
    ):
        assert choose_platform(name, python) == Platform(machine, "3.12", 17 if "2014" in name else 50)
    assert choose_platform() == Platform(HERE, "{}.{}".format(*sys.version_info))
