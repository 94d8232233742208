"""An image classifier: what its build keeps, and its pictures from Python, the command line and HTTP."""

import json

import numpy as np
import pytest
import transformers
from click.testing import CliRunner
from msgspec.structs import replace
from PIL import Image

from tests.pictures.fakes import RECIPE, image, png, text, url, user
from tests.server.tensor_fakes import make_model, serving
from tvm_stack.artifact.classifier import ClassifierInfo
from tvm_stack.artifact.tensors import Dimension, TensorInfo, TensorSpec
from tvm_stack.building.pictures.classifier import export_classifier
from tvm_stack.cli import run
from tvm_stack.engine.media.limits import MediaLimits
from tvm_stack.errors import RequestError, first_line

INFO = TensorInfo(
    "vit",
    0,
    (TensorSpec("pixel_values", "float32", ("batch", 3, 4, 4)),),
    (TensorSpec("logits", "float32", ("batch", 3)),),
    (Dimension("batch"),),
    batched=True,
    classifier=ClassifierInfo(("red", "green", "blue"), "softmax", replace(RECIPE, layout=None)),
)
RED = np.e**2 / (np.e**2 + 2)  # for the level 2


def classifier(info=INFO, **settings):
    return make_model(info, lambda values: [values.mean(axis=(2, 3))], **settings)[0]


def test_the_build_keeps_labels_and_steps(tmp_path):
    def exported(size=4, **changes):
        config = {"architectures": ["ViTForImageClassification"], "id2label": {"2": "c", "0": "a"}} | changes
        (tmp_path / "config.json").write_text(json.dumps(config))
        transformers.ViTImageProcessorPil(size={"height": size, "width": 4}).save_pretrained(tmp_path)
        return export_classifier(tmp_path, INFO)

    found = exported()
    assert (found.labels, found.activation, found.picture.steps) == (
        ("a", "LABEL_1", "c"),
        "softmax",
        RECIPE.steps,
    )
    assert exported(problem_type="multi_label_classification").activation == "sigmoid"
    assert exported(architectures=["ViTModel"]) is None
    with pytest.warns(UserWarning, match=r"no pictures. Its processor makes \[1, 3, 5, 4\]"):
        assert exported(size=5) is None


def test_python_takes_paths_bytes_and_pil_images(tmp_path):
    (path := tmp_path / "a.png").write_bytes(png(2))
    with classifier() as model:
        for picture in (path, str(path), png(2), Image.open(path)):
            assert model.classify(picture, top_k=2) == [
                ("red", pytest.approx(RED)),
                ("green", pytest.approx((1 - RED) / 2)),
            ]
        for arguments, message in (
            ({"picture": b"a"}, "not a picture"),
            ({"picture": path, "top_k": 0}, "top_k"),
        ):
            with pytest.raises(RequestError, match=message):
                model.classify(**arguments)
    with classifier(replace(INFO, classifier=replace(INFO.classifier, activation="sigmoid"))) as model:
        assert [score for _, score in model.classify(path)] == pytest.approx([1 / (1 + np.e**-2), 0.5, 0.5])
    with make_model()[0] as model, pytest.raises(RequestError, match="not an image classifier"):
        model.classify(path)


def test_run_takes_a_file(tmp_path, monkeypatch):
    (path := tmp_path / "a.png").write_bytes(png(2))
    monkeypatch.setattr(run, "open_model", lambda **_: classifier())
    assert (
        CliRunner().invoke(run.run, ["tiny", str(path)]).stdout
        == "0.7870  red\n0.1065  green\n0.1065  blue\n"
    )
    assert "Give a picture's file" in str(CliRunner().invoke(run.run, ["tiny"]).exception)
    assert "--seed is not for" in CliRunner().invoke(run.run, ["tiny", str(path), "--seed", "1"]).output


def test_http_takes_data_urls_messages_and_files():
    with serving(classifier(limits=MediaLimits(max_images=3), max_batch=2)) as server:
        ways = [
            {"json": {"input": url(2), "top_k": 1}},
            {"json": {"messages": [user(image(2))], "top_k": 1}},
            {"content": png(2), "params": {"top_k": 1}},
        ]
        for way in ways:
            (found,) = server.http.post("/classify", **way).json()["data"]
            assert found.pop("probs") == pytest.approx([RED, (1 - RED) / 2, (1 - RED) / 2])
            top = [{"label": "red", "score": pytest.approx(RED)}]
            assert found == {"index": 0, "label": "red", "top": top, "num_classes": 3}
        several = server.http.post("/classify", json={"input": [url(2), url(0), url(200)]}).json()["data"]
        assert [each["probs"][0] for each in several] == pytest.approx([RED, 1 / 3, 1])
        refusals = {
            "input[1] is 'a.png', but tvmstack fetches no address": {"input": [url(1), "a.png"]},
            "input[0] is cut short": {"input": [url(1)[:-40], url(1)]},
            "input has 4 pictures, but the limit is 3": {"input": [url(1)] * 4},
            "reads only pictures": {"messages": [user(image(1), text("a"))]},
            "Give one of input": {},
        }
        for message, body in refusals.items():
            response = server.http.post("/classify", json=body)
            assert response.status_code == 400 and message in response.json()["error"]["message"]


def test_a_librarys_message_is_not_cut_at_a_colon():
    error = ImportError(
        "\nIt requires timm. You can install it with pip:\n`pip install timm`. Please note\nmore."
    )
    assert first_line(error) == "It requires timm. You can install it with pip: `pip install timm`"
