"""A whole profile of a model that was loaded for the purpose, and is used for nothing afterwards."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import cast

import tvm

from tvm_stack.artifact.modalities import Modality
from tvm_stack.engine.model import LanguageModel
from tvm_stack.engine.tensor.inputs import Array, check_inputs
from tvm_stack.engine.tensor.model import TensorModel
from tvm_stack.profiling.ceilings import CeilingMeter
from tvm_stack.profiling.language import LanguageProfiler
from tvm_stack.profiling.report import Phase, Profile
from tvm_stack.profiling.samples import Samples
from tvm_stack.profiling.tensor import TensorProfiler
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.tensor.runner import TensorRunner
from tvm_stack.runtime.towers import VmTower
from tvm_stack.support.phrases import counted

PHASES = ("decode", "prefill")
CONTEXT, PROMPT_TOKENS = 128, 512  # or as many as fit
_AGREEMENT = 0.15  # how near the parts' sum must be to the time through the engine

Progress = Callable[[str], None]


def profile_language(
    model: LanguageModel,
    folder: Path,
    phases: Sequence[str] = PHASES,
    batch: int = 1,
    context: int | None = None,
    prompt_tokens: int | None = None,
    rounds: int = 3,
    progress: Progress = lambda line: None,
    tower_inputs: Mapping[Modality, Mapping[str, Array]] | None = None,
) -> Profile:
    """After the `phases`, it profiles each tower that is given inputs."""
    profiler = LanguageProfiler(model, progress)
    context = context or max(min(CONTEXT, profiler.longest_context), 1)
    prompt_tokens = prompt_tokens or max(min(PROMPT_TOKENS, profiler.longest_prompt), 1)
    profiler.check(
        batch, context if "decode" in phases else None, prompt_tokens if "prefill" in phases else None
    )
    work = {
        "decode": partial(profiler.decode, batch, context, rounds),
        "prefill": partial(profiler.prefill, prompt_tokens, rounds),
    }
    runner, chosen = profiler.runner, [work[phase] for phase in phases]
    for modality, inputs in (tower_inputs or {}).items():
        tower = cast(VmTower, runner.towers[modality])
        check_inputs(tower.info, inputs)
        own = TensorProfiler(tower.runner, tower.info, partial(_encode, tower), progress)
        chosen.append(partial(own.run, inputs, rounds, f"encode {modality}", f"The {modality} tower"))
    return _profile(model.name, folder, runner.choice, runner.threads, chosen, progress)


def profile_tensors(
    model: TensorModel, inputs: Mapping[str, Array], rounds: int = 3, progress: Progress = lambda line: None
) -> Profile:
    check_inputs(model.info, inputs)
    runner = cast(TensorRunner, model._engine._step)
    work = partial(TensorProfiler(runner, model.info, model.run, progress).run, inputs, rounds)
    return _profile(model.name, model.folder, runner.choice, runner.threads, [work], progress)


def _encode(tower: VmTower, inputs: Mapping[str, Array]) -> None:
    tower.encode(check_inputs(tower.info, inputs))


def _profile(
    name: str,
    folder: Path,
    choice: Choice,
    threads: int,
    work: Sequence[Callable[[], Samples]],
    progress: Progress,
) -> Profile:
    meter, taken = CeilingMeter(folder, choice, threads), []
    progress("ceilings")
    meter.measure()
    for take in work:
        taken.append(take())
        meter.measure()
    phases = [samples.phase(meter.ceilings) for samples in taken]
    device = choice.card.name if choice.card else counted(threads, "thread")
    if choice.kind == "cuda":  # its card has only the chip's name
        device = str(tvm.device(choice.kind, choice.index).device_name).strip("\0")
    notes = [*_device_notes(choice, device), *meter.notes, *_figure_notes(phases, choice)]
    return Profile(name, choice.library.target, device, meter.ceilings, phases, notes)


def _device_notes(choice: Choice, device: str) -> list[str]:
    notes, card = [], choice.card
    if card and (card.software or "emulator" in device):
        kind = "a software device" if card.software else "an emulated device"
        notes.append(f"{device} is {kind}: these figures say nothing of a real GPU.")
    if card:
        notes.append(
            "Each kernel was launched alone and waited for, so its time includes the launch. A real step "
            "overlaps launches, and may take less than the sum."
        )
    return notes


def _figure_notes(phases: list[Phase], choice: Choice) -> list[str]:
    notes = [
        f"The parts of {phase.name} add up to {phase.accounted / phase.seconds:.0%} of its time through the "
        "engine: the machine's speed changed between the two. Try a higher --repeat."
        for phase in phases
        if choice.kind == "cpu" and abs(phase.accounted / phase.seconds - 1) > _AGREEMENT
    ]
    if any(row.bound == "memory" and (row.of_ceiling or 0) > 1 for phase in phases for row in phase.kernels):
        notes.append("The memory ceiling is main memory's. A kernel passes it when its data is in a cache.")
    return notes
