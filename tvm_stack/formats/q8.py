"""q8: a signed byte for each value."""

import numpy as np

from tvm_stack.formats.codec import Array, Floats
from tvm_stack.formats.groups import GroupCodec


class Q8(GroupCodec):
    level_range = -127, 127

    def fit_scales(self, groups: Floats, importance: Floats | None) -> Array:
        exact = np.abs(groups).max(axis=2) / 127
        scales = exact.astype(np.float16)
        # Small scales are coarse in f16: one that was rounded down would clip the group's largest value.
        larger = np.nextafter(scales, np.float16(np.inf))
        return np.where(scales * np.float32(1.002) < exact, larger, scales)

    def to_bytes(self, levels: Array) -> Array:
        return levels

    def to_levels(self, stored: Array) -> Array:
        return stored
