"""tvmstack profile"""

import contextlib
import json
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tvm_stack.artifact.keys import trusted_keys
from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.modalities import Modality, tower_folder
from tvm_stack.cli.bench import parse_sizes, stored_inputs
from tvm_stack.cli.common import (
    DEVICE_HELP,
    _artifact_of,
    autotune_option,
    deterministic_option,
    json_option,
    open_model,
    print_json,
    refuse_flags,
    trust_option,
)
from tvm_stack.engine.settings import MAX_BATCH
from tvm_stack.errors import TvmStackError
from tvm_stack.support.staging import staged_file

if TYPE_CHECKING:
    from tvm_stack.profiling.report import Profile

_POSITIVE = click.IntRange(min=1)
_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
_LANGUAGE_ONLY = ("phase", "batch", "context", "prompt_tokens")
_OTHER_PHASE: dict[str | None, tuple[str, ...]] = {
    "decode": ("prompt_tokens",),
    "prefill": ("batch", "context"),
    "encode": ("batch", "context", "prompt_tokens"),
}


@click.command()
@click.argument("artifact")
@click.option("--device", default="auto", show_default=True, help=DEVICE_HELP)
@click.option("--threads", type=_POSITIVE, help="Default: all usable cores.")
@click.option(
    "--memory", help="For weights, scratch and KV cache together, such as 2GB. Default: what is free."
)
@deterministic_option
@autotune_option
@click.option(
    "--phase",
    type=click.Choice(["decode", "prefill", "encode"]),
    help="`encode` is the towers. Default: all.",
)
@click.option(
    "--batch", type=click.IntRange(1, 4096), default=1, show_default=True, help="Sequences that decode."
)
@click.option("--context", type=_POSITIVE, help="Tokens that each has as it starts to decode. Default: 128.")
@click.option("--prompt-tokens", type=_POSITIVE, help="Tokens to prefill. Default: 512.")
@click.option("--size", multiple=True, metavar="NAME=N", help="A dimension of a tensor model; repeatable.")
@click.option("--repeat", type=click.IntRange(1, 100), default=3, show_default=True, help="Rounds of timing.")
@click.option("--roofline", type=_FILE, help="Write a roofline plot to this SVG file.")
@click.option("--trace", type=_FILE, help="Write a trace for Perfetto to this JSON file.")
@trust_option
@json_option
def profile(
    artifact: str,
    phase: str | None,
    batch: int,
    context: int | None,
    prompt_tokens: int | None,
    size: tuple[str, ...],
    repeat: int,
    roofline: Path | None,
    trace: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Time each kernel against this machine's ceilings, with the time spent outside kernels."""
    from tvm_stack.artifact.reader import read_manifest, refuse_ranks

    sizes = parse_sizes(size)
    _check_files(roofline, trace)
    keys = settings["trust"] = trusted_keys(settings.get("trust"))  # once, as it may be a pipe
    folder = _artifact_of(artifact, [settings["device"]], keys)
    refuse_ranks(folder, manifest := read_manifest(folder, keys), "profiled")
    tensors = not manifest.generates
    if tensors:
        refuse_flags(_LANGUAGE_ONLY, "a tensor model", "Use --size.")
    else:
        refuse_flags(_OTHER_PHASE.get(phase, ()), f"--phase {phase}")
        if not (towers := _tower_inputs(folder, manifest, sizes) if phase in (None, "encode") else {}):
            refuse_flags(("size",), "a language model", "Use --batch, --context or --prompt-tokens.")
            if phase == "encode":
                raise click.UsageError(f"{manifest.name} has no tower, so --phase encode does not apply.")
    progress = partial(click.echo, err=True)
    settings["cpu_offload_gb"] = 0  # each kernel is timed against one device's ceilings
    with open_model(str(folder), draft="none", max_batch=max(batch, MAX_BATCH), **settings) as model:
        from tvm_stack.profiling.measure import PHASES, profile_language, profile_tensors

        if tensors:
            inputs = stored_inputs(folder, model.name, model.info, sizes)
            report = profile_tensors(model, inputs, repeat, progress)
        else:
            phases, lengths = [each for each in PHASES if phase in (None, each)], (context, prompt_tokens)
            report = profile_language(model, folder, phases, batch, *lengths, repeat, progress, towers)
    _show(report, as_json, roofline, trace)


def _tower_inputs(folder: Path, manifest: Manifest, sizes: dict[str, int]) -> dict[Modality, dict[str, Any]]:
    """One tile or window for each. A size goes to the towers that have it, or else all refuse it."""
    infos = {modality: tower.tensors for modality, tower in manifest.towers.items()}
    owners = {name: [m for m in infos if name in (x.name for x in infos[m].dimensions)] for name in sizes}
    found = {}
    for modality, info in infos.items():
        own = {str(info.inputs[0].shape[0]): 1} if info.batched else {}
        own |= {name: size for name, size in sizes.items() if modality in (owners[name] or infos)}
        found[modality] = stored_inputs(folder / tower_folder(modality), f"The {modality} tower", info, own)
    return found


def _check_files(roofline: Path | None, trace: Path | None) -> None:
    if roofline and roofline.suffix.lower() != ".svg":
        raise click.UsageError(
            f"The plot is an SVG file, and --roofline is {roofline}. End its name in .svg."
        )
    if roofline and trace and roofline.resolve() == trace.resolve():
        raise click.UsageError(f"--roofline and --trace are both {trace}. Give each its own file.")
    for file in (roofline, trace):
        if file and not _is_stream(file):
            if not (folder := file.resolve().parent).is_dir() or not os.access(folder, os.W_OK):
                raise click.UsageError(f"Cannot write {file}: {folder} is not a folder that takes new files.")


def _is_stream(file: Path) -> bool:
    """A pipe or a device is written to, where a file is replaced whole."""
    return file.exists() and not file.is_file()


def _show(report: "Profile", as_json: bool, roofline: Path | None, trace: Path | None) -> None:
    from tvm_stack.profiling.roofline import as_roofline
    from tvm_stack.profiling.table import as_text
    from tvm_stack.profiling.trace import as_trace

    if as_json:
        print_json(report)
    else:
        click.echo(as_text(report))
    for file, render in ((roofline, as_roofline), (trace, lambda report: json.dumps(as_trace(report)))):
        if file:
            try:
                with contextlib.nullcontext(file) if _is_stream(file) else staged_file(file) as path:
                    path.write_text(render(report), encoding="utf-8")
            except OSError as error:
                raise TvmStackError(f"Cannot write {file}: {error.strerror}. Choose another file.") from error
            click.echo(f"Wrote {file}", err=True)
