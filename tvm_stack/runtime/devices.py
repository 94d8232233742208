"""Choosing which of an artifact's libraries runs here, and on what."""

import math
import os
import platform
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from tvm_stack.artifact.manifest import FileRecord, Library, Manifest
from tvm_stack.artifact.modalities import Modality
from tvm_stack.errors import DeviceError, KernelError
from tvm_stack.runtime import code
from tvm_stack.runtime.cuda import driver as cuda
from tvm_stack.runtime.drivers import GPU_KINDS, Card, driver
from tvm_stack.runtime.offload.split import Split
from tvm_stack.runtime.selection import Selection
from tvm_stack.runtime.vulkan import visibility
from tvm_stack.support import host

FREE_MEMORY_VARIABLE = "TVMSTACK_FREE_MEMORY"  # bytes; a replica's share, from the process that starts it
HOST_MEMORY_VARIABLE = "TVMSTACK_FREE_HOST_MEMORY"  # likewise, for the weights that a GPU cannot hold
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
    split: Split | None = field(default=None, compare=False, repr=False)  # the weights that stay on the host
    towers: Mapping[Modality, "Choice"] = field(
        default_factory=dict, compare=False, repr=False
    )  # once checked

    @property
    def kind(self) -> str:
        return self.library.requires.device

    @property
    def card(self) -> Card | None:
        """The GPU's description, or None for the CPU."""
        return None if self.kind == "cpu" else driver(self.kind).card(self.index)

    def free_memory(self) -> int:
        card = self.card
        free = driver(self.kind).free_memory(self.index) if card else host.free_memory()
        free = _bounded(free, FREE_MEMORY_VARIABLE)
        if card and not card.integrated:
            return free
        return max(free - _PROCESS_BYTES, min(free, card.carve_out) if card else 0)

    def leave(self) -> None:
        """Gives back what `free_memory` took of the device, for another process or for good."""
        if self.kind == "cuda":
            cuda.release_context(self.index)

    def shares_device_with(self, other: "Choice") -> bool:
        """Two drivers that reach one card count too. Only Vulkan overlaps with another, or with itself."""
        if (self.kind, self.index) == (other.kind, other.index):
            return True
        if "vulkan" not in (self.kind, other.kind):
            return False
        mine, theirs = self.card, other.card
        return bool(mine and theirs and mine.address and mine.address == theirs.address)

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


def free_host_memory() -> int:
    """The bytes that a GPU's process may fill with weights."""
    return max(_bounded(host.free_memory(), HOST_MEMORY_VARIABLE) - _PROCESS_BYTES, 0)


def _bounded(free: int, variable: str) -> int:
    if not (share := os.environ.get(variable) or str(max(free, 0))).isdecimal():
        raise DeviceError(f"{variable} is {share!r:.40}, and must be a number of bytes.")
    return min(free, int(share))


# Measures the time of a like share of the model's work on a device; None where that cannot be done.
Seconds = Callable[[Choice], float | None]
NeedsHost = Callable[[Choice], bool]  # whether a card is too small for the whole model


class Search:
    """Gives what can run, best first, and keeps the reason for each thing that it or its caller passes over.

    `device` is auto, a kind of device or a target's name, with an optional :index.
    """

    def __init__(
        self,
        manifest: Manifest,
        device: str,
        seconds: Seconds | None = None,
        needs_host: NeedsHost | None = None,
    ) -> None:
        parsed = re.fullmatch(r"([\w.-]+)(?::(\d{1,4}))?", device)
        if not parsed:
            raise DeviceError(
                f"{device!r} is not a device. Use auto, cpu, cuda, rocm, vulkan or a target's name, "
                "and :N after it for one GPU of several."
            )
        self._device, self._name, self._files = device, parsed[1], manifest.files
        self._seconds, self._needs_host = seconds, needs_host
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
        places = [
            replace(place, files=self._files)
            for library in self._libraries
            for place in (places_of(library) if self._index is None else [Choice(library, self._index)])
        ]
        places.sort(key=lambda place: (_tier(place), _rank(place.library)[0], place.index, _needs_jit(place)))
        if self._name != "auto":
            yield from self._whole_first(_within(places, _DISCRETE))
            yield from map(
                self._explained, self._runnable(_within(places, *range(_INTEGRATED, _SOFTWARE + 1)))
            )
            return
        # A software device comes last, so auto would never get to it. Say why, all the same.
        for place in _within(places, _SOFTWARE):
            name = _name(place)
            self.reject(place, f"{name} is a software device, which only `--device {name}` takes")
        yield from self._whole_first(_within(places, _DISCRETE))
        yield from self._fastest_first(_within(places, _INTEGRATED, _CPU, _WEAK))

    def _whole_first(self, places: list[Choice]) -> Iterator[Choice]:
        """Discrete cards. One that would leave weights on the host waits for any that holds them all."""
        cards, small = [place for place in places if _card(place)], list[Choice]()
        for place in self._runnable(places):
            alone = all(map(place.shares_device_with, cards))
            if any(map(place.shares_device_with, small)):
                small.append(place)
            elif self._needs_host and not alone and self._needs_host(place):
                small.append(place)
                place.leave()
            else:
                names = {_name(each): _label(each) for each in reversed(small)}
                remarks = (f"{label}: {name} cannot hold the whole model" for name, label in names.items())
                yield self._explained(place, *reversed(list(remarks)))
        yield from map(self._explained, small)

    def _fastest_first(self, places: list[Choice]) -> Iterator[Choice]:
        """Integrated GPUs and the CPU. A measurement ranks them, or else they keep their order."""
        leaders: list[Choice] = []  # the best library that each device can run
        for place in places:
            if not self._obstacle(place) and not any(map(place.shares_device_with, leaders)):
                leaders.append(place)
        times = self._measure(leaders)

        def leader(place: Choice) -> Choice:
            return next(filter(place.shares_device_with, leaders))

        def position(place: Choice) -> float:
            """What was not measured keeps its side of the CPU."""
            if place.kind == "cpu":
                return times.get(_name(place), 0)
            unmeasured = 0 if _tier(place) == _INTEGRATED else math.inf
            if self._obstacle(place) or _tier(place) != _tier(leader(place)):
                return unmeasured
            return times.get(_name(leader(place)), unmeasured)

        ordered = sorted(places, key=position) if times else places
        for place in self._runnable(ordered):
            own, remarks = times.get(_name(leader(place))), []
            for other in leaders:
                if other.shares_device_with(place) or ordered.index(other) < ordered.index(place):
                    continue
                if own is not None and (theirs := times.get(_name(other))) is not None:
                    remarks.append(
                        f"{_label(other)}: {_name(other)} took {_milliseconds(theirs)} for a sample of the "
                        f"model's work, and {_name(leader(place))} took {_milliseconds(own)}"
                    )
                elif place.kind == "cpu":
                    remarks.append(
                        f"{_label(other)}: {_name(other)} is a small integrated GPU, seldom the faster"
                    )
            yield self._explained(place, *remarks)

    def _measure(self, leaders: list[Choice]) -> dict[str, float]:
        """Gives seconds by the device's name. The CPU goes first: without its time, the rest are useless."""
        times: dict[str, float] = {}
        if self._seconds is None or len(leaders) < 2:
            return times
        for place in sorted(leaders, key=lambda place: place.kind != "cpu"):
            if (seconds := self._seconds(place)) is not None:
                times[_name(place)] = seconds
            elif place.kind == "cpu":
                break
        return times

    def _runnable(self, places: list[Choice]) -> Iterator[Choice]:
        for place in places:
            if not (reason := self._obstacle(place)):
                yield place
            elif not self._other_chip_runs(place):
                self.reject(place, reason)

    def _obstacle(self, place: Choice) -> str | None:
        if place.kind == "vulkan" and self._index is None and (card := _card(place)):
            return visibility.hidden(card, place.index) or obstacle(place.library, place.index)
        return obstacle(place.library, place.index)

    def _explained(self, place: Choice, *remarks: str) -> Choice:
        """The remarks hold only for this choice: what they pass over may yet be taken."""
        return replace(place, passed_over=(*self._lines(), *remarks))

    def reject(self, choice: Choice, reason: str) -> None:
        targets = self._reasons.setdefault(reason.rstrip("."), [])
        if _label(choice) not in targets:
            targets.append(_label(choice))

    def failure(self) -> DeviceError:
        return DeviceError(
            f"The artifact has no library that runs here as {self._device}. {'. '.join(self._lines())}. "
            "Add one with `tvmstack build ARTIFACT --target cpu`, or choose another --device."
        )

    def _lines(self) -> list[str]:
        return [f"{', '.join(targets)}: {reason}" for reason, targets in self._reasons.items()]

    def _other_chip_runs(self, place: Choice) -> bool:
        """Libraries for other chips or architectures are no worse, so passing them over is no news."""
        needs = place.library.requires
        siblings = [lib for lib in self._libraries if lib.requires.device == place.kind]
        if needs.machine == platform.machine():
            siblings = siblings if needs.chip else []
        return any(not obstacle(lib, place.index) for lib in siblings)


def choose_device(manifest: Manifest, device: str, seconds: Seconds | None = None) -> Choice:
    search = Search(manifest, device, seconds)
    for choice in search:
        return choice
    raise search.failure()


def best_cpu_library(manifest: Manifest) -> Library | None:
    libraries = (each for each in sorted(manifest.libraries, key=_rank) if each.requires.device == "cpu")
    return next((each for each in libraries if not obstacle(each)), None)


def first_that_loads(
    manifest: Manifest,
    device: str,
    load: Callable[[Choice], _Loaded],
    seconds: Seconds | None = None,
    needs_host: NeedsHost | None = None,
) -> _Loaded:
    """A device that turns out to be too small, or to fail, gives way to the next that `device` allows."""
    search = Search(manifest, device, seconds, needs_host)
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


def places_of(library: Library) -> list[Choice]:
    """Lists the devices of the library's kind. With none it lists the first, whose obstacle says why."""
    count = driver(library.requires.device).device_count() if _asks_driver(library) else 1
    return [Choice(library, index) for index in range(max(count, 1))]


def needs_naming(place: Choice) -> bool:
    """Whether `auto` passes over a device that can run the library: it is in software, or hidden."""
    if place.kind != "vulkan" or not (card := _card(place)):
        return False
    return card.software or bool(visibility.hidden(card, place.index))


def _asks_driver(library: Library) -> bool:
    """Drivers take time to load, and a library for another architecture is passed over without one."""
    return library.requires.device in GPU_KINDS and library.requires.machine == platform.machine()


def _needs_jit(place: Choice) -> bool:
    library = place.library
    return (
        place.kind == "cuda" and _asks_driver(library) and not cuda.has_cubin(library.requires, place.index)
    )


def _name(place: Choice) -> str:
    return "the CPU" if place.kind == "cpu" else f"{place.kind}:{place.index}"


def _label(place: Choice) -> str:
    return f"{place.library.target}:{place.index}" if place.index else place.library.target


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.2f} ms"


def _card(place: Choice) -> Card | None:
    """Gives None for the CPU, and for a GPU that cannot be asked, whose obstacle says why."""
    try:
        return place.card if _asks_driver(place.library) else None
    except DeviceError:
        return None


def _within(places: list[Choice], *tiers: int) -> list[Choice]:
    return [place for place in places if _tier(place) in tiers]


def _tier(place: Choice) -> int:
    if place.kind == "cpu":
        return _CPU
    if not (card := _card(place)):
        return _DISCRETE  # it may be one, and its obstacle is then reported
    if card.software:
        return _SOFTWARE
    if card.integrated:  # without subgroups even a large one is slow
        return _WEAK if card.small or place.library.requires.subgroup_size == 1 else _INTEGRATED
    return _DISCRETE


def _rank(library: Library) -> tuple[int, ...]:
    """The kind of device, and then the variant that asks the most of it."""
    needs, kinds = library.requires, (*GPU_KINDS, "cpu")
    asks = len(needs.cpu_flags), bool(needs.chip), needs.ptx, bool(needs.matrix_shape), len(needs.features)
    kind = kinds.index(needs.device) if needs.device in kinds else -1
    return kind, *(-amount for amount in asks), -needs.subgroup_size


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
