"""A process that serves HTTP, and that cannot outlive this one."""

import http.client
import ipaddress
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import filterfalse
from typing import Any

from tvm_stack.support.children import Child, end_with_parent

_PATIENCE = 2.0  # seconds for an answer; the supervisor does nothing else meanwhile
_ERROR = "Error: "
_CHATTER = ("[NOTICE]", "[WARNING]", "Proxy ")  # HAProxy's, about what the supervisor reports too


class Service(Child):
    """A server whose log goes to ours. Start it from the main thread: the kernel ties it to that."""

    def __init__(
        self,
        label: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        stdin: str = "",
        descriptors: Sequence[int] = (),
        takes: Callable[[str], bool] = lambda _: False,
    ) -> None:
        """`takes` sees each line of its standard error first, and says whether it has dealt with it."""
        self.label, self._takes = label, takes
        self.announcement = ""  # a replica's line that says what it serves, and where
        self._error: list[str] = []
        super().__init__(
            command,
            pass_fds=descriptors,
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            env=environment,
            preexec_fn=partial(end_with_parent, os.getpid()),
        )
        assert self.stdin
        with suppress(BrokenPipeError), self.stdin as pipe:
            pipe.write(stdin)
        self._relay = threading.Thread(target=self._pass_on_log, daemon=True)
        self._relay.start()

    def last_words(self) -> str:
        """Why it has exited, as a sentence."""
        self._relay.join(_PATIENCE)
        return "\n".join(self._error).removeprefix(_ERROR) or f"It {self.ending}."

    def _pass_on_log(self) -> None:
        assert self.stderr
        with self.stderr as log:
            for line in filterfalse(self._takes, map(str.rstrip, log)):
                if self._error or line.startswith(_ERROR):
                    self._error.append(line)
                elif line.startswith("Serving "):  # scripts would take it for the public address
                    self.announcement = line
                elif not line.startswith(_CHATTER):
                    say(f"{self.label}: {line}")


def say(line: str) -> None:
    with suppress(OSError):  # a closed log must not stop the service
        sys.stderr.write(f"{line}\n")
        sys.stderr.flush()


def ask(address: tuple[str, int], path: str, key: str | None) -> tuple[int, Any]:
    """The status and any JSON from whatever listens at an address. The status is 0 for no answer."""
    host, port = address
    if (parsed := ipaddress.ip_address(host)).is_unspecified:
        host = "::1" if parsed.version == 6 else "127.0.0.1"
    try:
        with closing(http.client.HTTPConnection(host, port, timeout=_PATIENCE)) as connection:
            connection.request("GET", path, headers={"Authorization": f"Bearer {key}"} if key else {})
            response = connection.getresponse()
            data = response.read()
    except (OSError, http.client.HTTPException):
        return 0, None
    try:
        return response.status, json.loads(data)
    except ValueError:
        return response.status, None
