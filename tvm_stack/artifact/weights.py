"""What a manifest says of each stored weight."""

from typing import Any

import msgspec

from tvm_stack.formats import ArrayType, Count, Format, codec_of

Shifts = tuple[tuple[int, int], ...]  # each a column and an exponent
DRAFT_PREFIX = "draft."  # begins the name of each tensor that only a draft head has
KV_DTYPES = {"f16": "float16", "q8": "int8", "fp8": "e4m3"}


class HeadRows(msgspec.Struct, frozen=True):
    """Of a matrix whose rows are so many equal heads: `count` rows of each head, from its row `start`."""

    heads: Count
    start: Count
    count: Count

    def of(self, matrix: Any) -> Any:
        """Takes an array [rows, columns] to [heads, count, columns]."""
        return matrix.reshape(self.heads, -1, matrix.shape[-1])[:, self.start : self.start + self.count]


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    """A tensor of the checkpoint. A fused weight stacks its parts along the first axis."""

    source: str
    rows: int
    transposed: bool = False  # the checkpoint holds it as [columns, rows]
    regrouped: bool = False  # its columns are stored in the order of the checkpoint's groups
    head_rows: HeadRows | None = None  # only these are taken, and it is each head that may be transposed
    start: int = 0  # its first row in the tensor, where a large table is cut into several weights


class Weight(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    shape: tuple[Count, ...]  # a matrix is [outputs, inputs]
    format: Format
    parts: tuple[Part, ...]
    shifts: Shifts = ()  # columns that are stored times a power of two, which the graph takes out again

    @property
    def arrays(self) -> dict[str, ArrayType]:
        """The weight's arrays, by their names in the safetensors files."""
        return {self.name + suffix: kind for suffix, kind in codec_of(self.format).arrays(self.shape).items()}
