"""What a model's towers ask of the memory plan."""

import bisect
import math
from collections.abc import Mapping

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.modalities import Modality
from tvm_stack.artifact.tensors import TensorInfo
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.memory import TowerNeeds, parameter_bytes
from tvm_stack.runtime.tensor.memory import Shapes, StepMemory

_GPU_PIECES = 8  # tiles or windows in one run, if there is room. A CPU gains nothing by more than one.
_MOST_ROWS = 16384  # of one piece that is planned for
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
    most_rows = min(model.max_source or context or model.max_context, _MOST_ROWS)
    for modality, choice in tower_choices(manifest, decoder).items():
        info = manifest.towers[modality].tensors
        memory = StepMemory(info, choice.library.buffers)

        def rows(size: int, info: TensorInfo = info, memory: StepMemory = memory) -> int:
            return memory.output_bytes(shapes_near(info, size, 1))[0] // (4 * model.media_width)

        largest = bisect.bisect_right(range(1, _LARGEST_SIZE), most_rows, key=rows)
        whole = shapes_near(info, largest, info.most_rows or 1)
        item = (
            memory.input_bytes(whole) + 2 * memory.output_bytes(whole)[0] if most_pieces(info, choice) else 0
        )
        needs = TowerNeeds(
            needs.weight_bytes + parameter_bytes(choice.library),
            max(needs.least_scratch, memory.step_bytes(shapes_near(info, 1, 1))),
            max(
                needs.most_scratch,
                memory.step_bytes(shapes_near(info, largest, most_pieces(info, choice) or 1)),
            ),
            max(needs.item_bytes, item),
            max(needs.step_tokens, rows(1) if modality in model.two_way else 0),
        )
    return needs


def shapes_near(info: TensorInfo, size: int, pieces: int) -> Shapes:
    """Of inputs whose free dimensions, but for the batch, are as near to `size` as they may be."""
    batch = info.inputs[0].shape[0] if info.batched else None

    def near(name: str) -> int:
        limits = info.dimension(name)
        return int(min(max(pieces if name == batch else size, limits.least), limits.most or math.inf))

    return tuple(tuple(near(x) if isinstance(x, str) else x for x in spec.shape) for spec in info.inputs)
