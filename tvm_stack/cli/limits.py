"""The options that bound pictures and sounds."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import click

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.modalities import Modality
from tvm_stack.cli.common import refuse_flags
from tvm_stack.engine.media.limits import MediaLimits

Command = TypeVar("Command", bound=Callable[..., Any])

LIMITS = {
    "max_images": "Pictures in a chat, with its earlier turns, or in a request to a classifier.",
    "max_image_bytes": "Of one picture's file.",
    "max_image_pixels": "Of one picture, before it is resized.",
    "max_audios": "Sounds in a chat, with its earlier turns.",
    "max_audio_bytes": "Of one sound's file in a chat.",
    "max_audio_seconds": "Of one sound in a chat.",
}


def limit_options(command: Command) -> Command:
    """The command passes them on to `load`."""
    for name, text in reversed(LIMITS.items()):
        flag, default = f"--{name.replace('_', '-')}", getattr(MediaLimits, name)
        option = click.option(flag, type=click.IntRange(min=0), default=default, show_default=True, help=text)
        command = option(command)
    return command


def bounded_in(manifest: Manifest) -> list[Modality]:
    """The modalities whose limits apply to it."""
    if manifest.generates:
        return list(manifest.text.media.placeholders)
    return ["image"] if manifest.tensors.classifier else []


def refuse_idle_limits(taken: Collection[Modality]) -> None:
    for modality, reason in (("image", "that takes no pictures"), ("audio", "whose chats take no sounds")):
        if modality not in taken:
            refuse_flags([name for name in LIMITS if modality in name], f"a model {reason}")
