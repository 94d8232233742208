"""q4 and q8 GEMM on Intel's AMX, for 16 rows at a time. Other rows take the VNNI tiles.

One `tdpbssd` gives a group's exact integer sums, for 16 rows and 16 channels. Vector code then scales them as
the VNNI tiles do, so the bits are the same.
"""

from functools import partial

from tvm import tirx

from tvm_stack.formats.groups import CHUNK, Plane
from tvm_stack.kernels.builder import USEFUL_WITH, Array, Expr, run
from tvm_stack.kernels.cpu.dot import GROUP_WORDS, SCALE_WORD, unsigned_bias
from tvm_stack.kernels.cpu.layout import Panels
from tvm_stack.kernels.cpu.matmul import Matmul
from tvm_stack.kernels.cpu.schedule import Cpu
from tvm_stack.kernels.cpu.vector import bitcast, cast, fma, like, splat
from tvm_stack.kernels.levels import QUADS, quad_codes, scale_of
from tvm_stack.ops import Linear

_SIDE = 16  # the rows and the channels of a product
# Tile registers are not renamed, so groups take them in turn: 0 to 3 for sums, 4 and 5 for activations, and
# 6 and 7 for weights. Each has so many rows of so many bytes.
_TURNS = 4
_SHAPES = [(_SIDE, 4 * _SIDE)] * _TURNS + [(_SIDE, CHUNK)] * 2 + [(QUADS, 4 * _SIDE)] * 2
_STORE_LAG, _SCALE_LAG = 1, 3  # groups, which hide the latencies of the product and of the store
_MOST_BYTES = 2**20  # of an unpacked panel, on the stack


def _instruction(name: str, parameters: str, text: str, constraints: str) -> str:
    return f"""
define linkonce_odr hidden i32 @tvmstack_amx_{name}({parameters}) alwaysinline nounwind {{
  call void asm sideeffect "{text}", "{constraints}~{{memory}}"({parameters}) nounwind
  ret i32 0
}}"""


# Linux lets a process use the tiles once it has called arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
_INSTRUCTIONS = """
@tvmstack_amx_answer = weak hidden global i64 1
define linkonce_odr hidden i64 @tvmstack_amx_refusal() alwaysinline nounwind {
entry:
  %known = load atomic i64, ptr @tvmstack_amx_answer monotonic, align 8
  %unasked = icmp eq i64 %known, 1
  br i1 %unasked, label %ask, label %done
ask:
  %given = call i64 (i64, ...) @syscall(i64 158, i64 4131, i64 18)
  store atomic i64 %given, ptr @tvmstack_amx_answer monotonic, align 8
  br label %done
done:
  %answer = phi i64 [ %known, %entry ], [ %given, %ask ]
  ret i64 %answer
}
declare i64 @syscall(i64, ...)
""" + "".join(
    _instruction(*each)
    for each in (
        ("configure", "ptr %from", "ldtilecfg ($0)", "r,"),
        ("release", "", "tilerelease", ""),
        ("zero", "i64 %tile", "tilezero %tmm${0:c}", "i,"),
        ("load", "i64 %tile, ptr %from, i64 %stride", "tileloadd ($1,$2), %tmm${0:c}", "i,r,r,"),
        ("store", "i64 %tile, ptr %to, i64 %stride", "tilestored %tmm${0:c}, ($1,$2)", "i,r,r,"),
        ("dot", "i64 %sums, i64 %x, i64 %w", "tdpbssd %tmm${2:c}, %tmm${1:c}, %tmm${0:c}", "i,i,i,"),
    )
)


def takes(cpu: Cpu, op: Linear) -> bool:
    panels = Panels(cpu, op.matrix)
    if not (panels.schedule.amx and cpu.profile.int8_dot == "avx512vnni" and op.quantized_input):
        return False
    return panels.codec.plain and panels.groups * (QUADS + 1) * panels.channels * 4 <= _MOST_BYTES


def linear(cpu: Cpu, op: Linear) -> tirx.PrimFunc:
    return _AmxMatmul(cpu, op).build().with_attr(USEFUL_WITH, "amx_int8")


class _AmxMatmul(Matmul):
    @property
    def height(self) -> int:
        return _SIDE

    def multiply_rows(self, panel: Expr, row: Expr, end: Expr) -> None:
        b = self.b
        b.import_llvm(_INSTRUCTIONS)
        tiles = b.register((end - row) // _SIDE)
        with b.when(tirx.call_extern("int64", "tvmstack_amx_refusal") != 0):
            tiles.value = b.index(0)
        with b.when(tiles.value > 0):
            unpacked = self._unpack(panel)
            self._configure()
            for tile in b.loop(tiles.value, "tile"):
                first, results = b.let(row + tile * _SIDE), b.alloc("results", (_SIDE, self.panels.channels))
                for vector in b.loop(self.panels.schedule.vectors, "vector"):
                    self._products(first, unpacked, vector, results)
                self.write(panel, first, results)
            self._issue("release")
        super().multiply_rows(panel, b.let(row + tiles.value * _SIDE), end)

    def _issue(self, name: str, *operands: Expr) -> None:
        given = (self.b.index(each) if isinstance(each, int) else each for each in operands)
        self.b.call(tirx.call_extern("int32", f"tvmstack_amx_{name}", *given))

    def _configure(self) -> None:
        """Byte 0 is the palette. The tiles' widths start at byte 16, and their rows at 48."""
        fields = bytearray(64)
        fields[0] = 1
        for tile, (rows, size) in enumerate(_SHAPES):
            fields[16 + 2 * tile], fields[48 + tile] = size, rows
        config = self.b.alloc("config", (len(fields),), "uint8")
        for index, value in enumerate(fields):
            config[index] = tirx.const(value, "uint8")
        self._issue("configure", tirx.address_of(config[0]))

    def _unpack(self, panel: Expr) -> Array:
        """[vector, group, slot, channel]: the quads as signed bytes, and then the scale."""
        b, panels, codec = self.b, self.panels, self.panels.codec
        unpacked = b.alloc("unpacked", (panels.schedule.vectors, panels.groups, QUADS + 1, _SIDE), "int32")

        def word(block: Expr, vector: int, _: Plane, index: int) -> Expr:
            return bitcast(self.weights[run(panels.word(block, index, vector * _SIDE), _SIDE)], "uint32")

        for group in b.loop(panels.groups, "group"):
            block = self.block(panel, group)
            for vector in range(panels.schedule.vectors):
                for quad in range(QUADS):
                    codes = bitcast(quad_codes(codec, quad, partial(word, block, vector)), "uint8")
                    levels = codes - like(unsigned_bias(codec), codes)
                    unpacked[vector, group, quad, run(0, _SIDE)] = bitcast(levels, "int32")
                scale = scale_of(codec, partial(self.factor, block, column=0, vector=vector))
                unpacked[vector, group, QUADS, run(0, _SIDE)] = bitcast(scale, "int32")
        return unpacked

    def _products(self, row: Expr, unpacked: Array, vector: Expr, results: Array) -> None:
        b, groups, line = self.b, self.panels.groups, 4 * _SIDE
        exact = b.alloc("exact", (_TURNS, _SIDE, _SIDE), "int32")
        sums = [b.register(splat(0.0, _SIDE)) for _ in range(_SIDE)]
        for index in b.loop(-(-(groups + _SCALE_LAG) // _TURNS), "round"):
            for turn in range(_TURNS):
                group, x, w = b.let(index * _TURNS + turn), _TURNS + turn % 2, _TURNS + 2 + turn % 2
                with b.when(group < groups):
                    row_bytes = 4 * int(self.x.buffer.shape[1])
                    self._issue("zero", turn)
                    self._issue("load", x, tirx.address_of(self.x[row, group * GROUP_WORDS]), row_bytes)
                    self._issue("load", w, tirx.address_of(unpacked[vector, group, 0, 0]), line)
                    self._issue("dot", turn, x, w)
                stored = (turn - _STORE_LAG) % _TURNS  # past either end, nothing reads what it stores
                self._issue("store", stored, tirx.address_of(exact[stored, 0, 0]), line)
                with b.when(tirx.all(group >= _SCALE_LAG, group < groups + _SCALE_LAG)):
                    late = b.let(group - _SCALE_LAG)
                    scale = b.let(bitcast(unpacked[vector, late, QUADS, run(0, _SIDE)], "float32"))
                    for r, total in enumerate(sums):
                        own = bitcast(self.x[row + r, late * GROUP_WORDS + SCALE_WORD], "float32")
                        products = cast(exact[(turn - _SCALE_LAG) % _TURNS, r, run(0, _SIDE)], "float32")
                        total.value = fma(products, scale * splat(own, _SIDE), total.value)
        for r, total in enumerate(sums):
            results[r, run(vector * _SIDE, _SIDE)] = total.value
