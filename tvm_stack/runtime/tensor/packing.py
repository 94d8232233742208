"""Where the real tokens of padded texts are, for a library that can run them without the padding."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def packed_inputs(lengths: NDArray[Any], tokens: int) -> list[NDArray[np.int32]]:
    """For texts that are padded on the right to `tokens`:

    - places [real tokens]: the index of each in the flat [batch, tokens];
    - spans [batch, 2]: each text's first token among the real ones, and its length;
    - sources [batch, tokens]: the real token at each place, or for padding the last one before it.
    """
    starts, positions = lengths.cumsum() - lengths, np.arange(tokens)
    places = np.flatnonzero(positions < lengths[:, None])
    sources = starts[:, None] + np.minimum(positions, lengths[:, None] - 1)
    return [array.astype(np.int32) for array in (places, np.stack([starts, lengths], axis=1), sources)]


def packed_shapes(batch: int, tokens: int, real_tokens: int) -> tuple[tuple[int, ...], ...]:
    return (real_tokens,), (batch, 2), (batch, tokens)
