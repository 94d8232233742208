"""benchmarks/llama_cpp.py, with scripted turns in place of the servers."""

import asyncio
import json
import os
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from xml.etree import ElementTree

import click
import httpx
import pytest
from click.testing import CliRunner

from benchmarks.comparison import rounds, servers, works
from benchmarks.comparison.results import Results, TensorSeries
from benchmarks.comparison.works import (
    GRAMMAR,
    IK,
    ONE_THREAD,
    OURS,
    PARALLEL_PEER,
    PEER,
    PLAIN_IK,
    SPECULATING,
    WORKS,
    Prompts,
    time_work,
)
from benchmarks.llama_cpp import continued, main, plan
from benchmarks.load_test import Answer, Chat, Turn, complete

# of any turn
SECONDS = {
    OURS: 1.0,
    PEER: 3.0,
    PARALLEL_PEER: 2.0,
    IK: 1.5,
    PLAIN_IK: 1.4,
    ONE_THREAD: 1.25,
    SPECULATING: 0.5,
    GRAMMAR: 0.75,
}
SETTING = {"Processor": "<chip>", "Threads": "2"}


@pytest.fixture
def turns(monkeypatch):
    """Each one's server and prompts, and whether a core was busy. A server's URL is its name."""
    taken, busy = [], []

    async def take_turn(endpoint, load, prompts):
        if load.input_tokens != works.WARM_UP.input_tokens:
            taken.append((endpoint.url, prompts, bool(busy)))
        seconds = SECONDS[endpoint.url]
        answer = Answer(seconds / 2, seconds, load.output_tokens, load.input_tokens, 0)
        return Turn(seconds, [answer] * len(prompts))

    @contextmanager
    def busy_core():
        busy.append(True)
        yield
        busy.pop()

    monkeypatch.setattr(works, "take_turn", take_turn)
    monkeypatch.setattr(servers.Server, "settle", lambda _: None)
    monkeypatch.setattr(rounds, "serving", lambda words: nullcontext(servers.Server(words[0], os.getpid())))
    monkeypatch.setattr(rounds, "busy_core", busy_core)
    return taken


def compared(chosen, deadline=float("inf"), results=None, count=4):
    series = (results or Results({})).series_of("model", "q4")
    series.decode_bytes = 10**7
    commands, bandwidth = {name: [name] for name in SECONDS}, SimpleNamespace(measure=lambda: 5.08e9)
    comparison = rounds.Comparison(series, commands, Prompts(1000), bandwidth, lambda: None)
    comparison.time_works(chosen, count, deadline)
    return series


def test_sides_alternate_on_the_same_fresh_prompts(turns):
    series = compared(["prefill", "clients"], deadline=0)
    assert [list(each) for each in series.rounds["prefill"]] == [[OURS, PEER, IK], [IK, PEER, OURS]] * 2
    assert [list(each) for each in series.rounds["clients"]] == [
        [OURS, PEER, PARALLEL_PEER],
        [PARALLEL_PEER, OURS],
        [OURS, PARALLEL_PEER],
    ]
    ours = [prompts for name, prompts, _ in turns if name == OURS]
    assert all(prompts in ours for _, prompts, _ in turns)
    firsts = [prompt[0] for prompts in ours for prompt in prompts]
    assert len(set(firsts)) == len(firsts)


def test_only_the_deep_prompt_repeats_and_only_one_work_has_a_busy_core(turns):
    compared(["edit", "busy", "deep"])
    ours = [str(prompts) for name, prompts, _ in turns if name == OURS]
    assert (len(set(ours[:8])), len(set(ours[8:])), len(ours)) == (8, 1, 12)
    assert [name for name, _, busy in turns if busy] == [OURS, PEER, PEER, OURS] * 2


def test_runs_merge_into_the_tables_and_the_chart(turns, tmp_path):
    file = tmp_path / "results.json"
    for chosen, count in (["decode", "prefill"], 2), (list(WORKS)[1:], 4):
        results = continued(file, SETTING)
        compared(chosen, results=results, count=count)
        results.tensors = [
            TensorSeries("net", "q8", {OURS: [2], "a": [5], "b": [3]}, {OURS: 1, "a": 2, "b": 4})
        ]
        results.save(file)
    with pytest.raises(click.ClickException, match="Threads: 2, and this run has 8"):
        continued(file, SETTING | {"Threads": "8"})
    done = CliRunner().invoke(main, [str(file), "--chart", str(tmp_path / "chart.svg")])
    plain, _, apart = done.stdout.partition("with our speculation")
    for row in (
        "| Decode | model | q4 | llama.cpp | 254.0 | 84.7 | 3.00 (3.00 to 3.00) | 2 |",
        "| Decode | model | q4 | ik_llama.cpp --flash-attn off | 254.0 | 181.4 | 1.40 (1.40 to 1.40) | 2 |",
        "| Prefill of 512 | model | q4 | ik_llama.cpp | 1024.0 | 682.7 | 1.50 (1.50 to 1.50) | 4 |",
        "| 16 clients | model | q4 | llama.cpp --parallel 16 | 2816.0 | 1408.0 | 2.00",  # the better setting
        "| Decode beside a busy core | model | q4 | tvmstack, one thread | 94.0 | 75.2 | 1.25",
        "| Decode under a JSON schema, with forced tokens | model | q4 | llama.cpp | 338.7 | 84.7 | 4.00",
    ):
        assert row in plain
    assert "Editing" not in plain and "| 16 clients | model | q4 | llama.cpp |" not in plain
    for row in (
        "| Editing a text | model | q4 | llama.cpp | 636.0 | 106.0 | 6.00",
        "| Free text | model | q4 | tvmstack | 508.0 | 254.0 | 2.00",
        "| net | q8 | b | 2.00 | 3.00 | 1.50 (1.50 to 1.50) | 1 | 4 |",
        "| model | q4 | llama.cpp | 938.7 | 3.00 | 1.50 | -67% | 1 |",
        "| model | q4 | 254.0 | 10 | 2.5 | 5.1 | 50% (50% to 50%) |",
    ):
        assert row in apart
    labels = [text.text for text in ElementTree.parse(tmp_path / "chart.svg").iterfind(".//{*}text")]
    assert [labels.count(each) for each in ("3.00", "2.00", "1.50", "6.00")] == [6, 1, 1, 0]
    assert "<chip>" in labels[1]


def test_each_option_replaces_its_part_of_the_table():
    small, large = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B"))
    assert list(plan((), None, None, None)) == [(small, "q4"), (small, "f16"), (small, "bf16"), (large, "q4")]
    assert plan((), ["q4"], ["deep"], None) == {(small, "q4"): ["deep"], (large, "q4"): ["deep"]}
    assert plan(["other"], None, None, None) == {("other", "q4"): ["decode", "prefill"]}
    assert plan((), None, ["tensors"], ["q4"]) == {}


def test_a_chat_is_timed_from_its_first_text_without_the_tokens_in_that():
    deltas = {"role": "assistant", "content": ""}, {"content": '{"a":'}, {"content": "1}"}
    chunks = [
        {"choices": [{"delta": delta}], "usage": {"completion_tokens": count}}
        for delta, count in zip(deltas, (0, 3, 5), strict=True)
    ]
    events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    transport = httpx.MockTransport(lambda _: httpx.Response(200, text=events))
    client = httpx.AsyncClient(base_url="http://server/v1", transport=transport)
    answer = asyncio.run(complete(client, "model", Chat("Hello"), 5))
    assert (answer.text, answer.first_tokens, answer.tokens) == ('{"a":1}', 3, 5)


@pytest.mark.parametrize("counts", [(1, 511, 0), (1, 512, 16), (2, 512, 0), (1, None, None)], ids=str)
def test_other_work_than_was_asked_for_does_not_count(counts, monkeypatch):
    async def take_turn(*_):
        return Turn(1.0, [Answer(1.0, 1.0, *counts)])

    monkeypatch.setattr(works, "take_turn", take_turn)
    with pytest.raises(click.ClickException, match="did other work"):
        time_work(PEER, servers.Server("", os.getpid()), WORKS["prefill"], [[]], [])
