"""What a model reads beside text."""

import msgspec

from tvm_stack.artifact.modalities import Modality
from tvm_stack.artifact.pictures import Layout, PictureRecipe
from tvm_stack.artifact.sound import SoundRecipe, SpeechInfo


class MediaInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    image: PictureRecipe | None = None
    audio: SoundRecipe | None = None
    speech: SpeechInfo | None = None  # for a model that transcribes
    refused: dict[Modality, str] = {}  # why the build left out a tower that the checkpoint has

    @property
    def placeholders(self) -> dict[Modality, str]:
        """What the chat template writes for a part."""
        found: dict[Modality, str] = {"image": self._layout.placeholder} if self._layout else {}
        return found | ({"audio": self.audio.placeholder} if self.audio else {})

    @property
    def row_tokens(self) -> dict[Modality, str]:
        """What a tower's rows stand in for."""
        return self.placeholders | ({"image": self._layout.row_token} if self._layout else {})

    @property
    def adds_bos(self) -> bool:
        return bool(self._layout and self._layout.adds_bos)

    @property
    def _layout(self) -> Layout | None:
        return self.image.layout if self.image else None
