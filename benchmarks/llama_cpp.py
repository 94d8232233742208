"""`tvmstack serve` beside `llama-server` on the same threads, and tensor models beside their peers.

PEER is a folder with bin/llama-server and files such as NAME-Q4_0.gguf, NAME-F16.gguf and NAME-BF16.gguf,
where NAME is a model's. For the format q4_k_m, both sides run NAME-Q4_K_M.gguf itself. PEER may also be the
JSON file of earlier runs, to print its tables and draw its chart again.

By default it measures the table in docs/performance.md. --model, --formats and --works each replace that part
of the choice. A model or format that the table lacks gets decode and prefill.

One client times the servers over loopback, in alternating order, while the others are idle. All get the same
prompts: random token ids that none has seen, or for schema, edit and free a chat at temperature 0. Decode is
timed from its first token to its last, and prefill from the request to the first token. The works clients and
long count tokens in and out, over the whole time. Our speculation is off, except in a table of its own.

For 16 clients llama.cpp also runs with --parallel 16, and ik_llama.cpp decodes with and without flash
attention. The ratio is against the faster setting. Once one of the two leads by 10%, the other is left out.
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
from benchmarks.comparison.results import Results
from benchmarks.comparison.rounds import LEAST_ROUNDS, Comparison, our_commands, peer_commands
from benchmarks.comparison.servers import output_of
from benchmarks.comparison.tables import markdown
from benchmarks.comparison.works import IK, PEER, WORKS, Prompts
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.errors import TvmStackError
from tvm_stack.formats import CHOICES
from tvm_stack.runtime.devices import choose_device
from tvm_stack.support.host import usable_cores
from tvm_stack.version import __version__

PEER_FORMATS = {"q4": "Q4_0", "q8": "Q8_0", "f16": "F16", "bf16": "BF16", "q4_k_m": "Q4_K_M"}
_MEMORY, _TENSORS = "memory", "tensors"
_BASIC_WORKS = ["decode", "prefill"]
_TABLE = {
    "HuggingFaceTB/SmolLM2-360M-Instruct": {
        "q4": [work for work in WORKS if work != "long"],
        "f16": ["prefill"],
        "bf16": ["prefill"],
    },
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": {"q4": _BASIC_WORKS},
}
Plan = dict[tuple[str, str], list[str]]  # the works of each model and format
_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


def some_of(name: str, choices: Iterable[str], text: str) -> Callable[[Any], Any]:
    known = list(choices)

    def parse(_context: click.Context, _parameter: click.Parameter, value: str | None) -> list[str] | None:
        if value is None:
            return None
        picked = set(value.split(",")) - {"none"}
        if unknown := picked - set(known):
            raise click.BadParameter(f"{min(unknown)!r} is not one of {', '.join(known)} or none.")
        return [choice for choice in known if choice in picked]

    return click.option(name, callback=parse, help=f"{text}: some of {','.join(known)}, or none.")


def plan(
    models: Iterable[str], formats: list[str] | None, works: list[str] | None, shaped: list[str] | None
) -> Plan:
    runs = {}
    for model in models or _TABLE:
        table = _TABLE.get(model, {"q4": _BASIC_WORKS})
        for quant in table if formats is None else formats:
            chosen = table.get(quant, _BASIC_WORKS) if works is None else works
            runs[model, quant] = [work for work in chosen if work != _TENSORS]
    for quant in shaped or ():
        runs[SHAPED, quant] = [work for work in _BASIC_WORKS if works is None or work in works]
    return {run: chosen for run, chosen in runs.items() if chosen}


def describe(peers: dict[str, Path], threads: int) -> dict[str, str]:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {name.strip(): value.strip() for name, _, value in lines}
    family = f" (family {cpu['cpu family']}, model {cpu['model']})" if "cpu family" in cpu else ""
    setting = {
        "Processor": cpu.get("model name", platform.machine()) + family,
        "Threads": str(threads),
        "tvmstack": f"{__version__}, TVM {version('apache-tvm')}, Python {platform.python_version()}",
    }
    for name, server in peers.items():
        said = output_of(server, "--version").splitlines()
        setting[name] = ", ".join(line for line in said if line.startswith(("version", "built")))
    return setting


def continued(output: Path | None, setting: dict[str, str]) -> Results:
    """The results so far in `output`, which must be from the same setting."""
    results = Results.read(output) if output and output.exists() else Results({})
    for name, value in setting.items():
        if results.setting.setdefault(name, value) != value:
            raise click.ClickException(
                f"{output} has results with {name}: {results.setting[name]}, and this run has {value}. "
                "Give another --output."
            )
    results.setting["Date"] = date.today().isoformat()
    return results


def compare(
    peer: Path,
    folder: Path,
    output: Path | None,
    *,
    models: tuple[str, ...],
    ik_server: Path | None,
    device: str,
    formats: list[str] | None,
    works: list[str] | None,
    shaped: list[str] | None,
    rounds: int,
    minutes: float,
    threads: int,
    memory_context: int,
    recompile: bool,
) -> Results:
    runs, server = plan(models, formats, works, shaped), peer / "bin" / "llama-server"
    ggufs = {
        (model, quant): peer / f"{Path(model).name}-{PEER_FORMATS[quant]}.gguf"
        for model, quant in runs
        if model != SHAPED
    }
    if missing := [str(path) for path in (server, *ggufs.values()) if not path.is_file()]:
        raise click.ClickException(
            f"Missing: {', '.join(missing)}. docs/performance.md says how to make them."
        )
    setting = describe({PEER: server} | ({IK: ik_server} if ik_server else {}), threads)
    if tensors := _TENSORS in works if works is not None else not models and formats is None:
        from benchmarks import tensor_models  # which needs the `benchmarks` extra

        setting |= tensor_models.setting()
    results = continued(output, setting)
    save: Callable[[], None] = partial(results.save, output) if output else lambda: None
    artifacts = {
        (model, quant): built(
            model, quant, device, folder, recompile, None if quant in CHOICES else ggufs[model, quant]
        )
        for model, quant in runs
    }
    deadline, bandwidth = time.monotonic() + 60 * minutes, None
    for (model, quant), chosen in runs.items():
        artifact = artifacts[model, quant]
        manifest = read_manifest(artifact)
        library = choose_device(manifest, device).library
        if "decode" in chosen and bandwidth is None:
            bandwidth = Bandwidth(artifact, library, threads)
        commands = our_commands(artifact, device, threads)
        if model != SHAPED:
            commands |= peer_commands(server, ik_server, ggufs[model, quant], threads)
        series = results.series_of(Path(model).name, quant)
        series.library, series.decode_bytes = library.file, decode_bytes(manifest, library)
        results.setting["CPU variant"] = library.target
        click.echo(f"Measuring {series.model} at {quant}", err=True)
        comparison = Comparison(series, commands, Prompts(manifest.model.input_vocab_size), bandwidth, save)
        if _MEMORY in chosen:
            comparison.measure_memory(memory_context)
        comparison.time_works([work for work in chosen if work in WORKS], rounds, deadline)
    if tensors:
        click.echo("Measuring the tensor models", err=True)
        results.tensors = []
        for row in tensor_models.compare(folder / "tensor-models", threads, rounds, reuse=not recompile):
            results.tensors.append(row)
            save()
    return results


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("peer", type=click.Path(exists=True, path_type=Path))
@click.option("--model", "models", multiple=True, help="A Hub id or a folder. Repeatable.")
@click.option(
    "--ik-server",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="ik_llama.cpp's llama-server, as a second peer at decode and prefill.",
)
@click.option("--device", default="cpu", help="cpu, or one CPU variant.")
@some_of("--formats", PEER_FORMATS, "To compare")
@some_of("--works", [*WORKS, _MEMORY, _TENSORS], "To measure")
@some_of("--shaped", filter(CHOICES.get, PEER_FORMATS), f"For a {SHAPED} random model, which only we run")
@click.option("--rounds", type=click.IntRange(1, 100), default=5)
@click.option(
    "--minutes",
    type=click.FloatRange(min=0),
    default=12.0,
    help=f"After so long, the works clients, long and deep stop at {LEAST_ROUNDS} rounds.",
)
@click.option("--threads", type=click.IntRange(min=1), default=usable_cores())
@click.option("--memory-context", type=click.IntRange(min=256), default=2048, help="Tokens, for peak memory.")
@click.option(
    "--artifacts",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder that keeps our builds, and whose builds are used again as they are.",
)
@click.option("--recompile", is_flag=True, help="Compile the kernels of those builds again.")
@click.option(
    "-o",
    "--output",
    type=_FILE,
    help="A JSON file that gains each round's results. A work measured again replaces its rounds.",
)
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
        results = Results.read(peer)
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
