"""What the commands read from a pipe, and what they let reach a terminal or a full disk."""

import os
import pty
import subprocess
import sys
import tty

import pytest

from tests.artifact.conftest import stored  # noqa: F401
from tests.artifact.copies import LANGUAGE, edit_manifest
from tests.artifact.test_upkeep import files_of_at_most
from tests.command_line import in_process
from tvm_stack.cli import profile
from tvm_stack.errors import TvmStackError
from tvm_stack.support.terminal import visible

NASTY = "a\x1b]0;TITLE\x07\x1b[2J\x9b1m\rb[bold]:smile:"
PIPED = r"a\x1b]0;TITLE\x07\x9b1m\x0db[bold]:smile:"  # click itself drops some codes from what it pipes
SHOWN = r"a\x1b]0;TITLE\x07\x1b[2J\x9b1m\x0db[bold]:smile:"
PROGRAM = f"""
import logging, warnings, click
from tvm_stack.cli.main import main
from tvm_stack.support.progress import Progress
from tvm_stack.errors import TvmStackError
from tvm_stack.support.terminal import write_result

@click.command()
def command(name={NASTY!r}):
    click.echo(name)
    write_result(name + "\\n")
    logging.warning("log %s", name)
    with (progress := Progress(True)).stage("stage " + name):
        warnings.warn("warning " + name)
        progress.note("note " + name)
    raise TvmStackError(name)

main(command)
"""


def test_text_is_left_alone_but_for_its_controls():
    assert visible(plain := "naïve\t你好 🙂\r\n\\x1b\n") == plain and visible(NASTY) == SHOWN
    assert visible(os.fsdecode(b"\x9b\x7f\0")) == r"\x9b\x7f\x00"


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_nothing_reaches_a_terminal_raw(encoding):
    ours, theirs = pty.openpty()
    tty.setraw(theirs)
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "200", "PYTHONIOENCODING": encoding}
    with subprocess.Popen([sys.executable, "-c", PROGRAM], stdout=theirs, stderr=theirs, env=variables):
        os.close(theirs)
        data = b""
        with pytest.raises(OSError), os.fdopen(ours, "rb", 0) as terminal:  # as the other end closes
            while True:
                data += terminal.read(4096)
    text = data.decode()
    assert not any(code in text for code in ("\x1b]", "\x07", "\x1b[2J", "\x9b", "\rb"))
    assert text.startswith(f"{SHOWN}\n{SHOWN}\n") and "\x1b[?25l" in text  # the bar hides the cursor
    assert all(f"{kind} {SHOWN}" in text for kind in ("log", "stage", "warning", "note", "Error:"))


def test_a_piped_result_is_exact_and_a_log_is_escaped():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, check=False)
    assert done.stdout.decode() == f"{PIPED}\n{NASTY}\n"
    assert done.stderr.decode().count(SHOWN) == 4 and done.stderr.decode().endswith(f"Error: {PIPED}\n")


def test_a_name_in_an_artifact_is_escaped(stored):  # noqa: F811
    done = in_process("inspect", edit_manifest(stored, lambda manifest: manifest.update(name=NASTY)))
    assert PIPED in done.stdout and "\x1b" not in done.stdout + done.stderr


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_to_a_full_disk_is_one_error(unbuffered):
    for arguments in (["-m", "tvm_stack", "inspect", LANGUAGE, "--json"], ["-c", PROGRAM]):
        with open("/dev/full", "w") as full:  # noqa: PTH123
            options = {"stdout": full, "stderr": subprocess.PIPE, "text": True}
            variables = os.environ | {"PYTHONUNBUFFERED": unbuffered}
            done = subprocess.run([sys.executable, *arguments], env=variables, check=False, **options)
        (line,) = done.stderr.splitlines()
        assert done.returncode == 1 and line.startswith("Error: Cannot write to standard output: No space")


def test_a_report_is_replaced_whole_and_keeps_its_mode(tmp_path, monkeypatch):
    monkeypatch.setattr("tvm_stack.profiling.table.as_text", str)
    monkeypatch.setattr("tvm_stack.profiling.roofline.as_roofline", str)
    (plot := tmp_path / "plot.svg").touch(0o600)
    profile._show("earlier", False, plot, None)
    monkeypatch.setattr("tvm_stack.profiling.roofline.as_roofline", lambda _: "x" * 2_000_000)
    with pytest.raises(TvmStackError, match="Make room"), files_of_at_most(1_000_000):
        profile._show("", False, plot, None)
    assert plot.read_text() == "earlier" and plot.stat().st_mode & 0o777 == 0o600
    assert list(tmp_path.iterdir()) == [plot]
