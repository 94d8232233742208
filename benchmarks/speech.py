"""Transcription on the CPU: speed and word errors beside faster-whisper's int8, at like settings.

python -m benchmarks.speech CLIPS [--model openai/whisper-base] [--quant q8] [--threads N] [--rounds N]

CLIPS is a folder of English sound files, each with its words in a .txt of the same name. It needs
`pip install faster-whisper`. Whatever it builds stays in --folder.
"""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

import tvm_stack
from tvm_stack.checkpoints.hub import locate
from tvm_stack.engine.media.sound_files import Samples, decode
from tvm_stack.engine.speech.options import MAX_SECONDS
from tvm_stack.machine import best_cpu_profile
from tvm_stack.support.host import usable_cores

RATE = 16000
OURS, PEER = "tvmstack", "faster-whisper"
_WINDOW = 30 * RATE
_PAUSE = 0.05  # seconds, for the other side's threads to stop spinning

Side = Callable[[Samples], str]


class Clip(NamedTuple):
    samples: Samples
    words: str


def read_clips(folder: Path) -> list[Clip]:
    """Both sides get samples, so neither's decoding of files is timed."""
    return [
        Clip(np.concatenate(list(decode(path.read_bytes(), RATE, MAX_SECONDS, path.name))), text.read_text())
        for path in sorted(folder.iterdir())
        if path.suffix != ".txt" and (text := path.with_suffix(".txt")).exists()
    ]


def word_errors(heard: Sequence[str], said: Sequence[str]) -> int:
    """The fewest words to put in, leave out or replace."""
    costs = list(range(len(said) + 1))
    for word in heard:
        before, costs = costs, [costs[0] + 1]
        for index, other in enumerate(said):
            costs.append(min(before[index] + (word != other), before[index + 1] + 1, costs[-1] + 1))
    return costs[-1]


def faster_whisper(source: Path, converted: Path, threads: int) -> Side:
    from ctranslate2.converters import TransformersConverter  # type: ignore[import-not-found]
    from faster_whisper import WhisperModel  # type: ignore[import-not-found]

    if not converted.is_dir():
        files = ["tokenizer.json", "preprocessor_config.json"]
        TransformersConverter(str(source), copy_files=files).convert(str(converted), quantization="int8")
    model = WhisperModel(str(converted), "cpu", compute_type="int8", cpu_threads=threads)

    def transcribe(samples: Samples) -> str:
        greedy = {"beam_size": 1, "temperature": 0, "condition_on_previous_text": False}
        segments, _ = model.transcribe(samples, "en", without_timestamps=len(samples) <= _WINDOW, **greedy)
        return "".join(segment.text for segment in segments)

    return transcribe


def joined(clips: Sequence[Clip], first: int) -> Clip:
    """From that one round to the one before it. Where the windows fall decides a few words."""
    order = [*clips[first:], *clips[:first]]
    return Clip(np.concatenate([clip.samples for clip in order]), " ".join(clip.words for clip in order))


def race(
    sides: Mapping[str, Side], rounds: Sequence[Sequence[Clip]], normalized: Callable[[str], str]
) -> None:
    """The sides take turns at every clip. Prints their speeds, and their errors in each round."""
    seconds, errors = ({side: np.zeros(len(rounds), kind) for side in sides} for kind in (float, int))
    for turn, clips in enumerate(rounds):
        for index, clip in enumerate(clips):
            samples = clip.samples * np.float32(1 - turn / 1000)  # so that no cache has it
            for side in list(sides)[:: -1 if (turn + index) % 2 else 1]:
                time.sleep(_PAUSE)
                began = time.perf_counter()
                text = sides[side](samples)
                seconds[side][turn] += time.perf_counter() - began
                errors[side][turn] += word_errors(normalized(text).split(), normalized(clip.words).split())
    sound = sum(len(clip.samples) for clip in rounds[0]) / RATE
    words = sum(len(normalized(clip.words).split()) for clip in rounds[0])
    for side in sides:
        speed = f"{sound / np.median(seconds[side]):6.1f} times real time"
        click.echo(f"  {side:16}{speed}; errors in {words} words: {', '.join(map(str, errors[side]))}")
    ratios = seconds[PEER] / seconds[OURS]
    click.echo(f"  ratio {np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})")


@click.command()
@click.argument("clips", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--model", default="openai/whisper-base", show_default=True)
@click.option("--quant", default="q8", show_default=True)
@click.option("--threads", type=click.IntRange(min=1), default=usable_cores())
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True)
@click.option("--only", type=click.Choice(["clips", "joined"]), help="Default: both workloads.")
@click.option("--folder", type=click.Path(path_type=Path), default="artifacts/speech", show_default=True)
def main(
    clips: Path, model: str, quant: str, threads: int, rounds: int, only: str | None, folder: Path
) -> None:
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    source, each = locate(model).folder, read_clips(clips)
    if not each:
        raise click.UsageError(f"{clips} has no sound file with a .txt beside it.")
    artifact = folder / f"{Path(model).name}-{quant}"
    if not artifact.is_dir():
        tvm_stack.build(model, best_cpu_profile().name, quant, output=artifact, progress=True)
    normalized = EnglishTextNormalizer(json.loads((source / "normalizer.json").read_bytes()))
    workloads = {
        "clips": [each] * rounds,
        "joined": [[joined(each, turn * len(each) // rounds)] for turn in range(rounds)],
    }
    with tvm_stack.load(artifact, "cpu", threads=threads) as ours:
        sides: dict[str, Side] = {
            OURS: lambda samples: ours.transcribe((samples, RATE), language="en", temperature=[0]).text,
            PEER: faster_whisper(source, folder / f"{Path(model).name}-ctranslate2", threads),
        }
        for side in sides.values():
            side(each[0].samples[:RATE])
        for name in [only] if only else workloads:
            click.echo(name)
            race(sides, workloads[name], normalized)


if __name__ == "__main__":
    main()
