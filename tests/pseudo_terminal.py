"""A command at a terminal, with a test at the keyboard."""

import fcntl
import os
import pty
import select
import subprocess
import termios
from contextlib import contextmanager

from tests.engine.fakes import PATIENCE

READING = "\x1b[?2004h"  # the line editor asks for marked pastes each time that it starts to read


class Terminal:
    def __init__(self, process, descriptor):
        self.process, self._descriptor = process, descriptor
        self._shown = b""

    @property
    def screen(self):
        """All that was written since the last keys."""
        return self._shown.decode(errors="replace")

    def types(self, keys, until="", reading=True):
        """Waits for the text `until`, and after it for the next prompt."""
        self._shown = b""
        os.write(self._descriptor, keys.encode())
        while until not in self.screen or (
            reading and READING not in self.screen[self.screen.index(until) :]
        ):
            assert select.select([self._descriptor], [], [], PATIENCE)[0], self.screen
            try:
                self._shown += os.read(self._descriptor, 65536)
            except OSError:
                raise AssertionError(self.screen) from None
        return self.screen

    def ends(self, keys):
        self.types(keys, reading=False)
        return self.process.wait(PATIENCE)


@contextmanager
def terminal(command, environment):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    with subprocess.Popen(
        command,
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        env=environment | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),  # so that Ctrl-C sends its signal
    ) as process:
        os.close(theirs)
        try:
            (chat := Terminal(process, ours)).types("")
            yield chat
        finally:
            process.kill()
            os.close(ours)
