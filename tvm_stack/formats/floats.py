"""f16, bf16 and f32: one array of the weight's own shape."""

import ml_dtypes  # noqa: F401  (gives NumPy its bfloat16)
import numpy as np

from tvm_stack.formats import ArrayType
from tvm_stack.formats.codec import Array, Codec, Floats, Limits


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

    def cut(self, arrays: list[Array], columns: range) -> list[Array]:
        return [arrays[0][:, columns.start : columns.stop]]


class F16(FloatCodec):
    limits = Limits(0.002, divergence=1e-3, output_error=0.005, order_error=2e-3, unmeasured_error=2e-2)
    wider = "f32"


class Bf16(FloatCodec):
    limits = Limits(0.01, divergence=1e-2, output_error=0.03, order_error=0.01, unmeasured_error=0.1)
    wider = "f32"


class F32(FloatCodec):
    limits = Limits(0.0, divergence=1e-4, output_error=0.0, order_error=1e-3, unmeasured_error=1e-3)
    wider = None
