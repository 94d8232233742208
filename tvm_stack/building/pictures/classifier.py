"""Keeps an image classifier's labels and preprocessing."""

import warnings
from pathlib import Path

from tvm_stack.artifact.classifier import ClassifierInfo
from tvm_stack.artifact.tensors import TensorInfo
from tvm_stack.checkpoints.hub import read_json
from tvm_stack.engine.media.geometry import largest, plan
from tvm_stack.errors import UnsupportedModelError


def export_classifier(folder: Path | None, info: TensorInfo) -> ClassifierInfo | None:
    """None for any other model, and with a warning for one whose processor cannot be reproduced."""
    if folder is None or not (folder / "config.json").is_file():
        return None
    config = read_json(folder / "config.json")
    if not any("ForImageClassification" in str(name) for name in config.get("architectures") or ()):
        return None
    try:
        return _described(folder, config, info)
    except UnsupportedModelError as error:
        warnings.warn(f"The artifact will take tensors, but no pictures. {error}", stacklevel=4)
        return None


def _described(folder: Path, config: dict[str, object], info: TensorInfo) -> ClassifierInfo:
    from tvm_stack.building.pictures.recipe import classifier_recipe  # these import Pillow and Transformers
    from tvm_stack.checkpoints.processors import load_image_processor
    from tvm_stack.frontend.decoder.source import quiet_transformers

    shapes = {spec.name: spec.shape[1:] for spec in (*info.inputs, *info.outputs)}
    if len(info.inputs) != 1 or len(shapes.get("logits", ())) != 1:
        raise UnsupportedModelError("The model has several inputs, or no output `logits` of [batch, labels].")
    with quiet_transformers():
        recipe = classifier_recipe(load_image_processor(folder))
    taken = info.inputs[0].shape
    for made in {plan(recipe, size).shape for size in largest(recipe)}:
        fits = len(made) == len(taken) and made[0] == 1
        if not fits or any(
            isinstance(size, int) and size != own for size, own in zip(taken, made, strict=True)
        ):
            raise UnsupportedModelError(f"Its processor makes {list(made)}, but it takes {list(taken)}.")
    named = config.get("id2label")
    named = {int(index): str(label) for index, label in named.items()} if isinstance(named, dict) else {}
    labels = tuple(named.get(index, f"LABEL_{index}") for index in range(int(shapes["logits"][0])))
    each_alone = len(labels) == 1 or config.get("problem_type") == "multi_label_classification"
    return ClassifierInfo(labels, "sigmoid" if each_alone else "softmax", recipe)  # as Transformers' pipeline
