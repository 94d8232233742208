"""MXFP4 and NVFP4. Levels are twice the FP4 e2m1 numbers, which makes them integers, so scales are halved."""

from tvm_stack.formats.factors import Factor
from tvm_stack.formats.groups import GroupCodec

TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class Mxfp4(GroupCodec):
    table = TWICE_E2M1
    scale = (Factor("scales", "e8m0", 32),)


class Nvfp4(GroupCodec):
    """Each row has its tensor's f32 scale, since stacked matrices come from several tensors."""

    table = TWICE_E2M1
    scale = (Factor("scales", "float32", 0), Factor("scale_steps", "e4m3", 16))
