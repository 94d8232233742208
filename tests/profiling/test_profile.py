"""tvmstack profile. Counts are checked against the models' sizes; no test depends on a speed."""

import itertools
import json
from xml.etree import ElementTree

import msgspec
import pytest
import torch
from torch import nn

import tvm_stack
from tests import encoder_decoders
from tests.command_line import in_process
from tests.emulator.process import emulate
from tests.models import BEST_VARIANT, SIZES, save, tiny_model
from tests.profiling.devices import on_cuda
from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.measure import clock
from tvm_stack.ops.base import Cost
from tvm_stack.profiling import cpu_ceilings, samples
from tvm_stack.profiling.report import Call, Ceilings, Profile, kernel_rows
from tvm_stack.profiling.roofline import as_roofline

HIDDEN, MLP, VOCABULARY = SIZES["hidden_size"], SIZES["intermediate_size"], SIZES["vocab_size"]
QUERIES, KEYS, LAYERS = 6 * 12, 2 * 12, 2
LAYER_WEIGHTS = HIDDEN * (2 * QUERIES + 2 * KEYS + 3 * MLP)
BATCH, CONTEXT, PROMPT = 3, 40, 600  # the prompt takes two steps
[GPU] = resolve_target("cuda-sm75")


@pytest.fixture(scope="module", autouse=True)
def brief():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_ceilings, "_CACHE_MULTIPLE", 0)
        patch.setattr(cpu_ceilings, "_LEAST_BYTES", 2**21)
        patch.setattr(cpu_ceilings, "_TRIES", 2)
        patch.setattr(samples, "_MOST_PASSES", 2)
        patch.setattr(clock, "_QUIET_SECONDS", 0.002)
        yield


def profiled(artifact, *flags):
    done = in_process("profile", artifact, "--threads", 1, "--repeat", 1, "--json", *flags)
    assert done.returncode == 0, done.stderr
    return msgspec.json.decode(done.stdout, type=Profile)


def total(phase, prefix, field="operations"):
    return sum(getattr(row, field) for row in phase.kernels if row.name.startswith(prefix))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profile")
    return folder / "a plot.svg", folder / "trace.json"


@pytest.fixture(scope="module")
def report(artifact, files):
    sizes = "--batch", BATCH, "--context", CONTEXT, "--prompt-tokens", PROMPT
    return profiled(artifact, *sizes, "--roofline", files[0], "--trace", files[1], "--repeat", 2)


def test_decode_counts_each_weight_and_each_visible_key_once(report):
    decode = report.phases[0]
    keys = BATCH * (decode.sizes["context"] + 1)
    assert decode.sizes["batch"] == BATCH and CONTEXT < decode.sizes["context"] < CONTEXT + 16
    assert total(decode, "linear") == 2 * BATCH * (LAYERS * LAYER_WEIGHTS + VOCABULARY * HIDDEN)
    # The sequences may start a step apart, and the context is their rounded mean.
    assert total(decode, "attention") == pytest.approx(LAYERS * 4 * QUERIES * keys, rel=0.02)
    cache, activations = keys * 2 * KEYS * 2, BATCH * 2 * QUERIES * 4
    assert total(decode, "attention", "bytes") == pytest.approx(LAYERS * (cache + activations), rel=0.02)
    row_bytes = 3 * 34  # three groups of q8
    assert total(decode, "embed", "bytes") == BATCH * (4 + row_bytes + 4 * HIDDEN)
    head = total(decode, f"linear_q8_{VOCABULARY}x", "bytes") - VOCABULARY * (row_bytes + 4 * BATCH)
    assert BATCH * HIDDEN <= head <= BATCH * HIDDEN * 4


def test_prefill_covers_all_its_steps(report):
    prefill = report.phases[1]
    assert total(prefill, "attention", "calls") == 2 * LAYERS
    assert total(prefill, "attention") == LAYERS * 4 * QUERIES * PROMPT * (PROMPT + 1) // 2
    last = HIDDEN * (QUERIES + 3 * MLP)  # after the last attention, only one row goes on
    products = PROMPT * (LAYERS * LAYER_WEIGHTS - last) + last + VOCABULARY * HIDDEN
    assert total(prefill, "linear") == 2 * products


def test_shares_add_up_and_every_kernel_has_a_ceiling(report):
    assert report.ceilings.bytes_per_second > 0 and set(report.ceilings.operations_per_second) == {
        "f32",
        "int8",
    }
    for phase in report.phases:
        assert set(phase.outside) == {samples.VM, samples.SAMPLING, samples.ENGINE}
        assert total(phase, "", "share") + sum(phase.outside.values()) / phase.accounted == pytest.approx(1)
        assert total(phase, "", "seconds") == pytest.approx(phase.kernel_seconds)
        assert all(row.bound and row.of_ceiling > 0 for row in phase.kernels)
        assert {row.arithmetic for row in phase.kernels if row.name.startswith("linear")} == {"int8"}


def test_the_bound_is_the_ceiling_that_allows_least():
    calls = [Call("read", Cost(80, 100, "int8"), 5.0)] * 2 + [Call("multiply", Cost(10, 150), 20.0)]
    rows = kernel_rows(calls, Ceilings(20.0, {"f32": 30.0, "int8": 100.0}), 40.0)
    found = [(r.name, r.calls, r.share, r.bytes_per_second, r.bound, r.of_ceiling) for r in rows]
    assert found == [("multiply", 1, 0.5, 0.5, "f32", 0.25), ("read", 2, 0.25, 16.0, "memory", 0.8)]


def test_the_trace_has_each_call_in_order(report, files):
    events = json.loads(files[1].read_text())["traceEvents"]
    for track, phase in enumerate(report.phases, 1):
        slices = [event for event in events if event["ph"] == "X" and event["tid"] == track]
        assert [event["name"] for event in slices] == [*(call.kernel for call in phase.calls), *phase.outside]
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(slices))
        assert slices[-1]["ts"] + slices[-1]["dur"] == pytest.approx(phase.accounted * 1e6, abs=0.1)


def test_the_plot_has_each_counted_kernel_and_keeps_names_as_text(report, files):
    tips = [tip.text.partition(":")[0] for tip in ElementTree.parse(files[0]).iterfind(".//{*}title")]
    assert tips == [row.name for phase in report.phases for row in phase.kernels if row.operations]
    odd = ElementTree.fromstring(as_roofline(msgspec.structs.replace(report, model="<script>&\x01")))
    assert odd.find(".//{*}text").text.startswith("<script>& ")


def test_a_library_with_no_probes_is_refused(artifact, monkeypatch):
    monkeypatch.setattr(cpu_ceilings.CpuProbes, "has", lambda *_: False)
    done = in_process("profile", artifact, "--phase", "decode", "--repeat", 1)
    assert done.returncode == 1 and "Add them with `tvmstack build ARTIFACT" in done.stderr


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--context", 690], "has room for 682"),
        (["--prompt-tokens", 700], "has room for 699"),
        (["--batch", 65], "from 1 to 64"),
        (["--batch", 16, "--context", 600, "--memory", "2MB"], "Lower"),
        (["--size", "batch=2"], "not for a language model"),
        (["--roofline", "plot.png"], "End its name in .svg"),
        (["--trace", "absent/trace.json"], "Cannot write"),
        (["--trace", "a.svg", "--roofline", "a.svg"], "its own file"),
    ],
    ids=str,
)
def test_bad_options_are_refused_before_any_timing(artifact, flags, words, tmp_path):
    done = in_process("profile", artifact, *flags, cwd=tmp_path)
    assert done.returncode and words in done.stderr and "ceilings" not in done.stderr


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.depthwise, self.linear = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Linear(8, 16)

    def forward(self, image):
        x = self.linear(self.depthwise(image).flatten(2).transpose(1, 2))
        return x @ x.transpose(1, 2)


def test_a_tensor_model_on_cpu_and_gpu(tmp_path):
    inputs = {"image": torch.ones(2, 8, 4, 5)}
    targets = [BEST_VARIANT, GPU.name]
    built = tvm_stack.build(Dense().eval(), targets, example_inputs=inputs, output=tmp_path / "a")
    [on_cpu] = profiled(built, "--size", "batch=3", "--device", "cpu").phases
    [on_gpu] = emulate(GPU, on_cuda, built, {"image": torch.ones(3, 8, 4, 5).numpy()}).phases
    assert set(on_cpu.outside) == {samples.VM, samples.ENGINE}
    pixels = 3 * 4 * 5
    for run in (on_cpu, on_gpu):
        assert run.sizes == {"image": (3, 8, 4, 5)}
        assert total(run, "grouped_conv") == 2 * pixels * 8 * 9
        assert total(run, "linear") == 2 * pixels * 8 * 16
        assert total(run, "batch_matmul") == 2 * pixels * 20 * 16
    assert "not for a tensor model" in in_process("profile", built, "--batch", 2).stderr


def test_a_gpu_step_is_labelled_as_emulated(tmp_path):
    source = save(tiny_model(num_hidden_layers=1, intermediate_size=HIDDEN), tmp_path / "model")
    report = emulate(GPU, on_cuda, tvm_stack.build(source, GPU.name, quant="f16", output=tmp_path / "a"))
    decode, prefill = report.phases
    assert "PTX emulator is an emulated device" in report.notes[0] and report.ceilings.bytes_per_second > 0
    weights = HIDDEN * (2 * QUERIES + 2 * KEYS + 3 * HIDDEN + VOCABULARY)
    assert total(decode, "linear") == 2 * 2 * weights and list(decode.outside) == [samples.GPU_REST]
    assert total(prefill, "attention") == 4 * QUERIES * 5 * 6 // 2


def test_an_encoder_decoder_has_its_tower_and_reads_the_longest_source():
    *_, artifact = encoder_decoders.built("whisper")
    decode, prefill, encode = profiled(artifact, "--context", 9, "--prompt-tokens", 7).phases
    assert (prefill.sizes, encode.name) == ({"tokens": 7}, "encode audio")
    pairs = 2 * (decode.sizes["context"] + 1 + encoder_decoders.ROWS)  # of two layers
    assert total(decode, "attention") == 4 * HIDDEN * pairs
    assert total(encode, "") > 2 * encoder_decoders.ROWS * HIDDEN * (4 * HIDDEN + 2 * MLP)
