"""What the commands that load a model share."""

import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec
from click.core import ParameterSource

from tvm_stack import api
from tvm_stack.artifact.keys import TRUST_VARIABLE, Keys, Trust, trusted_keys
from tvm_stack.engine.settings import DRAFTS
from tvm_stack.errors import TrustError

Command = TypeVar("Command", bound=Callable[..., Any])

DEVICE_HELP = "auto, cpu, cuda, rocm, vulkan or a target's name; add :N for one GPU of several."

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
deterministic_option = click.option(
    "--deterministic",
    is_flag=True,
    help="On a GPU, give a request the same bits in any batch, at a cost in speed. A CPU always does.",
)
chat_template_option = click.option(
    "--chat-template",
    type=click.Path(exists=True, dir_okay=False),
    help="A file of Jinja, to use in place of the model's own chat template.",
)
autotune_option = click.option(
    "--no-autotune",
    is_flag=True,
    help="At the first load on a device, check the kernels but do not time their variants.",
)
trust_option = click.option(
    "--trust",
    multiple=True,
    metavar="KEY",
    callback=lambda _context, _option, keys: keys or None,  # an empty list of keys is an error
    help=f"Refuse an artifact that this public key did not sign; repeatable. Default: ${TRUST_VARIABLE}.",
)


class Commands(click.Group):
    """Refuses a second name or text for an option that takes one, where click would drop the first."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command:
            lenient = click.Context(command, ctx, resilient_parsing=True)
            for option, count in Counter(command.make_parser(lenient).parse_args(list(rest))[2]).items():
                named = isinstance(option.type, click.types.StringParamType | click.Path)
                if count > 1 and named and not option.multiple:
                    ctx.fail(f"{option.opts[-1]} is given {count} times, and `{name}` takes only one.")
        return name, command, rest

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Wraps each summary, which click would cut short."""
        found = ((name, self.get_command(ctx, name)) for name in self.list_commands(ctx))
        with formatter.section("Commands"):
            formatter.write_dl([(name, each.get_short_help_str(sys.maxsize)) for name, each in found if each])


def was_given(name: str) -> bool:
    """Whether the running command's parameter was typed, or set in its --config."""
    source = click.get_current_context().get_parameter_source(name)
    return source in (ParameterSource.COMMANDLINE, ParameterSource.DEFAULT_MAP)


def refuse_flags(names: Iterable[str], reason: str, remedy: str = "Leave it out.") -> None:
    """Refuses the first of the running command's options, by their parameters' names, that was typed."""
    for option in click.get_current_context().command.params:
        if option.name in names and was_given(option.name):
            raise click.UsageError(f"{option.opts[-1]} is not for {reason}. {remedy}")


def model_options(command: Command, serving: bool = False) -> Command:
    """Adds the options for loading a model. For `serving`, `artifact` and `device` are tuples."""
    repeating = " Repeat it for one replica on each, behind one address." if serving else ""
    for option in reversed(
        [
            click.argument("artifact", nargs=-1 if serving else 1, required=True),
            click.option(
                "--device",
                default=["auto"] if serving else "auto",
                multiple=serving,
                show_default=True,
                help=DEVICE_HELP + repeating,
            ),
            click.option("--threads", type=click.IntRange(min=1), help="Default: all usable cores."),
            click.option(
                "--max-model-len",  # where an option has two names, the first is vLLM's
                "--max-context",
                "max_context",
                type=click.IntRange(min=1),
                help="Default: the model's own, as far as memory allows.",
            ),
            click.option(
                "--memory",
                help="For weights, scratch and KV cache together, such as 2GB. Default: what is free.",
            ),
            click.option(
                "--cpu-offload-gb",
                type=click.FloatRange(min=0),
                metavar="GIB",
                help="Weights that a GPU leaves on the host; 0 forbids it. Default: what it cannot hold.",
            ),
            click.option(
                "--max-num-seqs",
                "--max-batch",
                "max_batch",
                type=int,
                help="Sequences at once. Default: up to 256 for a language model on a GPU, and otherwise 64.",
            ),
            click.option(
                "--batch-wait",
                type=float,
                default=0.0,
                metavar="MS",
                help="How long an idle engine waits for more requests. Default: not at all.",
            ),
            click.option(
                "--max-num-batched-tokens",
                "--step-tokens",
                "step_tokens",
                type=int,
                help="The most tokens in a step. Default: 512 on a CPU; up to 2048 or 8192 on a GPU.",
            ),
            click.option(
                "--max-pause",
                type=float,
                metavar="MS",
                help="How long a prompt may delay each token of a stream. Default: 100, or 250 on a GPU.",
            ),
            click.option(
                "--draft",
                metavar="none|grammar|ngram|ARTIFACT",
                help="What guesses tokens for speculative decoding. Default: ngram on a CPU.",
            ),
            deterministic_option,
            autotune_option,
            trust_option,
        ]
    ):
        command = option(command)
    return command


def open_model(artifact: str, **settings: Any) -> Any:
    """A model of either kind. The arguments are those of `model_options`."""
    return open_models([artifact], **settings)[0]


def open_models(
    artifact: Sequence[str],
    device: str,
    draft: str | None,
    trust: Trust | None,
    no_autotune: bool,
    **settings: Any,
) -> list[Any]:
    from tvm_stack.engine.tensor.model import TensorModel

    keys = trusted_keys(trust)
    folders, drafter = artifacts_of(artifact, draft, [device], keys)
    if "tvm" not in sys.modules:
        os.environ.setdefault("TVM_USE_RUNTIME_LIB", "1")  # the compiler takes a while to load
    models: list[Any] = api.load(
        folders, device, draft=drafter, autotune=not no_autotune, progress=True, trust=keys, **settings
    )
    for model in models:
        summary = (model if isinstance(model, TensorModel) else model.runner).summary
        click.echo(f"{model.name}: {summary}" if len(models) > 1 else summary, err=True)
    return models


def artifacts_of(
    artifacts: Sequence[str], draft: str | None, devices: Sequence[str], keys: Keys | None
) -> tuple[list[Path], Path | str | None]:
    """The models' folders, and `draft` as `load` takes it."""
    folders = [_artifact_of(each, devices, keys) for each in artifacts]
    return folders, draft if draft is None or draft in DRAFTS else _artifact_of(draft, devices, keys)


def _artifact_of(name: str, devices: Sequence[str], keys: Keys | None) -> Path:
    """A model's id or folder is built first, and cached."""
    from tvm_stack.artifact.reader import looks_like_artifact

    if looks_like_artifact(folder := Path(name).expanduser()):
        return folder
    if keys is not None:
        raise TrustError(
            f"{name} is not an artifact, and with --trust or {TRUST_VARIABLE} only signed artifacts load. "
            "Build it with `tvmstack build`, and sign that with `tvmstack sign`."
        )
    from tvm_stack.cached_builds import cached_build

    return cached_build(name, devices)


def print_json(report: object) -> None:
    click.echo(json.dumps(msgspec.to_builtins(report), indent=2))


def print_fields(fields: dict[str, str]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        click.echo(f"{name:{width}}  {value}")
