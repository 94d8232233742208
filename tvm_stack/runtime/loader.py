"""Putting a checked artifact on a device."""

from collections.abc import Sequence
from pathlib import Path

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.errors import DeviceError
from tvm_stack.runtime.batch import Runner
from tvm_stack.runtime.devices import Choice, first_that_loads
from tvm_stack.runtime.memory import MemoryPlan, plan_memory
from tvm_stack.runtime.options import LoadOptions
from tvm_stack.runtime.preparer import Preparer
from tvm_stack.runtime.step_size import chip_name
from tvm_stack.support.host import thread_count
from tvm_stack.support.tvm_import import import_tvm


def load_runners(
    artifacts: Sequence[tuple[Path, Manifest]], options: LoadOptions, preparer: Preparer
) -> list[Runner]:
    """A model and, after it, any draft model, on one device and within one budget."""
    if drafts := [folder for folder, manifest in artifacts[1:] if manifest.ranks]:
        raise DeviceError(f"The draft model {drafts[0]} is split among ranks. Build it for one device.")
    folder, manifest = artifacts[0]
    if manifest.ranks:
        from tvm_stack.runtime.parallel.loader import load_ranks
        from tvm_stack.runtime.parallel.place import launched_place

        return load_ranks(artifacts, options, preparer, launched_place())
    threads = thread_count(options.threads)
    return first_that_loads(
        manifest,
        options.device,
        lambda choice: _load(artifacts, choice, threads, options, preparer),
        lambda choice: preparer.seconds(folder, manifest, choice, threads),
    )


def _load(
    artifacts: Sequence[tuple[Path, Manifest]],
    first: Choice,
    threads: int,
    options: LoadOptions,
    preparer: Preparer,
) -> list[Runner]:
    first = preparer.prepared(*artifacts[0], first, threads)
    choices = [first, *(draft_choice(*draft, first, threads, preparer) for draft in artifacts[1:])]
    pairs = list(zip(artifacts, choices, strict=True))
    plan = plan_for([(manifest, choice) for (_, manifest), choice in pairs], options)
    # A draft model chooses no token, so it keeps the fast order.
    return [
        make_runner(folder, manifest, choice, plan, threads, options.deterministic and choice is first)
        for (folder, manifest), choice in pairs
    ]


def draft_choice(folder: Path, manifest: Manifest, model: Choice, threads: int, preparer: Preparer) -> Choice:
    """The first of a draft model's libraries that passes on the model's own device."""
    device = f"{model.kind}:{model.index}"
    return first_that_loads(manifest, device, lambda each: preparer.prepared(folder, manifest, each, threads))


def plan_for(loads: Sequence[tuple[Manifest, Choice]], options: LoadOptions, sharers: int = 1) -> MemoryPlan:
    """Plans for models on one device, whose free memory is split among `sharers` processes."""
    first, libraries = loads[0][1], [(manifest.model, choice.library) for manifest, choice in loads]
    free, chip = first.free_memory() // sharers, chip_name(first.library, first.index)
    asked = options.memory, options.max_context, options.max_batch
    return plan_memory(libraries, free, *asked, first.card, chip, options.step_tokens)


def make_runner(
    folder: Path,
    manifest: Manifest,
    choice: Choice,
    plan: MemoryPlan,
    threads: int,
    deterministic: bool = False,
) -> Runner:
    import_tvm()
    from tvm_stack.runtime.gpu_runner import GpuRunner
    from tvm_stack.runtime.runner import VmRunner

    kind = GpuRunner if choice.library.step else VmRunner
    return kind(folder, manifest, choice, plan, threads, deterministic)
