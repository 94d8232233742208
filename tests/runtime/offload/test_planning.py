"""Which weights leave which card, on machines made of fake drivers."""

import dataclasses

import pytest
from msgspec.structs import replace

import tvm_stack
from tests.artifact.test_devices import DISCRETE, INTEGRATED, machine  # noqa: F401
from tests.runtime.offload.builds import built
from tests.runtime.offload.test_running import CUDA
from tvm_stack.artifact.consistency import check_consistency
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.errors import DeviceError, RequestError
from tvm_stack.measure.catalog import FixedVariants
from tvm_stack.readiness import check_library
from tvm_stack.runtime import devices, loader
from tvm_stack.runtime.memory import SHARE_OF_FREE, parameter_bytes
from tvm_stack.runtime.offload.report import describe
from tvm_stack.runtime.offload.split import movable
from tvm_stack.runtime.options import LoadOptions

LAYERS = 200  # copies of each weight, so that the weights outweigh the scratch memory as in a real model


@pytest.fixture(scope="module")
def model():
    """A tiny mixture's manifest with many more layers' matrices and a long context, as if for ROCm."""
    manifest = read_manifest(built(*CUDA))

    def repeated(library):
        layers = [each for each in library.parameters if "layers." in each.weight and each.kernel]
        copies = (replace(each, weight=f"{each.weight}#{n}") for n in range(LAYERS) for each in layers)
        return replace(library, parameters=(*library.parameters, *copies))

    gpu, cpu = map(repeated, manifest.libraries)
    gpu = replace(gpu, target="rocm-gfx1100", requires=replace(gpu.requires, device="rocm", chip="gfx1100"))
    return replace(manifest, language=replace(manifest.model, max_context=32768), libraries=(gpu, cpu))


@pytest.fixture
def card(machine):  # noqa: F811
    machine["rocm"].cards = [(DISCRETE, "gfx1100")]
    return machine["rocm"]


def weights(manifest):
    return parameter_bytes(manifest.libraries[0])


def placed(manifest, device="auto", **options):
    """The choice that loading would make, and its plan."""
    asked = LoadOptions(device, **options)

    def plan(choice):
        return choice, loader.plan_for([(manifest, choice)], asked)

    return loader.on_best_device(None, manifest, asked, FixedVariants(), plan)


def test_as_much_stays_on_the_card_as_leaves_a_useful_context(card, model):
    sizes = []
    for share in (1.5, 0.9, 0.6, 0.3):
        card.free = int(share * weights(model) / SHARE_OF_FREE)
        choice, plan = placed(model)
        total = plan.weight_bytes + plan.scratch_bytes + plan.kv_bytes
        assert choice.kind == "rocm" and total <= share * weights(model)
        sizes.append(choice.split.weight_bytes if choice.split else 0)
        if split := choice.split:
            assert (plan.max_context, plan.step.tokens) == (8192, 2048)
            kinds = [each.kind for each in split.moved]
            assert kinds == sorted(kinds, key=["table", "experts", "matrix"].index)
            assert ("matrix" in kinds) == (share < 0.6)
            # With one matrix fewer, the step or the context would be shorter.
            fewer = dataclasses.replace(choice, split=dataclasses.replace(split, moved=split.moved[:-1]))
            assert loader.plan_for([(model, fewer)], LoadOptions()).step.tokens < 2048
    assert sizes == sorted(set(sizes)) and sizes[0] == 0


def test_a_context_that_is_asked_for_or_very_short_moves_weights(card, model):
    whole = placed(model, memory=weights(model) + 4 * 10**6)
    assert not whole[0].split and 2048 <= whole[1].max_context < 32768
    choice, plan = placed(model, memory=weights(model) + 4 * 10**6, max_context=32768)
    assert choice.split and plan.max_context == 32768
    tight = next(
        memory
        for memory in range(weights(model) + 4 * 10**6, 0, -(10**5))
        if placed(model, memory=memory, cpu_offload_gb=0)[1].max_context < 2048
    )
    assert placed(model, memory=tight)[1].max_context == 8192


def test_the_option_that_is_shown_gives_the_same_weights(card, model):
    for share in (0.9, 0.5, 0.3):
        choice, plan = placed(model, memory=int(share * weights(model)))
        size = describe(choice, plan, 1).cpu_offload_gb
        assert placed(model, cpu_offload_gb=size)[0].split.moved == choice.split.moved
        with pytest.raises(DeviceError, match=r"With \S+ MB of weights on the host: The model needs"):
            placed(model, "rocm", cpu_offload_gb=size / 3, memory=int(share * weights(model)))


def test_zero_forbids_it(card, model):
    card.free = weights(model)
    choice, _ = placed(model, cpu_offload_gb=0)
    assert choice.kind == "cpu" and "rocm-gfx1100: The model needs" in choice.passed_over[0]


def test_the_hosts_memory_is_planned(card, model, monkeypatch):
    card.free = weights(model) // 2
    choice, plan = placed(model)
    moved, both = choice.split.weight_bytes, describe(choice, plan, 1).host_bytes
    assert choice.split.copies and both > 2 * moved * 0.99

    def leave(size):
        monkeypatch.setenv(devices.HOST_MEMORY_VARIABLE, str(int(size / SHARE_OF_FREE) + 200_000_000))

    leave(1.5 * moved)
    choice, plan = placed(model)
    assert not choice.split.copies and describe(choice, plan, 1).host_bytes < 1.5 * moved
    leave(moved / 2)
    with pytest.raises(DeviceError, match=r"The model needs .* the host would need .* it can spare"):
        placed(model, "rocm")
    with pytest.raises(DeviceError, match="Lower --cpu-offload-gb"):
        placed(model, "rocm", cpu_offload_gb=moved / 2**30)


def test_a_card_that_is_too_small_for_any_split_gives_way(card, model):
    card.free = 10**5
    choice, _ = placed(model)
    assert choice.kind == "cpu" and "even with its layers' matrices on the host" in choice.passed_over[0]
    with pytest.raises(DeviceError, match=r"takes 1 to 32768\.$"):
        placed(model, "rocm", max_context=10**6)


def test_a_card_that_holds_the_whole_model_comes_first(card, model, monkeypatch):
    card.cards *= 3
    monkeypatch.setattr(card, "free_memory", lambda index: weights(model) * (2 if index == 2 else 1))
    choice, _ = placed(model)
    assert (choice.index, choice.split) == (2, None)
    assert [line.split()[1] for line in choice.passed_over] == ["rocm:0", "rocm:1"]
    assert placed(model, "rocm:1")[0].split and placed(model, cpu_offload_gb=9)[0].index == 0
    del card.cards[2]
    choice, _ = placed(model)
    assert choice.index == 0 and choice.split and not choice.passed_over


def test_an_integrated_gpu_is_never_split(card, model):
    card.cards = [(INTEGRATED, "gfx1100")]
    with pytest.raises(DeviceError, match=r"The model needs .* smaller --quant\.$"):
        placed(model, "rocm", memory=weights(model))
    with pytest.raises(DeviceError, match="shares the host's memory"):
        placed(model, "rocm", cpu_offload_gb=1)


def test_earlier_libraries_get_the_command_that_renews_them(card, model):
    def earlier(library):
        return replace(library, parameters=tuple(replace(each, kernel=None) for each in library.parameters))

    gpu, cpu = model.libraries
    card.free = weights(model)
    with pytest.raises(DeviceError, match="`tvmstack build ARTIFACT --target rocm-gfx1100 --target cpu`"):
        placed(replace(model, libraries=(earlier(gpu), cpu)), "rocm")
    assert "--target cpu`" in describe(*placed(replace(model, libraries=(gpu, earlier(cpu)))), 1).lines[1]


def test_the_cpu_takes_no_matmul_whose_op_is_not_its_own(card, model):
    gpu, cpu = model.libraries
    specs = tuple((name, spec.replace('"k":2', '"k":1')) for name, spec in cpu.kernel_specs)
    assert specs != cpu.kernel_specs
    choice, plan = placed(replace(model, libraries=(gpu, replace(cpu, kernel_specs=specs))), cpu_offload_gb=9)
    assert {(each.kind, bool(each.twin)) for each in choice.split.moved} == {
        ("table", False),
        ("experts", False),
        ("matrix", True),
    }
    assert "each step copies" in describe(choice, plan, 1).lines[1]


def test_doctor_shows_the_split(card, model):
    card.free, card.identity = weights(model), lambda index: "fake"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tvm_stack.autotune.record.driver", lambda kind: card)
        assert check_library(model, model.libraries[0], 0).endswith("MB of weights on the host")


def test_the_output_head_and_a_tied_table_stay_on_the_card(artifact):
    gpu, _ = read_manifest(built(*CUDA)).libraries
    moved = [gpu.parameters[each.index].weight for each in movable(gpu, None)]
    assert len(moved) == 11 and "embed" in moved[0] and not any("lm_head" in name for name in moved)
    (tied,) = (each for each in read_manifest(artifact).libraries[0].parameters if "embed" in each.weight)
    assert tied.kernel is None


def test_a_weight_stays_unless_its_kernel_exists_and_has_a_slot():
    manifest = read_manifest(built(*CUDA))
    gpu, cpu = manifest.libraries
    assert not movable(replace(gpu, variants=replace(gpu.variants, slots=())), cpu)
    with pytest.raises(ValueError, match="names a kernel that it lacks"):
        check_consistency(replace(manifest, libraries=(replace(gpu, kernel_specs=()), cpu)))


@pytest.mark.parametrize("size", [-1, float("nan"), float("inf"), "2GB", True])
def test_a_bad_size_is_refused(artifact, size):
    with pytest.raises(RequestError, match="cpu_offload_gb must be a number"):
        tvm_stack.load(artifact, cpu_offload_gb=size)
