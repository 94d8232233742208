"""tvmstack verify"""

import sys
from pathlib import Path

import click

from tvm_stack import api
from tvm_stack.cli.common import deterministic_option, json_option, print_fields, print_json


@click.command()
@click.argument("artifact", type=click.Path(path_type=Path))
@click.option("--source", metavar="MODEL", help="The source's id or folder, if it has moved since the build.")
@click.option(
    "--text", type=click.Path(path_type=Path), help="A text file. Default: Python's language reference."
)
@click.option(
    "--tokens", type=click.IntRange(min=2), default=1000, show_default=True, help="The most to compare."
)
@click.option(
    "--device", default="auto", show_default=True, help="auto, cpu, cuda, cuda:N, or a target's name."
)
@click.option("--threads", type=click.IntRange(min=1), help="Default: all usable cores.")
@deterministic_option
@json_option
def verify(
    artifact: Path,
    source: str | None,
    text: Path | None,
    tokens: int,
    device: str,
    threads: int | None,
    deterministic: bool,
    as_json: bool,
) -> None:
    """Compare an artifact with its source model in Transformers. Exits with 1 if they disagree."""
    from tvm_stack.artifact.reader import read_manifest

    manifest = read_manifest(artifact)
    with api.load(artifact, device, threads=threads, deterministic=deterministic) as model:
        click.echo(model.runner.summary, err=True)
        click.echo(f"Comparing with {source or manifest.source.model} in Transformers, at f32 ...", err=True)
        from tvm_stack.verify import compare, read_text

        report = compare(model, manifest, source, read_text(text) if text else None, tokens)
    if as_json:
        print_json(report)
    else:
        print_fields(
            {
                "tokens": f"{report.tokens} of {'text' if manifest.text.has_tokenizer else 'random ids'}",
                "largest logprob gap": f"{report.max_logprob_gap:.3g}",
                "mean KL divergence": f"{report.mean_kl:.3g}",
                "top-1 agreement": f"{report.top1_agreement:.1%}",
                "perplexity": f"{report.perplexity:.3f} (source: {report.source_perplexity:.3f})",
                "result": f"{'agrees' if report.agrees else 'DISAGREES'} ({report.criterion})",
            }
        )
    sys.exit(0 if report.agrees else 1)
