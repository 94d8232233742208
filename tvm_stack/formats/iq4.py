"""GGUF's IQ4_NL and IQ4_XS, whose 16 levels lie closer together near zero."""

from tvm_stack.formats.factors import Factor
from tvm_stack.formats.groups import GroupCodec


class Iq4Nl(GroupCodec):
    table = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Iq4Xs(Iq4Nl):
    scale = (Factor("scales", "float16", 256), Factor("scale_steps", "int8", 32))
