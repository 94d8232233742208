"""Choosing which of an artifact's libraries runs here, and on what."""

import os
import platform
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from tvm_stack.artifact.manifest import BaseManifest, FileRecord, Library
from tvm_stack.errors import DeviceError, KernelError
from tvm_stack.runtime import code, cuda, host
from tvm_stack.runtime.drivers import GPU_KINDS, Card, driver
from tvm_stack.runtime.selection import Selection

FREE_MEMORY_VARIABLE = "TVMSTACK_FREE_MEMORY"  # bytes; a replica's share, from the process that starts it
_PROCESS_BYTES = 200_000_000  # TVM, the tokenizer and the server, which load after memory is planned
_DISCRETE, _INTEGRATED, _CPU, _WEAK, _SOFTWARE = range(5)  # best first
_Loaded = TypeVar("_Loaded")


@dataclass(frozen=True)
class Choice:
    library: Library
    index: int
    passed_over: tuple[str, ...] = ()  # why each better library or device is not used
    files: Mapping[str, FileRecord] = field(default_factory=dict, compare=False, repr=False)  # the manifest's
    selection: Selection = field(default_factory=Selection, compare=False, repr=False)

    @property
    def kind(self) -> str:
        return self.library.requires.device

    @property
    def card(self) -> Card | None:
        """None for the CPU."""
        return None if self.kind == "cpu" else driver(self.kind).card(self.index)

    def free_memory(self) -> int:
        card = self.card
        free = driver(self.kind).free_memory(self.index) if card else host.free_memory()
        free = min(free, int(os.environ.get(FREE_MEMORY_VARIABLE) or free))
        return free if card and not card.integrated else max(free - _PROCESS_BYTES, 0)

    def load_runtime(self, folder: Path) -> None:
        if self.kind == "cpu":
            return
        if not (name := self.library.runtime):
            driver(self.kind).load_runtime(None)
            return
        copy = code.runtime_copy(folder / name, self.files[name])
        try:
            driver(self.kind).load_runtime(copy)
        except DeviceError as error:
            raise DeviceError(str(error).replace(str(copy), str(folder / name))) from error


# Measures the time of a like share of the model's work on a device; None where that cannot be done.
Seconds = Callable[[Choice], float | None]


class Search:
    """Gives what can run, best first, and keeps the reason for each thing that it or its caller passes over.

    `device` is auto, a kind of device or a target's name, with an optional :index.
    """

    def __init__(self, manifest: BaseManifest, device: str, seconds: Seconds | None = None) -> None:
        parsed = re.fullmatch(r"([\w.-]+)(?::(\d{1,4}))?", device)
        if not parsed:
            raise DeviceError(
                f"{device!r} is not a device. Use auto, cpu, cuda, rocm, vulkan or a target's name, "
                "and :N after it for one GPU of several."
            )
        self._device, self._name, self._files = device, parsed[1], manifest.files
        self._seconds = seconds
        self._index = None if parsed[2] is None else int(parsed[2])
        ranked = sorted(manifest.libraries, key=_rank)
        self._libraries = [lib for lib in ranked if self._name in ("auto", lib.requires.device, lib.target)]
        if not self._libraries:
            raise DeviceError(
                f"The artifact has no library for {self._name}; it has "
                f"{', '.join(lib.target for lib in ranked)}. "
                "Choose one of those, or add a target with `tvmstack build ARTIFACT --target NAME`."
            )
        self._reasons: dict[str, list[str]] = {}  # and the targets that each holds for

    def __iter__(self) -> Iterator[Choice]:
        places = [Choice(library, index) for library in self._libraries for index in self._indices(library)]
        tiers = {id(place): _tier(place) for place in places}
        places.sort(
            key=lambda place: (tiers[id(place)], _rank(place.library)[0], place.index, _needs_jit(place))
        )
        for place in places:
            # A software device comes last, so auto would never get to it. Say why, all the same.
            if self._name == "auto" and tiers[id(place)] == _SOFTWARE:
                name = f"{place.kind}:{place.index}"
                self.reject(place, f"{name} is a software device, which only `--device {name}` takes")
        for place in places:
            if self._name == "auto" and tiers[id(place)] == _SOFTWARE:
                continue
            if reason := obstacle(place.library, place.index):
                if not self._other_chip_runs(place):
                    self.reject(place, reason)
                continue
            for other in places if tiers[id(place)] == _CPU else ():
                if tiers[id(other)] == _WEAK:
                    self.reject(
                        other, f"{other.kind}:{other.index} is a small integrated GPU, seldom the faster"
                    )
            yield Choice(place.library, place.index, tuple(self._lines()), self._files)

    def reject(self, choice: Choice, reason: str) -> None:
        targets = self._reasons.setdefault(reason.rstrip("."), [])
        name = choice.library.target + f":{choice.index}" * (choice.index > 0)
        targets += [name] * (name not in targets)

    def failure(self) -> DeviceError:
        return DeviceError(
            f"The artifact has no library that runs here as {self._device}. {'. '.join(self._lines())}. "
            "Add one with `tvmstack build ARTIFACT --target cpu`, or choose another --device."
        )

    def _lines(self) -> list[str]:
        return [f"{', '.join(targets)}: {reason}" for reason, targets in self._reasons.items()]

    def _indices(self, library: Library) -> range:
        """With no device, the first index all the same: its obstacle says why."""
        if self._index is not None:
            return range(self._index, self._index + 1)
        kind = library.requires.device
        return range(max(driver(kind).device_count(), 1) if _asks_driver(library) else 1)

    def _other_chip_runs(self, place: Choice) -> bool:
        """Libraries for other chips or architectures are no worse, so passing them over is no news."""
        needs = place.library.requires
        siblings = [lib for lib in self._libraries if lib.requires.device == place.kind]
        if needs.machine == platform.machine():
            siblings = [lib for lib in siblings if lib.requires.chip and needs.chip]
        return any(not obstacle(lib, place.index) for lib in siblings)


def choose_device(manifest: BaseManifest, device: str, seconds: Seconds | None = None) -> Choice:
    search = Search(manifest, device, seconds)
    for choice in search:
        return choice
    raise search.failure()


def first_that_loads(
    manifest: BaseManifest, device: str, load: Callable[[Choice], _Loaded], seconds: Seconds | None = None
) -> _Loaded:
    """A device that turns out to be too small, or to fail, gives way to the next that `device` allows."""
    search = Search(manifest, device, seconds)
    errors: list[DeviceError] = []
    cpu_failed = False
    for choice in search:
        if choice.kind == "cpu" and cpu_failed:
            continue
        try:
            return load(choice)
        except DeviceError as error:
            # Unless this library's kernels are at fault, the CPU's other libraries would fare no better.
            cpu_failed |= choice.kind == "cpu" and not isinstance(error, KernelError)
            errors.append(error.with_traceback(None))  # which held what had been loaded
            error.__cause__ = error.__context__ = None
            search.reject(choice, str(error))
    raise errors[0] if len({str(error) for error in errors}) == 1 else search.failure()


def _asks_driver(library: Library) -> bool:
    """Drivers take time to load, and a library for another architecture is passed over without one."""
    return library.requires.device in GPU_KINDS and library.requires.machine == platform.machine()


def _needs_jit(place: Choice) -> bool:
    library = place.library
    return (
        place.kind == "cuda" and _asks_driver(library) and not cuda.has_cubin(library.requires, place.index)
    )


def _tier(place: Choice) -> int:
    if not _asks_driver(place.library):
        return _CPU if place.kind == "cpu" else _DISCRETE
    try:
        card = driver(place.kind).card(place.index)
    except DeviceError:
        return _DISCRETE  # as it might have been, so that its obstacle is reported
    if card.software:
        return _SOFTWARE
    if card.integrated:  # one that needs the library without subgroups, as a Raspberry Pi's does
        return _WEAK if place.library.requires.subgroup_size == 1 else _INTEGRATED
    return _DISCRETE


def _rank(library: Library) -> tuple[int, ...]:
    """The kind of device, and then the variant that asks the most of it."""
    needs, kinds = library.requires, (*GPU_KINDS, "cpu")
    asks = len(needs.cpu_flags), needs.ptx, bool(needs.matrix_shape), len(needs.features), needs.subgroup_size
    kind = kinds.index(needs.device) if needs.device in kinds else -1
    return kind, *(-amount for amount in asks), not library.switches_order


def obstacle(library: Library, index: int = 0) -> str | None:
    """Why the library cannot run on this machine, or None if it can."""
    needs = library.requires
    if (needs.system, needs.machine) != (platform.system(), platform.machine()):
        here = f"{platform.system()} on {platform.machine()}"
        return f"it is for {needs.system} on {needs.machine}, and this is {here}"
    if needs.glibc and _version(found := platform.libc_ver()[1]) < _version(needs.glibc):
        return (
            f"its runtime needs glibc {needs.glibc}, and this machine has {found or 'another C library'}: "
            "build it on a system as old as this one"
        )
    if needs.device in GPU_KINDS:
        return driver(needs.device).obstacle(needs, index)
    if needs.device != "cpu":
        return f"this release has no runtime for {needs.device}"
    if missing := sorted(set(needs.cpu_flags) - host.cpu_flags()):
        return f"this processor lacks {', '.join(missing)}"
    return f"there is no cpu:{index}" if index else None


def _version(text: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", text)]
