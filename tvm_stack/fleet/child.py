"""A Python process that serves HTTP, and that cannot outlive this one."""

import http.client
import ipaddress
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from tvm_stack.children import end_with_parent

_PATIENCE = 2.0  # seconds for an answer; the supervisor does nothing else meanwhile
_ERROR = "Error: "


class Child:
    """Its log goes to ours, under `label`. Start it from the main thread: the kernel ties it to that."""

    def __init__(
        self, label: str, arguments: Sequence[str], environment: Mapping[str, str], stdin: str = ""
    ) -> None:
        self.label = label
        self._error: list[str] = []
        # The current folder is on its path only if this package came from there.
        isolated = [] if Path(__file__).resolve().parents[2] == Path.cwd() else ["-P"]
        self.process = subprocess.Popen(
            [sys.executable, *isolated, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            env=environment,
            preexec_fn=partial(end_with_parent, os.getpid()),
            start_new_session=True,  # or Ctrl-C would reach it twice, and cut its drain short
        )
        assert self.process.stdin
        with suppress(BrokenPipeError), self.process.stdin as pipe:
            pipe.write(stdin)
        self._relay = threading.Thread(target=self._pass_on_log, daemon=True)
        self._relay.start()

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def ending(self) -> str:
        """Why it has exited, as a sentence."""
        self._relay.join(_PATIENCE)
        status = self.process.returncode
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        return "\n".join(self._error).removeprefix(_ERROR) or f"It {how}."

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def _pass_on_log(self) -> None:
        assert self.process.stderr
        with self.process.stderr as log:
            for line in map(str.rstrip, log):
                if self._error or line.startswith(_ERROR):
                    self._error.append(line)
                elif not line.startswith("Serving "):  # scripts take that line for the public address
                    say(f"{self.label}: {line}")


def say(line: str) -> None:
    with suppress(OSError):  # a closed log must not stop the service
        sys.stderr.write(f"{line}\n")
        sys.stderr.flush()


def ask(place: socket.socket, path: str, key: str | None, method: str = "GET") -> tuple[int, Any]:
    """The status and any JSON from whatever listens at `place`'s address. The status is 0 for no answer."""
    host, port = place.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = "::1" if place.family == socket.AF_INET6 else "127.0.0.1"
    try:
        with closing(http.client.HTTPConnection(host, port, timeout=_PATIENCE)) as connection:
            connection.request(method, path, headers={"Authorization": f"Bearer {key}"} if key else {})
            response = connection.getresponse()
            data = response.read()
    except (OSError, http.client.HTTPException):
        return 0, None
    try:
        return response.status, json.loads(data)
    except ValueError:
        return response.status, None
