"""`tvmstack run` at a terminal, with a model that records the conversations that it is given."""

import json
import os
import sys
from contextlib import contextmanager

from tests.artifact.copies import LANGUAGE
from tests.command_line import in_process
from tests.pseudo_terminal import terminal

PROGRAM = """
import json, pathlib, sys, time
from tests.engine.fakes import make_model
from tests.server.browser import Speaker
from tvm_stack.cli import main, run

folder = pathlib.Path(sys.argv.pop(1))
model = make_model(folder, speaker := Speaker(128))
speaker.says("Yes")
stream = model.stream

def recorded(messages, **options):
    (folder / "sent").write_text(json.dumps([message["content"] for message in messages]))
    if messages[-1]["content"] == "slow":
        print("thinking", flush=True)
        time.sleep(600)
    return stream(messages, **options)

model.stream, run.open_model = recorded, lambda **_: model
main.main()
"""
UP, LEFT, ANSWERED = "\x1b[A", "\x1b[D", "answer: 4 tokens"


@contextmanager
def chatting(folder, *options):
    command = [sys.executable, "-c", PROGRAM, folder, "run", "model", "--temperature", "0", *options]
    with terminal(command, os.environ | {"XDG_STATE_HOME": str(folder / "state")}) as chat:

        def sends(keys):
            assert "Yes" in chat.types(keys, until=ANSWERED)
            return json.loads((folder / "sent").read_text())

        chat.sends = sends
        yield chat


def test_editing_pasting_commands_and_a_private_history(tmp_path):
    history = tmp_path / "state/tvmstack/history"
    with chatting(tmp_path, "--system", "S") as chat:
        assert chat.sends(f"hllo{LEFT * 3}e\r") == ["S", "hello"]
        assert chat.sends(f"{UP} é\x1b\rb\r") == ["S", "hello", "Yes", "hello é\nb"]
        assert "/clear" in chat.types("/help\r", until="Alt+Enter")
        chat.types("/quit\r", until="no command /quit")
        assert "/clear" not in chat.types("x" * 128 + "\r", until="maximum context").partition("Error")[2]
        chat.types("x" * 90 + "\r", until="/clear makes room")
        chat.types("/clear\r", until="cleared")
        chat.types("dropped\x03", until="\r\n")
        assert chat.sends("\x1b[200~one\r\r/exit\r\x1b[201~?\r") == ["S", "one\n\n/exit\n?"]
        history.unlink()
        chat.types("slow\r", until="thinking", reading=False)
        chat.types("\x03", until="Stopped.")
        assert chat.sends("/etc/a\r\rb\r")[2:] == ["Yes", "/etc/a\n\nb"]  # as a paste that is not marked
        assert chat.ends("/exit\r") == 0
    assert (history.stat().st_mode & 0o777, history.parent.stat().st_mode & 0o777) == (0o600, 0o700)

    history.chmod(0o644)
    with chatting(tmp_path) as chat:
        chat.types(UP, until="/exit", reading=False)
        assert chat.sends(f"{UP}\r") == ["/etc/a\n\nb"]
        chat.types("slow\r", until="thinking", reading=False)
        chat.process.terminate()
        assert chat.ends("") == 0
    assert history.stat().st_mode & 0o777 == 0o600


def test_a_chat_needs_no_history(tmp_path):
    with chatting(tmp_path, "--no-history") as chat:
        assert chat.sends("one\r") == ["one"] and chat.ends("\x04") == 0
    (tmp_path / "state").touch(exist_ok=False)
    with chatting(tmp_path) as chat:
        assert "Warning: What you type is not kept" in chat.screen
        assert chat.sends("two\r") == ["two"] and chat.ends("\x03") == 0


def test_piped_lines_are_turns_and_never_commands(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    done = in_process("run", LANGUAGE, "--max-tokens", "1", "--threads", "1", input=b"/exit\r\n\n/help\n")
    assert done.stderr.count("answer: 1 tokens") == 2 and not any(tmp_path.iterdir())
