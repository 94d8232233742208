"""Which device and library an artifact for a mixed fleet takes, on machines made of fake drivers."""

import platform
from dataclasses import dataclass, field

import pytest
from msgspec.structs import replace

import tvm_stack
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.errors import DeviceError
from tvm_stack.runtime import cuda, devices, loader
from tvm_stack.runtime.drivers import Card
from tvm_stack.runtime.memory import byte_size, plan_memory

DISCRETE, INTEGRATED, SOFTWARE = Card("big"), Card("small", integrated=True), Card("pipe", software=True)
NEEDS = {
    "vulkan-baseline": {"subgroup_size": 1},
    "vulkan-matrix": {"subgroup_size": 32, "features": ("matrix",), "matrix_shape": (16, 16, 16)},
    "vulkan-subgroup": {"subgroup_size": 8, "features": ("shuffle",)},
    "rocm-gfx1030": {"chip": "gfx1030"},
    "rocm-gfx1100": {"chip": "gfx1100"},
    "cuda-sm75": {"ptx": 75},
    "cuda-tensor": {"ptx": 80},
}


@dataclass
class Driver:
    cards: list = field(default_factory=list)  # each with the features and the chip that it has
    broken: str | None = None
    free: int = 10**9

    def device_count(self):
        return len(self.cards)

    def card(self, index):
        if index >= len(self.cards):
            raise DeviceError(f"There is no device {index}.")
        return self.cards[index][0]

    def obstacle(self, requires, index):
        if self.broken or index >= len(self.cards):
            return self.broken or f"There is no {requires.device}:{index}."
        lacks = {*requires.features, requires.chip} - {"", *self.cards[index][1:]}
        return f"It lacks {min(lacks)}." if lacks else None

    def free_memory(self, index):
        return self.free

    def load_runtime(self, path):
        raise DeviceError("The runtime does not load.")


@pytest.fixture
def machine(monkeypatch):
    drivers = {kind: Driver() for kind in ("cuda", "rocm", "vulkan")}
    monkeypatch.setattr(devices, "driver", drivers.__getitem__)
    monkeypatch.setattr(loader, "chip_name", lambda library, index: library.requires.chip)
    return drivers


@pytest.fixture
def fleet(artifact):
    manifest = read_manifest(artifact)
    (cpu,) = (library for library in manifest.libraries if library.target == "cpu-portable")
    gpus = (
        replace(cpu, target=name, requires=replace(cpu.requires, device=name.partition("-")[0], **needs))
        for name, needs in NEEDS.items()
    )
    return replace(manifest, libraries=(cpu, *gpus))


def chosen(manifest, device="auto"):
    choice = devices.choose_device(manifest, device)
    return choice.library.target, choice.index, "\n".join(choice.passed_over)


def test_a_cards_own_platform_comes_before_vulkan(machine, fleet):
    machine["cuda"].cards, machine["vulkan"].cards = [(DISCRETE,)], [(DISCRETE, "matrix", "shuffle")]
    assert chosen(fleet) == ("cuda-tensor", 0, "")
    machine["cuda"].broken = "The driver is too old."
    target, _, reasons = chosen(fleet)
    assert target == "vulkan-matrix" and "cuda-tensor, cuda-sm75: The driver is too old" in reasons
    with pytest.raises(DeviceError, match="too old"):
        chosen(fleet, "cuda")


@pytest.mark.parametrize(("chip", "target"), [(90, "cuda-tensor"), (87, "cuda-orin"), (130, "cuda-orin")])
def test_machine_code_comes_before_newer_ptx(machine, fleet, monkeypatch, chip, target):
    machine["cuda"].cards, library = [(DISCRETE,)], fleet.libraries[-1]
    monkeypatch.setattr(cuda, "capability", lambda index: chip)
    libraries = tuple(
        replace(library, target=name, requires=replace(library.requires, cubins=cubins, ptx=cubins[0]))
        for name, cubins in (("cuda-tensor", (80, 90)), ("cuda-orin", (87,)))
    )
    assert chosen(replace(fleet, libraries=libraries))[0] == target


def test_the_library_for_the_chip_is_taken_and_a_missing_one_is_announced(machine, fleet):
    machine["rocm"].cards, machine["vulkan"].cards = [(DISCRETE, "gfx1100")], [(DISCRETE, "shuffle")]
    assert chosen(fleet, "rocm") == ("rocm-gfx1100", 0, "")
    machine["rocm"].cards = [(DISCRETE, "gfx906")]
    target, _, reasons = chosen(fleet)
    assert target == "vulkan-subgroup" and "lacks gfx1030" in reasons and "lacks matrix" in reasons


def test_a_discrete_card_comes_first_and_an_index_is_kept_to(machine, fleet):
    machine["vulkan"].cards = [(SOFTWARE, "matrix"), (INTEGRATED, "matrix", "shuffle"), (DISCRETE,)]
    assert chosen(fleet)[:2] == chosen(fleet, "vulkan")[:2] == ("vulkan-baseline", 2)
    assert chosen(fleet, "vulkan:1")[:2] == ("vulkan-matrix", 1)
    assert chosen(fleet, "vulkan-baseline:0")[:2] == ("vulkan-baseline", 0)
    for device in ("vulkan:3", "vulkan-matrix:2"):
        with pytest.raises(DeviceError, match="no library that runs here"):
            chosen(fleet, device)


@pytest.mark.parametrize(("card", "words"), [(SOFTWARE, "software device"), (INTEGRATED, "small integrated")])
def test_a_device_slower_than_the_processor_is_taken_only_when_asked_for(machine, fleet, card, words):
    machine["vulkan"].cards = [(card,)]
    target, _, reasons = chosen(fleet)
    assert target == "cpu-portable" and words in reasons
    assert chosen(fleet, "vulkan")[0] == "vulkan-baseline"


def test_auto_takes_no_software_device_even_as_the_last(machine, fleet):
    machine["vulkan"].cards = [(SOFTWARE,)]
    with pytest.raises(DeviceError, match="only `--device vulkan:0` takes"):
        chosen(replace(fleet, libraries=fleet.libraries[1:]))


@pytest.mark.parametrize(("free", "words"), [(1000, "The model needs"), (10**9, "does not load")])
def test_a_gpu_that_fails_to_load_gives_way_only_under_auto(machine, fleet, artifact, free, words):
    machine["cuda"].cards, machine["cuda"].free = [(DISCRETE,)], free
    (runner,) = loader.load_runners([(artifact, fleet)], "auto", 1, 64, None, 1)
    assert "Running cpu-portable" in runner.summary and words in runner.summary
    with pytest.raises(DeviceError, match=words):
        loader.load_runners([(artifact, fleet)], "cuda", 1, 64, None, 1)


def test_a_runtime_for_a_newer_glibc_is_refused(machine, fleet, monkeypatch):
    machine["vulkan"].cards = [(DISCRETE,)]
    library = replace(fleet.libraries[1], requires=replace(fleet.libraries[1].requires, glibc="2.34"))
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.4"))
    assert "needs glibc 2.34, and this machine has 2.4" in devices.obstacle(library)
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.34"))
    assert devices.obstacle(library) is None


def test_the_largest_buffer_bounds_pools_and_weights(fleet):
    library = fleet.libraries[1]
    loads, page = [(fleet.model, library)], max(map(byte_size, library.pools))
    largest = max(byte_size(array) for parameter in library.parameters for array in parameter.arrays)
    pages = largest // page + 2

    def plan(limit, context=None):
        return plan_memory(loads, 10**9, None, context, 4, Card("small", largest_buffer=limit))

    assert (plan(pages * page).pages, plan(pages * page).max_context) == (pages - 1, (pages - 1) * 16)
    with pytest.raises(DeviceError, match=rf"one buffer of small holds.*--max-context to {(pages - 1) * 16}"):
        plan(pages * page, pages * 16)
    with pytest.raises(DeviceError, match=r"The weight \S+ takes .* one buffer of small holds"):
        plan(largest - 1)


def test_a_bad_name_lists_the_kinds(artifact):
    with pytest.raises(DeviceError, match="cuda, rocm, vulkan"):
        tvm_stack.load(artifact, "gpu 0")
