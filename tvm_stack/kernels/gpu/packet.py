"""A step's plan arrives as one packet of int32, which `runtime/packet.py` writes. These deal it out."""

from tvm import tirx

from tvm_stack.kernels.builder import Expr
from tvm_stack.kernels.gpu.block import GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.schedule import Gpu
from tvm_stack.runtime.batch import Draw
from tvm_stack.runtime.packet import ENTRY

SETTINGS = len(Draw._fields)


class StepBuilder(GpuBuilder):
    def number(self, name: str) -> Expr:
        """A parameter that is one integer."""
        self._params.append(tirx.Var(name, "int32"))
        return self._params[-1]


def unpack(gpu: Gpu, groups: int = 1) -> tirx.PrimFunc:
    """Fills the inputs of `layers`. Each block table keeps what earlier steps put there."""
    b = GpuBuilder(gpu)
    n, batch = b.dim("n"), b.dim("batch")
    packet = b.param("packet", (b.dim("size"),), "int32")
    drawn = b.param("drawn", (b.dim("most"),), "int32")
    tokens, positions, sequences = (
        b.param(name, (n,), "int32") for name in ("tokens", "positions", "sequences")
    )
    width = b.dim("width")
    tables = [b.param(f"block_table_{group}", (batch, width), "int32") for group in range(groups)]

    count, rows, threads = n.astype("int32"), batch.astype("int32"), gpu.threads(64)
    for (block,) in b.launch([tirx.max(ceil_div(count, threads), rows)], threads):
        i = b.let(block * threads + b.thread, "i")
        with b.when(i < count):
            token = b.register(packet[i])
            with b.when(token.value < 0):
                # A row that was not finite has no token. Its request fails, so any valid id will do.
                token.value = tirx.max(drawn[-1 - token.value], 0)
            tokens[i], positions[i], sequences[i] = token.value, packet[count + i], packet[2 * count + i]
        with b.when(block < rows):
            for group, table in enumerate(tables):
                column, length, source = (
                    b.let(packet[3 * count + (3 * group + j) * rows + block]) for j in range(3)
                )
                for turn in b.loop(ceil_div(length, threads), "turn"):
                    item = b.let(turn * threads + b.thread, "item")
                    with b.when(item < length):
                        table[block, column + item] = packet[source + item]
    return b.finish()


def unpack_rows(gpu: Gpu) -> tirx.PrimFunc:
    """Fills the inputs of one call of `head` and of `sample`, from the records that begin at `start`."""
    b = StepBuilder(gpu)
    n = b.dim("n")
    packet, start = b.param("packet", (b.dim("size"),), "int32"), b.number("start")
    rows, settings = b.param("rows", (n,), "int32"), b.param("settings", (n, SETTINGS))

    count, threads = n.astype("int32"), gpu.threads(64)
    for (block,) in b.launch([ceil_div(count, threads)], threads):
        i = b.let(block * threads + b.thread, "i")
        with b.when(i < count):
            record = b.let(start + i * (1 + SETTINGS), "record")
            rows[i] = packet[record]
            for j in range(SETTINGS):
                settings[i, j] = tirx.reinterpret("float32", packet[record + 1 + j])
    return b.finish()


def accept(gpu: Gpu) -> tirx.PrimFunc:
    """Judges the last step's guesses, and mends a packet of `n` tokens before it is dealt out.

    The table has an entry for each of `count` sequences: its first token, its tokens, its guesses in the last
    step, and how far past the table those are. A token's length is its position and one, as in all decoding.
    """
    b = StepBuilder(gpu)
    drawn, lengths = (
        b.param("drawn", (b.dim("most"),), "int32"),
        b.param("lengths", (b.dim("room"),), "int32"),
    )
    n, table, count = b.number("n"), b.number("table"), b.number("count")
    packet = b.param("packet", (b.dim("size"),), "int32")

    threads = gpu.threads(64)
    for (block,) in b.launch([ceil_div(count, threads)], threads):
        index = b.let(block * threads + b.thread, "index")
        with b.when(index < count):
            first, tokens, guesses, source = (b.let(packet[table + ENTRY * index + i]) for i in range(ENTRY))
            source = b.let(table + ENTRY * count + source, "source")
            row, right = b.register(-1 - packet[first]).value, b.register(b.index(0))
            for i in b.loop(guesses):
                with b.when(tirx.all(tirx.EQ(right.value, i), tirx.EQ(drawn[row + i], packet[source + i]))):
                    right.value = i + 1
            packet[first] = -1 - row - right.value
            for i in b.loop(tokens):
                position = b.register(packet[n + first + i] - guesses + right.value).value
                packet[n + first + i], lengths[first + i] = position, position + 1
    return b.finish()


def resume(gpu: Gpu) -> tirx.PrimFunc:
    """Follows `accept`: each of its sequences goes on from the state after its last right guess.

    The last step had so many wanted `rows`, whose slots follow their tokens in the packet.
    """
    b = StepBuilder(gpu)
    packet = b.param("packet", (b.dim("size"),), "int32")
    n, table, count, rows = map(b.number, ("n", "table", "count", "rows"))
    runs = b.param("runs", (b.dim("batch"), 3), "int32")

    threads = gpu.threads(64)
    for (block,) in b.launch([ceil_div(count, threads)], threads):
        index = b.let(block * threads + b.thread, "index")
        with b.when(index < count):
            first = b.let(packet[table + ENTRY * index], "first")
            sequence, row = b.let(packet[2 * n + first], "sequence"), b.let(-1 - packet[first], "row")
            runs[sequence, 2] = packet[table + ENTRY * count + rows + row]
    return b.finish()


def add_positions(gpu: Gpu) -> tirx.PrimFunc:
    """After `accept`, turns each token's distances from its own position into positions."""
    b = GpuBuilder(gpu)
    n, axes = b.dim("n"), b.dim("axes")
    packet, values = b.param("packet", (b.dim("size"),), "int32"), b.param("values", (n, axes), "int32")

    count, threads = n.astype("int32"), gpu.threads(64)
    for (block,) in b.launch([ceil_div(count, threads)], threads):
        i = b.let(block * threads + b.thread, "i")
        with b.when(i < count):
            for axis in b.loop(axes.astype("int32"), "axis"):
                values[i, axis] = values[i, axis] + packet[count + i]
    return b.finish()
