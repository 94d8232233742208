"""What the servers are asked, which of them are compared at it, and one timed turn."""

import asyncio
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import click
import msgspec

from benchmarks.comparison import texts
from benchmarks.comparison.servers import Server
from benchmarks.load_test import FIRST_ID, Chat, Endpoint, Load, Prompt, take_turn

# The sides. Of ours, SPECULATING has the default settings, GRAMMAR guesses only the tokens that a grammar
# forces, and the others guess nothing.
OURS, ONE_THREAD = "tvmstack", "tvmstack, one thread"
SPECULATING, GRAMMAR = "tvmstack, speculating", "tvmstack, with forced tokens"
PEER, PARALLEL_PEER = "llama.cpp", "llama.cpp --parallel 16"
IK, PLAIN_IK = "ik_llama.cpp", "ik_llama.cpp --flash-attn off"
RIVALS = (PEER, PARALLEL_PEER), (IK, PLAIN_IK)  # two settings of one peer, of which the faster counts

_TURN_SECONDS = 1800.0
_IDLE_SHARE, _IDLE_TICKS = 0.02, 0.02  # of one core, and seconds: CPU time is counted in hundredths
_LEAST_ANSWER = 16  # tokens of a chat's answer, below which its speed says little


@dataclass(frozen=True)
class Work:
    title: str
    input_tokens: int  # random ones; none in a chat
    output_tokens: int  # in a chat, the most
    timed: Literal["decode", "prefill", "both"] = "decode"
    pairs: tuple[tuple[str, str], ...] = ((OURS, PEER),)  # a side of ours, and what it is set beside
    clients: int = 1
    chats: Sequence[Chat] = ()  # one for each round
    same_prompt: bool = False  # later rounds find it in the prefix cache
    busy_core: bool = False
    long: bool = False  # it has servers of its own, and gets fewer rounds when time is short


_BOTH_PEERS = (OURS, PEER), (OURS, IK)
_SPECULATION = (SPECULATING, PEER), (SPECULATING, OURS)
WORKS = {
    "decode": Work("Decode", 16, 128, pairs=(*_BOTH_PEERS, (OURS, PLAIN_IK))),
    "prefill": Work("Prefill of 512", 512, 1, "prefill", _BOTH_PEERS),
    "schema": Work(
        "Decode under a JSON schema",
        0,
        128,
        pairs=((GRAMMAR, PEER), (OURS, PEER)),
        chats=[Chat(text, texts.PERSON) for text in texts.PEOPLE],
    ),
    "busy": Work(
        "Decode beside a busy core", 16, 48, pairs=((OURS, PEER), (OURS, ONE_THREAD)), busy_core=True
    ),
    "edit": Work("Editing a text", 0, 160, pairs=_SPECULATION, chats=list(map(Chat, texts.EDITS))),
    "free": Work("Free text", 0, 128, pairs=_SPECULATION, chats=list(map(Chat, texts.QUESTIONS))),
    "clients": Work("16 clients", 128, 48, "both", ((OURS, PEER), (OURS, PARALLEL_PEER)), 16, long=True),
    "long": Work("2,048 tokens in, 64 out", 2048, 64, "both", long=True),
    "deep": Work("Decode after 6,000 tokens", 6000, 48, same_prompt=True, long=True),
}
WARM_UP = Work("Warm-up", 40, 4, "both", clients=2)


class ShortAnswerError(Exception):
    """A chat's answer ended too soon to give a speed."""


class Timing(msgspec.Struct):
    tokens_per_second: float
    latencies: list[float]  # seconds, from each request to its last token
    first_tokens: list[float]
    seconds: float
    idle_seconds: float  # of CPU time, that the other servers took meanwhile
    text: str = ""  # a chat's answer
    bandwidth: float = 0.0  # bytes/s, as measured around a turn of our decode


class Prompts:
    """No two of random token ids start alike, so no prefix cache can serve even one token."""

    def __init__(self, vocabulary: int) -> None:
        self._random, self._ids = random.Random(0), range(FIRST_ID, vocabulary)
        self._firsts = self._random.sample(self._ids, len(self._ids))

    def fresh(self, work: Work, round_index: int = 0) -> list[Prompt]:
        if work.chats:
            return [work.chats[round_index % len(work.chats)]]
        return [
            [self._firsts.pop(), *self._random.choices(self._ids, k=work.input_tokens - 1)]
            for _ in range(work.clients)
        ]


def time_work(name: str, server: Server, work: Work, prompts: list[Prompt], idle: Iterable[Server]) -> Timing:
    idle = list(idle)
    load = Load(work.clients, work.clients, work.input_tokens, work.output_tokens, 1, _TURN_SECONDS, 0, 0)
    before = sum(other.cpu_seconds() for other in idle)
    turn = asyncio.run(take_turn(Endpoint(server.url, None, "model"), load, prompts))
    taken = sum(other.cpu_seconds() for other in idle) - before
    if turn.errors:
        raise click.ClickException(f"{name} failed at {work.title!r}: {next(iter(turn.errors))}")
    answers, first = turn.answers, turn.answers[0]
    if work.chats and first.tokens - first.first_tokens < _LEAST_ANSWER:
        raise ShortAnswerError(f"{name}'s answer at {work.title!r} is too short to time: {first.text!r}")
    for answer in [] if work.chats else answers:
        counts = answer.prompt_tokens, 0 if work.same_prompt else answer.cached_tokens, answer.tokens
        if counts != (needed := (work.input_tokens, 0, work.output_tokens)):
            raise click.ClickException(
                f"{name} did other work than {work.title!r}: its prompt, cached and new tokens "
                f"were {counts}, and must be {needed}."
            )
    if taken > _IDLE_SHARE * turn.seconds + _IDLE_TICKS * len(idle):
        busy = f"the idle servers took {taken:.2f} s of CPU time in the {turn.seconds:.2f} s that {name} ran"
        click.echo(f"Warning: {busy}, so this timing is unfair to it.", err=True)
    server.settle()
    if work.timed == "decode":
        speed = (first.tokens - first.first_tokens) / (first.last - first.first)
    elif work.timed == "prefill":
        speed = work.input_tokens / first.first
    else:
        speed = work.clients * (work.input_tokens + work.output_tokens) / turn.seconds
    lasts, firsts = [a.last for a in answers], [a.first for a in answers]
    return Timing(speed, lasts, firsts, turn.seconds, taken, first.text if work.chats else "")
