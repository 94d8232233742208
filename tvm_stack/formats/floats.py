"""f16, bf16 and f32: one array of the weight's own shape."""

import ml_dtypes  # noqa: F401  (gives NumPy its bfloat16)
import numpy as np

from tvm_stack.formats import ArrayType
from tvm_stack.formats.codec import Array, Codec, Floats


class FloatCodec(Codec):
    def arrays(self, shape: tuple[int, ...]) -> dict[str, ArrayType]:
        return {"": ArrayType(shape, self.format.dtype)}

    def encode(self, values: Floats, importance: Floats | None) -> list[Array]:
        with np.errstate(over="ignore", invalid="ignore"):
            stored = values.astype(self.format.dtype)
            if self.format.bits < 32:
                self.check_finite(stored, values)
        return [stored]

    def decode(self, arrays: list[Array], columns: int) -> Floats:
        return arrays[0].astype(np.float32)
