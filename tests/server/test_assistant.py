"""The example of an offline assistant, on stand-ins. `tests/published` runs it on real models."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from msgspec.structs import replace

from tests.engine import fakes
from tests.engine.speech import whispers as w
from tests.server.tensor_fakes import serving
from tests.server.test_embeddings import checkpoint, encoder, info_of
from tests.server.test_rerank import classify
from tests.sounds import sound_file
from tvm_stack.artifact.tensors import TensorSpec

EXAMPLE = Path(__file__).parents[2] / "examples/assistant.py"
RANKS = {"modules.json": None, "config.json": {"architectures": ["BertForSequenceClassification"]}}


def test_a_spoken_question_is_answered_from_the_best_passages(tmp_path):
    for name in ("speech", "embedder", "reranker", "chat", "documents"):
        (tmp_path / name).mkdir()
    for letter in "cdefg":
        (tmp_path / f"documents/{letter}.txt").write_bytes(f"\ufeff{letter}\r\n\r\n".encode())
    (tmp_path / "question").write_bytes(sound_file(w.noise(0.5), kind="mp3"))

    def reply(context):
        prompts.append(bytes(token for token in context if token < 256).decode())
        return fakes.scripted(len(context) - prompts[-1].endswith("\x1b"), [0x1B])(context)

    prompts, scores = [], replace(info_of(), outputs=(TensorSpec("logits", "float32", ("batch", 1)),))
    models = [
        w.speech_model(tmp_path / "speech", lambda context: w.reciting(w.spoken("a b"), context)),
        encoder(checkpoint(tmp_path / "embedder"))[0],
        encoder(checkpoint(tmp_path / "reranker", files=RANKS), scores, classify)[0],
        fakes.make_model(tmp_path / "chat", fakes.FakeRunner(reply, max_context=512)),
    ]
    with ExitStack() as stack:
        server = stack.enter_context(
            serving(list(map(stack.enter_context, models)), served_model_name=tuple("abcd"))
        )
        command = [
            sys.executable,
            "-I",
            "-S",
            EXAMPLE,
            "question",
            "documents",
            "--url",
            str(server.http.base_url),
        ]
        lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
        ranking = server.http.post("/v1/rerank", json={"query": "a b", "documents": list("cdefg")}).json()
    best = ["cdefg"[result["index"]] for result in ranking["results"][:3]]
    assert lines == ["Question: a b", "Answer:  ", "Sources: " + ", ".join(f"{name}.txt" for name in best)]
    assert "\n\n".join(best) in prompts[0] and " a b" in prompts[0]
