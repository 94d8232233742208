"""Reading a chat's messages at a terminal, with editing and a private history."""

import os
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from tvm_stack.support.folders import state_folder


def typed_messages(commands: Collection[str], keep_history: bool) -> Iterator[str]:
    """Ends at Ctrl-D, or at Ctrl-C on an empty line. Tab completes `commands`."""
    screen = sys.stderr if sys.stderr.isatty() else sys.stdout
    session = PromptSession[str](
        "> ",
        multiline=True,
        prompt_continuation=". ",
        history=_kept_history() if keep_history else InMemoryHistory(),
        completer=WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        enable_suspend=True,
        key_bindings=_keys(commands),
        output=create_output(getattr(screen, "plain", screen)),  # it escapes what is typed by itself
    )
    while True:
        try:
            yield session.prompt()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                return


def _keys(commands: Collection[str]) -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        # A terminal marks a paste only while we read, so one during an answer arrives as a burst of keys.
        pasted = any(press.key != Keys.CPRResponse for press in event.app.key_processor.input_queue)
        if pasted and event.current_buffer.text not in commands:
            new_line(event)
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


def _kept_history() -> History:
    try:
        return _PrivateHistory(state_folder() / "history")
    except RuntimeError:
        _warn("there is no home folder")
        return InMemoryHistory()


def _warn(reason: str) -> None:
    warnings.warn(
        f"What you type is not kept for later chats: {reason}. "
        "Set XDG_STATE_HOME to a folder that can be written, or give --no-history.",
        stacklevel=2,
    )


class _PrivateHistory(FileHistory):
    """Only its owner can read the file. A chat goes on without it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path, self._usable = path, True
        self._prepare()

    def load_history_strings(self) -> Iterable[str]:
        return super().load_history_strings() if self._usable else ()

    def store_string(self, string: str) -> None:
        self._prepare()  # again, since the library would make a deleted file anew for all to read
        try:
            if self._usable:
                super().store_string(string.encode(errors="replace").decode())
        except OSError as error:
            self._give_up(error)

    def _prepare(self) -> None:
        try:
            if self._usable:
                self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
                descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                with os.fdopen(descriptor, "rb"):
                    os.fchmod(descriptor, 0o600)
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        self._usable = False
        _warn(f"{self._path} cannot be written ({error.strerror})")
