"""How long a picture takes from a request's JSON to a tower's input, beside Transformers' processor.

python -m benchmarks.pictures [MODEL]
"""

import base64
import io
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_image  # type: ignore[import-untyped]

from tvm_stack.artifact.media import MediaInfo
from tvm_stack.artifact.tensors import TensorInfo, TensorSpec
from tvm_stack.building.pictures.recipe import picture_recipe
from tvm_stack.checkpoints.hub import SourceOptions, locate
from tvm_stack.checkpoints.processors import load_processor
from tvm_stack.checkpoints.tokenizer import export_source_text
from tvm_stack.engine.input_processor import InputProcessor
from tvm_stack.engine.media.readers import Readers
from tvm_stack.engine.media.tower_inputs import VALUES
from tvm_stack.server.parsing import decode_json

FILES = [("JPEG", (640, 427)), ("PNG", (1920, 1080)), ("JPEG", (4032, 3024))]
ROUNDS = 5


def body_of(data: bytes) -> bytes:
    url = "data:image/any;base64," + base64.b64encode(data).decode()
    parts = [{"type": "image", "url": url}, {"type": "text", "text": "What is this?"}]
    return msgspec.json.encode([{"role": "user", "content": parts}])


def milliseconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - began)


def main(model: str = "HuggingFaceTB/SmolVLM-256M-Instruct") -> None:
    location = locate(model, None, SourceOptions())
    theirs = load_processor(location.folder)
    vocab_size = len(theirs.tokenizer)
    with tempfile.TemporaryDirectory() as name:
        text = export_source_text(location, Path(name), vocab_size)
        recipe = picture_recipe(theirs, text, Path(name), vocab_size)
        text = msgspec.structs.replace(text, media=MediaInfo(image=recipe))
        tower = TensorInfo(
            "", 0, (TensorSpec(VALUES, "float32", tuple("nchw"[: 2 if recipe.patches else 4])),), ()
        )
        readers = Readers(text.media, towers={"image": tower})
        ours = InputProcessor(text, Path(name), vocab_size, 2**17, readers=readers)

    def prepare(body: bytes, is_new: bool) -> None:
        (item,) = ours.chat(decode_json(body), {}).media
        if is_new:
            item.inputs()

    def refer(body: bytes) -> None:
        theirs.apply_chat_template(decode_json(body), tokenize=True, return_dict=True, return_tensors="pt")

    print("| File | Ours, ms | In a later turn, ms | Transformers, ms |\n|---|---|---|---|")
    for kind, size in FILES:
        photograph = Image.fromarray(load_sample_image("china.jpg")).resize(size)
        photograph.save(file := io.BytesIO(), kind, quality=92)
        times = []
        for turn in range(ROUNDS + 1):
            body = body_of(file.getvalue() + bytes(turn))  # each round's file is new
            works = partial(prepare, body, True), partial(prepare, body, False), partial(refer, body)
            times.append(list(map(milliseconds, works)))
        medians = " | ".join(f"{statistics.median(column):.1f}" for column in np.transpose(times[1:]))
        print(f"| {size[0]}x{size[1]} {kind}, {file.tell() / 1e6:.1f} MB | {medians} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
