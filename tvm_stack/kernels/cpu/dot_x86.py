"""Integer dot products with AVX2 and with VNNI. Both multiply unsigned bytes by signed ones."""

from collections.abc import Sequence

from tvm import tirx

from tvm_stack.formats.groups import GroupCodec
from tvm_stack.kernels.builder import Builder, Expr, element_type, lane_count
from tvm_stack.kernels.cpu.dot import OFFSET_WORD, Dot, Products, Tile, byte_table, unsigned_bias
from tvm_stack.kernels.cpu.vector import bitcast, llvm, splat
from tvm_stack.kernels.levels import QUADS

# This emits no instruction, but keeps the sums in the order written. LLVM would finish one at a time, and
# spill the operands that they share.
_PIN = """
define linkonce_odr hidden <8 x i32> @tvmstack_pin(<8 x i32> %value) alwaysinline nounwind {
  %same = call <8 x i32> asm sideeffect "", "=x,0"(<8 x i32> %value) #0
  ret <8 x i32> %same
}
attributes #0 = { nounwind memory(inaccessiblemem: readwrite) }
"""


def pinned(b: Builder, words: Expr) -> Expr:
    """Eight int32 sums, which LLVM must make at this point."""
    b.import_llvm(_PIN)
    return tirx.call_extern("int32x8", "tvmstack_pin", words)


def word_products(x: Expr, y: Expr) -> Expr:
    """int32 lanes, each the sum of two adjacent int16 lanes' products."""
    lanes = lane_count(x) // 2
    return llvm(
        "llvm.x86.avx2.pmadd.wd" if lanes == 8 else "llvm.x86.avx512.pmaddw.d.512", f"int32x{lanes}", x, y
    )


class _X86(Dot):
    def look_up(self, b: Builder, table: Sequence[int], codes: Expr) -> Expr:
        count = 4 * lane_count(codes)
        name = "llvm.x86.avx2.pshuf.b" if count == 32 else "llvm.x86.avx512.pshuf.b.512"
        return bitcast(llvm(name, f"int8x{count}", byte_table(table, count), bitcast(codes, "int8")), "int32")


class Avx2(_X86):
    most_float_sums = 4

    def _add(self, b: Builder, total: Expr, more: Expr) -> Expr:
        return bitcast(pinned(b, bitcast(super()._add(b, total, more), "int32")), element_type(total))

    def _pair_products(self, b: Builder, w: Expr, x: Expr, signed: bool) -> Expr:
        w, x = bitcast(w, "int8"), bitcast(x, "int8")
        if signed:  # move the weights' signs to the activations
            x = llvm("llvm.x86.avx2.psign.b", "int8x32", x, w)
            w = llvm("llvm.abs", "int8x32", w, tirx.const(0, "bool"))
        return llvm("llvm.x86.avx2.pmadd.ub.sw", "int16x16", w, x)

    def _add_halves(self, b: Builder, pairs: Expr) -> Expr:
        return word_products(pairs, splat(1, lane_count(pairs), "int16"))


class Vnni(_X86):
    """VNNI takes unsigned weights, so they are too large by `unsigned_bias`."""

    def byte_flip(self, codec: GroupCodec) -> int:
        return 0x80808080 - 2**32 if codec.format.bits == 8 else 0

    def half_sum(self, low: Expr, high: Expr) -> Expr:
        return low + high

    def offset(self, word: Expr, scale: Expr) -> Expr:
        return word

    def leaves_offset(self, codec: GroupCodec) -> bool:
        return False

    def products(self, tile: Tile) -> Products:
        b, name = tile.b, f"llvm.x86.avx512.vpdpbusd.{32 * tile.lanes}"
        bias = unsigned_bias(tile.codec)

        def start(row: int) -> Expr:
            if not bias:
                return splat(0, tile.lanes, "int32")
            if len(tile.quads) == QUADS and bias >= 8:
                return tile.input(row, OFFSET_WORD) << bias.bit_length() - 4
            return tile.half_sums(row, tile.quads, "int32") << bias.bit_length() - 1

        sums = [[b.register(value) for _ in range(tile.columns)] for value in map(start, range(tile.rows))]
        for word, vectors in self._weight_bytes(tile, tile.quads, bias):
            for row, registers in enumerate(sums):
                x = bitcast(b.let(tile.input(row, word)), "int8")
                for total, w in zip(registers, vectors, strict=True):
                    total.value = llvm(name, f"int32x{tile.lanes}", total.value, bitcast(w, "int8"), x)
        for row, registers in enumerate(sums):
            for column, total in enumerate(registers):
                yield row, column, total.value
