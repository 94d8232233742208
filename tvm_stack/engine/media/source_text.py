"""A prompt as the source of an encoder-decoder, which then writes from its start token."""

from collections.abc import Sequence

import numpy as np

from tvm_stack.engine.media.item import Media, digest_of


def text_source(ids: Sequence[int]) -> Media:
    inputs = [np.array([ids], np.int32)]
    return Media("text", digest_of(inputs), lambda: inputs, len(ids))
