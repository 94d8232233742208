"""tvmstack verify"""

import importlib.util
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec
from click.core import ParameterSource

from tvm_stack import api
from tvm_stack.artifact.keys import trusted_keys
from tvm_stack.artifact.watch import Watch, watching
from tvm_stack.bundling.layout import running_bundle
from tvm_stack.cli.common import (
    DEVICE_HELP,
    deterministic_option,
    json_option,
    print_fields,
    print_json,
    trust_option,
)
from tvm_stack.errors import SourceError

if TYPE_CHECKING:
    from tvm_stack.artifact.manifest import Manifest, TensorManifest
    from tvm_stack.engine.model import LanguageModel
    from tvm_stack.engine.tensor_model import TensorModel
    from tvm_stack.selftest.run import SelfTest
    from tvm_stack.verify import Report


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
    "--layers",
    type=click.IntRange(min=0),
    help="How many of the matrices that lose most to list. Default: 5 with --text, or else none.",
)
@click.option("--device", default="auto", show_default=True, help=DEVICE_HELP)
@click.option("--threads", type=click.IntRange(min=1), help="Default: all usable cores.")
@click.option(
    "--self-test", "alone", is_flag=True, help="Run only the self-test, and leave the source alone."
)
@click.option("--trust-remote-code", is_flag=True, help="Run the Python code that comes with the source.")
@deterministic_option
@trust_option
@json_option
def verify(
    artifact: Path,
    source: str | None,
    text: Path | None,
    tokens: int,
    device: str,
    threads: int | None,
    alone: bool,
    trust_remote_code: bool,
    deterministic: bool,
    as_json: bool,
    layers: int | None = None,
    trust: tuple[str, ...] | None = None,
) -> None:
    """Run an artifact's self-test, and compare it with its source in Transformers where both are here.

    A tensor model is compared with its source's stored outputs.
    Exits with 1 if either disagrees.
    """
    from tvm_stack.artifact.manifest import TensorManifest
    from tvm_stack.artifact.reader import read_any_manifest

    context = click.get_current_context()
    asked = any(
        context.get_parameter_source(name) != ParameterSource.DEFAULT
        for name in ("source", "text", "tokens", "layers")
    )
    if alone and asked:
        raise click.UsageError(
            "--source, --text, --layers and --tokens are for the comparison, which --self-test omits."
        )
    folder, keys = artifact.expanduser(), trusted_keys(trust)
    load = partial(api.load, folder, device, threads=threads, deterministic=deterministic, trust=keys)
    with watching() as watch:  # the self-test reads the artifact's files again
        manifest, report, skipped = read_any_manifest(folder, keys, watch), None, None
        if isinstance(manifest, TensorManifest):
            if asked:
                raise click.UsageError("--source, --text, --layers and --tokens are for language models.")
            with load() as model:
                sys.exit(0 if _verify_tensors(model, folder, manifest, as_json, watch) else 1)
        with load() as model:
            from tvm_stack.selftest.run import self_test

            click.echo(model.runner.summary, err=True)
            click.echo("Running the self-test ...", err=True)
            if not (tested := self_test(model, folder, manifest)):
                lack = "This library has no self-test: `tvmstack build ARTIFACT --target NAME` gives it one."
                if alone:
                    raise SourceError(lack)
                click.echo(lack, err=True)
            if not alone and (not tested or tested.passed):
                try:
                    layers = (5 if text and not manifest.ranks else 0) if layers is None else layers
                    report = _compare(
                        model, manifest, source, text, tokens, trust_remote_code, artifact, layers
                    )
                except SourceError as error:
                    if asked or not tested:
                        raise
                    skipped = str(error)
    agrees = (not tested or tested.passed) and (not report or report.agrees)
    if as_json:
        fields = msgspec.structs.asdict(report) if report else {}
        print_json(fields | {"agrees": agrees, "self_test": tested, "not_compared": skipped})
    else:
        fields = _self_test_fields(tested) | (_comparison_fields(report, manifest) if report else {})
        print_fields(fields | ({"source": f"not compared. {skipped}"} if skipped else {}))
    sys.exit(0 if agrees else 1)


def _verify_tensors(
    model: "TensorModel", folder: Path, manifest: "TensorManifest", as_json: bool, watch: Watch
) -> bool:
    from tvm_stack.selftest.tensor_answers import self_test

    click.echo(model.summary, err=True)
    if not (tested := self_test(model, folder, manifest)):
        raise SourceError(f"{folder} has no self-test. Build it again, with small --example-inputs.")
    watch.check()
    if as_json:
        print_json({"agrees": tested.passed, "self_test": tested})
    else:
        fields = {name: f"{error:.2g} of its size from the source's" for name, error in tested.errors.items()}
        verdict = "passes" if tested.passed else "FAILS"
        print_fields(
            fields | {"self-test": f"{verdict} (RMS error at most {tested.limit:.2g} at {manifest.quant})"}
        )
    return tested.passed


def _compare(
    model: "LanguageModel",
    manifest: "Manifest",
    source: str | None,
    text: Path | None,
    tokens: int,
    trust_remote_code: bool,
    artifact: Path,
    layers: int,
) -> "Report":
    if running_bundle():
        raise SourceError("Comparing with the source needs torch and Transformers, which a bundle lacks.")
    if missing := [name for name in ("torch", "transformers") if importlib.util.find_spec(name) is None]:
        raise SourceError(
            f"Comparing with the source needs {' and '.join(missing)}, which this Python lacks."
        )
    click.echo(f"Comparing with {source or manifest.source.model} in Transformers, at f32 ...", err=True)
    from tvm_stack.verify import compare, read_text

    content = read_text(text) if text else None
    return compare(model, manifest, source, content, tokens, trust_remote_code, artifact.expanduser(), layers)


def _self_test_fields(tested: "SelfTest | None") -> dict[str, str]:
    if not tested:
        return {}
    if not tested.passed:
        return {"self-test": f"FAILS: {tested.problem}"}
    whole = (
        ""
        if tested.divergence is None
        else f", and the model is {tested.divergence:.2g} nats from its source"
    )
    return {"self-test": f"passes: {tested.kernels} kernels agree with their references{whole}"}


def _comparison_fields(report: "Report", manifest: "Manifest") -> dict[str, str]:
    return {
        "tokens": f"{report.tokens} of {'text' if manifest.text.has_tokenizer else 'random ids'}",
        "largest logprob gap": f"{report.max_logprob_gap:.3g}",
        "mean KL divergence": f"{report.mean_kl:.3g}",
        "top-1 agreement": f"{report.top1_agreement:.1%}",
        "perplexity": f"{report.perplexity:.3f} (source: {report.source_perplexity:.3f})",
        **{
            f"loses most, {rank}": f"{loss.name} ({loss.format}): KL {loss.kl:.2g} alone, {loss.share:.1%}"
            for rank, loss in enumerate(report.layers, 1)
        },
        "result": f"{'agrees' if report.agrees else 'DISAGREES'} ({report.criterion})",
    }
