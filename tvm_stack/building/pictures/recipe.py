"""Derives a picture recipe from a processor: of those that its settings suggest, the one that it follows."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tvm_stack.artifact.media import MediaInfo
from tvm_stack.artifact.pictures import PictureRecipe
from tvm_stack.artifact.text import CHAT_TEMPLATE_FILE, TextInfo
from tvm_stack.building.pictures import trials
from tvm_stack.building.pictures.candidates import candidates, settings_of
from tvm_stack.building.pictures.layouts import layout_of
from tvm_stack.engine.chat.template_files import taking_text
from tvm_stack.engine.input_processor import InputProcessor
from tvm_stack.engine.media.geometry import Size, plan
from tvm_stack.errors import RequestError, UnsupportedModelError, first_line

_FULL_TRIALS = ((333, 517), (90, 41))  # these have the processor's own filter and normalization
_CONTEXT = 2**20  # tokens


def picture_recipe(processor: Any, text: TextInfo, folder: Path, vocab_size: int) -> PictureRecipe:
    """For a chat model, whose tokenizer and template are in `folder` already.

    If only the processor's own template shows pictures, that takes the place of the tokenizer's.
    """
    recipe, texts = _tried(processor)
    with _trying():
        row_token = processor.tokenizer.convert_ids_to_tokens(processor.image_token_ids[0])
    samples = [(plan(recipe, size), written) for size, written in texts.items()]
    if (layout := layout_of(processor.image_token, row_token, samples)) is None:
        raise UnsupportedModelError(
            f"The tokens that {type(processor).__name__} writes for a picture follow no known layout."
        )
    images = [trials.noise(size) for size in _FULL_TRIALS]
    with _trying():
        expected = trials.processor_outputs(processor, images, **trials.GEOMETRY_ONLY)["input_ids"][
            0
        ].tolist()
    own = processor.chat_template
    own = own.get("default") if isinstance(own, dict) else own
    problems = []
    for template in (None, own):
        for adds_bos in (False, True):
            recipe = replace(recipe, layout=replace(layout, adds_bos=adds_bos))
            info = replace(text, media=MediaInfo(image=recipe))
            try:
                found = InputProcessor(info, folder, vocab_size, _CONTEXT, template).tokenize(
                    trials.chat_with(images)
                )
            except RequestError as error:
                problems.append(str(error))
                continue
            if found == expected:
                if template:
                    (folder / CHAT_TEMPLATE_FILE).write_text(
                        taking_text(template, text.special_tokens), "utf-8"
                    )
                return recipe
            index = next(
                (i for i, pair in enumerate(zip(found, expected, strict=False)) if len({*pair}) > 1), -1
            )
            problems.append(f"They have {found[index:][:4]} where it has {expected[index:][:4]}.")
    raise UnsupportedModelError(
        f"The token ids of a chat with pictures are not those of {type(processor).__name__}. {problems[0]}"
    )


def classifier_recipe(image_processor: Any) -> PictureRecipe:
    return _tried(image_processor)[0]


def _tried(processor: Any) -> tuple[PictureRecipe, dict[Size, str]]:
    """The recipe without a layout, and what the processor wrote for each size."""
    with _trying():
        recipes = candidates(settings_of(processor))
    texts: dict[Size, str] = {}

    def attempt(size: Size, geometry_only: bool) -> None:
        picture = trials.noise(size)
        try:
            with _trying():
                values, texts[size] = trials.run(
                    processor, picture, trials.GEOMETRY_ONLY if geometry_only else {}
                )
        except UnsupportedModelError:
            if max(size) > 100 * min(size):  # some take no strip so thin, and so say nothing about it
                return
            raise
        recipes[:] = [each for each in recipes if trials.agrees(each, picture, values, geometry_only)]
        if not recipes:
            raise UnsupportedModelError(
                f"No known steps give the values that {type(processor).__name__} makes of a picture of "
                f"{size[1]} by {size[0]} pixels."
            )

    for size in _FULL_TRIALS:
        attempt(size, geometry_only=False)
    for size in trials.sizes_for(recipes):
        attempt(size, geometry_only=True)
    return recipes[0], texts


@contextmanager
def _trying() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a processor can fail in any way
        raise UnsupportedModelError(
            f"The checkpoint's processor fails on a picture: {first_line(error)}."
        ) from error
