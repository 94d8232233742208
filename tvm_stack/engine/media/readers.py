"""Which parts of a chat a model takes, and what prepares each."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from tvm_stack.artifact.media import MediaInfo
from tvm_stack.artifact.modalities import Modality
from tvm_stack.artifact.tensors import TensorInfo
from tvm_stack.engine.chat.attachments import NOUNS, Attachment
from tvm_stack.engine.media.attached import Attached, Reader
from tvm_stack.engine.media.limits import MediaLimits
from tvm_stack.engine.media.pictures import Pictures
from tvm_stack.engine.media.sounds import Sounds
from tvm_stack.engine.media.tower_inputs import tower_inputs
from tvm_stack.errors import RequestError


class Readers:
    def __init__(
        self,
        info: MediaInfo,
        limits: MediaLimits | None = None,
        towers: Mapping[Modality, TensorInfo] | None = None,
        rotary_axes: int = 0,
    ) -> None:
        """Without `towers`, the parts can only be counted in tokens."""
        self.limits, self._refused, self._towers = limits or MediaLimits(), info.refused, towers or {}
        self._readers: dict[Modality, Reader] = {}
        if info.image:
            self._readers["image"] = Pictures(info.image, self.limits, self._picture_inputs, rotary_axes > 0)
        if info.audio:
            self._readers["audio"] = Sounds(info.audio, self.limits, self._sound_inputs)

    @property
    def modalities(self) -> list[Modality]:
        return list(self._readers)

    def check_kinds(self, attachments: Sequence[Attachment]) -> None:
        for each in attachments:
            if each.modality not in self._readers:
                noun, reason = NOUNS[each.modality], self._refused.get(each.modality)
                reads = " and ".join(["text", *(f"{NOUNS[modality]}s" for modality in self._readers)])
                why = f" Its build left out {noun}s: {reason.rstrip('.')}." if reason else ""
                raise RequestError(
                    f"{each.field} is a {noun}, but this model reads only {reads}.{why} Remove that part.",
                    each.field,
                )

    def read(self, attachments: Sequence[Attachment], salt: str | None) -> Iterator[Attached]:
        """None is decoded unless all are within the limits."""
        parts = [
            (self._readers[each.modality], each.content(self.limits), each.field) for each in attachments
        ]
        for reader, content, field in parts:
            reader.check(content, field)
        return (reader.read(content, field, salt) for reader, content, field in parts)

    def _picture_inputs(self, values: NDArray[Any], grid: tuple[int, int]) -> list[NDArray[Any]]:
        return tower_inputs(self._towers["image"], values, grid)

    def _sound_inputs(self, values: NDArray[Any], grid: tuple[int, int], frames: int) -> list[NDArray[Any]]:
        return tower_inputs(self._towers["audio"], values, grid, frames)
