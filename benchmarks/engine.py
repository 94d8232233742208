"""What the prefix cache, speculation and the int8 KV cache give on SmolLM2, and what scheduling costs."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import numpy as np

import tvm_stack
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.artifact.text import TextInfo
from tvm_stack.building.verify import default_text
from tvm_stack.engine.input_processor import InputProcessor
from tvm_stack.engine.scheduling.pacing import Budget
from tvm_stack.engine.scheduling.scheduler import Limits, Scheduler
from tvm_stack.runtime.batch import PageGroup
from tvm_stack.runtime.memory import byte_size

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
PASSAGE = (
    "The night train left the coast at nine and climbed slowly into the hills. Most of the passengers were "
    "asleep before the first tunnel, but the guard walked the corridors twice, checking the windows and "
    "turning down the lamps. At the junction a farmer got on with two crates of apples, which he would not "
    "let out of his sight. He told the guard that the harvest had been the best in twenty years, and that "
    "he meant to sell every apple in the city before noon. By dawn the snow had begun, and the train waited "
    "an hour outside the station while men with shovels cleared the points."
)
EDITS = [
    f"Repeat this text exactly, but replace {old} with {new}.\n\n{PASSAGE}"
    for old, new in (("apples", "pears"), ("guard", "conductor"), ("farmer", "grocer"))
]
FREE = [
    "Write a short story about a lighthouse keeper.",
    "Why do the seasons change?",
    "Describe a busy market.",
]
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
RECORDS = {
    "Describe a film in JSON.": {"title": STRING, "director": STRING, "release_year": INTEGER},
    "Give a football match as JSON.": {"home_team": STRING, "away_team": STRING, "total_goals": INTEGER},
    "Invent a job offer, in JSON.": {"job_title": STRING, "company_name": STRING, "salary": INTEGER},
}


def record_form(fields: dict[str, Any]) -> dict[str, Any]:
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return {"json": schema}


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def prefix_cache(artifact: Path, rounds: int) -> None:
    random, ratios = np.random.default_rng(0), []
    with tvm_stack.load(artifact) as model:
        text = model.tokenize(default_text())
        for _ in range(rounds):
            prefix = [int(random.integers(100, 40_000)), *text[:1499]]  # a first token of its own
            questions = [prefix + random.integers(100, 40_000, 12).tolist() for _ in range(2)]
            cold, warm = (model.complete(question, max_tokens=1) for question in questions)
            ratios.append(cold.prefill_seconds / warm.prefill_seconds)
    click.echo(
        f"First token after a cached 1,500-token prefix and 12 new tokens: {spread(ratios)} times sooner"
    )


def speculation(artifact: Path, draft: str | Path, rounds: int) -> None:
    """One loaded model does both sides, since two copies of the weights do not stream equally fast."""
    with tvm_stack.load(artifact, draft=draft) as model:
        engine, speculator = model._engine, model._engine._speculator
        for work, prompts in (("editing", EDITS), ("free text", FREE), ("JSON", list(RECORDS))):
            ratios = []
            for turn, prompt in enumerate(prompts * rounds):
                answers = {}
                for drafting in (turn % 2 == 0, turn % 2 == 1):
                    engine._speculator = speculator if drafting else None
                    answers[drafting] = model.complete(
                        [{"role": "user", "content": prompt}],
                        max_tokens=128,
                        temperature=0,
                        structured_outputs=record_form(RECORDS[prompt]) if prompt in RECORDS else None,
                        cache_salt=str(turn),  # or a grammar's guesses would know the answer
                    )
                if answers[False].token_ids != answers[True].token_ids:
                    raise click.ClickException("Speculation changed an answer.")
                ratios.append(answers[False].decode_seconds / answers[True].decode_seconds)
            name = f"Draft {Path(draft).name} for {artifact.name}"
            click.echo(f"{name}, {work}: {spread(ratios)} times the speed")


def int8_cache(wide: Path, narrow: Path) -> None:
    def measure(artifact: Path) -> tuple[float, float]:
        with tvm_stack.load(artifact) as model:
            ids = model.tokenize(default_text())[:4000]
            scores = model.complete(ids, max_tokens=0, prompt_logprobs=0).prompt_logprobs or []
        manifest = read_manifest(artifact)
        loss = -statistics.fmean(score.logprob for score in scores if score)
        return float(np.exp(loss)), sum(map(byte_size, manifest.libraries[0].pools))

    perplexity, size = np.divide(measure(narrow), measure(wide)) - 1
    click.echo(f"{narrow.name} against an f16 cache: memory {size:+.1%}, perplexity {perplexity:+.2%}")


def scheduling(sequences: int = 256, context: int = 1000) -> None:
    """Only `schedule`: no model runs, and no token is sampled."""
    random = np.random.default_rng(0)
    seconds: list[float] = []
    processor = InputProcessor(TextInfo(), Path(), 50_000, 8192)
    scheduler = Scheduler([PageGroup(0, 10**6, 10**6)], Limits(16, 8192, sequences, 4096))
    for _ in range(sequences):
        scheduler.add(processor.completion(random.integers(50_000, size=context).tolist(), {}))
    while len(seconds) < 500:
        start = time.perf_counter()
        step = scheduler.schedule(Budget(1024, scheduler.limits.step_tokens))
        assert step
        if step.decode_only and len(step.requests) == sequences:
            seconds.append(time.perf_counter() - start)
        for request in step.readers:
            request.tokens.append(7)
            request.next_row += 1
    median, slow = np.percentile(seconds, [50, 99]) * 1000
    click.echo(f"Scheduling {sequences} sequences: {median:.2f} ms a step, {slow:.2f} at the 99th percentile")


@click.command(help=__doc__)
@click.option(
    "--artifacts", type=click.Path(path_type=Path), help="Keep the builds in this folder, and reuse them."
)
@click.option("--rounds", type=click.IntRange(min=1), default=5, show_default=True)
def main(artifacts: Path | None, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:

        def built(name: str, model: str, quant: str, kv: str | None = None) -> Path:
            path = (artifacts or Path(scratch)) / name
            return (
                path
                if path.exists()
                else tvm_stack.build(model, "cpu", quant, kv=kv, output=path, progress=True)
            )

        small, large = built("135M-q8", SMALL, "q8"), built("360M-q8", LARGE, "q8")
        draft = built("135M-q4", SMALL, "q4")
        int8_cache(small, built("135M-q8-kvq8", SMALL, "q8", "q8"))
        int8_cache(large, built("360M-q8-kvq8", LARGE, "q8", "q8"))
        scheduling()
        prefix_cache(large, rounds)
        speculation(built("360M-q4", LARGE, "q4"), "ngram", rounds)
        speculation(large, draft, rounds)


if __name__ == "__main__":
    main()
