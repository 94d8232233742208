"""Overloads a server of its own, and reports its memory and how long another client waits.

A language model then gets rounds of 1,000 requests, a fifth hanging up, after which all pages must be back.
"""

import asyncio
import json
import random
import re
import secrets
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import click
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.loads import HOST, WORDS, Load, apply, language_loads
from benchmarks.tensor_loads import small_request, tensor_loads
from tvm_stack.runtime.memory import format_bytes, parse_bytes
from tvm_stack.server.listen import allow_many_connections

MAX_PROMPT_WORDS = 24  # so that some prompts fill a page, and enter the prefix cache
SETTLE_SECONDS = 30
HELD = ("kv_pages_used", "sequences_running", "sequences_waiting", "requests_held")
SPARE_BYTES, PATIENCE_SECONDS = (
    400 * 10**6,
    1.0,
)  # the targets: memory beyond --memory, and a small request's wait


class Plan(NamedTuple):
    body: bytes
    hang_up_after: float | None  # seconds


class Figures(NamedTuple):
    peak: int  # resident bytes
    wait: float  # seconds
    small: Counter[str]  # statuses
    load: Counter[str]


class Client:
    """One connection for each request, on bare sockets: a library's pool would hold the burst back."""

    def __init__(self, port: int, key: str) -> None:
        self.port = port
        self.key = key

    async def get(self, path: str) -> Any:
        return json.loads((await self.exchange(f"GET {path}")).partition(b"\r\n\r\n")[2])

    async def exchange(self, line: str, body: bytes = b"", patience: float | None = None) -> bytes:
        # HTTP/1.0, so that the answer is unframed and ends with the connection.
        head = f"{line} HTTP/1.0\r\nAuthorization: Bearer {self.key}\r\nContent-Length: {len(body)}\r\n\r\n"
        reader, writer = await asyncio.open_connection(HOST, self.port)
        try:
            writer.write(head.encode() + body)
            return await asyncio.wait_for(reader.read(), patience)
        finally:
            writer.close()

    async def outcome(self, plan: Plan) -> str:
        try:
            answer = await self.exchange("POST /v1/completions", plan.body, plan.hang_up_after)
        except TimeoutError:
            return "hung up"
        except OSError as error:
            return repr(error)
        head, _, body = answer.partition(b"\r\n\r\n")
        if head.startswith(b"HTTP/1.1 429") and b"retry-after" in head:
            return "429"
        if head.startswith(b"HTTP/1.1 200") and re.search(rb'"finish_reason":"(stop|length)"', body):
            return "answered"
        return repr(answer[:200])

    async def metrics(self) -> dict[str, float]:
        text = (await self.exchange("GET /metrics")).partition(b"\r\n\r\n")[2].decode()
        families = text_string_to_metric_families(text)
        return {s.name.removeprefix("tvmstack_"): s.value for family in families for s in family.samples}

    async def settled_metrics(self) -> dict[str, float]:
        """Those of an empty server. The step in progress may outlast the last client."""
        deadline = time.monotonic() + SETTLE_SECONDS
        while True:
            found = await self.metrics()
            left = {name: found[name] for name in HELD if name in found}
            if not any(left.values()):
                return found
            if time.monotonic() > deadline:
                raise click.ClickException(f"{SETTLE_SECONDS} s after the last client, there remain {left}.")
            await asyncio.sleep(0.1)


def plan_round(chance: random.Random, count: int, max_tokens: int, window: float) -> list[Plan]:
    quitters = set(chance.sample(range(count), count // 5))
    plans = []
    for index in range(count):
        fields = {
            "prompt": " ".join(chance.choices(WORDS, k=chance.randint(2, MAX_PROMPT_WORDS))),
            "max_tokens": chance.randint(1, max_tokens),
            "seed": chance.getrandbits(32),
            "stream": chance.random() < 0.5,
        }
        plans.append(
            Plan(json.dumps(fields).encode(), chance.uniform(0, window) if index in quitters else None)
        )
    return plans


async def run_rounds(client: Client, rounds: list[list[Plan]], round_timeout: float) -> None:
    click.echo("round  answered   429  hung up  seconds  cached pages  resident memory")
    for number, plans in enumerate(rounds, 1):
        began = time.monotonic()
        try:
            async with asyncio.timeout(round_timeout):
                outcomes = Counter(await asyncio.gather(*map(client.outcome, plans)))
                seconds = time.monotonic() - began
                found = await client.settled_metrics()
        except TimeoutError:
            raise click.ClickException(f"Round {number} took over {round_timeout} seconds.") from None
        answered, refused, hung_up = (outcomes.pop(name, 0) for name in ("answered", "429", "hung up"))
        if outcomes or not answered:
            raise click.ClickException(f"Round {number} had {answered} answers, and also {dict(outcomes)}.")
        resident = found.get("process_resident_memory_bytes")  # reported on Linux
        click.echo(
            f"{number:5}  {answered:8}  {refused:4}  {hung_up:7}  {seconds:7.1f}  "
            f"{found['kv_pages_cached']:12.0f}  {format_bytes(int(resident)) if resident else 'unknown':>15}"
        )
    click.echo("Every client that stayed got an answer or a 429, and all pages came back.")


def apply_loads(loads: list[Load], port: int, key: str, seconds: float) -> Counter[str]:
    return asyncio.run(apply(loads, port, key, seconds))


async def measure(client: Client, pid: int, loads: list[Load], small: Load, seconds: float) -> Figures:
    """The loads come from another process, so that their work is not counted as the small request's wait."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    slowest, statuses = 0.0, Counter[str]()
    with ProcessPoolExecutor(1) as pool:
        applied = pool.submit(apply_loads, loads, client.port, client.key, seconds)
        while not applied.done():
            began = time.monotonic()
            answer = await client.exchange(f"POST {small.path}", small.body)
            slowest = max(slowest, time.monotonic() - began)
            statuses[answer[9:12].decode()] += 1
            await asyncio.sleep(0.1)
    await client.settled_metrics()
    return Figures(peak_bytes(pid), slowest, statuses, applied.result())


def peak_bytes(pid: int) -> int:
    """Of a process and its children, such as the one that tries grammars, as if all had peaked together."""
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    children = [
        int(c) for file in Path(f"/proc/{pid}/task").glob("*/children") for c in file.read_text().split()
    ]
    return (1024 * int(peak[1]) if peak else 0) + sum(map(peak_bytes, children))


async def fill_pages(client: Client, context: int) -> None:
    """A page takes memory only once it has been written."""
    chance, cached = random.Random(0), -1.0
    while cached < (cached := (await client.settled_metrics())["kv_pages_cached"]):
        fields = {
            "prompt": [chance.choices(range(10, 100), k=context // 8) for _ in range(8)],
            "max_tokens": 1,
        }
        await client.exchange("POST /v1/completions", json.dumps(fields).encode())


async def run_loads(
    client: Client, pid: int, most_bytes: int, seconds: float, only: str, tensors: str | None
) -> list[str]:
    """Gives the loads that missed a target. `tensors` is a tensor model's path."""
    context = (await client.get("/v1/models"))["data"][0].get("max_model_len")
    small = Load("", "/v1/completions", b'{"prompt": "Hello", "max_tokens": 1}')
    if metadata := tensors and await client.get(tensors):
        small = small_request(metadata, context)
    else:
        await fill_pages(client, context)
    missed = []
    click.echo(f"{'load':32}  peak memory  longest wait  {'small requests':22}  the load's")
    for scale in (1, 10):
        loads = tensor_loads(metadata, context, scale) if metadata else language_loads(context, scale)
        # Together, each has its share of the connections.
        mixed = [load._replace(clients=min(load.clients, 100)) for load in loads]
        for name, group, factor in [*((load.name, [load], 1) for load in loads), ("All together", mixed, 5)]:
            if re.search(only, name := f"{name}, x{scale}"):
                found = await measure(client, pid, group, small, factor * seconds)
                counts = [", ".join(f"{n} x {k}" for k, n in sorted(c.items())) for c in found[2:]]
                figures = f"{format_bytes(found.peak):>11}  {found.wait:10.2f} s"
                click.echo(f"{name:32}  {figures}  {counts[0]:22}  {counts[1]}")
                failed = set(found.small) - {"200"} or "500" in found.load
                if found.peak > most_bytes or found.wait > PATIENCE_SECONDS or failed:
                    missed.append(name)
    return missed


async def report_idle(client: Client, seconds: float) -> None:
    await asyncio.sleep(1)  # the kernels' threads spin for a moment after the last step
    before = await client.metrics()
    await asyncio.sleep(seconds)
    after = await client.metrics()
    if (name := "process_cpu_seconds_total") in after:
        click.echo(f"Idle for {seconds:g} s: {(after[name] - before[name]) / seconds:.2%} of a core.")


@click.command(context_settings={"ignore_unknown_options": True, "show_default": True})
@click.argument("artifact")
@click.argument("serve_options", nargs=-1, type=click.UNPROCESSED)
@click.option("--memory", default="600MB", help="The server's.")
@click.option("--seconds", type=click.FloatRange(0.1), default=4.0, help="Of each load.")
@click.option("--only", default="", metavar="PATTERN", help="Runs the loads whose names match.")
@click.option("--rounds", type=click.IntRange(0, 100), default=3)
@click.option("--requests", type=click.IntRange(1, 4000), default=1000, help="In each round.")
@click.option("--max-tokens", type=click.IntRange(1), default=4, help="The most in an answer.")
@click.option("--window", type=click.FloatRange(0), default=3.0, help="Seconds within which clients hang up.")
@click.option("--round-timeout", type=click.FloatRange(1), default=120.0, help="Seconds.")
@click.option(
    "--idle", type=click.FloatRange(1), default=10.0, help="Seconds of idling to measure at the end."
)
@click.option("--seed", default=0)
def main(
    artifact: str,
    serve_options: tuple[str, ...],
    memory: str,
    seconds: float,
    only: str,
    rounds: int,
    requests: int,
    max_tokens: int,
    window: float,
    round_timeout: float,
    idle: float,
    seed: int,
) -> None:
    """Overload `tvmstack serve ARTIFACT SERVE_OPTIONS`, and check that it recovers."""
    allow_many_connections()
    chance, key = random.Random(seed), secrets.token_hex()
    plans = [plan_round(chance, requests, max_tokens, window) for _ in range(rounds)]
    command = [sys.executable, "-m", "tvm_stack", "serve", artifact, "--memory", memory, *serve_options]
    command += ["--host", HOST, "--port", "0", "--api-key", key, "--drain-timeout", "1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr is not None
        try:
            for line in server.stderr:
                click.echo(line, nl=False)
                if found := re.search(r" at http://\S+:(\d+)(?:/v1$|(/v2/\S+))", line):
                    break
            else:
                raise click.ClickException("The server did not start.")
            client = Client(int(found[1]), key)
            most_bytes = parse_bytes(memory) + SPARE_BYTES
            missed = asyncio.run(run_loads(client, server.pid, most_bytes, seconds, only, found[2]))
            if plans and not found[2]:
                asyncio.run(run_rounds(client, plans, round_timeout))
            asyncio.run(report_idle(client, idle))
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(SETTLE_SECONDS)
            server.kill()
            click.echo(log := server.stderr.read(), nl=False)
    if server.returncode or log:
        raise click.ClickException(
            f"The server should stop silently with status 0; it gave {server.returncode}."
        )
    if missed:
        raise click.ClickException(
            f"Over {format_bytes(most_bytes)} or {PATIENCE_SECONDS:g} s, or failed: {'; '.join(missed)}."
        )


if __name__ == "__main__":
    main()
