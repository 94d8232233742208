"""Putting a checked artifact on a device."""

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import msgspec

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.modalities import tower_folder
from tvm_stack.errors import DeviceError
from tvm_stack.runtime.batch import Runner
from tvm_stack.runtime.devices import Choice, first_that_loads
from tvm_stack.runtime.memory import MemoryPlan, plan_memory
from tvm_stack.runtime.offload.plan import Planner, choose_split
from tvm_stack.runtime.offload.report import describe
from tvm_stack.runtime.offload.split import Split
from tvm_stack.runtime.options import LoadOptions
from tvm_stack.runtime.preparer import Preparer
from tvm_stack.runtime.step_size import chip_name
from tvm_stack.runtime.tower_plan import tower_choices, tower_needs
from tvm_stack.support.host import thread_count
from tvm_stack.support.tvm_import import import_tvm

Loads = Sequence[tuple[Manifest, Choice]]
_Result = TypeVar("_Result")


def load_runners(
    artifacts: Sequence[tuple[Path, Manifest]], options: LoadOptions, preparer: Preparer
) -> list[Runner]:
    """A model and, after it, any draft model, on one device and within one budget."""
    if drafts := [folder for folder, manifest in artifacts[1:] if manifest.ranks]:
        raise DeviceError(f"The draft model {drafts[0]} is split among ranks. Build it for one device.")
    if drafts := [folder for folder, manifest in artifacts[1:] if manifest.model.max_source]:
        raise DeviceError(f"The draft model {drafts[0]} is an encoder-decoder. Take a decoder alone.")
    # A draft model reads the placeholders' ids, and no rows.
    drafting = [(folder, msgspec.structs.replace(each, towers={})) for folder, each in artifacts[1:]]
    (folder, manifest), artifacts = artifacts[0], [artifacts[0], *drafting]
    if manifest.ranks:
        from tvm_stack.runtime.parallel.loader import load_ranks
        from tvm_stack.runtime.parallel.place import launched_place

        return load_ranks(artifacts, options, preparer, launched_place())
    threads = thread_count(options.threads)
    return on_best_device(
        folder,
        manifest,
        options,
        preparer,
        lambda choice: _load(artifacts, choice, threads, options, preparer),
    )


def on_best_device(
    folder: Path,
    manifest: Manifest,
    options: LoadOptions,
    preparer: Preparer,
    use: Callable[[Choice], _Result],
) -> _Result:
    """Calls `use` with each choice that loading would try, with its towers and split, until one works."""
    threads, splits = thread_count(options.threads), manifest.generates and not manifest.ranks

    def placed(choice: Choice) -> Choice:
        return with_split([(manifest, choice)], options) if splits else choice

    def needs_host(choice: Choice) -> bool:
        try:
            return options.cpu_offload_gb is None and bool(placed(choice).split)
        except DeviceError:  # trying it gives the reason
            return False

    return first_that_loads(
        manifest,
        options.device,
        lambda choice: use(placed(with_towers(folder, manifest, choice, threads, preparer))),
        lambda choice: preparer.seconds(folder, manifest, choice, threads),
        needs_host,
    )


def _load(
    artifacts: Sequence[tuple[Path, Manifest]],
    first: Choice,
    threads: int,
    options: LoadOptions,
    preparer: Preparer,
) -> list[Runner]:
    checked, manifests = preparer.prepared(*artifacts[0], first, threads), [each for _, each in artifacts]
    drafts = [draft_choice(*draft, checked, threads, preparer) for draft in artifacts[1:]]
    # A draft model takes memory too, and a variant's layout may.
    first = with_split(list(zip(manifests, [checked, *drafts], strict=True)), options)
    if (first.split and first.split.key) != (checked.split and checked.split.key):
        first = preparer.prepared(*artifacts[0], first, threads)
    loads = list(zip(manifests, [first, *drafts], strict=True))
    plan = plan_for(loads, options)
    # A draft model chooses no token, so it keeps the fast order.
    runners = [
        make_runner(folder, manifest, choice, plan, threads, options.deterministic and choice is first)
        for (folder, _), (manifest, choice) in zip(artifacts, loads, strict=True)
    ]
    if first.split and options.cpu_offload_gb is None and not options.progress:  # a command shows its summary
        lines = describe(first, plan, threads).lines
        warnings.warn(
            " ".join([f"{first.kind}:{first.index} cannot hold the whole model.", *lines]), stacklevel=1
        )
    return runners


def with_towers(folder: Path, manifest: Manifest, choice: Choice, threads: int, preparer: Preparer) -> Choice:
    """Checks the towers' libraries, and selects their variants. The decoder's own check may then use them."""
    towers = {
        modality: preparer.prepared(
            folder / tower_folder(modality), manifest.of_tower(modality), own, threads
        )
        for modality, own in tower_choices(manifest, choice).items()
    }
    return replace(choice, towers=towers)


def draft_choice(folder: Path, manifest: Manifest, model: Choice, threads: int, preparer: Preparer) -> Choice:
    """The first of a draft model's libraries that passes on the model's own device."""
    device = f"{model.kind}:{model.index}"
    return first_that_loads(manifest, device, lambda each: preparer.prepared(folder, manifest, each, threads))


def with_split(loads: Loads, options: LoadOptions) -> Choice:
    """The first model's choice, with the weights that it must leave on the host. The others stay whole."""
    manifest, choice = loads[0]
    return replace(choice, split=choose_split(manifest, choice, options, _planner(loads, options, 1)))


def plan_for(loads: Loads, options: LoadOptions, sharers: int = 1) -> MemoryPlan:
    """Plans for models on one device, whose free memory is split among `sharers` processes."""
    return _planner(loads, options, sharers)(loads[0][1].split)


def _planner(loads: Loads, options: LoadOptions, sharers: int) -> Planner:
    (model, library), *drafts = ((manifest.model, choice.library) for manifest, choice in loads)
    first, most_free = loads[0][1], sys.maxsize if options.most_free is None else options.most_free
    free = functools.cache(lambda: min(first.free_memory() // sharers, most_free))

    def plan(split: Split | None) -> MemoryPlan:
        libraries = [(model, split.on_card(library) if split else library), *drafts]
        context = options.max_context if options.max_context is not None or not split else split.max_context
        tokens = options.step_tokens or (split.step_tokens if split else None)
        device = first.card, chip_name(library, first.index)
        sizes = options.memory, context, options.max_batch
        return plan_memory(libraries, free(), *sizes, *device, tokens, tower_needs(*loads[0], context))

    return plan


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
    from tvm_stack.runtime.offload.runner import SplitRunner
    from tvm_stack.runtime.runner import VmRunner

    kind = SplitRunner if choice.split else GpuRunner if choice.library.step else VmRunner
    return kind(folder, manifest, choice, plan, threads, deterministic)
