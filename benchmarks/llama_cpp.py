"""`tvmstack serve` beside `llama-server`, each with its default settings and the same threads.

PEER is a folder with bin/llama-server and NAME-Q4_0.gguf, NAME-Q8_0.gguf and NAME-F16.gguf, where NAME is the
model's. For the format q4_k_m, both sides run NAME-Q4_K_M.gguf itself. PEER may also be the JSON file of an
earlier run, to print its tables and draw its chart again.

One client times both over loopback, in alternating order, while the other server is idle. Both get the same
prompts: random token ids that neither has seen. Decode is timed from its first token to its last, and prefill
from the request to the first token. The other two works count tokens in and out, over the whole time.

For 16 clients the peer also runs with --parallel 16, and the ratio is against the faster setting. Once one
of the two leads by 10%, the other is left out.
"""

import platform
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from datetime import date
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click
import msgspec

from benchmarks.comparison.artifacts import SHAPED, Bandwidth, built, decode_bytes
from benchmarks.comparison.chart import chart
from benchmarks.comparison.results import OURS, PARALLEL_PEER, PEER, Results, Series
from benchmarks.comparison.rounds import LEAST_ROUNDS, Commands, Comparison, shown
from benchmarks.comparison.servers import TVMSTACK, output_of
from benchmarks.comparison.tables import markdown
from benchmarks.comparison.works import WORKS, Prompts
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.errors import TvmStackError
from tvm_stack.formats import CHOICES
from tvm_stack.runtime.devices import choose_device
from tvm_stack.support.host import usable_cores
from tvm_stack.version import __version__

PEER_FORMATS = {"q4": "Q4_0", "q8": "Q8_0", "f16": "F16", "q4_k_m": "Q4_K_M"}
_SHAPED_WORKS = ("decode", "prefill")
_SHAPED_SECONDS = 30  # of --minutes, for each of its formats
_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


def some_of(name: str, choices: Iterable[str], default: str, text: str) -> Callable[[Any], Any]:
    known = list(choices)

    def parse(_context: click.Context, _parameter: click.Parameter, value: str) -> list[str]:
        picked = set(value.split(",")) - {"none"}
        if unknown := picked - set(known):
            raise click.BadParameter(f"{min(unknown)!r} is not one of {', '.join(known)} or none.")
        return [choice for choice in known if choice in picked]

    return click.option(name, default=default, callback=parse, help=f"{text} Separated by commas, or none.")


def describe(server: Path, model: str, threads: int) -> dict[str, str]:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {name.strip(): value.strip() for name, _, value in lines}
    family = f" (family {cpu['cpu family']}, model {cpu['model']})" if "cpu family" in cpu else ""
    peer = [
        line for line in output_of(server, "--version").splitlines() if line.startswith(("version", "built"))
    ]
    return {
        "Model": Path(model).name,
        "Processor": cpu.get("model name", platform.machine()) + family,
        "Threads": str(threads),
        "tvmstack": f"{__version__}, TVM {version('apache-tvm')}, Python {platform.python_version()}",
        "llama.cpp": ", ".join(peer),
        "Date": date.today().isoformat(),
    }


def compare(
    peer: Path,
    folder: Path,
    output: Path | None,
    *,
    model: str,
    device: str,
    formats: list[str],
    works: list[str],
    shaped: list[str],
    rounds: int,
    minutes: float,
    threads: int,
    memory_context: int,
    recompile: bool,
) -> Results:
    server = peer / "bin" / "llama-server"
    ggufs = {quant: peer / f"{Path(model).name}-{PEER_FORMATS[quant]}.gguf" for quant in formats}
    if missing := [str(path) for path in (server, *ggufs.values()) if not path.is_file()]:
        raise click.ClickException(
            f"Missing: {', '.join(missing)}. docs/performance.md says how to make them."
        )
    results = Results(describe(server, model, threads))
    save = partial(results.save, output) if output else lambda: None
    shaped = shaped if set(works) & set(_SHAPED_WORKS) else []
    runs = [*((model, quant) for quant in formats), *((SHAPED, quant) for quant in shaped)]
    artifacts = {
        (name, quant): built(
            name, quant, device, folder, recompile, None if quant in CHOICES else ggufs[quant]
        )
        for name, quant in runs
    }
    end, bandwidth = time.monotonic() + 60 * minutes - _SHAPED_SECONDS * len(shaped), None
    for index, ((name, quant), artifact) in enumerate(artifacts.items()):
        deadline = time.monotonic() + (end - time.monotonic()) / max(len(formats) - index, 1)
        manifest = read_manifest(artifact)
        library = choose_device(manifest, device).library
        if "decode" in works and bandwidth is None:
            bandwidth = Bandwidth(artifact, library, threads)
        commands: Commands = {OURS: [*TVMSTACK, "serve", artifact, "--device", device, "--threads", threads]}
        if name != SHAPED:
            commands[PEER] = [server, "--model", ggufs[quant], "--threads", threads]
            if "clients" in works:
                commands[PARALLEL_PEER] = [*commands[PEER], "--parallel", WORKS["clients"].clients]
        series = Series(
            Path(name).name, quant, library.file, shown(commands), decode_bytes(manifest, library)
        )
        results.series.append(series)
        results.setting["CPU variant"] = library.target
        click.echo(f"Measuring {series.model} at {quant}", err=True)
        comparison = Comparison(series, commands, Prompts(manifest.model.input_vocab_size), bandwidth, save)
        if name != SHAPED and "memory" in works:
            comparison.measure_memory(memory_context)
        if timed := [work for work in works if work in (_SHAPED_WORKS if name == SHAPED else WORKS)]:
            comparison.time_rounds(timed, rounds, deadline)
    return results


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("peer", type=click.Path(exists=True, path_type=Path))
@click.option("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
@click.option("--device", default="cpu", help="cpu, or one CPU variant.")
@some_of("--formats", PEER_FORMATS, "q4,q8,f16", "To compare.")
@some_of("--works", [*WORKS, "memory"], ",".join([*WORKS, "memory"]), "To measure.")
@some_of(
    "--shaped",
    filter(CHOICES.get, PEER_FORMATS),
    "q4,q8",
    f"Formats of a {SHAPED} random model, which only we run.",
)
@click.option("--rounds", type=click.IntRange(1, 100), default=5)
@click.option(
    "--minutes",
    type=click.FloatRange(min=0),
    default=12.0,
    help=f"For measuring. To keep to it, the works long and clients may stop after {LEAST_ROUNDS} rounds.",
)
@click.option("--threads", type=click.IntRange(min=1), default=usable_cores())
@click.option("--memory-context", type=click.IntRange(min=256), default=2048, help="Tokens, for peak memory.")
@click.option(
    "--artifacts",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder that keeps our builds, and whose builds are used again as they are.",
)
@click.option("--recompile", is_flag=True, help="Compile the kernels of those builds again.")
@click.option("-o", "--output", type=_FILE, help="A JSON file for the results, saved after each round.")
@click.option("--chart", "chart_file", type=_FILE, help="An SVG file for a chart of the ratios.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, and not Markdown.")
def main(
    peer: Path,
    artifacts: Path | None,
    output: Path | None,
    chart_file: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    for file in (output, chart_file):
        if file and not file.parent.is_dir():
            raise click.UsageError(f"There is no folder {file.parent} to write {file.name} in.")
    if peer.is_file():
        try:
            results = msgspec.json.decode(peer.read_bytes(), type=Results)
        except msgspec.DecodeError as error:
            raise click.ClickException(f"{peer} is not the --output of an earlier run: {error}") from error
    else:
        with ExitStack() as stack:
            folder = artifacts or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            folder.mkdir(parents=True, exist_ok=True)
            try:
                results = compare(peer, folder, output, **options)
            except TvmStackError as error:
                raise click.ClickException(str(error)) from error
    click.echo(msgspec.json.format(msgspec.json.encode(results)) if as_json else markdown(results))
    if chart_file:
        chart_file.write_text(chart(results), encoding="utf-8")


if __name__ == "__main__":
    main()
