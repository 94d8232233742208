"""What a device's first load of an artifact takes, and how near its choice comes to a tuned artifact.

python -m benchmarks.first_load ARTIFACT [--tuned DIR] [--rounds 9]
"""

import os
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import click

from benchmarks.comparison.servers import TVMSTACK, Server, serving
from benchmarks.comparison.works import WARM_UP, WORKS, Prompts, time_work
from tvm_stack.artifact.reader import read_manifest

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


def seconds_to_serve(artifact: Path) -> float:
    start = time.perf_counter()
    with serving([*TVMSTACK, "serve", artifact]):
        return time.perf_counter() - start


def decode_speeds(servers: dict[str, Server], prompts: Prompts, rounds: int) -> dict[str, list[float]]:
    """Tokens a second in each round. The servers take turns, in alternating order."""
    work, speeds = WORKS["decode"], {name: list[float]() for name in servers}
    for name, server in servers.items():
        time_work(name, server, WARM_UP, prompts.fresh(WARM_UP), [])
    for index in range(rounds):
        prompt = prompts.fresh(work)
        for name in list(servers)[:: -1 if index % 2 else 1]:
            idle = [server for other, server in servers.items() if other != name]
            speeds[name].append(time_work(name, servers[name], work, prompt, idle).tokens_per_second)
    return speeds


@click.command(help=__doc__)
@click.argument("artifact", type=_FOLDER)
@click.option("--tuned", type=_FOLDER, help="What `tvmstack tune ARTIFACT -o DIR` wrote.")
@click.option("--rounds", type=click.IntRange(1, 100), default=9, show_default=True)
def main(artifact: Path, tuned: Path | None, rounds: int) -> None:
    manifest = read_manifest(artifact)
    with ExitStack() as stack:
        os.environ["XDG_CACHE_HOME"] = stack.enter_context(tempfile.TemporaryDirectory())
        first, later = seconds_to_serve(artifact), seconds_to_serve(artifact)
        click.echo(f"Serving after {first:.1f} s at the first start, and {later:.1f} s at the next.")
        if not tuned:
            return
        # Each server would take most of the free memory for its KV cache.
        servers = {
            name: stack.enter_context(serving([*TVMSTACK, "serve", folder, "--max-batch", 2, "--draft=none"]))
            for name, folder in (("default", artifact), ("tuned", tuned))
        }
        speeds = decode_speeds(servers, Prompts(manifest.model.input_vocab_size), rounds)
    ratios = [ours / theirs for ours, theirs in zip(*speeds.values(), strict=True)]
    medians = ", ".join(f"{name} {statistics.median(each):.1f}" for name, each in speeds.items())
    spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    click.echo(f"Decode, tokens/s: {medians}. The default has {spread} of the tuned speed.")


if __name__ == "__main__":
    main()
