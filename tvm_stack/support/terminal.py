"""Standard output and error, kept free of the control characters that a name or a model's text may hold."""

import os
import re
import sys
import traceback
from typing import Any, TextIO

from tvm_stack.errors import TvmStackError

# The last range is how Python holds the bytes 0x80 to 0x9f of a file's name that is not UTF-8.
_CONTROL = re.compile(r"(?!\r\n)[\x00-\x08\x0b-\x1f\x7f-\x9f\udc80-\udc9f]")
_BAR_MOVE = re.compile(r"\r|(\x1b\[A)+\Z")  # with which a download's progress bar starts a write


def visible(text: str) -> str:
    """Writes out each control character but tabs and line ends, as in \\x1b."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]) & 0xFF:02x}", text)


class Escaping:
    """A text stream that writes `visible` text to another, `plain`."""

    def __init__(self, plain: TextIO) -> None:
        self.plain = plain

    def write(self, text: str) -> int:
        start = moved.end() if (moved := _BAR_MOVE.match(text)) else 0
        self.plain.write(text[:start] + visible(text[start:]))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        if name in ("buffer", "writelines", "rich_proxied_file"):  # click and rich would write past this one
            raise AttributeError(name)
        return getattr(self.plain, name)


class _Results(Escaping):
    """Standard output. A failure to write it, as on a full disk, is an error for the user."""

    def write(self, text: str) -> int:
        self.write_plain(visible(text))
        return len(text)

    def write_plain(self, text: str) -> None:
        try:
            if text:
                self.plain.write(text)
        except OSError as error:
            raise self._failure(error) from None

    def flush(self) -> None:
        try:
            self.plain.flush()
        except OSError as error:
            raise self._failure(error) from None

    def _failure(self, error: OSError) -> Exception:
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), self.plain.fileno())  # or Python would fail again as it exits
        if isinstance(error, BrokenPipeError):  # the reader has had enough, which click takes quietly
            return error
        return TvmStackError(
            f"Cannot write to standard output: {error.strerror}. What is there is cut short. "
            "Make room, or send it elsewhere."
        )


def guard_streams() -> None:
    """Escapes output from now on. Errors and logs are escaped in a file too, as they are read later."""
    if sys.stdout and not isinstance(sys.stdout, Escaping):
        sys.stdout = _Results(sys.stdout)
    if sys.stderr and not isinstance(sys.stderr, Escaping):
        sys.stderr = Escaping(sys.stderr)
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = traceback.print_exception  # Python's own adds colours, from 3.13 on


def write_result(text: str) -> None:
    """Prints text for another program to read, so it is escaped only on a terminal."""
    if isinstance(sys.stdout, _Results) and not sys.stdout.isatty():
        sys.stdout.write_plain(text)
    else:
        print(text, end="")
    print(end="", flush=True)
