"""FP8 e4m3 with f32 scales. A checkpoint's scale for a tensor, row or block is repeated for each group."""

from tvm_stack.formats import Format
from tvm_stack.formats.codec import Limits
from tvm_stack.formats.factors import Factor
from tvm_stack.formats.groups import GroupCodec


class Fp8(GroupCodec):
    float_levels = True

    def __init__(self, form: Format) -> None:
        super().__init__(form)
        self.scale = (Factor("scales", "float32", form.group_size),)
        if form.multiplies_e4m3:  # weights and activations each lose 2.6% of a normal value
            self.limits = Limits(0.15, 0.1, output_error=0.15, order_error=0.01, unmeasured_error=0.3)
