"""A panel's codes and scales as the first tile of a block unpacked them, for the tiles that follow it."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm_stack.formats.groups import CHUNK
from tvm_stack.kernels.builder import Array, Builder, Expr, run
from tvm_stack.kernels.cpu.layout import Panels
from tvm_stack.kernels.cpu.vector import bitcast
from tvm_stack.kernels.levels import QUADS


def unpacked_shape(panels: Panels) -> tuple[int, int, int]:
    """In words: [chunk, slot, channel]. A chunk's quads come first, then each run's scale and any offset."""
    codec = panels.codec
    return panels.groups, QUADS + CHUNK // codec.run * (2 if codec.offset else 1), panels.channels


@dataclass(frozen=True)
class Unpacked:
    b: Builder
    words: Array
    lanes: int
    filled: bool

    def vector(self, chunk: Expr, dtype: str, slot: int, column: int, unpack: Callable[[], Expr]) -> Expr:
        """Reads the vector back, or else unpacks and stores it."""
        place = chunk, slot, run(column * self.lanes, self.lanes)
        if self.filled:
            return self.b.let(bitcast(self.words[place], dtype))
        value = self.b.let(unpack())
        self.words[place] = bitcast(value, "int32")
        return value
