"""Loading one rank. All take the same steps, and after each they compare notes."""

import hashlib
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TypeVar

import msgspec

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.errors import ArtifactError, DeviceError, GenerationError, TvmStackError
from tvm_stack.runtime.batch import PageGroup, Runner
from tvm_stack.runtime.devices import Choice, choose_device
from tvm_stack.runtime.drivers import driver
from tvm_stack.runtime.host import thread_count, usable_cores
from tvm_stack.runtime.loader import import_tvm, make_runner
from tvm_stack.runtime.memory import MemoryPlan, plan_memory
from tvm_stack.runtime.parallel.local import LocalRanks, RankOptions
from tvm_stack.runtime.parallel.place import Place
from tvm_stack.runtime.step_size import StepSize, chip_name

if TYPE_CHECKING:
    from tvm_stack.runtime.parallel.group import Group
    from tvm_stack.runtime.parallel.runner import RankRunner

_Value = TypeVar("_Value")


def load_ranks(
    artifacts: Sequence[tuple[Path, Manifest]], options: RankOptions, place: Place | None
) -> list[Runner]:
    """Rank 0's runner, and after it any draft model's. Without a `place`, this starts the other ranks.

    On any other rank it runs rank 0's steps, and then ends the process.
    """
    folder, manifest = artifacts[0]
    size = len(manifest.ranks)
    if place and place.size != size:
        raise DeviceError(f"{folder} was built for {size} ranks, and torchrun has started {place.size}.")
    if importlib.util.find_spec("torch") is None:
        raise DeviceError(
            f"{folder} has {size} ranks, which need torch. Run it where tvmstack is installed whole."
        )
    if place and place.rank:
        follow(folder, lambda: manifest, options, place)
    thread_count(options.threads)
    # What can be refused is refused before the slow start.
    _choose(manifest.of_rank(0), options.device, place or Place(0, size, 0, size, None))
    with ExitStack() as undo:
        local = None if place else undo.enter_context(LocalRanks(folder, options, size))
        group = _join(local.place if local else place, local.check if local else lambda: None)
        undo.callback(group.close)
        undo.callback(group.fail, "Rank 0 could not load.")
        runner, choice = _load(folder, lambda: manifest, options, group, artifacts[1:])
        drafts = [
            make_runner(
                *draft, choose_device(draft[1], f"{choice.kind}:{choice.index}"), runner.plan, runner.threads
            )
            for draft in artifacts[1:]
        ]
        if local:
            runner.after_close = lambda: local.close(patient=not group.failure)
        undo.pop_all()
    return [runner, *drafts]


def follow(folder: Path, read: Callable[[], Manifest], options: RankOptions, place: Place) -> NoReturn:
    group, runner = _join(place, lambda: None), None
    try:
        runner, _ = _load(folder, read, options, group, ())
        runner.follow()
    except BaseException as error:
        group.fail(str(error))
        if not isinstance(error, TvmStackError | KeyboardInterrupt):
            sys.excepthook(type(error), error, error.__traceback__)
        elif not place.meeting or (runner and runner.failed_first):  # else rank 0 says it, on this terminal
            print(
                f"Error on rank {place.rank}: {str(error) or 'It was stopped.'}", file=sys.stderr, flush=True
            )
        os._exit(1)  # a collective may still be waiting
    group.close()
    sys.exit(0)


def _join(place: Place | None, check: Callable[[], None]) -> "Group":
    assert place
    import_tvm()  # first, or its FFI would compile an extension for torch
    from tvm_stack.runtime.parallel.group import Group

    return Group(place, check)


def _load(
    folder: Path,
    read: Callable[[], Manifest],
    options: RankOptions,
    group: "Group",
    drafts: Sequence[tuple[Path, Manifest]],
) -> tuple["RankRunner", Choice]:
    from tvm_stack.runtime.parallel.runner import RankRunner

    place = group.place
    whole = _step(group, "read", read)
    if len(set(group.exchange("artifact", hashlib.sha256(msgspec.json.encode(whole)).digest()))) > 1:
        raise ArtifactError(f"The ranks have different builds of {folder}. Copy one to all the machines.")
    manifest = whole.of_rank(place.rank)
    choice = _step(group, "choose", lambda: _choose(manifest, options.device, place))
    # Two libraries differ in their last bits, so they could route one token to different experts.
    ways = group.exchange(
        "library", (choice.library.target + " --deterministic" * options.deterministic).encode()
    )
    if len(set(ways)) > 1:
        found = "; ".join(f"rank {rank}: {way.decode()}" for rank, way in enumerate(ways))
        raise DeviceError(
            f"The ranks must run alike, and would not ({found}). Name one library with --device."
        )

    def plan() -> MemoryPlan:
        loads = [(manifest.model, choice.library)]
        loads += [(m.model, choose_device(m, f"{choice.kind}:{choice.index}").library) for _, m in drafts]
        card = choice.card
        free = choice.free_memory() // (1 if card and not card.software else place.local_size)
        asked, chip = (options.memory, options.max_context), chip_name(choice.library, choice.index)
        return plan_memory(loads, free, *asked, options.max_batch, card, chip, options.step_tokens)

    own = _step(group, "plan", plan)
    plans = [
        msgspec.json.decode(each, type=MemoryPlan)
        for each in group.exchange("plans", msgspec.json.encode(own))
    ]
    threads = options.threads or max(usable_cores() // place.local_size, 1)
    direct = choice.kind != "cpu" and group.use_gpus(choice.kind, choice.index)
    settings = _tightest(own, plans), threads, options.deterministic, group, direct
    return _step(group, "load", lambda: RankRunner(folder, manifest, choice, *settings)), choice


def _step(group: "Group", topic: str, work: Callable[[], _Value]) -> _Value:
    """If it fails on one rank, all raise that rank's error."""
    try:
        result = work()
    except TvmStackError as error:
        group.exchange(topic, str(error).encode(errors="replace"))
        raise
    try:
        errors = group.exchange(topic, b"")
    except GenerationError as error:
        raise DeviceError(f"The model could not load. {error}") from error
    for rank, message in enumerate(errors):
        if message:
            raise DeviceError(f"On rank {rank}: {message.decode()}")
    return result


def _choose(manifest: Manifest, device: str, place: Place) -> Choice:
    """A machine's ranks take one GPU each, counting up from the first that `device` allows."""
    first = choose_device(manifest, device)
    if not (card := first.card) or card.software:
        return first
    if (count := driver(first.kind).device_count() - first.index) < place.local_size:
        raise DeviceError(
            f"{place.local_size} ranks run on this machine, and it has {count} GPU{'s' * (count > 1)} from "
            f"{first.kind}:{first.index} on. Start them across machines with torchrun, or use --device cpu."
        )
    own = choose_device(manifest, f"{first.library.target}:{first.index + place.local_rank}")
    return replace(own, passed_over=first.passed_over)


def _tightest(own: MemoryPlan, plans: list[MemoryPlan]) -> MemoryPlan:
    """All ranks take rank 0's block tables, so each has as many pages as the one with least room."""

    def least(window: int) -> PageGroup:
        groups = [plan.group(window) for plan in plans]
        return PageGroup(window, min(g.pages for g in groups), min(g.cache_pages for g in groups))

    _, pages, cache_pages = least(-1)  # no group has that window, so this is the widest
    windows = sorted({group.window for plan in plans for group in plan.narrower}, reverse=True)
    return replace(
        own,
        kv_bytes=own.kv_bytes * pages // own.pages,
        pages=pages,
        cache_pages=cache_pages,
        max_context=min(plan.max_context for plan in plans),
        step=StepSize(*map(min, zip(*(plan.step for plan in plans), strict=True))),
        narrower=tuple(map(least, windows)),
    )
