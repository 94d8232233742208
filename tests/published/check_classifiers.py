"""Published image classifiers against Transformers, on scikit-learn's two photographs."""

from pathlib import Path

import pytest
import sklearn.datasets
import torch
from PIL import Image
from transformers import AutoModelForImageClassification

import tvm_stack
from tvm_stack.checkpoints.hub import SourceOptions, locate
from tvm_stack.checkpoints.processors import load_image_processor
from tvm_stack.errors import SourceError

PHOTOGRAPHS = sorted(Path(sklearn.datasets.__file__).with_name("images").glob("*.jpg"))


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_labels_and_scores(name, tmp_path):
    folder = locate(name, None, SourceOptions()).folder
    source, processor = AutoModelForImageClassification.from_pretrained(folder), load_image_processor(folder)
    assert len(PHOTOGRAPHS) == 2
    with tvm_stack.load(
        tvm_stack.build(name, "cpu", "f32", output=tmp_path / "out", variants="none")
    ) as model:
        for path in PHOTOGRAPHS:
            with torch.no_grad():
                best = source(**processor(Image.open(path), return_tensors="pt")).logits[0].softmax(0).topk(5)
            labels, scores = zip(*model.classify(path), strict=True)
            assert list(labels) == [source.config.id2label[index] for index in best.indices.tolist()]
            assert scores == pytest.approx(best.values.tolist(), abs=1e-4)


def test_detr_names_the_package_that_it_needs(tmp_path):
    with pytest.raises(SourceError, match=r"requires the timm library.*`pip install timm`"):
        tvm_stack.build("facebook/detr-resnet-50", "cpu", output=tmp_path / "out")
