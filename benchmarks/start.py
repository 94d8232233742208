"""From process start to the first token, and the most resident memory in a short chat.

python -m benchmarks.start ARTIFACT [--bundle DIR] [--rounds 9]
"""

import argparse
import http.client
import json
import re
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

TURNS = ["What is the capital of France?", "And of Italy?", "Which of the two is larger, and why?"]
TOKENS = 64  # of each answer, at most


class Sample(NamedTuple):
    seconds: float
    peak_bytes: int


@contextmanager
def started(command: list[str]) -> Iterator["subprocess.Popen[bytes]"]:
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0) as process:
        try:
            yield process
        finally:
            process.kill()


def peak_bytes(pid: int) -> int:
    match = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    assert match, "the process has ended"
    return int(match[1]) * 1024


def run(command: list[str]) -> Sample:
    start = time.perf_counter()
    with started([*command, "--temperature", "0", "--max-tokens", str(TOKENS)]) as process:
        assert process.stdin and process.stdout and process.stderr
        process.stdin.write("".join(f"{turn}\n" for turn in TURNS).encode())
        if not process.stdout.read(1):
            sys.exit(process.stderr.read().decode())
        seconds = time.perf_counter() - start
        reports = (line for line in process.stderr if line.startswith(b"prompt: "))
        for _ in TURNS:
            next(reports)
        return Sample(seconds, peak_bytes(process.pid))


def serve(command: list[str]) -> Sample:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    start, firsts, messages = time.perf_counter(), [], []
    with started([*command, "--port", str(port)]) as process:
        for turn in TURNS:
            messages.append({"role": "user", "content": turn})
            pieces = _answer(_connect(process, port), messages)
            first = next(pieces)
            firsts.append(time.perf_counter() - start)
            messages.append({"role": "assistant", "content": first + "".join(pieces)})
        return Sample(firsts[0], peak_bytes(process.pid))


def _connect(process: "subprocess.Popen[bytes]", port: int) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    while process.poll() is None:
        try:
            connection.connect()
        except ConnectionRefusedError:
            time.sleep(0.01)
        else:
            return connection
    sys.exit(process.communicate()[1].decode())


def _answer(connection: http.client.HTTPConnection, messages: list[dict[str, str]]) -> Iterator[str]:
    body = {"model": "any", "messages": messages, "stream": True, "temperature": 0, "max_tokens": TOKENS}
    connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
    for line in connection.getresponse():
        if line.startswith(b"data: {") and (
            text := json.loads(line[6:])["choices"][0]["delta"].get("content")
        ):
            yield text


def folder_bytes(folder: Path, pattern: str = "*") -> int:
    return sum(path.stat().st_size for path in folder.rglob(pattern) if path.is_file())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--bundle", type=Path, help="a bundle of that artifact")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()

    installed = str(Path(sys.executable).with_name("tvmstack"))
    works: dict[str, tuple[Callable[[list[str]], Sample], list[str]]] = {}
    for work in (run, serve):
        works[f"install, {work.__name__}"] = work, [installed, work.__name__, str(options.artifact)]
        if options.bundle:
            works[f"bundle, {work.__name__}"] = work, [str(options.bundle / "tvmstack"), work.__name__]
    samples: dict[str, list[Sample]] = {name: [] for name in works}
    for _ in range(1 + options.rounds):  # the first warms the disk cache
        for name, (measure, command) in works.items():
            samples[name].append(measure(command))

    weights = folder_bytes(options.artifact, "weights-*.safetensors")
    print(f"Weights: {weights / 1e6:.0f} MB")
    if options.bundle:
        print(f"Bundle, beside the weights: {(folder_bytes(options.bundle) - weights) / 1e6:.0f} MB")
    print("\n| | To the first token, s | Slowest | Most memory beside the weights, MB |\n|---|---|---|---|")
    for name, (_, *kept) in samples.items():
        times, peak = [sample.seconds for sample in kept], max(sample.peak_bytes for sample in kept)
        print(
            f"| {name} | {statistics.median(times):.2f} | {max(times):.2f} | {(peak - weights) / 1e6:.0f} |"
        )


if __name__ == "__main__":
    main()
