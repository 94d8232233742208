"""An input that a tower encodes once, and whose rows a decoder then reads."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.modalities import Modality


@dataclass(frozen=True, eq=False)
class Media:
    """A picture, a sound or a source text. Requests may share one, and nothing changes it."""

    modality: Modality
    digest: bytes  # a cryptographic hash; items with the same one must have the same rows
    # Makes the tower's inputs, in its manifest's order. A helper thread calls it, if the rows are not cached.
    inputs: Callable[[], Sequence[NDArray[Any]]]
    rows: int  # how many the decoder reads
    # [rows], ascending: the token of the prompt that each row stands in for. The prompt has an ordinary id
    # there, such as the placeholder's. None for the source of an encoder-decoder.
    places: NDArray[np.int32] | None = None
    # [rows, rotary_axes], for M-RoPE. A run of adjacent places starts where a text token would, each row is
    # so far past that on each axis, and the text goes on after the greatest. None counts rows like text.
    offsets: NDArray[np.int32] | None = None
    # [rows], ascending: which of the tower's flattened rows they are, if it also gives some for padding.
    kept: NDArray[np.int32] | None = None

    def moved(self, tokens: int) -> Self:
        """The same item, so many tokens further on in a prompt."""
        assert self.places is not None
        return replace(self, places=self.places + tokens)


def digest_of(arrays: Sequence[NDArray[Any]]) -> bytes:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.digest()
