"""tvmstack verify"""

import importlib.util
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec
from click.core import ParameterSource

from tvm_stack.artifact.keys import trusted_keys
from tvm_stack.artifact.watch import watching
from tvm_stack.bundling.layout import running_bundle
from tvm_stack.cli.common import (
    DEVICE_HELP,
    autotune_option,
    deterministic_option,
    json_option,
    print_fields,
    print_json,
    trust_option,
)
from tvm_stack.engine.settings import EngineSettings
from tvm_stack.errors import DeviceError, SourceError

if TYPE_CHECKING:
    from tvm_stack.artifact.manifest import Manifest
    from tvm_stack.building.verify import Report
    from tvm_stack.engine.model import LanguageModel
    from tvm_stack.runtime.devices import Choice
    from tvm_stack.selftest.result import SelfTest


@click.command()
@click.argument("artifact", type=click.Path(path_type=Path))
@click.option("--source", metavar="MODEL", help="The source's id or folder, if it has moved since the build.")
@click.option("--lora", metavar="DIR", help="The adapter that the build merged, if that has moved.")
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
@autotune_option
@trust_option
@json_option
def verify(
    artifact: Path,
    source: str | None,
    lora: str | None,
    text: Path | None,
    tokens: int,
    layers: int | None,
    device: str,
    threads: int | None,
    alone: bool,
    trust_remote_code: bool,
    deterministic: bool,
    no_autotune: bool,
    trust: tuple[str, ...] | None,
    as_json: bool,
) -> None:
    """Run an artifact's self-test, and compare it with its source in Transformers where both are here.

    A tensor model is compared with its source's stored outputs.
    Exits with 1 if either disagrees.
    """
    from tvm_stack.artifact.origins import with_paths
    from tvm_stack.artifact.reader import read_manifest
    from tvm_stack.autotune.tuner import Autotuner
    from tvm_stack.engine.model import LanguageModel
    from tvm_stack.loading import load_model
    from tvm_stack.runtime.options import LoadOptions

    context = click.get_current_context()
    asked = any(
        context.get_parameter_source(name) != ParameterSource.DEFAULT
        for name in ("source", "lora", "text", "tokens", "layers")
    )
    if alone and asked:
        raise click.UsageError(
            "--source, --lora, --text, --layers and --tokens are for the comparison, which --self-test omits."
        )
    folder, keys = artifact.expanduser(), trusted_keys(trust)
    options = LoadOptions(
        device, threads, deterministic=deterministic, autotune=not no_autotune, progress=True
    )
    tuner, report, skipped, ran = Autotuner(options, recheck=True), None, None, None
    with watching() as watch, ExitStack() as stack:  # the comparison reads the artifact's files again
        manifest = with_paths(read_manifest(folder, keys, watch))
        if asked and not manifest.generates:
            raise click.UsageError("--source, --lora, --text, --layers and --tokens are for language models.")
        if lora is not None:
            if not manifest.source.lora:
                raise click.UsageError(f"{folder} was built with no adapter, so --lora does not apply.")
            moved = msgspec.structs.replace(manifest.source, lora=lora, lora_revision=None)
            manifest = msgspec.structs.replace(manifest, source=moved)
        try:
            model: Any = stack.enter_context(
                load_model(folder, options, EngineSettings(), "none", keys, tuner)
            )
        except DeviceError:
            if all(test.passed for test in tuner.tests.values()):
                raise
        else:
            runner: Any = model.runner if isinstance(model, LanguageModel) else model._engine._step
            click.echo(runner.summary, err=True)
            ran = runner.choice
        # A library that failed and gave way to another is what this command is there to find.
        tests = sorted(tuner.tests.items(), key=lambda pair: pair[1].passed)
        target, tested = tests[0]
        if tested.passed and not manifest.generates and tested.limit is None:
            raise SourceError(f"{folder} has no self-test. Build it again, with small --example-inputs.")
        if tested.passed and not alone and manifest.generates:
            assert isinstance(model, LanguageModel)
            try:
                layers = (5 if text and not manifest.ranks else 0) if layers is None else layers
                report = _compare(model, manifest, source, text, tokens, trust_remote_code, artifact, layers)
            except SourceError as error:
                if asked:
                    raise
                skipped = str(error)
    agrees = tested.passed and (not report or report.agrees)
    others = _other_libraries(manifest, target, tuner.tests, ran)
    towers = tuner.tower_tests.get(target, {})
    if as_json:
        fields = msgspec.structs.asdict(report) if report else {}
        libraries = {"library": target, "other_libraries": others, **({"towers": towers} if towers else {})}
        print_json(fields | libraries | {"agrees": agrees, "self_test": tested, "not_compared": skipped})
    else:
        fields = {"library": target, **_self_test_fields(tested, manifest)}
        for modality, tower in manifest.towers.items():
            if test := towers.get(tower.name):
                fields[f"{modality} tower"] = _self_test_fields(test, tower)["self-test"]
        if report and manifest.generates:
            fields |= _comparison_fields(report, manifest)
        fields |= {"source": f"not compared. {skipped}"} if skipped else {}
        print_fields(fields | others)
    sys.exit(0 if agrees else 1)


def _other_libraries(
    manifest: "Manifest", target: str, tests: "dict[str, SelfTest]", ran: "Choice | None"
) -> dict[str, str]:
    """Says of each library but `target` why it was not run, or how it fared."""
    from tvm_stack.runtime.devices import obstacle

    found = {}
    for library in (each for each in manifest.libraries if each.target != target):
        index = ran.index if ran and ran.kind == library.requires.device else 0
        if test := tests.get(library.target):
            found[library.target] = (
                "passes, and runs in its place" if test.passed else f"FAILS: {test.problem}"
            )
        elif reason := obstacle(library, index):
            found[library.target] = f"not run, as it cannot run here: {reason}"
        else:
            found[library.target] = f"not run; `--device {library.target}` checks it"
    return found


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
    from tvm_stack.building.verify import compare
    from tvm_stack.support.texts import read_text

    content = read_text(text) if text else None
    return compare(model, manifest, source, content, tokens, trust_remote_code, artifact.expanduser(), layers)


def _self_test_fields(tested: "SelfTest", manifest: "Manifest") -> dict[str, str]:
    fields = {name: f"{error:.2g} of its size from the source's" for name, error in tested.errors.items()}
    if not tested.passed:
        return fields | {"self-test": f"FAILS: {tested.problem}"}
    verdict = f"passes: {tested.kernels} kernels agree with their references"
    if tested.divergence is not None:
        verdict += f", and the model is {tested.divergence:.2g} nats from its source"
    if tested.limit is not None:
        verdict += f" (RMS error at most {tested.limit:.2g} at {manifest.quant})"
    return fields | {"self-test": verdict}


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
        **{
            f"after {modality}": f"KL {each.mean_kl:.3g}, and a largest gap of {each.max_logprob_gap:.3g}"
            for modality, each in report.media.items()
        },
        "result": f"{'agrees' if report.agrees else 'DISAGREES'} ({report.criterion})",
    }
