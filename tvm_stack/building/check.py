"""Each build runs its fused graph beside the source model: every layer, at f32, on two interleaved sequences.

Our ops run as their NumPy references and TVM compiles the others, so the check is the same for any target.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import tvm
from msgspec.structs import replace
from numpy.typing import NDArray

from tvm_stack.artifact.manifest import ModelInfo
from tvm_stack.artifact.weights import Weight
from tvm_stack.compiler.passes.folding import writes_own_pages
from tvm_stack.errors import first_line
from tvm_stack.frontend.decoder.importer import refusal
from tvm_stack.frontend.decoder.source import SourceModel
from tvm_stack.ir.calls import OpCall
from tvm_stack.ops import PAGE_SIZE, Attention, GroupedLinear, Linear, Recurrent, TopK
from tvm_stack.ops.recurrent import own_slots, plan_runs
from tvm_stack.quant.importance import Importance
from tvm_stack.quant.interpreter import ExpertReader, Interpreter, layer_inputs, write_sources
from tvm_stack.quant.products import wide_product
from tvm_stack.quant.store import Shifted, WeightSource

Array = NDArray[Any]

_LENGTH = 24  # of each sequence: past the end of a page
TOLERANCE = 2e-4  # of the logits' spread; f32 rounding gives about 1e-6
LOOSEST = 0.02  # for a model that amplifies its own rounding errors
_NEAR_TIE = 1e-5  # of a router's largest score: rounding may put two scores this close in either order
_ATTEMPTS = 3
_RULED_OUT = -1e4  # a model gives a logit this low to a token that it must never write


def check_graph(
    mod: tvm.IRModule,
    source: SourceModel,
    model: ModelInfo,
    importance: Importance | None = None,
    weights: WeightSource | None = None,
) -> float:
    """The largest error of a token's logits, over their spread. Raises if rounding cannot explain it.

    It shows `importance` each matrix's inputs. `weights` is for a graph whose weights are not the source's
    own tensors.
    """
    length = min(_LENGTH, model.length_rule.threshold if model.length_rule else model.max_context)
    # Where RoPE follows the length of the text, the second sequence is the start of the longest text.
    lengths = length, model.max_context
    for seed in range(_ATTEMPTS):
        tokens = np.random.default_rng(seed).integers(
            model.input_vocab_size, size=(2, length), dtype=np.int32
        )
        interpreter = StepInterpreter(weights or Shifted(source), importance)
        with _refusing(source):
            ours = interpreter.logits(mod, tokens, lengths, source.encoded(tokens))
        expected = source_logits(source, tokens, lengths)
        error_found = largest_error(ours, expected)
        # After a near tie the two sides may have chosen different experts, and both be right.
        if error_found <= TOLERANCE or not interpreter.met_near_tie:
            break
    if error_found <= TOLERANCE:
        return error_found
    # How far the source moves when its own weights change in their last bits.
    if error_found <= LOOSEST and error_found <= 20 * largest_error(
        source.logits(tokens, 1 + 2**-22, lengths), expected
    ):
        return error_found
    raise refusal(
        source,
        f"the imported graph does not reproduce it (the logits differ from Transformers' by "
        f"{error_found:.2g} of their spread, where {TOLERANCE:g} is allowed). "
        "It probably handles positions or masks in a way of its own",
    )


def source_logits(
    source: SourceModel, tokens: NDArray[np.int32], lengths: tuple[int, int] | None = None
) -> Array:
    """Raises unless Transformers gives finite logits for [sequences, length] tokens."""
    with _refusing(source):
        logits = source.logits(tokens, lengths=lengths)
    if not np.isfinite(logits).all():
        raise refusal(source, "Transformers itself gives it logits that are not finite")
    return logits


@contextlib.contextmanager
def _refusing(source: SourceModel) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise refusal(
            source, f"it could not be checked against Transformers ({first_line(error)})"
        ) from error


def largest_error(ours: Array, expected: Array) -> float:
    return float(np.sqrt(np.square(relative_errors(ours, expected)).mean(axis=-1)).max())


def relative_errors(ours: Array, expected: Array, axis: int | None = -1) -> Array:
    """Each logit's error over their spread along `axis`, to which a ruled-out token's logit adds nothing."""
    ruled_out = expected <= _RULED_OUT
    spread = expected.astype(np.float64).std(axis=axis, keepdims=True, where=~ruled_out)
    return np.abs(ours - expected) / np.where(ruled_out, -expected, np.maximum(spread, 1e-6))


class StepInterpreter(Interpreter):
    def __init__(self, source: WeightSource, importance: Importance | None = None) -> None:
        super().__init__(source)
        self._importance = importance
        self.met_near_tie = False
        self._pools: dict[int, Array] = {}
        self._source_rows = 0  # of each sequence of an encoder-decoder
        self._slots: dict[int, Array] = {}
        self.plan: list[Array] = []  # the positions, sequences and block table of the step that runs

    def logits(
        self,
        mod: tvm.IRModule,
        tokens: NDArray[np.int32],
        lengths: tuple[int, int],
        encoded: Array | None = None,
    ) -> Array:
        length, self._source_rows = tokens.shape[1], 0 if encoded is None else encoded.shape[1]
        cut, pages = length * 3 // 4, -(-length // PAGE_SIZE)
        steps = [
            [(0, 0, cut), (1, 0, length - cut)],
            [(1, length - cut, length - 1), (0, cut, length)],
            [(1, length - 1, length)],
        ]
        block_table = np.arange(2 * pages)[::-1].reshape(pages, 2).T
        logits: dict[tuple[int, int], Array] = {}
        with self.running(mod, opt_level=0) as vm:
            write_sources(vm, encoded)
            for step in steps:
                places = [(sequence, p) for sequence, start, end in step for p in range(start, end)]
                sequences, positions = np.array(places, np.int32).reshape(-1, 2).T.copy()
                self.plan = [positions, sequences, block_table]
                inputs = tokens[sequences, positions], positions, np.take(lengths, sequences)
                states = vm["layers"](*layer_inputs(mod, *inputs))
                rows = np.arange(len(places), dtype=np.int32)[::-1].copy()
                result = vm["head"](tvm.runtime.tensor(rows), *states).numpy()
                logits.update(zip(reversed(places), result, strict=True))
        return np.stack([logits[place] for place in sorted(logits)]).reshape(2, length, -1)

    def evaluate(self, call: OpCall, inputs: list[Array]) -> Array:
        op, weight = call.op, call.weight
        if isinstance(op, Attention) and not writes_own_pages(op):
            return self._cross(replace(op, kv_dtype="float32"), call.layer, inputs)
        if isinstance(op, Attention):
            op = replace(op, kv_dtype="float32")
            pool = self._pools.setdefault(call.layer, op.empty_pool(self.plan[2].size))
            plan = [*self.plan, self.plan[0]][: len(op.plan)]  # a token of text ends at its own position
            return op.reference(inputs, plan, pool, self.whole(weight) if weight else None)
        if isinstance(op, Recurrent):
            positions, sequences, table = self.plan[:3]
            sources, slots = own_slots(positions, sequences, len(table))
            pool = self._slots.setdefault(call.layer, op.empty_pool(len(table), "float32"))
            named = dict(zip(op.sources, inputs, strict=True))
            return op.reference(plan_runs(sequences, sources), slots, pool, **named)
        if isinstance(op, Linear | GroupedLinear) and weight:
            return self._multiply(op, weight, *inputs)
        if isinstance(op, TopK):
            ranked = -np.sort(-inputs[0], axis=1)
            gaps = -np.diff(ranked[:, op.k - 1 : op.k + 1], axis=1)
            self.met_near_tie |= bool((gaps <= _NEAR_TIE * np.abs(ranked[:, :1])).any())
        return super().evaluate(call, inputs)

    def _cross(self, op: Attention, layer: int, inputs: list[Array]) -> Array:
        """Either half of a cross-attention."""
        rows = self._source_rows
        table = np.arange(2 * -(-rows // PAGE_SIZE)).reshape(-1, 2).T
        pool = self._pools.setdefault(layer, op.empty_pool(table.size))
        if op.cross:
            return op.reference(inputs, [*self.plan[:2], table, np.full_like(self.plan[0], rows - 1)], pool)
        sequences, positions = np.divmod(np.arange(2 * rows), rows)
        op.reference(inputs, [positions, sequences, table], pool)
        return np.zeros((2 * rows, 1))

    def _multiply(self, op: Linear | GroupedLinear, weight: Weight, x: Array, *rest: Array) -> Array:
        slices = self.source.slices(weight)
        # Experts that each have inputs of their own get too few of these tokens to tell anything.
        if self._importance and (isinstance(op, Linear) or op.shared_input):
            self._importance.observe(weight, x)
        if isinstance(op, GroupedLinear):
            return op.reference(x, ExpertReader(slices, op.linear.matrix.rows).read, *rest)
        products = [wide_product(torch.from_numpy(x), torch.from_numpy(rows)) for rows in slices]
        return op.epilogue(torch.cat(products, dim=1).numpy(), *rest)
