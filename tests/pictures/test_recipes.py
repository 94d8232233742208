"""Recipes against Transformers' processors, on sizes and chats that the build's own check did not try."""

import json
import random

import msgspec
import numpy as np
import pytest
import transformers
from PIL import Image

from tests.checkpoints.texts import export_text
from tests.processors import FAMILIES, VOCAB_SIZE, template_of, write_processor
from tvm_stack.artifact.media import MediaInfo
from tvm_stack.artifact.pictures import CenterCrop, PadToSquare, PictureRecipe, ShortSide
from tvm_stack.building.pictures import trials
from tvm_stack.building.pictures.recipe import classifier_recipe, picture_recipe
from tvm_stack.checkpoints.processors import load_processor
from tvm_stack.engine.input_processor import InputProcessor
from tvm_stack.engine.media import pixels
from tvm_stack.engine.media.geometry import MAX_SIDE, largest, plan
from tvm_stack.errors import UnsupportedModelError

AYA = {
    "processor": "AyaVision",
    "kind": "GotOcr2",
    "tokens": ["<image>", "<|START_OF_IMG|>", "<|END_OF_IMG|>", "<|IMG_PATCH|>"],
    "images": {"size": {"height": 16, "width": 16}, "max_patches": 12},
    "own": {"patch_size": 8, "img_size": 16},
    "written": "<image>",
}
GLM = {
    "processor": "Glm4v",
    "tokens": ["<|image|>", "<|video|>", "<|begin_of_video|>", "<|end_of_video|>"],
    "images": {"size": {"shortest_edge": 512, "longest_edge": 9000}, "patch_size": 4},
    "written": "<|image|>",
}
CASES = {name: (name, {}) for name in FAMILIES if name != "qwen2_5_vl"} | {
    "unsplit": ("idefics3", {"do_image_splitting": False}),
    "unresized": ("idefics3", {"size": {"longest_edge": 40}}),
    "padded": (FAMILIES["llava"] | {"kind": "Llava"}, {"do_pad": True}),
    "aya": (AYA, {}),
    "glm4v": (GLM, {}),
}


def derived(folder, family, images=None, change=lambda processor: None, **own):
    write_processor(family, folder, images, **own)
    (folder / "config.json").write_text("{}")
    processor, text = load_processor(folder), export_text(folder, folder / "out", VOCAB_SIZE)
    change(processor)
    recipe = picture_recipe(processor, text, folder / "out", VOCAB_SIZE)
    recipe = msgspec.json.decode(msgspec.json.encode(recipe), type=PictureRecipe)
    text = msgspec.structs.replace(text, media=MediaInfo(image=recipe))
    return processor, recipe, InputProcessor(text, folder / "out", VOCAB_SIZE, 9999)


def sizes(seed, count):
    rng = random.Random(seed)
    return [tuple(round(2 ** rng.uniform(2, 8.5)) for _ in range(2)) for _ in range(count)]


def assert_same(recipe, picture, expected):
    found = pixels.pixel_values(recipe, picture)
    assert found.shape == plan(recipe, picture.size[::-1]).shape and found.dtype == np.float32
    expected = np.asarray(expected).reshape(-1, *found.shape[1:])
    np.testing.assert_allclose(found, expected[: len(found)], atol=1e-5, rtol=0)
    assert not expected[len(found) :].any()


@pytest.mark.filterwarnings("ignore:__array__ implementation")
@pytest.mark.parametrize("name", CASES)
def test_pixels_and_tokens_are_the_processors(tmp_path, name):
    processor, recipe, ours = derived(tmp_path, *CASES[name])
    pictures = list(map(trials.noise, sizes(name, 12)))
    for picture in pictures:
        assert_same(recipe, picture, trials.processor_outputs(processor, [picture])["pixel_values"])

    shown = [{"type": "image", "image": picture} for picture in pictures[:4]]
    chat = [
        {
            "role": "user",
            "content": [{"type": "text", "text": "One\n"}, *shown[:2], {"type": "text", "text": "\n"}],
        },
        {"role": "assistant", "content": [{"type": "text", "text": "Yes"}]},
        {"role": "user", "content": shown[2:]},
    ]
    for messages in (chat, chat[1:2]):
        (expected,) = processor.apply_chat_template(messages, tokenize=True, add_generation_prompt=True)
        assert ours.tokenize(messages) == list(map(int, expected))
    request = ours.chat(chat, {})
    rows = np.flatnonzero(np.array(request.prompt) == processor.image_token_ids[0])
    assert np.concatenate([item.places for item in request.media]).tolist() == rows.tolist()

    plans = [plan(recipe, size) for size in largest(recipe)]
    for size in [*sizes(1, 200), (1, MAX_SIDE), (MAX_SIDE, 3), (MAX_SIDE, MAX_SIDE)]:
        planned = plan(recipe, size)
        assert 0 < planned.count <= plans[0].count
        assert planned.size[0] <= plans[1].size[0] and planned.size[1] <= plans[2].size[1]


@pytest.mark.parametrize("kind", ["ViT", "ConvNext", "DeiT", "Levit", "MobileViT", "MobileNetV2", "Siglip"])
def test_a_classifiers_pixels_are_its_processors(kind):
    small = {"shortest_edge": 40} if kind in ("ConvNext", "Levit", "MobileViT", "MobileNetV2") else 40
    size = small if isinstance(small, dict) else {"height": 40, "width": 48}
    crop = {} if kind in ("ViT", "ConvNext", "Siglip") else {"crop_size": {"height": 45, "width": 45}}
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(size=size, **crop)
    recipe = classifier_recipe(processor)
    for picture in map(trials.noise, sizes(kind, 8)):
        assert_same(recipe, picture, processor(picture)["pixel_values"])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("EfficientNet", {"rescale_offset": True}), ("Janus", {"min_size": 3}), ("PoolFormer", {"size": 40})],
)
def test_rarer_settings(kind, settings):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(
        **{"size": {"height": 40, "width": 40}} | settings
    )
    recipe = classifier_recipe(processor)
    for picture in map(trials.noise, sizes(kind, 8)):
        assert_same(recipe, picture, processor(picture)["pixel_values"])


def mirror_large_pictures(processor):
    resize = processor.image_processor.resize
    processor.image_processor.resize = lambda image, **options: resize(
        image[..., ::-1] if image.size > 10**6 else image, **options
    )


def scan_wide_pictures(processor):
    processor.images_kwargs = processor.images_kwargs | {"do_pan_and_scan": True}


def add_the_size(processor):
    processor.replace_image_token = lambda inputs, image_idx, **_: (
        f"{inputs['image_sizes'][image_idx][1]}"
        + "[IMG]" * int(np.prod(inputs["image_sizes"][image_idx].tolist()) // 64)
    )


def add_a_token(processor):
    processor.tokenizer.add_tokens(["What"])


@pytest.mark.parametrize(
    ("family", "change", "reason"),
    [
        (
            "gemma3",
            mirror_large_pictures,
            "No known steps give the values that Gemma3Processor makes of a picture",
        ),
        ("gemma3", scan_wide_pictures, "No known steps"),
        ("pixtral", add_the_size, "follow no known layout"),
        ("gemma3", add_a_token, "token ids of a chat with pictures are not those of Gemma3Processor"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(tmp_path, family, change, reason):
    with pytest.raises(UnsupportedModelError, match=reason):
        derived(tmp_path, family, change=change)


def test_a_missing_or_unknown_processor_is_refused(tmp_path):
    with pytest.raises(UnsupportedModelError, match="has neither processor_config"):
        load_processor(tmp_path)
    (tmp_path / "processor_config.json").write_text(json.dumps({"processor_class": "OwnProcessor"}))
    with pytest.raises(UnsupportedModelError, match="Transformers has no OwnProcessor"):
        load_processor(tmp_path)


def test_the_processors_template_replaces_one_that_shows_no_pictures(tmp_path):
    def keep_own(processor):
        processor.chat_template = template_of("<start_of_image>")

    *_, ours = derived(tmp_path, "gemma3", change=keep_own, chat_template=template_of(""))
    assert len(ours.chat(trials.chat_with([trials.noise((3, 3))]), {}).media) == 1


@pytest.mark.parametrize("first", [ShortSide(16), PadToSquare((9, 9, 9))])
def test_a_thin_strip_is_not_blown_up(monkeypatch, first):
    steps = (*dict.fromkeys((first, ShortSide(16))), CenterCrop(16, 16))
    recipe = PictureRecipe(steps, "bilinear", (1, 1, 1), (0, 0, 0))
    strip = Image.linear_gradient("L").rotate(90).resize((512, 64)).convert("RGB")
    exact, areas, made = pixels.pixel_values(recipe, strip), [], Image.Image._new
    monkeypatch.setattr(pixels, "_MOST_BETWEEN", 32**2 if first == ShortSide(16) else 128**2)
    monkeypatch.setattr(
        Image.Image, "_new", lambda self, core: areas.append(np.prod(core.size)) or made(self, core)
    )
    assert np.abs(pixels.pixel_values(recipe, strip) - exact).max() <= 2
    assert max(areas) <= pixels._MOST_BETWEEN
