"""The kinds of input that a tower encodes for a decoder."""

from typing import Literal

Modality = Literal["image", "audio", "text"]


def tower_folder(modality: Modality) -> str:
    return f"{modality}-tower"
