"""Integer levels with an offset for each group."""

from tvm_stack.formats import Format
from tvm_stack.formats.factors import Factor
from tvm_stack.formats.groups import CHUNK, GroupCodec


class FloatOffsets(GroupCodec):
    """GGUF's Q4_1 and Q5_1."""

    offset = (Factor("offsets", "float16", CHUNK),)


class ZeroPoints(GroupCodec):
    """AWQ and asymmetric GPTQ: the offset is the scale times an integer."""

    def __init__(self, form: Format) -> None:
        super().__init__(form)
        self.scale = (Factor("scales", "float16", form.group_size),)
        self.offset = (*self.scale, Factor("zeros", "int8", form.group_size))

    @property
    def multiples(self) -> tuple[int, int] | None:
        low, high = self.level_range
        return (low - high, high - low) if self.run == CHUNK else None
