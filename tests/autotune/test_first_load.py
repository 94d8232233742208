"""A CPU's first load, with real kernels in their own process."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tvm_stack
from tests.artifact.copies import GREEDY, STORED, expected, rehash
from tests.autotune import planted
from tests.autotune.planted import GATED, HEAD, favouring, made_up_times
from tests.command_line import in_process
from tests.models import BEST_VARIANT, run_interleaved, save, tiny_model
from tests.quant.outliers import unmended
from tests.shared import made_once
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.autotune import session
from tvm_stack.autotune.tuner import Autotuner
from tvm_stack.errors import BuildError, DeviceError, KernelError
from tvm_stack.kernels.cpu.templates import KERNELS
from tvm_stack.measure.catalog import read_catalog
from tvm_stack.ops import Norm
from tvm_stack.runtime.devices import choose_device
from tvm_stack.runtime.options import LoadOptions
from tvm_stack.server.status import Status

SOUND = {
    "wide": "q8.vectors = 4\nq8.tile_rows = [2]\nq8.streams = 8\nattention.tile_rows = 2",
    "near": "q8.prefetch_bytes = 256",
}
SETTINGS = {"threads": 1, "max_context": 128}


def shared(name, artifact, variants):
    def build(folder):
        profile = planted.profile_with(BEST_VARIANT, folder, variants)
        planted.build(artifact, profile, folder / "artifact")

    return made_once(name, build) / "artifact"


@pytest.fixture
def sound(artifact):
    return shared("sound variants", artifact, SOUND)


@pytest.fixture
def faulty(artifact):
    return shared("faulty variants", artifact, planted.marked(BEST_VARIANT, *planted.MARKS) | SOUND)


def logits(model):
    return run_interleaved(model.runner, [list(range(3, 60)), [7, 8]], [[35, 0], [1, 1], [21, 1]])[0]


def selection(artifact, **options):
    with tvm_stack.load(artifact, **SETTINGS | options) as model:
        return model.runner.choice.selection


def test_the_fastest_variants_run_change_no_bit_and_are_remembered(sound):
    with tvm_stack.load(sound, autotune=False, **SETTINGS) as plain:
        assert plain.runner.choice.selection.state == "checked"
        assert set(plain.runner.choice.selection.variants.values()) == {"conservative"}

        def seconds(name, variant):
            return 0.5 if variant == ("near" if name == GATED else "wide") else 1

        with made_up_times(seconds), tvm_stack.load(sound, **SETTINGS) as tuned:
            chosen = tuned.runner.choice
            assert chosen.selection.state == "timed" and not chosen.selection.rejected
            picks = dict(chosen.selection.variants)
            assert picks.pop(GATED) == "near" and set(picks.values()) == {"wide"}
            assert chosen.library.parameters != plain.runner.choice.library.parameters  # it has other layouts
            assert np.array_equal(logits(tuned), logits(plain))
            status = Status(tuned, 1.0).now()["kernels"]
    assert status == {"state": "timed", "variants": chosen.selection.variants, "passed_over": []}
    with made_up_times(favouring()) as asked:
        assert selection(sound) == selection(sound, autotune=False) == chosen.selection
    assert not asked
    shown = in_process("inspect", sound).stdout
    assert f"{GATED}    near, 100% faster (q8.prefetch_bytes = 256)" in shown and "1-threads" in shown
    libraries = json.loads(in_process("inspect", sound, "--json").stdout)["libraries"]
    (record,) = (record for library in libraries for record in library["devices"].values())
    assert record["chosen"] == chosen.selection.variants


def test_real_timings_and_progress(sound):
    done = in_process("bench", sound, "--threads", 2, "--max-context", 64, "--repeat", 1)
    assert done.returncode == 0 and "Checking and timing the kernels" in done.stderr
    assert f"/7 {GATED}" in done.stderr and "7/7 the whole model" in done.stderr
    libraries = json.loads(in_process("inspect", sound, "--json").stdout)["libraries"]
    (record,) = (record for library in libraries for record in library["devices"].values())
    assert all(len(each["seconds"]) == 3 for each in record["outcomes"][GATED].values())


def test_each_faulty_variant_is_named_and_never_used(faulty, artifact, monkeypatch):
    ask = session.Worker.ask

    def soon_tired(worker, method, *arguments, **options):
        hangs = method == "gate" and arguments[:2] == (GATED, "hanging")
        return ask(worker, method, *arguments, **({"patience": 0.5} if hangs else options))

    monkeypatch.setattr(session.Worker, "ask", soon_tired)
    with made_up_times(favouring(*planted.MARKS, "near")), pytest.warns(match="Passed over the variant"):
        model = tvm_stack.load(faulty, **SETTINGS)
    with model, tvm_stack.load(artifact, autotune=False, **SETTINGS) as plain:
        assert model.runner.choice.selection.variants[GATED] == "near"
        assert np.array_equal(logits(model), logits(plain))
        for fault, words in {
            "wrong": "disagrees with its reference: given 1 rows, row 0, column 0",
            "faulting": r"faults: its process was ended by signal 11 (Segmentation fault)",
            "hanging": "hangs",
            "reordered": "gives other bits",
        }.items():
            line = f"Passed over the variant {fault} of {GATED}: the kernel linear_q8_344x72_gated {words}"
            assert line in model.runner.summary
    assert len(selection(faulty).rejected) == 4


def test_a_faulty_conservative_variant_gives_way_even_without_timing(artifact, tmp_path, monkeypatch):
    monkeypatch.setattr(planted, "MARKS", {"wrong": 7_000_001})
    profile = planted.profile_with(BEST_VARIANT, tmp_path, {"sound": "q8.block_bytes = 200000"})
    schedule = tmp_path / f"{BEST_VARIANT}-schedule.toml"
    head, q8, rest = schedule.read_text().partition("[q8]")
    before, _, after = rest.partition("block_bytes = ")
    schedule.write_text(head + q8 + before + "block_bytes = 7000001 # " + after)
    built = planted.build(artifact, profile, tmp_path / "built")
    with pytest.warns(match=f"variant conservative of {GATED}"):
        picks = selection(built, autotune=False).variants
    assert (picks[GATED], picks[HEAD]) == ("sound", "conservative")


def test_a_library_with_no_sound_variant_gives_way_to_the_next(artifact, tmp_path):
    built = planted.build(artifact, BEST_VARIANT, tmp_path / "built", always="wrong", variants="none")
    with pytest.raises(
        KernelError, match=r"fails its check on this device: the kernel linear_q8_344x72_gated"
    ):
        tvm_stack.load(built, BEST_VARIANT, **SETTINGS)
    with made_up_times(favouring()) as asked, tvm_stack.load(built, autotune=False, **SETTINGS) as model:
        assert model.runner.choice.library.target != BEST_VARIANT
        assert f"Passed over {BEST_VARIANT}: The library {BEST_VARIANT} fails" in model.runner.summary
    assert [request[0] for request in asked].count("fit") == 1  # the failure was remembered
    done = in_process("verify", built, "--self-test", "--threads", 1, "--json")
    report = json.loads(done.stdout)
    assert done.returncode == 1 and report["library"] == BEST_VARIANT
    assert "runs in its place" in report["other_libraries"][model.runner.choice.library.target]


def test_a_fault_that_only_the_whole_model_shows_is_blamed_on_its_variant(sound, monkeypatch):
    ask = session.Worker.ask

    def failing(worker, method, *arguments, **options):
        if method == "prove" and arguments[0][GATED] == "wide":
            worker.doing = "linear_q8_344x72_gated"
            raise session.Rejected("crashed", "it fell over")
        return ask(worker, method, *arguments, **options)

    monkeypatch.setattr(session.Worker, "ask", failing)
    with made_up_times(favouring("wide", "near")), pytest.warns(match="it fell over"):
        picks = selection(sound).variants
    assert (picks[GATED], picks[HEAD]) == ("near", "wide")


@pytest.mark.parametrize(("shift", "loads"), [(1.1, True), (8, False)])
def test_stored_answers_that_are_far_off_stop_the_load(artifact, tmp_path, shift, loads):
    """The answers are moved, as coarse weights would move the model."""
    copy = shutil.copytree(artifact, tmp_path / "copy")
    answers = json.loads((copy / "selftest.json").read_text())
    answers["logprobs"] = (np.array(answers["logprobs"]) - shift).tolist()
    (copy / "selftest.json").write_text(json.dumps(answers))
    with pytest.warns(match="nats from") if loads else pytest.raises(KernelError, match="nats from"):
        assert "nats from" in selection(rehash(copy), device=BEST_VARIANT, autotune=False).summary[0]
    assert (
        in_process("verify", copy, "--self-test", "--device", BEST_VARIANT, "--no-autotune").returncode == 1
    )


def test_tiny_logits_under_a_cap_are_no_fault(tmp_path):
    model = tiny_model("gemma2", num_hidden_layers=1, tie_word_embeddings=False)
    model.lm_head.weight.data *= 1e-4
    built = tvm_stack.build(
        save(model, tmp_path / "model"), BEST_VARIANT, "f32", output=tmp_path / "a", variants="none"
    )
    assert selection(built).state == "checked"


def test_an_overflowing_kv_cache_is_blamed_on_the_model_and_on_no_kernel(tmp_path):
    model = tiny_model(num_hidden_layers=1)
    model.model.layers[0].self_attn.v_proj.weight.data *= 1e5
    with unmended():
        built = tvm_stack.build(
            save(model, tmp_path / "model"), BEST_VARIANT, output=tmp_path / "a", variants="none"
        )
    with pytest.raises(KernelError, match=r"each kernel agrees, but .*NaN or infinite"):
        selection(built)


def test_a_tensor_model_with_bf16_outputs_is_checked(tmp_path):
    x = torch.linspace(-1, 1, 6).reshape(2, 3).bfloat16()
    with tvm_stack.load(
        tvm_stack.build(torch.nn.ReLU(), BEST_VARIANT, example_inputs=x, output=tmp_path / "a")
    ) as model:
        (output,) = model.run({"input": x.float().numpy()}).values()
    np.testing.assert_array_equal(output.astype(np.float32), x.relu().float())


def test_timings_from_a_busy_machine_are_taken_again(sound):
    with made_up_times(favouring("wide"), waiting=0.5):
        assert selection(sound).state == "provisional"
    with made_up_times(favouring("near")) as asked:
        again = selection(sound)
    assert again.state == "timed" and again.variants[GATED] == "near"
    assert {request[0] for request in asked} == {"fit", "race", "prove"}


def test_a_devices_speed_is_measured_once_and_not_with_the_timing_off(sound, monkeypatch):
    manifest = read_manifest(sound)
    place = sound, manifest, choose_device(manifest, "cpu"), 1
    assert Autotuner(LoadOptions(autotune=False)).seconds(*place) is None
    with made_up_times(favouring()):
        seconds = Autotuner(LoadOptions()).seconds(*place)
    monkeypatch.setattr(session, "Session", None)
    assert seconds > 0 and Autotuner(LoadOptions(autotune=False)).seconds(*place) == seconds


@pytest.mark.parametrize("waiting", [0, 0.5])
def test_loads_that_start_together_do_the_work_once(sound, waiting):
    with made_up_times(favouring("near"), waiting) as asked, ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(selection, [sound] * 3)
    assert others == [first] * 2 and [request[0] for request in asked].count("prove") == 1


def test_the_variable_skips_the_timing_and_not_the_check(sound, monkeypatch):
    monkeypatch.setenv("TVMSTACK_AUTOTUNE", "off")
    with made_up_times(favouring()) as asked:
        assert selection(sound).state == "checked"
    assert {request[0] for request in asked} == {"fit", "gate", "prove"}


def test_what_does_not_fit_is_refused_as_ever_and_not_remembered(sound, home):
    with pytest.raises(DeviceError, match=r"The budget is 1\.0 kB"):
        tvm_stack.load(sound, memory=1000)
    assert not list(home.glob("devices/*.json"))


def test_where_no_process_can_start_the_check_runs_in_this_one(sound, monkeypatch, capsys):
    monkeypatch.setattr(sys, "executable", "/nowhere/python")
    assert selection(sound, autotune=False, progress=True).state == "checked"
    assert "where a fault would not be caught" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["v1-language", "v2-language"])
def test_released_artifacts_are_checked_too(name, home):
    source = expected(STORED / name)
    with tvm_stack.load(STORED / name) as model:
        assert model.runner.choice.selection.state == "checked"
        assert list(model.complete(source["messages"], **GREEDY).token_ids) == source["answer"]
    assert any('"answers": true' in path.read_text() for path in home.glob("devices/*.json"))


def test_ranks_agree_on_variants_that_passed_on_all(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("tvm_stack.autotune.record.cache_folder", lambda: tmp_path / "tvmstack")
    profile = planted.profile_with(BEST_VARIANT, tmp_path, planted.marked(BEST_VARIANT, "wrong") | SOUND)
    with planted.planting():
        built = tvm_stack.build(llama[1], profile, output=tmp_path / "built", tensor_parallel=2)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with made_up_times(favouring("wrong", "wide")), pytest.warns(match="variant wrong"):
        model = tvm_stack.load(built, **SETTINGS)
    with model:
        picks = model.runner.choice.selection.variants
        assert {pick for name, pick in picks.items() if name.endswith("gated")} == {"wide"}
        ours = model.logprobs([5, 6, 7])
    with torch.no_grad():
        theirs = llama[0](torch.tensor([[5, 6, 7]])).logits[0].log_softmax(-1).numpy()
    np.testing.assert_allclose(ours, theirs, atol=0.15)
    assert len(list(tmp_path.glob("tvmstack/devices/*.json"))) == 2


def test_a_tensor_model_chooses_too_and_a_wrong_kernel_never_answers(tmp_path, monkeypatch):
    torch.manual_seed(0)
    module, x = (
        torch.nn.Sequential(torch.nn.LayerNorm(24), torch.nn.Linear(24, 40)).eval(),
        torch.randn(3, 24),
    )
    profile = planted.profile_with(
        BEST_VARIANT, tmp_path, {"wide": "floats.vectors = 6\nfloats.tile_rows = [2]"}
    )
    built = tvm_stack.build(module, profile, output=tmp_path / "built", example_inputs=x)
    with made_up_times(favouring("wide")), tvm_stack.load(built) as model:
        assert list(model._engine._step.choice.selection.variants.values()) == ["wide"]
        np.testing.assert_allclose(model.run({"input": x.numpy()})["output"], module(x).detach(), atol=1e-5)

    usual = KERNELS[Norm]
    monkeypatch.setitem(KERNELS, Norm, lambda cpu, op: usual(cpu, Norm(24, 0.5, True, True, True)))
    tvm_stack.build(built, profile)
    with pytest.raises(KernelError, match="the kernel norm disagrees"):
        tvm_stack.load(built, autotune=False)


def test_tuning_among_the_carried_variants(llama, tmp_path, monkeypatch):
    from tvm_stack.kernels.cpu import schedule

    monkeypatch.setattr(schedule, "CHOICES", {schedule.MatmulSchedule: {"prefetch_bytes": (64, 256)}})
    profile = planted.profile_with(BEST_VARIANT, tmp_path, {"near": SOUND["near"]})
    built = tvm_stack.build(llama[1], profile, output=tmp_path / "built", variants="many")
    manifest, extra = read_manifest(built), "q8.prefetch_bytes=64"
    entry = read_catalog(built, manifest, manifest.libraries[0])[GATED]
    assert [(x.name, x.extra) for x in entry.variants] == [
        ("conservative", False),
        ("near", False),
        (extra, True),
    ]
    with made_up_times(favouring(extra, "near")):
        assert selection(built).variants[GATED] == "near"
        done = in_process("tune", built, "--carried", "--threads", 1, "--budget", "1h", "--json")
    report = json.loads(done.stdout)
    assert report["changed"] and report["exhausted"] and report["tried"] == 5
    assert {each["winner"] for each in report["kernels"]} == {"q8.prefetch_bytes = 64", None}
    tuned = selection(built)
    assert (tuned.state, tuned.variants[GATED]) == ("tuned", extra) and read_manifest(built) == manifest
    refused = in_process("tune", built, "--carried", "-o", tmp_path / "other")
    assert refused.returncode == 1 and "--output is for tuning that compiles" in refused.stderr


@pytest.mark.parametrize(
    ("variants", "words"),
    [
        ({"conservative": "q8.streams = 1"}, "cannot be named"),
        ({"mine": "q8.streams = 3"}, r"q8\.streams"),
        ({"mine": "q9.streams = 1"}, "q9"),
    ],
)
def test_bad_variants_stop_a_build_at_once(artifact, tmp_path, variants, words):
    with pytest.raises(BuildError, match=f"variants in .* are not valid: .*{words}"):
        tvm_stack.build(
            artifact, planted.profile_with(BEST_VARIANT, tmp_path, variants), output=tmp_path / "x"
        )


def test_a_released_artifact_gains_variants_with_a_new_target(tmp_path):
    built = tvm_stack.build(shutil.copytree(STORED / "v1-language", tmp_path / "copy"), "cpu-portable")
    source, manifest = expected(STORED / "v1-language"), read_manifest(built)
    assert manifest.format_version == 3 and manifest.libraries[0].variants.slots
    with tvm_stack.load(built, threads=1) as model:
        assert list(model.complete(source["messages"], **GREEDY).token_ids) == source["answer"]
