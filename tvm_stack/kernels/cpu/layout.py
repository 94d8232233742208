"""A matrix in CPU memory, the kernel that packs it at load, and embedding lookup from it.

Rows are cut into panels a few vectors wide. Each lane is one output channel, so that a product needs
no horizontal sum. A panel is a run of blocks:

    floats:   [8 columns][channel]
    integers: [channel] elements for each factor of one chunk, then [k_step][channel] words of 4 stored bytes
    FP8:      the same factors, then [32 columns][channel] bytes

Blocks are dealt out in turn to a few streams, each a range of the array: a core fetches more from
several places at once than from one.

Factors that span several chunks follow all the streams, in a record for each panel and span.

Each matrix of a stack has whole panels of its own, after those of the one before.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from tvm import tirx

from tvm_stack.formats import ArrayType, array_types, groups_of
from tvm_stack.formats.factors import Factor
from tvm_stack.formats.groups import CHUNK, GroupCodec, Plane
from tvm_stack.kernels.builder import Array, Builder, Expr, kernel_type, run
from tvm_stack.kernels.cpu.dots import DOTS
from tvm_stack.kernels.cpu.schedule import Cpu, MatmulSchedule, table_of
from tvm_stack.kernels.cpu.vector import bitcast, cast, like, spans, splat, widen
from tvm_stack.kernels.levels import QUADS, e4m3_as_f16, factor_value, offset_of, quad_codes, scale_of
from tvm_stack.ops import Embed, Matrix, Stack

_FLOAT_COLUMNS = 8  # columns in a block of floats


@dataclass(frozen=True)
class Panels:
    cpu: Cpu
    matrix: Matrix
    stacked: int = 1  # how many such matrices the array holds

    @classmethod
    def of(cls, cpu: Cpu, matrix: Matrix) -> "Panels":
        return cls(cpu, matrix.one, matrix.count) if isinstance(matrix, Stack) else cls(cpu, matrix)

    @property
    def schedule(self) -> MatmulSchedule:
        schedule: MatmulSchedule = getattr(self.cpu.schedule, table_of(self.matrix.format))
        return schedule

    @property
    def codec(self) -> GroupCodec:
        return groups_of(self.matrix.format)

    @property
    def channels(self) -> int:
        return self.schedule.vectors * self.cpu.lanes

    @property
    def outputs(self) -> int:
        """The outputs of one panel. A paired matrix fills its second half with the first's partners."""
        return self.channels // 2 if self.matrix.paired else self.channels

    @property
    def count(self) -> int:
        """The number of panels in one matrix."""
        return -(-self.matrix.outputs // self.outputs)

    @property
    def depth(self) -> int:
        """Columns in a block."""
        return CHUNK if self.matrix.format.quantized else _FLOAT_COLUMNS

    @property
    def groups(self) -> int:
        """Blocks in a panel."""
        return -(-self.matrix.columns // self.depth)

    @cached_property
    def period(self) -> int:
        """The blocks that share a record, or 0 if there are no records."""
        spans = {factor.span // CHUNK or self.groups for factor in self.codec.factors if in_record(factor)}
        (period,) = spans or {0}
        return period

    @property
    def records(self) -> int:
        """Records in a panel."""
        return -(-self.groups // self.period) if self.period else 0

    def factor_elements(self, of_record: bool) -> list[tuple[Factor, int]]:
        """The order in a record or a block: a factor of each array, and which of its elements there."""
        arrays = [f for f in self.codec.factor_arrays.values() if in_record(f) == of_record]
        return [(factor, i) for factor in arrays for i in range(1 if of_record else CHUNK // factor.span)]

    def factor_words(self, of_record: bool) -> int:
        return sum(factor.size for factor, _ in self.factor_elements(of_record)) * self.channels // 4

    def factor_at(self, factor: Factor, column: int) -> int:
        """Where the channels' elements for that column of a chunk start, in words of a record or a block."""
        elements = self.factor_elements(in_record(factor))
        wanted = factor.array, 0 if in_record(factor) else column // factor.span
        before = elements[: [(each.array, i) for each, i in elements].index(wanted)]
        return sum(each.size for each, _ in before) * self.channels // 4

    @property
    def block_size(self) -> int:
        """The length of a block, in the array's elements."""
        if self.matrix.format.quantized:
            return self.factor_words(False) + self.matrix.format.bits * self.channels
        return self.depth * self.channels

    @property
    def item_bytes(self) -> int:
        return 2 if self.matrix.format.bits == 16 else 4

    @property
    def byte_flip(self) -> int:
        return self.cpu.dot.byte_flip(self.codec) if self.matrix.format.integer else 0

    @property
    def array(self) -> ArrayType:
        form = self.matrix.format
        dtype = "int32" if form.quantized else "float32" if form.bits == 32 else "uint16"
        size = self.record(self.stacked * self.count, 0) if form.quantized else self._streams_size
        return ArrayType((size,), dtype)

    @property
    def _streams_size(self) -> int:
        return self.schedule.streams * self._stream_blocks * self.block_size

    @property
    def _stream_blocks(self) -> int:
        return -(-self.stacked * self.count * self.groups // self.schedule.streams)

    def param(self, b: Builder) -> Array:
        return b.param("matrix", self.array.shape, self.array.dtype)

    def block(self, panel: Expr, group: Expr) -> Expr:
        index, streams = panel * self.groups + group, self.schedule.streams
        place = (index & (streams - 1)) * self._stream_blocks + (index >> (streams.bit_length() - 1))
        return place * self.block_size

    def record(self, panel: Expr, index: Expr) -> Expr:
        return (panel * self.records + index) * self.factor_words(True) + self._streams_size

    def word_run(self, k_step: Expr) -> int:
        """A last k_step that has no partner stands alone. Only a format of one plane has any but a number."""
        alone = isinstance(k_step, int) and k_step == self.matrix.format.bits - 1 and k_step % 2 == 0
        return 1 if alone else self.cpu.dot.word_run

    def word(self, block: Expr, k_step: Expr, channel: Expr) -> Expr:
        together = self.word_run(k_step)
        start = block + (k_step // together * together * self.channels + self.factor_words(False))
        return start + (channel * together + k_step % together)

    def bytes_of_column(self, block: Expr, column: Expr) -> Expr:
        """The first word of an FP8 column."""
        return block + (column * (self.channels // 4) + self.factor_words(False))

    def widen_f16(self, b: Builder, bits: Expr) -> Expr:
        return widen(b, bits, "float16", self.cpu.profile)

    def element(self, panel: Expr, column: Expr, channel: Expr) -> Expr:
        return self.in_block(self.block(panel, column // self.depth), column % self.depth, channel)

    def in_block(self, block: Expr, column: Expr, channel: Expr) -> Expr:
        return block + (column * self.channels + channel)


def in_record(factor: Factor) -> bool:
    return not 0 < factor.span <= CHUNK


def pack(cpu: Cpu, matrix: Matrix) -> tirx.PrimFunc:
    """Channels past the last row repeat it; nothing stores their results."""
    b, panels = Builder(), Panels.of(cpu, matrix)
    types = [kernel_type(array) for array in array_types((matrix.rows, matrix.columns), matrix.format)]
    stored = [b.param("stored", array.shape, array.dtype) for array in types]
    packed = panels.param(b)

    def source_row(panel: Expr, channel: Expr) -> Expr:
        one = panels.matrix
        output = tirx.min(panel % panels.count * panels.outputs + channel % panels.outputs, one.outputs - 1)
        return b.let(panel // panels.count * one.rows + output + channel // panels.outputs * one.outputs)

    for panel in b.loop(panels.stacked * panels.count):
        if not matrix.format.quantized:
            for start, count in spans(b, matrix.columns, panels.depth):
                block = b.let(panels.block(panel, start // panels.depth))
                for channel in b.loop(panels.channels):
                    row = source_row(panel, channel)
                    for column in b.loop(count):
                        value = bitcast(stored[0][row, start + column], panels.array.dtype)
                        packed[panels.in_block(block, column, channel)] = value
            continue
        rows = b.alloc("rows", (panels.channels,), "int64")
        for channel in b.loop(panels.channels):
            rows[channel] = source_row(panel, channel)
        _pack_chunks(b, panels, panel, rows, stored, packed)
    return b.finish()


def _pack_chunks(
    b: Builder, panels: Panels, panel: Expr, rows: Array, stored: list[Array], packed: Array
) -> None:
    """`rows` has the stored row of each of the panel's channels."""
    codec = panels.codec
    factors = dict(zip(codec.factor_arrays, stored[len(codec.planes) :], strict=True))

    def across_channels(at: Expr, source: Array, column: Expr) -> None:
        elements = b.alloc("elements", (panels.channels,), f"uint{source.bits}")
        for channel in b.loop(panels.channels):
            elements[channel] = bitcast(source[rows[channel], column], f"uint{source.bits}")
        packed[run(at, panels.channels * source.bits // 32)] = bitcast(
            elements[run(0, panels.channels)], "int32"
        )

    for index in b.loop(panels.records, "record"):
        for factor, _ in panels.factor_elements(True):
            at = panels.record(panel, index) + panels.factor_at(factor, 0)
            across_channels(at, factors[factor.array], index)
    for group in b.loop(panels.groups, "group"):
        block = b.let(panels.block(panel, group))
        for factor, i in panels.factor_elements(False):
            at = block + panels.factor_at(factor, i * factor.span)
            across_channels(at, factors[factor.array], group * (CHUNK // factor.span) + i)
        if codec.float_levels:
            for column in b.loop(CHUNK, "column"):
                across_channels(panels.bytes_of_column(block, column), stored[0], group * CHUNK + column)
            continue
        for channel in b.loop(panels.channels):
            for plane, array in zip(codec.planes, stored, strict=False):
                for i in range(plane.bits):
                    word = bitcast(array[rows[channel], run((group * plane.bits + i) * 4, 4)], "int32")
                    packed[panels.word(block, plane.shift + i, channel)] = word ^ like(panels.byte_flip, word)


def embed(cpu: Cpu, op: Embed) -> tirx.PrimFunc:
    """Reads the matmul's layout, so that tied embeddings are in memory once."""
    b, panels, columns = Builder(), Panels(cpu, op.matrix), op.matrix.columns
    n = b.dim("n")
    indices, packed, out = b.param("indices", (n,), "int32"), panels.param(b), b.param("out", (n, columns))
    for row in cpu.each_row(b, n, columns):
        index = b.let(b.index(indices[row]))
        with b.when(tirx.any(index < 0, index >= op.matrix.rows)):
            for column in b.loop(columns):
                out[row, column] = splat(float("nan"), 1)
        with b.otherwise():
            panel, channel = b.let(index // panels.channels), b.let(index % panels.channels)
            if op.matrix.format.quantized:
                for start, count in spans(b, columns, CHUNK):
                    values = _unpack_chunk(b, panels, packed, panel, start // CHUNK, channel)
                    out[row, run(start, count)] = values[run(0, count)]
            else:
                for column in b.loop(columns):
                    value = packed[panels.element(panel, column, channel)]
                    out[row, column] = widen(b, value, op.matrix.format.dtype, cpu.profile)
    return b.finish()


def _unpack_chunk(
    b: Builder, panels: Panels, packed: Array, panel: Expr, group: Expr, channel: Expr
) -> Array:
    codec, block = panels.codec, b.let(panels.block(panel, b.index(group)))

    def own(first: Expr, size: int) -> Expr:
        """The channel's element of `size` bytes, among those that start at that word."""
        word = bitcast(packed[first + channel * size // 4], "uint32")
        return cast(word >> cast(channel * size % 4 * 8, "uint32"), f"uint{8 * size}")

    def value(column: int, factor: Factor) -> Expr:
        first = panels.record(panel, group // panels.period) if in_record(factor) else block
        stored = bitcast(own(first + panels.factor_at(factor, column), factor.size), factor.dtype)
        return b.let(factor_value(factor, stored, partial(panels.widen_f16, b)))

    def word(plane: Plane, index: int) -> Expr:
        held = packed[panels.word(block, plane.shift + index, channel)]
        return bitcast(held ^ like(panels.byte_flip, held), "uint32")

    def levels() -> Iterator[tuple[Expr, Expr]]:
        if codec.float_levels:
            for column in b.loop(CHUNK, "column"):
                code = cast(own(panels.bytes_of_column(block, column), 1), "uint16")
                yield column, panels.widen_f16(b, e4m3_as_f16(code))
            return
        for quad in range(QUADS):
            codes = quad_codes(codec, quad, word)
            codes = DOTS["portable"].look_up(b, codec.table, codes) if codec.table else codes
            whole = cast(bitcast(codes, "int8"), "int32")
            yield run(4 * quad, 4), cast(whole - like(codec.format.zero_point, whole), "float32")

    values = b.alloc("values", (CHUNK,))
    for place, level in levels():
        values[place] = level
    for column in range(0, CHUNK, codec.run):
        place, factor = run(column, codec.run), partial(value, column)
        values[place] = values[place] * splat(scale_of(codec, factor), codec.run)
        if codec.offset:
            values[place] = values[place] - splat(offset_of(codec, factor), codec.run)
    return values
