"""Our side's models: building them, what decode reads of them, and the bandwidth that bounds it."""

import tempfile
from pathlib import Path

import click

from benchmarks.comparison.servers import TVMSTACK, output_of
from benchmarks.comparison.works import WORKS
from tvm_stack.artifact.manifest import MANIFEST_FILE, Library, Manifest
from tvm_stack.artifact.probes import READ_PROBE
from tvm_stack.measure.clock import settle
from tvm_stack.runtime.code import load_file
from tvm_stack.runtime.memory import byte_size
from tvm_stack.support.tvm_import import import_tvm

SHAPED = "Qwen3-0.6B-shaped"


def built(
    model: str, quant: str, device: str, folder: Path, recompile: bool, gguf: Path | None = None
) -> Path:
    """With a `gguf`, the artifact keeps that file's own values, and `quant` only names it."""
    artifact = folder / f"{Path(model).name}-{quant}"
    if (artifact / MANIFEST_FILE).is_file():
        click.echo(f"{'Compiling the kernels of' if recompile else 'Reusing'} {artifact}", err=True)
        if recompile:
            output_of(*TVMSTACK, "build", artifact, "--target", device)
        return artifact
    click.echo(f"Building {artifact}", err=True)
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        source = _random_checkpoint(Path(staging, SHAPED)) if model == SHAPED else model
        words = [gguf] if gguf else [source, "--quant", quant, "--no-calibrate"]  # speed is the same
        output_of(*TVMSTACK, "build", *words, "--target", device, "-o", artifact)
    return artifact


def _random_checkpoint(folder: Path) -> Path:
    from benchmarks.shaped_model import qwen3_config, write_random_checkpoint

    config = qwen3_config(layers=28, hidden=1024, heads=16, mlp=3072)
    config.tie_word_embeddings = True
    write_random_checkpoint(config, folder)
    return folder


def decode_bytes(manifest: Manifest, library: Library) -> int:
    """Of a dense model: the weights as stored, any recurrent state, and the KV cache at its mean length.

    Only one row is read of an embedding table that is not also the head.
    """
    sizes = {weight.name: sum(map(byte_size, weight.arrays.values())) for weight in manifest.weights}
    tables = [
        sizes[w.name] for w in manifest.weights if w.shape[0] == manifest.model.vocab_size and w.shape[1:]
    ]
    context = WORKS["decode"].input_tokens + WORKS["decode"].output_tokens // 2
    cache = context * sum(map(byte_size, library.page_pools)) // manifest.model.page_size
    return sum(sizes.values()) - sum(tables[1:]) + cache + sum(map(byte_size, library.slot_pools))


class Bandwidth:
    """As `tvmstack profile` measures it."""

    def __init__(self, artifact: Path, library: Library, threads: int) -> None:
        import_tvm()
        from tvm_stack.profiling.cpu_ceilings import CpuProbes

        self._probes = CpuProbes(load_file(str((artifact / library.file).resolve())), threads)
        if not self._probes.has(READ_PROBE):
            raise click.ClickException(f"{artifact} is too old to measure the bandwidth. Add --recompile.")

    def measure(self) -> float:
        """Bytes/s. It returns once its threads are asleep."""
        rate = self._probes.bandwidth()
        settle()
        return rate
