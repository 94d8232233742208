"""What a chat may have beside text."""

import msgspec

from tvm_stack.artifact.modalities import Modality
from tvm_stack.artifact.pictures import PictureRecipe


class MediaInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    image: PictureRecipe | None = None
    refused: dict[Modality, str] = {}  # why the build left out a tower that the checkpoint has

    @property
    def placeholders(self) -> dict[Modality, str]:
        """What the chat template writes for a part."""
        return {"image": self.image.layout.placeholder} if self.image and self.image.layout else {}

    @property
    def row_tokens(self) -> dict[Modality, str]:
        """What a tower's rows stand in for."""
        return {"image": self.image.layout.row_token} if self.image and self.image.layout else {}
