"""Registers, spills, tensor cores and launches of the GPU kernels for Qwen3-8B's shapes, without weights."""

import sys
import tempfile
from pathlib import Path

import click

from tvm_stack.artifact.weights import KV_DTYPES
from tvm_stack.cli.inspect import print_kernels
from tvm_stack.errors import TvmStackError
from tvm_stack.formats import FORMATS


@click.command(help=__doc__)
@click.option("--quant", type=click.Choice(list(FORMATS)), default="f16", show_default=True)
@click.option(
    "--kv", type=click.Choice(list(KV_DTYPES)), help="The KV cache's format, as in `tvmstack build`."
)
@click.option("--target", default="cuda", show_default=True, help="A GPU profile's name or path.")
@click.option("--layers", type=click.IntRange(1), default=36, show_default=True, help="Fewer build faster.")
@click.option("--variants", is_flag=True, help="Compile the variants too, which may launch less.")
@click.option("--dump", type=click.Path(path_type=Path), help="Keep the IR and the generated code here.")
def main(quant: str, kv: str | None, target: str, layers: int, variants: bool, dump: Path | None) -> None:
    from benchmarks.shaped_model import build_shaped, qwen3_config

    with tempfile.TemporaryDirectory() as folder:
        try:
            manifest = build_shaped(
                qwen3_config(layers),
                Path(folder),
                target,
                quant,
                kv,
                dump,
                progress=True,
                variants="few" if variants else "none",
            )
        except TvmStackError as error:
            raise click.ClickException(str(error)) from error
    libraries = [library for library in manifest.libraries if library.kernels]
    if not libraries:
        raise click.ClickException(
            f"The target {target} has no GPU machine code. Choose one such as cuda-sm90 or rocm."
        )
    for library in libraries:
        print_kernels(library)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # `benchmarks` is not installed
    main()
