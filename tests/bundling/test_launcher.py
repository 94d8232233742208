"""The checks before a bundle starts."""

import ast
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tvm_stack
from tvm_stack.bundling import launcher

VERSION = "{}.{}".format(*sys.version_info)
# In place of the commands: what this process and a child of it see.
COMMANDS = """
import json, subprocess, sys
def main():
    child = subprocess.check_output([sys.executable, "-c", "import root; print(root.__file__)"], text=True)
    print(json.dumps({"argv": sys.argv[1:], "path": sys.path, "child": child.strip()}))
"""


@pytest.fixture
def bundle(artifact, install, tmp_path):
    folder = tvm_stack.bundle(artifact, tmp_path / "a b'c$d")
    (folder / "lib/tvm_stack/cli").mkdir()
    (folder / "lib/tvm_stack/cli/bundled.py").write_text(COMMANDS)
    return folder


def program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path.parent


def posing_as(version):
    """A script that is this Python, but for what it tells the launcher of its version."""
    code = f"import runpy, sys; sys.version_info = {version}; sys.argv = sys.argv[4:]; "
    code += "runpy.run_path(sys.argv[0], run_name='__main__')"
    return f'exec {shlex.join([sys.executable, "-ISc", code])} "$@"'


def start(*command, **variables):
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=100, check=False)


def refusal(done):
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.stderr
    return done.stderr


def test_it_has_no_syntax_that_an_old_python_lacks():
    tree = ast.parse(Path(launcher.__file__).read_text(), feature_version=(3, 4))
    assert not any(isinstance(node, ast.JoinedStr | ast.AnnAssign) for node in ast.walk(tree))


@pytest.mark.parametrize("through", [[], [sys.executable]])
def test_it_starts_through_a_link_and_takes_nothing_from_the_machine(bundle, tmp_path, through):
    (link := tmp_path / "link").symlink_to(bundle / "tvmstack")
    (tmp_path / "root.py").write_text("raise SystemExit('not the one in the bundle')")
    words = ["two words", "", "$HOME", "-I", "é*"]
    done = start(*through, link, *words, PATH=str(Path(sys.executable).parent), PYTHONPATH=str(tmp_path))
    seen = json.loads(done.stdout or pytest.fail(done.stderr))
    assert seen["argv"] == words and seen["child"] == str(bundle / "lib/root/__init__.pyc")
    assert seen["path"][-1] == str(bundle / "lib")
    assert all(path.startswith(sys.base_prefix) and "-packages" not in path for path in seen["path"][:-1])


def test_it_finds_its_python_past_the_default_and_a_broken_one(bundle, tmp_path):
    first = program(tmp_path / "first/python3", posing_as((3, 8, 0)))
    program(first / f"python{VERSION}", "echo not installed >&2; exit 127")
    assert f"needs Python {VERSION}, and " in (said := refusal(start(bundle / "tvmstack", PATH=str(first))))
    assert "is 3.8. Install" in said
    second = program(tmp_path / f"second/python{VERSION}", f'exec {shlex.quote(sys.executable)} "$@"')
    for variables in (
        {"PATH": f"{first}:{second}"},
        {"PATH": str(second)},
        {"PATH": str(first), "TVMSTACK_PYTHON": sys.executable},
    ):
        done = start(bundle / "tvmstack", **variables)
        assert (done.returncode, done.stderr) == (0, "")
    assert "found no python3" in refusal(start(bundle / "tvmstack", PATH=str(tmp_path)))
    assert "found no /absent" in refusal(
        start(bundle / "tvmstack", PATH=str(second), TVMSTACK_PYTHON="/absent")
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"python": "3.40"}, f"is {VERSION}. Install python3.40"),
        ({"machine": "sparc"}, f"for Linux on sparc, and this is Linux on {platform.machine()}"),
        ({"glibc": "2.100"}, "needs glibc 2.100 or later, and this machine has 2."),
        ({"glibc": None}, "is not a whole bundle"),
    ],
)
def test_a_mismatch_is_one_line(bundle, change, words):
    about = bundle / "bundle.json"
    about.write_text(json.dumps(json.loads(about.read_text()) | change))
    assert words in refusal(start(bundle / "tvmstack", PATH=str(Path(sys.executable).parent)))


def test_a_partial_copy_is_one_line(bundle, tmp_path):
    shutil.rmtree(bundle / "lib")
    for path in (bundle / "tvmstack", shutil.copy(bundle / "tvmstack", tmp_path)):
        assert "is not a whole bundle" in refusal(start(path, TVMSTACK_PYTHON=sys.executable))


def test_other_systems(monkeypatch):
    confstr = os.confstr
    monkeypatch.setattr(os, "confstr", lambda _: confstr("unknown, as that name is to musl"))
    assert "such as musl" in launcher.machine_obstacle(platform.machine(), "2.17")
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    assert "this is Darwin" in launcher.machine_obstacle(platform.machine(), "2.17")
