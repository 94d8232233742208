"""FP8 e4m3 with f32 scales. The scale of a tensor, a row or a block is repeated for each of its groups."""

from tvm_stack.formats import Format
from tvm_stack.formats.factors import Factor
from tvm_stack.formats.groups import GroupCodec


class Fp8(GroupCodec):
    float_levels = True

    def __init__(self, form: Format) -> None:
        super().__init__(form)
        self.scale = (Factor("scales", "float32", form.group_size),)
