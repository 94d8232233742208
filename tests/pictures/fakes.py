"""A model that takes pictures, on a fake runner whose tower gives a picture's mean red and green."""

import base64
import io

import numpy as np
from PIL import Image

from tests.engine.fakes import END, byte_tokenizer
from tests.engine.towers import TowerRunner
from tests.processors import template_of
from tvm_stack.artifact.media import MediaInfo
from tvm_stack.artifact.pictures import Layout, PictureRecipe, Stretch
from tvm_stack.artifact.tensors import TensorInfo, TensorSpec
from tvm_stack.artifact.text import CHAT_TEMPLATE_FILE, TOKENIZER_FILE, TextInfo
from tvm_stack.engine.media.limits import MediaLimits
from tvm_stack.engine.model import LanguageModel
from tvm_stack.engine.settings import EngineSettings

ROWS, ROW = 3, 261  # for a picture, and the id of <image>
LAYOUT = Layout("<image>", "<image>", ROWS, alone="[", end="]")
RECIPE = PictureRecipe((Stretch(4, 4),), "bilinear", (1, 1, 1), (0, 0, 0), layout=LAYOUT)
TEMPLATE = template_of("<image>", opening="")
SHOWN = "[" + "<image>" * ROWS + "]"


class Tower:
    info = TensorInfo("fake", 0, (TensorSpec("values", "float32", (1, 3, 4, 4)),), ())

    def __init__(self):
        self.seen = []  # the red of each picture that it has encoded

    def encode(self, inputs, pause=None):
        means = inputs[0][0, :2].mean(axis=(1, 2))
        self.seen.append(round(float(means[0])))
        return np.tile(means, (ROWS, 1))


def seeing_model(folder, template=TEMPLATE, runner=None, media=None, **limits):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<image>"])  # not even special
    tokenizer.save(str(folder / TOKENIZER_FILE))
    (folder / CHAT_TEMPLATE_FILE).write_text(template)
    runner = runner or TowerRunner({0: 1024}, max_context=1024, max_step_tokens=256)
    runner.tower = runner.towers["image"] = Tower()
    text = TextInfo(True, True, (END,), media=media or MediaInfo(image=RECIPE))
    return LanguageModel(runner, text, folder, "fake", EngineSettings(limits=MediaLimits(**limits)))


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png(red, size=(6, 5)):
    return saved(Image.new("RGB", size, (red, 0, 0)))


def encoded(data):
    return base64.b64encode(data).decode()


def url(red):
    return "data:image/png;base64," + encoded(png(red))


def image(red):
    return {"type": "image_url", "image_url": {"url": url(red)}}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def spelled(model, ids):
    return "".join(model._processor.detokenize(ids))
