"""What a model's towers ask of the memory plan."""

import bisect
import math
from collections.abc import Mapping

from tvm_stack.artifact.conditions import Term, evaluate, names_in
from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.modalities import Modality
from tvm_stack.artifact.tensors import TensorInfo
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.media_plan import TowerNeeds
from tvm_stack.runtime.memory import parameter_bytes
from tvm_stack.runtime.tensor.memory import Shapes, StepMemory

_GPU_PIECES = 8  # tiles or windows in one run, if there is room. A CPU gains nothing by more than one.
_LARGEST_SIZE = 2**24


def tower_choices(manifest: Manifest, decoder: Choice) -> Mapping[Modality, Choice]:
    """Each tower's library for the decoder's target. It has its variants if the decoder's choice does."""
    choices = {}
    for modality in manifest.towers:
        tower = manifest.of_tower(modality)
        library = next(each for each in tower.libraries if each.target == decoder.library.target)
        choices[modality] = decoder.towers.get(modality) or Choice(library, decoder.index, files=tower.files)
    return choices


def most_pieces(info: TensorInfo, choice: Choice) -> int | None:
    """How much of its inputs' first axis a tower takes in one run. None if that axis cannot be cut."""
    if not info.batched or info.most_rows == 1 != info.dimension(str(info.inputs[0].shape[0])).most:
        return None
    return 1 if choice.kind == "cpu" else min(info.most_rows or _GPU_PIECES, _GPU_PIECES)


def tower_needs(manifest: Manifest, decoder: Choice, context: int | None) -> TowerNeeds:
    """Towers run one at a time, so they share their scratch memory."""
    model, needs = manifest.model, TowerNeeds()
    for modality, choice in tower_choices(manifest, decoder).items():
        info = manifest.towers[modality].tensors
        memory, pieces = StepMemory(info, choice.library.buffers), most_pieces(info, choice)
        sizes = InputSizes(info, model.max_source or context or model.max_context)
        largest, whole = sizes.largest(pieces or 1), sizes.largest(info.most_rows or 1)[0]
        item = memory.input_bytes(whole) + 2 * memory.output_bytes(whole)[0] if pieces else 0
        needs = TowerNeeds(
            needs.weight_bytes + parameter_bytes(choice.library),
            max(needs.least_scratch, memory.step_bytes(sizes.smallest())),
            max(needs.most_scratch, *map(memory.step_bytes, largest)),
            max(needs.item_bytes, item),
            max(needs.step_tokens, sizes.rows(sizes.largest(1)[0]) if modality in model.two_way else 0),
        )
    return needs


class InputSizes:
    """The extremes of a tower's inputs. A condition such as `patches == 4 * h * w` ties one size."""

    def __init__(self, info: TensorInfo, most_rows: int) -> None:
        """No piece that gives more rows could be read."""
        self._info, self._most_rows, self._memory = info, most_rows, StepMemory(info)
        self._batch = str(info.inputs[0].shape[0]) if info.batched else ""
        names = dict.fromkeys(size for spec in info.inputs for size in spec.shape if isinstance(size, str))
        self._formulas: dict[str, int | str | Term] = {}
        for term in info.conditions:
            for name, formula in (
                ((term.left, term.right), (term.right, term.left)) if term.op == "==" else ()
            ):
                taken = {*self._formulas, *(each for x in self._formulas.values() for each in names_in(x))}
                if name in names and name not in {*taken, *names_in(formula)}:
                    self._formulas[str(name)] = formula
        self._free = [name for name in names if name not in self._formulas]

    def rows(self, shapes: Shapes) -> int:
        return self._memory.output_bytes(shapes)[0] // (4 * int(self._info.outputs[0].shape[-1]))

    def smallest(self) -> Shapes:
        return self._shapes(self._sizes([], 1, 1))

    def largest(self, pieces: int) -> list[Shapes]:
        """With all free sizes alike, and then with each one alone, as in a thin strip."""
        growing = [name for name in self._free if name != self._batch]
        choices = [growing, *([name] for name in growing if len(growing) > 1)]
        return [self._shapes(self._sizes(names, self._limit(names), pieces)) for names in choices]

    def _limit(self, growing: list[str]) -> int:
        """The least size at which the input is as large as it may be, or a little larger."""

        def is_full(size: int) -> bool:
            sizes = self._sizes(growing, size, 1)
            full = any(
                sizes[name] >= (self._info.dimension(name).most or math.inf) for name in self._formulas
            )
            return full or self.rows(self._shapes(sizes)) >= self._most_rows

        return bisect.bisect_left(range(_LARGEST_SIZE), True, key=is_full)

    def _sizes(self, growing: list[str], size: int, pieces: int) -> dict[str, int]:
        sizes = {}
        for name in self._free:
            limits, wanted = self._info.dimension(name), size if name in growing else 1
            sizes[name] = max(pieces if name == self._batch else wanted, limits.least)
            sizes[name] = min(sizes[name], limits.most or sizes[name])
        for name, formula in self._formulas.items():
            sizes[name] = evaluate(formula, sizes)
        return sizes

    def _shapes(self, sizes: Mapping[str, int]) -> Shapes:
        return tuple(tuple(evaluate(size, sizes) for size in spec.shape) for spec in self._info.inputs)
