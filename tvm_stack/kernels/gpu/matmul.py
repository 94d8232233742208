"""A linear layer is several kernels, each for a range of token counts. The host chooses at each call."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tvm import tirx

from tvm_stack.errors import BuildError
from tvm_stack.formats import groups_of
from tvm_stack.kernels.builder import Expr
from tvm_stack.kernels.gpu import gemm, mma_tiling, split_k
from tvm_stack.kernels.gpu.block import GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.gemv import gemv
from tvm_stack.kernels.gpu.hopper import fp8
from tvm_stack.kernels.gpu.hopper import gemm as warpgroup_gemm
from tvm_stack.kernels.gpu.hopper.packed import PackedWeights
from tvm_stack.kernels.gpu.hopper.tiling import choices
from tvm_stack.kernels.gpu.layer import Layer
from tvm_stack.kernels.gpu.matrix import Weights
from tvm_stack.kernels.gpu.mma_gemm import Block
from tvm_stack.kernels.gpu.mma_lean import Int8Block, LeanBlock
from tvm_stack.kernels.gpu.mma_unpacked import UnpackedBlock
from tvm_stack.kernels.gpu.schedule import Gpu, power_above
from tvm_stack.ops import GroupedLinear, Linear, Matrix, Stack

_METHODS: dict[str, type[Block]] = {
    "basic": Block,
    "lean": LeanBlock,
    "int8": Int8Block,
    "unpacked": UnpackedBlock,
}


@dataclass(frozen=True)
class Kernel:
    first: int  # the fewest tokens that it takes
    launch: Callable[[GpuBuilder, Layer], None]
    order: object  # equal for kernels that sum in the same order


def input_dtype(gpu: Gpu, matrix: Matrix) -> str:
    if gpu.profile.int8_dot and matrix.format.integer:
        return "float32"  # Quantize reads f32
    if gpu.profile.matrix_unit == "cooperative":
        return "float32" if matrix.format.dtype in ("bfloat16", "float32") else "float16"
    if not mma_tiling.tilings(gpu, matrix):
        return "float32"
    return "bfloat16" if matrix.format.dtype == "bfloat16" else "float16"


def is_packed(gpu: Gpu, matrix: Matrix) -> bool:
    return gpu.has_warpgroups and not isinstance(matrix, Stack) and input_dtype(gpu, matrix) != "float32"


def rounds_to(gpu: Gpu, matrix: Matrix) -> str:
    form = matrix.format
    if is_packed(gpu, matrix):
        return "e4m3" if form.multiplies_e4m3 else ""
    has_int8_tiles = gpu.has_matrix_unit and input_dtype(gpu, matrix) != "float32"
    return "int8" if has_int8_tiles and form.quantized and groups_of(form).plain else ""


def reader(gpu: Gpu, matrix: Matrix) -> type[Weights]:
    return PackedWeights if is_packed(gpu, matrix) else Weights


def gemv_tokens(gpu: Gpu, op: Linear) -> int:
    """The most tokens that a GEMV takes. Integer weights come so fast that a matrix unit pays sooner."""
    most, mma = gpu.schedule.gemv.max_tokens, gpu.schedule.tensor
    if op.x_dtype == "float32" or not mma:
        return most
    return min(most, mma.integer_gemv_tokens if op.matrix.format.quantized else mma.gemv_tokens)


def linear(gpu: Gpu, op: Linear) -> tirx.PrimFunc:
    b = GpuBuilder(gpu)
    partial_sums, found = split_k.scratch(gpu, op.matrix), kernels(gpu, op)
    layer = Layer(b, op, reader(gpu, op.matrix), partial_sums or fp8.scratch(op), counts=bool(partial_sums))
    tokens = ordered_tokens(b, layer, found, layer.tokens)
    if rounding := _fp8_kernels(gpu, op):  # no kernel takes 0 tokens
        rounds = tirx.all(tirx.Not(layer.deterministic), layer.tokens >= rounding[0].first)
        with b.when(rounds):
            fp8.round_activations(b, layer)
        _branch(b, layer, rounding, tirx.Select(rounds, layer.tokens, b.index(0)))
        tokens = tirx.Select(rounds, b.index(0), tokens)
    choose(b, layer, found, tokens)
    return b.finish()


def grouped_kernels(gpu: Gpu, op: GroupedLinear) -> list[Kernel]:
    """Each kernel's `first` counts tokens, and not an expert's rows."""
    found: list[Kernel] = []
    for kernel in kernels(gpu, op.linear, op.experts, op.k):
        # A kernel starts half a row early: some experts get more than the average, and some get none.
        first = (2 * kernel.first - 3) * op.experts // (2 * op.k) + 1
        found.append(replace(kernel, first=max(first, found[-1].first + 1) if found else 1))
    return found


def switches(gpu: Gpu, op: Linear | GroupedLinear) -> list[int]:
    """The token counts, within a step's, at which each kernel first takes over."""
    found = kernels(gpu, op) + _fp8_kernels(gpu, op) if isinstance(op, Linear) else grouped_kernels(gpu, op)
    firsts = {kernel.launch: kernel.first for kernel in reversed(found)}
    return sorted(first for first in firsts.values() if first <= gpu.profile.max_step_tokens)


def ordered_tokens(b: GpuBuilder, layer: Layer, found: list[Kernel], tokens: Expr) -> Expr:
    """The count to choose by. A deterministic call takes only kernels that sum as the last one does."""
    alike = len(found) - 1
    while alike and found[alike - 1].order == found[-1].order:
        alike -= 1
    return tirx.max(tokens, tirx.Select(layer.deterministic, b.index(found[alike].first), b.index(1)))


def choose(b: GpuBuilder, layer: Layer, found: list[Kernel], tokens: Expr) -> None:
    _branch(b, layer, found, tokens)
    layer.launch_norm()


def _branch(b: GpuBuilder, layer: Layer, found: list[Kernel], tokens: Expr) -> None:
    tokens = b.let(tokens, "tokens")
    ranges = defaultdict(list)  # one kernel may take several
    for kernel, after in zip(found, [*found[1:], None], strict=True):
        ranges[kernel.launch].append(
            tirx.all(tokens >= kernel.first, *([tokens < after.first] if after else []))
        )
    for launch, conditions in ranges.items():
        with layer.kernel(min(each.first for each in found if each.launch is launch), tirx.any(*conditions)):
            launch(b, layer)


def kernels(gpu: Gpu, op: Linear, experts: int = 0, k: int = 0) -> list[Kernel]:
    """With `experts`, of which a token chooses k, each kernel's `first` counts the rows of one expert."""
    if op.x_dtype not in ("float32", wanted := input_dtype(gpu, op.matrix)):
        raise BuildError(f"{op} has {op.x_dtype} activations, and {gpu.profile.name} takes {wanted} for it.")
    if op.x_dtype != "float32" and not experts and is_packed(gpu, op.matrix):
        return _warpgroup_kernels(gpu, op.matrix)
    mma = gpu.schedule.tensor if op.x_dtype != "float32" and gpu.has_matrix_unit else None
    # Once choices have been sorted, the smallest MMA tile serves them as well as a GEMV would.
    most = 1 if experts and mma else gemv_tokens(gpu, op)
    found = [Kernel(1, partial(gemv, tokens=1), "one token")]
    if most > 1:
        tokens = min(gpu.schedule.gemv.tokens, power_above(most))
        found.append(Kernel(2, partial(gemv, tokens=tokens), "few tokens"))
    tiles: list[tuple[int, int, Callable[[GpuBuilder, Layer], None], object]]  # tokens, rows, launch, order
    if mma:
        tiles = [
            (x.tokens, x.rows, partial(_METHODS[x.method].launch, tiling=x), x.order)
            for x in mma_tiling.tilings(gpu, op.matrix, op.rounds_to)
        ]
    else:
        tiles = [
            (x.tile.tokens, x.tile.rows, partial(gemm.gemm, tiling=x), x.slices)
            for x in gemm.tilings(gpu, op)
        ]
    longest = gpu.profile.max_step_tokens * k // experts + 1 if experts else gpu.profile.max_step_tokens
    busy_blocks = (mma or gpu.schedule.gemm).busy_blocks
    for index, (tokens, rows, launch, order) in enumerate(tiles):
        first = most + 1
        if index:  # a larger tile waits until it is half full and makes enough blocks
            token_blocks = ceil_div(busy_blocks, ceil_div(op.matrix.rows, rows) * (experts or 1))
            first = max(tokens // 2, tokens * (token_blocks - 1), found[-1].first) + 1
        if not index or first <= longest:
            found.append(Kernel(first, launch, order))
    return found


def _warpgroup_kernels(gpu: Gpu, matrix: Matrix, fp8: bool = False) -> list[Kernel]:
    """A deterministic call splits no tile, so all that multiply by the same instruction sum in one order."""
    found = choices(gpu, matrix, fp8)
    launches = {tiling: partial(warpgroup_gemm.gemm, tiling=tiling) for _, tiling in found}
    return [Kernel(first, launches[tiling], tiling.by_warps) for first, tiling in found]


def _fp8_kernels(gpu: Gpu, op: Linear) -> list[Kernel]:
    """Where the schedule has them, they take the long steps that need not be deterministic."""
    return _warpgroup_kernels(gpu, op.matrix, fp8=True) if op.rounds_to == "e4m3" else []
