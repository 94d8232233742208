"""A matrix in CPU memory, the kernel that packs it at load, and embedding lookup from it.

Rows are cut into panels a few vectors wide. Each lane is one output channel, so that a product needs
no horizontal sum. A panel is a run of blocks:

    floats:   [8 columns][channel]
    integers: [channel] f16 scales, then [k_step][channel] words of 4 stored bytes, for one group

Blocks are dealt out in turn to a few streams, each a range of the array: a core fetches more from
several places at once than from one.

Each matrix of a stack has whole panels of its own, after those of the one before.
"""

from dataclasses import dataclass

from tvm import tirx

from tvm_stack.formats import ArrayType, array_types
from tvm_stack.kernels.builder import Array, Builder, Expr, kernel_type, run
from tvm_stack.kernels.cpu.schedule import Cpu, MatmulSchedule
from tvm_stack.kernels.cpu.vector import bitcast, cast, like, spans, splat, widen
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
        form, schedules = self.matrix.format, self.cpu.schedule
        return schedules.floats if not form.quantized else schedules.q4 if form.bits == 4 else schedules.q8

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
        return self.matrix.format.group_size or _FLOAT_COLUMNS

    @property
    def groups(self) -> int:
        """Blocks in a panel."""
        return -(-self.matrix.columns // self.depth)

    @property
    def k_steps(self) -> int:
        """Words in one row's group."""
        return self.matrix.format.group_size * self.matrix.format.bits // 32

    @property
    def block_size(self) -> int:
        """The length of a block, in the array's elements."""
        if self.matrix.format.quantized:
            return self.channels // 2 + self.k_steps * self.channels
        return self.depth * self.channels

    @property
    def item_bytes(self) -> int:
        return 2 if self.matrix.format.bits == 16 else 4

    @property
    def byte_flip(self) -> int:
        return self.cpu.dot.byte_flip(self.matrix.format.bits)

    @property
    def array(self) -> ArrayType:
        form = self.matrix.format
        dtype = "int32" if form.quantized else "float32" if form.bits == 32 else "uint16"
        return ArrayType((self.schedule.streams * self._stream_blocks * self.block_size,), dtype)

    @property
    def _stream_blocks(self) -> int:
        return -(-self.stacked * self.count * self.groups // self.schedule.streams)

    def param(self, b: Builder) -> Array:
        return b.param("matrix", self.array.shape, self.array.dtype)

    def block(self, panel: Expr, group: Expr) -> Expr:
        index, streams = panel * self.groups + group, self.schedule.streams
        place = (index & (streams - 1)) * self._stream_blocks + (index >> (streams.bit_length() - 1))
        return place * self.block_size

    def word(self, block: Expr, k_step: Expr, channel: Expr) -> Expr:
        together = self.cpu.dot.word_run
        start = block + (k_step // together * together * self.channels + self.channels // 2)
        return start + (channel * together + k_step % together)

    def element(self, panel: Expr, column: Expr, channel: Expr) -> Expr:
        return self.in_block(self.block(panel, column // self.depth), column % self.depth, channel)

    def in_block(self, block: Expr, column: Expr, channel: Expr) -> Expr:
        return block + (column * self.channels + channel)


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
        for group in b.loop(panels.groups):
            block, scales = b.let(panels.block(panel, group)), b.alloc("scales", (panels.channels,), "uint16")
            for channel in b.loop(panels.channels):
                row = source_row(panel, channel)
                scales[channel] = bitcast(stored[1][row, group], "uint16")
                for k_step in range(panels.k_steps):
                    word = bitcast(stored[0][row, run((group * panels.k_steps + k_step) * 4, 4)], "int32")
                    packed[panels.word(block, k_step, channel)] = word ^ like(panels.byte_flip, word)
            packed[run(block, panels.channels // 2)] = bitcast(scales[run(0, panels.channels)], "int32")
    return b.finish()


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
                size = op.matrix.format.group_size
                for start, count in spans(b, columns, size):
                    values = _unpack_group(b, panels, packed, panels.block(panel, start // size), channel)
                    out[row, run(start, count)] = values[run(0, count)]
            else:
                for column in b.loop(columns):
                    value = packed[panels.element(panel, column, channel)]
                    out[row, column] = widen(b, value, op.matrix.format.dtype, cpu.profile)
    return b.finish()


def _unpack_group(b: Builder, panels: Panels, packed: Array, block: Expr, channel: Expr) -> Array:
    form = panels.matrix.format
    values = b.alloc("values", (form.group_size,))
    pair = bitcast(packed[block + channel // 2], "uint32")
    scale = cast(pair >> cast(channel % 2 * 16, "uint32"), "uint16")
    scale = splat(b.let(widen(b, scale, "float16", panels.cpu.profile)), 4)
    for k_step in b.loop(panels.k_steps):
        word = packed[panels.word(block, k_step, channel)]
        stored = b.let(cast(bitcast(word ^ like(panels.byte_flip, word), form.dtype), "int32"))
        halves = [stored & like(15, stored), stored >> 4] if form.bits == 4 else [stored]
        for half, levels in enumerate(halves):
            start = half * form.group_size // 2 + k_step * 4
            values[run(start, 4)] = cast(levels - like(form.zero_point, levels), "float32") * scale
    return values
