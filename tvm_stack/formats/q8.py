"""q8: a signed byte for each value, and an f16 scale for every 32."""

import numpy as np

from tvm_stack.formats.codec import Array, Floats
from tvm_stack.formats.factors import Factor
from tvm_stack.formats.groups import GroupCodec


class Q8(GroupCodec):
    rounded_range = -127, 127
    row_alignment = 2
    wider = "f16"

    def fit(self, runs: Floats, importance: Floats | None) -> dict[Factor, Array]:
        exact = np.abs(runs).max(axis=2) / 127
        scales = exact.astype(np.float16)
        # Small scales are coarse in f16: one that was rounded down would clip the group's largest value.
        larger = np.nextafter(scales, np.float16(np.inf))
        return {self.scale[0]: np.where(scales * np.float32(1.002) < exact, larger, scales)}
