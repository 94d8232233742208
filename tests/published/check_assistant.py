"""The example of an offline assistant, with real models in one bundle."""

import re
import subprocess
import sys
from pathlib import Path

import tvm_stack
from tests.models import BEST_VARIANT, REAL_MODEL

EXAMPLE = Path(__file__).parents[2] / "examples/assistant.py"
ENCODERS = ("sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2")
DOCUMENTS = {
    "library.md": "The library opens at nine in the morning.\n\nBooks may be kept for three weeks.",
    "kitchen.txt": "The coffee machine is cleaned on Fridays.\n\nLunch is served at noon.",
    "office/parking.txt": "Visitors park behind the red building.\n\nBicycles belong in the cellar.",
}


def test_a_spoken_question_is_answered_from_the_documents(tmp_path):
    for name, text in DOCUMENTS.items():
        (path := tmp_path / "documents" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    question = tmp_path / "question.wav"
    subprocess.run(
        ["espeak-ng", "-s", "130", "-ven-us", "-w", question, "When does the library open?"], check=True
    )
    artifacts = [
        tvm_stack.build(model, BEST_VARIANT, output=tmp_path / Path(model).name, variants="none")
        for model in ("openai/whisper-base", *ENCODERS, REAL_MODEL)
    ]
    tvm_stack.bundle(artifacts, tmp_path / "assistant")
    command = [tmp_path / "assistant/tvmstack", "serve", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://[\d.:]+", line)))
            ask = [sys.executable, "-I", "-S", EXAMPLE, question, tmp_path / "documents", "--url", url]
            heard, answer, sources = subprocess.check_output(ask, text=True).splitlines()
        finally:
            server.terminate()
    assert (
        "library open" in heard and re.search("nine|9", answer) and sources.startswith("Sources: library.md")
    )
