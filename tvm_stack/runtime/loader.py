"""Putting a checked artifact on a device."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.errors import DeviceError
from tvm_stack.runtime.batch import Runner
from tvm_stack.runtime.devices import Choice, choose_device, first_that_loads
from tvm_stack.runtime.host import thread_count
from tvm_stack.runtime.memory import MemoryPlan, plan_memory
from tvm_stack.runtime.step_size import chip_name


def load_runners(
    artifacts: Sequence[tuple[Path, Manifest]],
    device: str,
    threads: int | None,
    max_context: int | None,
    memory: int | str | None,
    max_batch: int | None,
    deterministic: bool = False,
    step_tokens: int | None = None,
) -> list[Runner]:
    """A model and, after it, any draft model, on one device and within one budget."""
    if drafts := [folder for folder, manifest in artifacts[1:] if manifest.ranks]:
        raise DeviceError(f"The draft model {drafts[0]} is split among ranks. Build it for one device.")
    if artifacts[0][1].ranks:
        from tvm_stack.runtime.parallel.loader import load_ranks
        from tvm_stack.runtime.parallel.local import RankOptions
        from tvm_stack.runtime.parallel.place import launched_place

        budget = None if memory is None else str(memory)
        options = RankOptions(device, threads, max_context, budget, max_batch, deterministic, step_tokens)
        return load_ranks(artifacts, options, launched_place())
    count = thread_count(threads)
    return first_that_loads(
        artifacts[0][1],
        device,
        lambda choice: _load(
            artifacts, choice, count, max_context, memory, max_batch, deterministic, step_tokens
        ),
    )


def _load(
    artifacts: Sequence[tuple[Path, Manifest]],
    first: Choice,
    threads: int,
    max_context: int | None,
    memory: int | str | None,
    max_batch: int | None,
    deterministic: bool,
    step_tokens: int | None,
) -> list[Runner]:
    if deterministic and first.kind != "cpu" and not first.library.switches_order:
        raise DeviceError(
            f"--deterministic was asked for, and the library {first.library.target} was built before it had "
            f"that switch. Rebuild it with `tvmstack build ARTIFACT --target {first.kind}`, or use the CPU."
        )
    choices = [
        first,
        *(choose_device(manifest, f"{first.kind}:{first.index}") for _, manifest in artifacts[1:]),
    ]
    loads = [
        (manifest.model, choice.library) for (_, manifest), choice in zip(artifacts, choices, strict=True)
    ]
    free, chip = first.free_memory(), chip_name(first.library, first.index)
    plan = plan_memory(loads, free, memory, max_context, max_batch, first.card, chip, step_tokens)
    # A draft model chooses no token, so it keeps the fast order.
    return [
        make_runner(folder, manifest, choice, plan, threads, deterministic and choice is first)
        for (folder, manifest), choice in zip(artifacts, choices, strict=True)
    ]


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


def import_tvm() -> None:
    """TVM's FFI imports torch if it can, which costs seconds and 200 MB. Hide it for that moment."""
    if sys.modules.get("tvm"):
        return
    hide = "torch" not in sys.modules
    if hide:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        with _quick_type_lookups():
            import tvm  # noqa: F401
    finally:
        if hide:
            del sys.modules["torch"]


@contextmanager
def _quick_type_lookups() -> Iterator[None]:
    """Without its compiler, TVM looks up some 150 types that are absent.

    Each miss is a C++ exception, whose backtrace reads the symbols of every loaded library: 0.3 s and 25 MB
    in all. This answers from the list of types instead. The FFI's version is pinned.
    """
    from tvm_ffi import core, registry

    look_up, known = core._object_type_key_to_index, set[str]()

    def checked(type_key: str) -> int | None:
        if type_key not in known:
            known.update(registry.get_registered_type_keys())
        return look_up(type_key) if type_key in known else None

    core._object_type_key_to_index = checked
    try:
        yield
    finally:
        core._object_type_key_to_index = look_up
