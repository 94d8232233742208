"""Towers and the decoders that read them, through the real runners."""

import io

import numpy as np
import pytest
from PIL import Image

import tvm_stack
from tests import encoder_decoders, wrappers
from tests.conformance.rotation import also
from tests.runtime.encoded import answered
from tests.runtime.offload.builds import built_from, on
from tvm_stack.artifact.conditions import Term
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.artifact.tensors import Dimension, TensorInfo, TensorSpec
from tvm_stack.errors import DeviceError, RequestError
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.loader import plan_for
from tvm_stack.runtime.memory import byte_size, parameter_bytes
from tvm_stack.runtime.options import LoadOptions
from tvm_stack.runtime.tower_plan import InputSizes

SOURCES = [np.random.default_rng(size).integers(3, 259, (1, size), np.int32) for size in (5, 70, 17)]


def chats():
    """The last one's second picture is also the first one's."""

    def picture(seed, size):
        pixels = np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), "png")
        return {"type": "image", "image": file.getvalue()}

    first, second, text = picture(1, (40, 24)), picture(2, (20, 44)), {"type": "text", "text": "What is it?"}
    return [[{"role": "user", "content": parts}] for parts in ([first, text], [text], [second, text, first])]


def assert_alike(found, right):
    assert found.tokens == right.tokens
    np.testing.assert_allclose(found.logprobs, right.logprobs, atol=1e-4)
    assert found.stats.encoded_items == right.stats.encoded_items > 1 and "Encoding " in found.summary


@pytest.mark.parametrize(
    ("kind", "target"),
    [("t5", "cuda"), *also(("qwen3_5", "cuda"), ("gemma3", "vulkan-baseline"), ("idefics3", "rocm-gfx1100"))],
)
def test_a_gpu_agrees_with_the_cpu_whole_and_with_weights_on_the_host(kind, target):
    """Other tests compare a CPU's answers with Transformers'."""

    def checkpoint(folder):
        if kind == "t5":
            return encoder_decoders.save_with_tokenizer(encoder_decoders.tiny_encoder_decoder(kind), folder)
        wrappers.write_wrapper(kind, folder)
        return folder

    artifact = built_from(checkpoint, kind, "f32", target)
    prompts = [ids[0].tolist() for ids in SOURCES] if kind == "t5" else chats()
    right = answered("cpu", artifact, prompts)
    assert_alike(whole := on(target, answered, artifact, prompts), right)
    assert_alike(split := on(target, answered, artifact, prompts, cpu_offload_gb=1), right)
    assert whole.judged and "Offloaded" in split.summary


def test_the_plan_holds_the_tower_and_a_whole_source_within_any_budget():
    manifest = read_manifest(encoder_decoders.built("t5")[2])
    loads = [(manifest, Choice(manifest.libraries[0], 0))]
    page = sum(map(byte_size, manifest.libraries[0].cross_pools))
    with pytest.raises(DeviceError, match=r"\+ encoding \d"):
        plan_for(loads, LoadOptions(memory="100kB"))
    for budget in np.geomspace(2e6, 1e8, 12).astype(int).tolist():
        plan = plan_for(loads, LoadOptions(memory=budget))
        media = plan.media
        assert 0.9 * budget < plan.total_bytes <= budget
        assert media.weight_bytes == parameter_bytes(manifest.towers["text"].libraries[0])
        assert media.pages.pages * 16 >= 90 and media.page_bytes == (media.pages.pages + 1) * page


def test_the_largest_inputs_follow_a_grids_conditions_and_the_context():
    inputs = TensorSpec("grid", "uint8", ("h", "w")), TensorSpec("values", "float32", ("patches", 6))
    tied = Term("==", "patches", Term("*", 4, Term("*", "h", "w")))
    limits = Dimension("h", 1, 100), Dimension("w", 1, 100), Dimension("patches", 16, 440)
    info = TensorInfo(
        "", 0, inputs, (TensorSpec("rows", "float32", ("h * w", 8)),), limits, conditions=(tied,)
    )
    for context, square, strip in ((1000, 11, 100), (30, 6, 30)):
        grids = [(square, square), (strip, 1), (1, strip)]
        assert InputSizes(info, context).largest(1) == [(grid, (4 * grid[0] * grid[1], 6)) for grid in grids]


class Stopper:
    def __init__(self, most, allowed=0):
        self.calls, self._most, self._allowed = 0, most, allowed

    def allows(self, seconds):
        return seconds < self._allowed

    def __call__(self):
        self.calls += 1
        assert self.calls <= self._most, "stopped"
        return True


def test_a_tower_pauses_between_kernels_only_if_it_must_and_survives_being_stopped():
    with tvm_stack.load(encoder_decoders.built("t5")[2]) as model:
        tower = model.runner.towers["text"]
        plain = tower.encode([SOURCES[1]])
        with pytest.raises(Exception, match="stopped"):
            tower.encode([SOURCES[1]], Stopper(4))
        for pause in (often := Stopper(1000), once := Stopper(1000, allowed=3600)):
            np.testing.assert_array_equal(tower.encode([SOURCES[1]], pause), plain)
        assert often.calls > 8 and once.calls == 1
        tower._scratch.room = 30_000
        assert tower.encode([SOURCES[0]]).shape == (5, plain.shape[1])
        with pytest.raises(RequestError, match=r"scratch memory, and the plan has 30\.0 kB"):
            tower.encode([SOURCES[1]])
