"""The commands as a bundle has them: those of the run side, bound to its artifacts."""

import copy
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from tvm_stack.artifact.reader import looks_like_artifact, read_manifest
from tvm_stack.bundling.layout import refuse_in_bundle, running_bundle
from tvm_stack.cli import main as usual
from tvm_stack.cli.common import Commands
from tvm_stack.engine.settings import DRAFTS
from tvm_stack.errors import ArtifactError, TvmStackError

_RUN_SIDE = ("run", "serve", "inspect", "verify", "bench", "profile", "tune", "doctor")
_FOR_EACH = ("inspect", "verify", "doctor")
_DEFAULT_MODELS = {"serve": " Repeatable. Default: all.", "run": " Default: the first language model."}
_DEFAULT_MODELS |= dict.fromkeys(_FOR_EACH, " Default: each in turn.")


class _Commands(Commands):
    def __init__(self, artifacts: Mapping[str, Path], about: str) -> None:
        whole = usual.tvmstack
        super().__init__(whole.name, params=whole.params, context_settings=whole.context_settings, help=about)
        self._artifacts = artifacts

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_RUN_SIDE)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in usual.tvmstack.list_commands(ctx):
            return None
        if cmd_name not in _RUN_SIDE:
            refuse_in_bundle(f"`tvmstack {cmd_name}`")
        command = usual.tvmstack.get_command(ctx, cmd_name)
        return _bound(command, self._artifacts) if command else None


def _bound(command: click.Command, artifacts: Mapping[str, Path]) -> click.Command:
    bound, work, name = copy.copy(command), command.callback, str(command.name)
    assert work is not None

    def call(model: str | tuple[str, ...] | None = None, **values: Any) -> Any:
        if values.get("draft") not in (None, *DRAFTS):
            _require_artifact(values["draft"])
        if not artifacts:
            for each in _listed(values["artifact"]):
                _require_artifact(each)
            return work(**values)
        _refuse_another(click.get_current_context().args, values.get("prompt"))
        chosen = {each: artifacts[each] for each in _listed(model)} or artifacts
        if name == "serve":
            return work(artifact=tuple(chosen.values()), **values)
        if len(chosen) > 1 and name in _FOR_EACH and not values["as_json"]:
            return _for_each(chosen, lambda folder: work(artifact=folder, **values))
        return work(artifact=_only(name, chosen), **values)

    bound.callback = call
    if artifacts:
        bound.params = [parameter for parameter in command.params if parameter.name != "artifact"]
        bound.allow_extra_args = True  # to refuse them in our own words
        bound.epilog = "This bundle holds its artifact, so the command takes no ARTIFACT."
    if len(artifacts) > 1:
        about = "One of the bundle's models." + _DEFAULT_MODELS.get(name, "")
        choice = click.Choice(list(artifacts))
        bound.params.insert(0, click.Option(["--model"], type=choice, multiple=name == "serve", help=about))
    return bound


def _listed(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else () if value is None else (value,)


def _only(command: str, artifacts: Mapping[str, Path]) -> Path:
    """The model for a command that takes one. `run` takes an encoder-decoder only if there is no other."""
    folders = list(artifacts.values())
    if len(folders) == 1:
        return folders[0]
    manifests = {folder: read_manifest(folder) for folder in folders} if command == "run" else {}
    if languages := [folder for folder, manifest in manifests.items() if manifest.generates]:
        return min(languages, key=lambda folder: bool(manifests[folder].model.cross_layers))
    raise click.UsageError(f"This takes one of the bundle's models. Give --model {' or '.join(artifacts)}.")


def _for_each(artifacts: Mapping[str, Path], work: Callable[[Path], None]) -> None:
    """Goes on past a failure, so that one run tells of them all."""
    failed = []
    for place, (name, folder) in enumerate(artifacts.items()):
        click.echo("\n" * bool(place) + f"{name}:")
        try:
            work(folder)
        except SystemExit as ending:
            failed += [name] * bool(ending.code)
        except TvmStackError as error:
            sys.stdout.flush()
            click.echo(f"Error: {error}", err=True)
            failed.append(name)
    if failed:
        raise TvmStackError(f"It failed for {' and '.join(failed)}.")


def _refuse_another(extra: list[str], prompt: str | None) -> None:
    try:
        named = bool(prompt and "/" in prompt and looks_like_artifact(Path(prompt)))
    except OSError:  # too long for a path
        named = False
    if extra or named:
        raise click.UsageError(
            f"{prompt if named else extra[0]!r} is one argument too many: this bundle holds its artifact, "
            "and takes no other." + ("" if prompt is None or named else " Put a prompt in quotes.")
        )


def _require_artifact(name: str | Path) -> None:
    if not looks_like_artifact(Path(name).expanduser()):
        raise ArtifactError(
            f"{name} is not an artifact's folder, and a bundle cannot build one. "
            "Run `tvmstack build` where tvmstack is installed, and copy the artifact here."
        )


def main() -> None:
    bundle = running_bundle()
    if not bundle:
        raise ImportError("bundle.json is damaged")
    folder, description = bundle
    about = "Run or serve an artifact. This bundle holds none, so name its folder."
    if artifacts := {name: folder / place for name, place in description.artifact_folders.items()}:
        them = "it" if len(artifacts) == 1 else "them"
        about = (
            f"Run or serve {description.artifact}. This bundle holds {them}, so no command takes an ARTIFACT."
        )
    commands = _Commands(artifacts, about)
    usual.main(commands)
