"""Loading one rank. All take the same steps, and after each they compare notes."""

import hashlib
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import msgspec

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.errors import ArtifactError, DeviceError, GenerationError, KernelError, TvmStackError
from tvm_stack.runtime.batch import PageGroup, Runner
from tvm_stack.runtime.devices import Choice, choose_device
from tvm_stack.runtime.drivers import driver
from tvm_stack.runtime.loader import draft_choice, make_runner, plan_for, with_towers
from tvm_stack.runtime.memory import MemoryPlan
from tvm_stack.runtime.options import LoadOptions
from tvm_stack.runtime.parallel.board import BIND, Board, board_file
from tvm_stack.runtime.parallel.local import LocalRanks
from tvm_stack.runtime.parallel.place import Place
from tvm_stack.runtime.preparer import Preparer
from tvm_stack.runtime.step_size import StepSize
from tvm_stack.runtime.vulkan.visibility import hidden
from tvm_stack.support.host import thread_count, usable_cores
from tvm_stack.support.phrases import counted
from tvm_stack.support.tvm_import import import_tvm

if TYPE_CHECKING:
    from tvm_stack.runtime.parallel.group import Group
    from tvm_stack.runtime.parallel.runner import RankRunner

_Value = TypeVar("_Value")
_KERNELS = b"\0"  # starts the message of a KernelError


def load_ranks(
    artifacts: Sequence[tuple[Path, Manifest]], options: LoadOptions, preparer: Preparer, place: Place | None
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
        follow(folder, lambda: manifest, options, preparer, place)
    thread_count(options.threads)
    if any(library.requires.device == "rocm" for library in manifest.of_rank(0).libraries):
        # Choosing opens HIP. Torch must bring its own first, or the process has two and torch finds no GPU.
        import_tvm()
        importlib.import_module("tvm_stack.runtime.parallel.group")
    # What can be refused is refused before the slow start.
    _choose(manifest.of_rank(0), options.device, place or Place(0, size, 0, size, None))
    with ExitStack() as undo:
        local = None if place else undo.enter_context(LocalRanks(folder, options, size))
        group = _join(local.place if local else place, local.check if local else lambda: None)
        undo.callback(group.close)
        undo.callback(group.fail, "Rank 0 could not load.")
        runner, choices = _load(folder, lambda: manifest, options, preparer, group, artifacts[1:])
        drafts = [
            make_runner(*draft, choice, runner.plan, runner.threads)
            for draft, choice in zip(artifacts[1:], choices, strict=True)
        ]
        if local:
            runner.after_close = lambda: local.close(patient=not group.failure)
        undo.pop_all()
    return [runner, *drafts]


def follow(
    folder: Path, read: Callable[[], Manifest], options: LoadOptions, preparer: Preparer, place: Place
) -> NoReturn:
    group, runner = _join(place, lambda: None), None
    try:
        runner, _ = _load(folder, read, options, preparer, group, ())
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
    options: LoadOptions,
    preparer: Preparer,
    group: "Group",
    drafts: Sequence[tuple[Path, Manifest]],
) -> tuple["RankRunner", list[Choice]]:
    """The rank's runner, and the drafts' choices."""
    from tvm_stack.runtime.parallel.gpu_runner import GpuRankRunner
    from tvm_stack.runtime.parallel.runner import PlainRankRunner

    place = group.place
    whole = _step(group, "read", read)
    if len(set(group.exchange("artifact", hashlib.sha256(msgspec.json.encode(whole)).digest()))) > 1:
        raise ArtifactError(f"The ranks have different builds of {folder}. Copy one to all the machines.")
    manifest = whole.of_rank(place.rank)
    threads = options.threads or max(usable_cores() // place.local_size, 1)
    choice = _prepare(folder, manifest, options, preparer, group, threads)
    if manifest.towers:  # they run on rank 0, whose rows go to the others with each step
        manifest = msgspec.structs.replace(manifest, towers={}) if place.rank else manifest
        choice = _step(group, "towers", partial(with_towers, folder, manifest, choice, threads, preparer))
    small: list[Choice] = []

    def plan() -> MemoryPlan:
        small.extend(draft_choice(*draft, choice, threads, preparer) for draft in drafts)
        loads = [(manifest, choice), *zip((each for _, each in drafts), small, strict=True)]
        card = choice.card
        return plan_for(loads, options, 1 if card and not card.software else place.local_size)

    own = _step(group, "plan", plan)
    plans = [
        msgspec.json.decode(each, type=MemoryPlan)
        for each in group.exchange("plans", msgspec.json.encode(own))
    ]
    direct = choice.kind != "cpu" and group.use_gpus(choice.kind, choice.index)
    if choice.kind == "cpu" and place.local_size == place.size:
        _share_memory(folder, choice, group, crowded=threads * place.size > usable_cores())
    settings = _tightest(own, plans), threads, options.deterministic, group, direct
    kind = GpuRankRunner if choice.library.step else PlainRankRunner
    return _step(group, "load", lambda: kind(folder, manifest, choice, *settings)), small


def _share_memory(folder: Path, choice: Choice, group: "Group", crowded: bool) -> None:
    """Gives the group a board, unless the library is from a release that had no code for one."""
    from tvm_stack.runtime.program import Program, loading

    def load() -> Any:
        with loading(folder, choice):
            return Program(folder, choice).module()

    place, library = group.place, _step(group, "code", load)
    if library.implements_function(BIND, query_imports=True):
        with ExitStack() as stack:
            own = _step(
                group, "memory", lambda: "" if place.rank else stack.enter_context(board_file(place.size))
            )
            file = group.exchange("file", own.encode())[0].decode()
            group.board = _step(group, "board", lambda: Board(place, file, library, crowded))


def _prepare(
    folder: Path, manifest: Manifest, options: LoadOptions, preparer: Preparer, group: "Group", threads: int
) -> Choice:
    """The first library whose kernels pass on every rank, with the same variants on all of them."""
    reasons: list[str] = []
    while True:
        turn = len(reasons)
        choice = _step(group, f"choose {turn}", partial(_choose, manifest, options.device, group.place))
        # Libraries and variants differ in their last bits, and so could route a token to different experts.
        way = choice.library.target + (" --deterministic" if options.deterministic else "")
        if len(set(ways := group.exchange(f"library {turn}", way.encode()))) > 1:
            found = "; ".join(f"rank {rank}: {way.decode()}" for rank, way in enumerate(ways))
            raise DeviceError(
                f"The ranks must run alike, and would not ({found}). Name one library with --device."
            )
        try:
            prepare = partial(preparer.prepared, folder, manifest, choice, threads, part=True)
            choice = _step(group, f"check {turn}", prepare)
        except KernelError as error:
            reasons.append(str(error).rstrip("."))
            others = tuple(each for each in manifest.libraries if each.target != choice.library.target)
            manifest = msgspec.structs.replace(manifest, libraries=others)
            if not _step(group, f"others {turn}", partial(_has_choice, manifest, options.device)):
                raise
            continue
        usable = group.exchange("variants", msgspec.json.encode(choice.selection.usable))
        choice = preparer.agreed(choice, list(map(msgspec.json.decode, usable)))
        return replace(choice, passed_over=(*choice.passed_over, *reasons))


def _has_choice(manifest: Manifest, device: str) -> bool:
    try:
        return bool(choose_device(manifest, device))
    except DeviceError:
        return False


def _step(group: "Group", topic: str, work: Callable[[], _Value]) -> _Value:
    """Does the work on every rank. If one fails, all raise its error, and a KernelError stays one."""
    try:
        result = work()
    except TvmStackError as error:
        mark = _KERNELS if isinstance(error, KernelError) else b""
        group.exchange(topic, mark + str(error).encode(errors="replace"))
        raise
    try:
        errors = group.exchange(topic, b"")
    except GenerationError as error:
        raise DeviceError(f"The model could not load. {error}") from error
    for rank, message in enumerate(errors):
        if message:
            kind = KernelError if message.startswith(_KERNELS) else DeviceError
            raise kind(f"On rank {rank}: {message.removeprefix(_KERNELS).decode()}")
    return result


def _choose(manifest: Manifest, device: str, place: Place) -> Choice:
    """A machine's ranks take one GPU each, counting up from the first that `device` allows."""
    first = choose_device(manifest, device)
    if not (card := first.card) or card.software:
        return first
    if (count := driver(first.kind).device_count() - first.index) < place.local_size:
        raise DeviceError(
            f"{place.local_size} ranks run on this machine, and it has {counted(count, 'GPU')} from "
            f"{first.kind}:{first.index} on. Start them across machines with torchrun, or use --device cpu."
        )
    own = choose_device(manifest, f"{first.library.target}:{first.index + place.local_rank}")
    if own.kind == "vulkan" and ":" not in device and own.card and (reason := hidden(own.card, own.index)):
        raise DeviceError(f"Rank {place.rank} has no GPU: {reason}.")
    return replace(own, passed_over=first.passed_over)


def _tightest(own: MemoryPlan, plans: list[MemoryPlan]) -> MemoryPlan:
    """All ranks take rank 0's block tables, so each has as many pages as the one with least room."""

    def least(window: int) -> PageGroup:
        alike = [group for plan in plans for group in plan.groups if group.window == window]
        return PageGroup(window, min(g.pages for g in alike), min(g.cache_pages for g in alike))

    groups = tuple(least(group.window) for group in own.groups)
    return replace(
        own,
        kv_bytes=own.kv_bytes * groups[0].pages // own.groups[0].pages,
        groups=groups,
        max_context=min(plan.max_context for plan in plans),
        step=StepSize(*map(min, zip(*(plan.step for plan in plans), strict=True))),
    )
