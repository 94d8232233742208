"""Integer dot products with AVX2 and with VNNI. Both multiply unsigned bytes by signed ones."""

from tvm import tirx

from tvm_stack.kernels.builder import Builder, Expr, element_type, lane_count
from tvm_stack.kernels.cpu.dot import OFFSET_WORD, Dot, Products, Tile
from tvm_stack.kernels.cpu.vector import bitcast, import_llvm, llvm, splat

# This emits no instruction, but keeps the sums in the order written. LLVM would finish one at a time, and
# spill the operands that they share.
_PIN = """
define linkonce_odr hidden <8 x i32> @tvmstack_pin(<8 x i32> %value) alwaysinline nounwind {
  %same = call <8 x i32> asm sideeffect "", "=x,0"(<8 x i32> %value) #0
  ret <8 x i32> %same
}
attributes #0 = { nounwind memory(inaccessiblemem: readwrite) }
"""


class Avx2(Dot):
    def products(self, tile: Tile) -> Products:
        import_llvm(tile.b, _PIN)
        return super().products(tile)

    def _add(self, total: Expr, more: Expr) -> Expr:
        added = bitcast(super()._add(total, more), "int32")
        return bitcast(tirx.call_extern("int32x8", "tvmstack_pin", added), element_type(total))

    def _pair_products(self, b: Builder, w: Expr, x: Expr, signed: bool) -> Expr:
        w, x = bitcast(w, "int8"), bitcast(x, "int8")
        if signed:  # move the weights' signs to the activations
            x = llvm("llvm.x86.avx2.psign.b", "int8x32", x, w)
            w = llvm("llvm.abs", "int8x32", w, tirx.const(0, "bool"))
        return llvm("llvm.x86.avx2.pmadd.ub.sw", "int16x16", w, x)

    def _add_halves(self, b: Builder, pairs: Expr) -> Expr:
        return llvm("llvm.x86.avx2.pmadd.wd", "int32x8", pairs, splat(1, lane_count(pairs), "int16"))


class Vnni(Dot):
    """VNNI takes unsigned weights, so they are 8 too large at 4 bits, and 128 at 8."""

    def byte_flip(self, bits: int) -> int:
        return 0x80808080 - 2**32 if bits == 8 else 0

    def offset(self, word: Expr) -> Expr:
        return word

    def products(self, tile: Tile) -> Products:
        b, name = tile.b, f"llvm.x86.avx512.vpdpbusd.{32 * tile.lanes}"
        starts = [tile.input(row, OFFSET_WORD) << (tile.bits - 4) for row in range(tile.rows)]
        sums = [[b.register(start) for _ in range(tile.columns)] for start in starts]
        for word, vectors in tile.byte_vectors():
            for row, registers in enumerate(sums):
                x = bitcast(b.let(tile.input(row, word)), "int8")
                for total, w in zip(registers, vectors, strict=True):
                    total.value = llvm(name, f"int32x{tile.lanes}", total.value, bitcast(w, "int8"), x)
        for row, registers in enumerate(sums):
            for column, total in enumerate(registers):
                yield row, column, total.value
