"""Which device and library an artifact for a mixed fleet takes, on machines made of fake drivers."""

import platform
import re
from dataclasses import dataclass, field

import pytest
from msgspec.structs import replace

import tvm_stack
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.errors import DeviceError, KernelError
from tvm_stack.measure.catalog import FixedVariants
from tvm_stack.runtime import devices, loader
from tvm_stack.runtime.cuda import driver as cuda
from tvm_stack.runtime.drivers import Card
from tvm_stack.runtime.memory import byte_size, plan_memory
from tvm_stack.runtime.options import LoadOptions
from tvm_stack.runtime.vulkan import visibility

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
    for module in (devices, visibility):
        monkeypatch.setattr(module, "driver", drivers.__getitem__)
    monkeypatch.setattr(loader, "chip_name", lambda library, index: library.requires.chip)
    for prefix in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{prefix}_VISIBLE_DEVICES", raising=False)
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


def chosen(manifest, device="auto", seconds=None):
    choice = devices.choose_device(manifest, device, seconds)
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


@pytest.mark.parametrize(("has", "target"), [(["sm_90a"], "cuda-sm90"), ([], "cuda-tensor")])
def test_a_chips_own_cuda_library_comes_first_and_is_no_news_to_other_chips(machine, fleet, has, target):
    machine["cuda"].cards, library = [(DISCRETE, *has)], fleet.libraries[-1]
    own = replace(library, target="cuda-sm90", requires=replace(library.requires, ptx=0, chip="sm_90a"))
    assert chosen(replace(fleet, libraries=(*fleet.libraries, own))) == (target, 0, "")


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


PI = Card("V3D", integrated=True, small=True)


class Timer:
    """Gives each device's seconds, and notes what it was asked."""

    def __init__(self, **times):
        self.times, self.asked = times, []

    def __call__(self, choice):
        assert choice.files
        self.asked.append(choice.library.target)
        return self.times.get(f"{choice.kind}{choice.index}")


@pytest.mark.parametrize("times", [None, {}, {"cpu0": 1}, {"vulkan0": 1}])
def test_unmeasured_a_small_gpu_is_behind_the_cpu_whatever_it_can_run(machine, fleet, times):
    timer = None if times is None else Timer(**times)
    machine["vulkan"].cards = [(PI, "shuffle", "matrix")]
    target, _, reasons = chosen(fleet, seconds=timer)
    assert target == "cpu-portable" and "vulkan-matrix: vulkan:0 is a small integrated GPU" in reasons
    machine["vulkan"].cards = [(INTEGRATED, "shuffle")]
    assert chosen(fleet, seconds=timer)[0] == "vulkan-subgroup"


@pytest.mark.parametrize("card", [PI, INTEGRATED])
def test_a_measurement_ranks_integrated_gpus_and_the_cpu(machine, fleet, card):
    machine["vulkan"].cards = [(card, "shuffle"), (card,)]
    timer = Timer(cpu0=0.002, vulkan0=0.03, vulkan1=0.004)
    target, _, reasons = chosen(fleet, seconds=timer)
    assert target == "cpu-portable" and timer.asked == ["cpu-portable", "vulkan-subgroup", "vulkan-baseline"]
    assert re.search(r"vulkan-subgroup: vulkan:0 took 30.00 ms .* the CPU took 2.00 ms", reasons)
    assert "vulkan-baseline:1: vulkan:1 took 4.00 ms" in reasons and "small" not in reasons
    target, index, reasons = chosen(fleet, seconds=Timer(cpu0=0.02, vulkan0=0.03, vulkan1=0.004))
    assert (target, index) == ("vulkan-baseline", 1) and "cpu-portable: the CPU took 20.00 ms" in reasons


def test_nothing_is_measured_unless_it_can_change_the_choice(machine, fleet):
    timer = Timer(cpu0=1, vulkan0=2)
    assert chosen(fleet, seconds=timer)[0] == "cpu-portable"
    machine["vulkan"].cards = [(INTEGRATED, "shuffle"), (SOFTWARE,)]
    assert chosen(fleet, "vulkan", timer)[0] == "vulkan-subgroup"
    assert chosen(replace(fleet, libraries=fleet.libraries[1:]), seconds=timer)[0] == "vulkan-subgroup"
    machine["cuda"].cards = [(DISCRETE,)]
    assert devices.first_that_loads(fleet, "auto", lambda choice: choice.kind, timer) == "cuda"
    assert timer.asked == []


def test_one_card_is_measured_once_through_its_best_driver(machine, fleet):
    orin, timer = Card("Orin", integrated=True, address="a"), Timer(cpu0=2, cuda0=1)
    machine["cuda"].cards, machine["vulkan"].cards = [(orin,)], [(orin, "shuffle")]
    order = [choice.library.target for choice in devices.Search(fleet, "auto", timer)]
    assert order == ["cuda-tensor", "cuda-sm75", "vulkan-subgroup", "cpu-portable", "vulkan-baseline"]
    assert timer.asked == ["cpu-portable", "cuda-tensor"]


def test_the_slower_device_is_taken_when_the_faster_ones_do_not_load(machine, fleet):
    machine["cuda"].cards, machine["vulkan"].cards = [(DISCRETE,)], [(INTEGRATED, "shuffle")]

    def load(choice):
        if choice.kind != "vulkan":
            raise DeviceError(f"No room on {choice.kind}.")
        return choice

    choice = devices.first_that_loads(fleet, "auto", load, Timer(cpu0=1, vulkan0=2))
    assert choice.library.target == "vulkan-subgroup" and "cpu-portable: No room on cpu" in choice.passed_over
    assert not any("took" in line for line in choice.passed_over)


@pytest.mark.parametrize(
    ("vendor", "variables", "listed", "taken"),
    [
        ("nvidia", {}, "", 0),
        ("nvidia", {"CUDA": ""}, "", None),
        ("nvidia", {"CUDA": "-1"}, "", None),
        ("nvidia", {"CUDA": "0"}, "b", 1),  # the two drivers number the cards differently
        ("nvidia", {"CUDA": "0"}, "", None),  # no driver can say which card that is
        ("nvidia", {"HIP": "", "ROCR": ""}, "", 0),
        ("amd", {"HIP": "1"}, "b", 1),
        ("amd", {"ROCR": "GPU-1234"}, "b", 1),
        ("amd", {"CUDA": ""}, "", None),
        ("amd", {"CUDA": "", "HIP": "0"}, "a", 0),
        ("amd", {"HIP": "0", "ROCR": ""}, "", None),
        ("", {"CUDA": "", "HIP": ""}, "", 0),
    ],
)
def test_vulkan_reaches_a_hidden_card_only_by_its_index(
    machine, fleet, monkeypatch, vendor, variables, listed, taken
):
    cards = {address: (Card("big", vendor=vendor, address=address),) for address in "ab"}
    machine["vulkan"].cards = list(cards.values())
    machine["cuda" if vendor == "nvidia" else "rocm"].cards = [cards[address] for address in listed]
    for prefix, value in variables.items():
        monkeypatch.setenv(f"{prefix}_VISIBLE_DEVICES", value)
    fleet = replace(fleet, libraries=fleet.libraries[:2])
    target, index, reasons = chosen(fleet)
    assert (target, index) == (("cpu-portable", 0) if taken is None else ("vulkan-baseline", taken))
    assert bool(re.search(r"vulkan:0 \(big\) .*hidden by \w+_VISIBLE_DEVICES=", reasons)) == (taken != 0)
    assert chosen(fleet, "vulkan:0")[:2] == ("vulkan-baseline", 0)
    for device in ("vulkan", "vulkan-baseline"):
        if taken is None:
            with pytest.raises(DeviceError, match="only `--device vulkan:1` takes it"):
                chosen(fleet, device)
        else:
            assert chosen(fleet, device)[1] == taken


@pytest.mark.parametrize(("value", "target"), [("0", "vulkan-baseline"), ("1", "cpu-portable")])
def test_a_vendors_only_card_is_number_0_without_its_own_platform(machine, fleet, monkeypatch, value, target):
    machine["vulkan"].cards = [(Card("big", vendor="amd", address="a"),), (SOFTWARE,)]
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", value)
    assert chosen(fleet)[0] == target


@pytest.mark.parametrize(("carve_out", "free"), [(0, 8 * 10**8), (10**8, 8 * 10**8), (10**9, 10**9)])
def test_the_process_takes_no_room_from_a_carve_out(machine, fleet, carve_out, free):
    machine["vulkan"].cards = [(Card("APU", integrated=True, carve_out=carve_out),)]
    assert devices.choose_device(fleet, "vulkan").free_memory() == free


def test_auto_takes_no_software_device_even_as_the_last(machine, fleet):
    machine["vulkan"].cards = [(SOFTWARE,)]
    with pytest.raises(DeviceError, match="only `--device vulkan:0` takes"):
        chosen(replace(fleet, libraries=fleet.libraries[1:]))


@pytest.mark.parametrize(("free", "words"), [(1000, "The model needs"), (10**9, "does not load")])
def test_a_gpu_that_fails_to_load_gives_way_only_under_auto(machine, fleet, artifact, free, words):
    machine["cuda"].cards, machine["cuda"].free = [(DISCRETE,)], free
    (runner,) = loader.load_runners([(artifact, fleet)], LoadOptions("auto", 1, 64, None, 1), FixedVariants())
    assert "Running cpu-portable" in runner.summary and words in runner.summary
    with pytest.raises(DeviceError, match=words):
        loader.load_runners([(artifact, fleet)], LoadOptions("cuda", 1, 64, None, 1), FixedVariants())


@pytest.mark.parametrize("error", [KernelError, DeviceError])
def test_only_its_own_kernels_make_a_cpu_library_give_way_to_another(fleet, error):
    cpu, tried = fleet.libraries[0], []
    manifest = replace(fleet, libraries=(replace(cpu, target="cpu-first"), cpu))

    def load(choice):
        tried.append(choice.library.target)
        if len(tried) == 1:
            raise error("The kernel norm disagrees.")
        return choice

    if error is KernelError:
        choice = devices.first_that_loads(manifest, "cpu", load)
        assert choice.library == cpu and choice.passed_over == ("cpu-first: The kernel norm disagrees",)
    else:
        with pytest.raises(DeviceError, match=r"^The kernel norm disagrees\.$"):
            devices.first_that_loads(manifest, "cpu", load)
        assert tried == ["cpu-first"]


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

    assert (plan(pages * page).groups[0].pages, plan(pages * page).max_context) == (
        pages - 1,
        (pages - 1) * 16,
    )
    with pytest.raises(DeviceError, match=rf"one buffer of small holds.*--max-context to {(pages - 1) * 16}"):
        plan(pages * page, pages * 16)
    with pytest.raises(DeviceError, match=r"The weight \S+ takes .* one buffer of small holds"):
        plan(largest - 1)


def test_a_bad_name_lists_the_kinds(artifact):
    with pytest.raises(DeviceError, match="cuda, rocm, vulkan"):
        tvm_stack.load(artifact, "gpu 0")
