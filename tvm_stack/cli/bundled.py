"""The commands as a bundle has them: those of the run side, bound to its artifact."""

import copy
from pathlib import Path
from typing import Any

import click

from tvm_stack.artifact.reader import looks_like_artifact
from tvm_stack.bundling.layout import ARTIFACT_FOLDER, refuse_in_bundle, running_bundle
from tvm_stack.cli import main as usual
from tvm_stack.cli.common import Commands
from tvm_stack.engine.settings import DRAFTS
from tvm_stack.errors import ArtifactError

_RUN_SIDE = ("run", "serve", "inspect", "verify", "bench", "profile", "tune", "doctor")


class _Commands(Commands):
    def __init__(self, artifact: Path | None, about: str) -> None:
        whole = usual.tvmstack
        super().__init__(whole.name, params=whole.params, context_settings=whole.context_settings, help=about)
        self._artifact = artifact

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_RUN_SIDE)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in usual.tvmstack.list_commands(ctx):
            return None
        if cmd_name not in _RUN_SIDE:
            refuse_in_bundle(f"`tvmstack {cmd_name}`")
        command = usual.tvmstack.get_command(ctx, cmd_name)
        return _bound(command, self._artifact) if command else None


def _bound(command: click.Command, artifact: Path | None) -> click.Command:
    bound, work = copy.copy(command), command.callback
    assert work is not None

    def call(**values: Any) -> Any:
        if artifact:
            _refuse_another(click.get_current_context().args, values.get("prompt"))
            values["artifact"] = artifact
        elif values["artifact"] is not None:
            _require_artifact(values["artifact"])
        if values.get("draft") not in (None, *DRAFTS):
            _require_artifact(values["draft"])
        return work(**values)

    bound.callback = call
    if artifact:
        bound.params = [parameter for parameter in command.params if parameter.name != "artifact"]
        bound.allow_extra_args = True  # to refuse them in our own words
        bound.epilog = "This bundle holds its artifact, so the command takes no ARTIFACT."
    return bound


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
    if description.artifact is None:
        commands = _Commands(None, "Run or serve an artifact. This bundle holds none, so name its folder.")
    else:
        about = f"Run or serve {description.artifact}. This bundle holds it, so no command takes an ARTIFACT."
        commands = _Commands(folder / ARTIFACT_FOLDER, about)
    usual.main(commands)
