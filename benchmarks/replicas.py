"""Two CPU replicas behind the router against one plain server: throughput, and prefix hits in chats."""

import asyncio
import json
import random
import statistics
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any

import click
import httpx

from benchmarks.comparison.servers import TVMSTACK, serving
from benchmarks.load_test import Endpoint, Load, compare, summary

_WORDS = "river stone market winter engine garden letter signal harbour copper meadow lantern".split()
_OPENINGS = ("What is", "Tell me about", "How does", "Why is")


@dataclass(frozen=True)
class Chats:
    """Conversations that share a system prompt. They take each turn in a new order, a few at a time, so
    that load alone would not keep one on its replica."""

    conversations: int = 24
    turns: int = 5
    concurrency: int = 8
    words: int = 24  # in the system prompt, and in each question
    answer_tokens: int = 16
    seed: int = 0


async def hit_rate(endpoint: Endpoint, chats: Chats, fields: Mapping[str, Any] | None = None) -> float:
    """The share of all prompt tokens that were found in a prefix cache. `fields` go into each request."""
    rng = random.Random(chats.seed)

    def text() -> str:
        return " ".join([rng.choice(_OPENINGS), *rng.choices(_WORDS, k=chats.words)])

    system = {"role": "system", "content": text()}
    histories = [[system] for _ in range(chats.conversations)]
    usages: list[dict[str, Any]] = []
    settings = {"max_tokens": chats.answer_tokens, "temperature": 0, "ignore_eos": True, **(fields or {})}

    async def work(client: httpx.AsyncClient, waiting: list[list[dict[str, str]]]) -> None:
        async with client:
            while waiting:
                messages = waiting.pop()
                response = await client.post("chat/completions", json={"messages": messages, **settings})
                reply = response.raise_for_status().json()
                messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
                usages.append(reply["usage"])

    for _ in range(chats.turns):
        for messages in histories:
            messages.append({"role": "user", "content": text()})
        waiting = rng.sample(histories, len(histories))
        await asyncio.gather(*(work(client, waiting) for client in endpoint.clients(chats.concurrency)))
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return cached / sum(usage["prompt_tokens"] for usage in usages)


def throughput(one: Endpoint, two: Endpoint, load: Load) -> dict[str, Any]:
    asyncio.run(compare([one, two], load))
    reports = [summary(endpoint, load) for endpoint in (one, two)]
    if any(report["failed"] or report["wrong_length"] for report in reports):
        raise click.ClickException(f"The two did not do the same work: {[r['errors'] for r in reports]}")
    rounds = [report["rounds_tokens_per_s"] for report in reports]
    ratios = [second / first for first, second in zip(*rounds, strict=True)]
    medians = dict(zip(("one", "two", "ratio"), map(statistics.median, (*rounds, ratios)), strict=True))
    return {**medians, "round_ratios": ratios, "load": asdict(load)}


def prefix_hits(one: Endpoint, two: Endpoint, chats: Chats) -> dict[str, Any]:
    first, second = (asyncio.run(hit_rate(endpoint, chats)) for endpoint in (one, two))
    return {"one": first, "two": second, "ratio": second / first, "chats": asdict(chats)}


@click.command(context_settings={"show_default": True})
@click.argument("artifact", type=click.Path(exists=True, file_okay=False))
@click.option("--only", type=click.Choice(["throughput", "prefix_hits"]))
@click.option("--threads", type=click.IntRange(min=1), default=1, help="For each replica, and the server.")
@click.option("--concurrency", type=click.IntRange(1, 256), default=32, help="Clients, the same for both.")
@click.option("--requests", type=click.IntRange(1, 10_000), default=64, help="For each in a round.")
@click.option("--input-tokens", type=click.IntRange(min=1), default=64)
@click.option("--output-tokens", type=click.IntRange(min=1), default=32)
@click.option("--rounds", type=click.IntRange(1, 100), default=5)
@click.option("--json", "as_json", is_flag=True)
def main(artifact: str, only: str | None, threads: int, as_json: bool, **sizes: int) -> None:
    """ARTIFACT is a language model's, with a chat template and a CPU library."""
    reports = {}
    with ExitStack() as stack:
        command = [*TVMSTACK, "serve", artifact, "--threads", threads, "--draft=none"]
        servers = [stack.enter_context(serving([*command, *["--device", "cpu"] * count])) for count in (1, 2)]
        one, two = (Endpoint(server.url, None, None) for server in servers)
        if only != "prefix_hits":
            load = Load(seconds=600, vocabulary=10_000, seed=0, **sizes)
            reports["throughput"] = throughput(one, two, load)
        if only != "throughput":
            reports["prefix_hits"] = prefix_hits(one, two, Chats())
    if as_json:
        click.echo(json.dumps(reports, indent=2))
        return
    for name, report in reports.items():
        form = "{:.1f} tokens/s" if name == "throughput" else "{:.1%}"
        figures = f"one {form.format(report['one'])}, two {form.format(report['two'])}"
        click.echo(f"{name}: {figures}, ratio {report['ratio']:.3f}")


if __name__ == "__main__":
    main()
