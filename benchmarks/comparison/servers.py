"""Starting either server on loopback, and watching what it takes of the machine."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import click
import httpx

from tvm_stack.measure.clock import settle

TVMSTACK = (sys.executable, "-m", "tvm_stack")
_START_SECONDS = 600
_SETTINGS = ("LLAMA_ARG_", "LLAMA_API_KEY", "TVMSTACK_API_KEY")  # variables that would change a default


@dataclass(frozen=True)
class Server:
    url: str
    pid: int

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def peak_bytes(self) -> int:
        """VmHWM, which counts mapped files too."""
        return int(Path(f"/proc/{self.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024

    def settle(self) -> None:
        settle(self.cpu_seconds)


def output_of(*command: object) -> str:
    """Both of its streams."""
    done = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    if done.returncode:
        raise click.ClickException(f"{' '.join(map(str, command))} failed:\n{done.stdout}")
    return done.stdout


@contextmanager
def serving(command: Sequence[object]) -> Iterator[Server]:
    """Both programs take --host and --port, and answer /health once their model is loaded."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)}
    with (
        tempfile.TemporaryFile("a+", errors="replace") as log,
        subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            if not _becomes_healthy(process, f"http://127.0.0.1:{port}/health"):
                log.seek(0)
                raise click.ClickException(f"{' '.join(words)} did not start:\n{log.read()[-2000:]}")
            yield Server(f"http://127.0.0.1:{port}/v1", process.pid)
        finally:
            process.kill()


@contextmanager
def busy_core() -> Iterator[None]:
    """Another process, which computes on whichever core Linux gives it, for as long as this one lives."""
    loop = f"import os; print(flush=True)\nwhile os.getppid() == {os.getpid()}: sum(range(10**6))"
    with subprocess.Popen([sys.executable, "-c", loop], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            process.stdout.readline()
            yield
        finally:
            process.kill()


def _becomes_healthy(process: "subprocess.Popen[bytes]", url: str) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    with httpx.Client(trust_env=False) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if client.get(url).is_success:
                    return True
            time.sleep(0.1)
    return False
